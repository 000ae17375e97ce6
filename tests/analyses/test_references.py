"""Real models, against transformers and against numbers that other projects published."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.weights import reference_shares
from sparse_circuits.models.adapter import read_card
from sparse_circuits.models.sources import ADAPTERS
from sparse_circuits.support.files import checksum
from sparse_circuits.train.recipe import make_recipe
from sparse_circuits.train.stages import read_stages

SHIPPED = sorted(path.name for path in ADAPTERS.iterdir())
TEXT = "When Mary and John went to the store, John gave a drink to"


@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M"])
def test_dense_logits_match_transformers(name, monkeypatch):
    model = sc.load_model(name, device="cpu")
    hf = transformers.AutoModelForCausalLM.from_pretrained(
        model.source, revision=model.revision, dtype=torch.float32
    )
    ids = torch.tensor([model.encode(TEXT)])
    assert model.is_fast
    # Our faster kernel adds in another order, which shows in Pythia's logits of about 800.
    torch.testing.assert_close(model.logits(ids), hf(ids).logits, atol=1e-3, rtol=1e-5)
    monkeypatch.setattr("sparse_circuits.models.kernels.onednn_pays", lambda *_: False)
    torch.testing.assert_close(model.logits(ids), hf(ids).logits, atol=1e-3, rtol=0)
    if "Smol" in name:
        with pytest.raises(sc.InputError, match="splits two-digit numbers"):
            sc.load_task("greater-than", model)
    else:
        assert reference_shares(model)["global"] == pytest.approx(
            0.246 if name == "gpt2" else 0.161, abs=0.001
        )


def test_the_transformer_lens_demo_is_reproduced(gpt2):
    """From TransformerLens's exploratory analysis demo."""
    task = sc.load_task(tiny.shared("reference/ioi_demo_prompts.json"), gpt2)
    expected = pd.read_csv(tiny.shared("reference/ioi_demo_head_effects.csv"))
    effects = sc.patch_heads(gpt2, task, direction="denoise")
    clean, corrupt = effects.scores.clean.mean(), effects.scores.corrupt.mean()
    assert (clean, corrupt) == pytest.approx((3.552, -3.552), abs=0.001)
    recovered = effects.values.mean(0)[expected["layer"], expected["head"]] / (clean - corrupt)
    assert len(expected) == 144
    np.testing.assert_allclose(recovered, expected["recovered"], atol=0.002)


def test_a_file_of_llama_ids_is_refused(gpt2):
    with pytest.raises(sc.InputError, match="another tokenizer"):
        sc.load_task(tiny.shared("reference/ioi_llama_ids.csv"), gpt2)


def test_the_mib_circuit_loads_evaluates_and_is_written_back(gpt2, tmp_path):
    path = tiny.shared("reference/mib_ioi_circuit.json")
    circuit = sc.load_circuit(path)
    circuit.to_json(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(path.read_text()) | {
        "version": 1
    }
    assert len(circuit) == 756
    task = sc.load_task("ioi", gpt2, n=8)
    assert 0 < sc.evaluate_circuit(gpt2, task, circuit).faithfulness < 1
    # It is faithful where the corrupt prompt only swaps the subject, and keeps both names.
    task = sc.load_task("ioi", gpt2, n=8, corruption="subject swapped")
    assert sc.evaluate_circuit(gpt2, task, circuit).faithfulness == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("head", "share"), [pytest.param((0, 3), 0.075, marks=pytest.mark.slow), ((11, 3), 0.264)]
)
def test_gpt2_output_spaces(gpt2, head, share):
    frame = sc.head_statistics(gpt2, heads=[head])
    assert frame["output_space"].item() == pytest.approx(share, abs=0.002)


def test_the_shipped_gpt2_keeps_its_skills(sparse_gpt2):
    for name in ("ioi", "greater-than"):
        assert sc.score_task(sparse_gpt2, sc.load_task(name, sparse_gpt2, n=40)).accuracy >= 0.9


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_follows_its_recipe(name):
    card, recipe = read_card(ADAPTERS / name), read_stages(name)
    assert checksum(ADAPTERS / name / "weights.safetensors") == card["sha256"]
    assert [make_recipe(s["recipe"]) for s in card["stages"]] == [
        make_recipe(s) for s in recipe["stages"]
    ]
    assert card["runs_tried"] == recipe["runs_tried"]
    size = sum(path.stat().st_size for path in (ADAPTERS / name).iterdir())
    assert size < 12e6 * max(1, card["rank"] / 32)  # a LoRA's size grows with its rank


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_is_as_good_as_its_card_says(name):
    model = sc.load_model(name, device="cpu")
    stated, quality = model.card["quality"], sc.measure(model)
    assert quality.density == pytest.approx(stated["density"], rel=0.01)
    assert quality.loss == pytest.approx(stated["loss"], abs=0.005)


def test_the_shipped_models_bridge_gives_its_logits(sparse_gpt2):
    ids = torch.tensor([sparse_gpt2.encode(TEXT)])
    torch.testing.assert_close(
        sparse_gpt2.to_transformer_lens()(ids), sparse_gpt2.logits(ids), atol=1e-3, rtol=0
    )


def examples(page):
    return re.findall(r"```python\n(.*?)```", (tiny.ROOT / page).read_text(), re.S)


def test_the_readmes_example_turns_tokyo_into_rome():
    made = {}
    exec(examples("README.md")[0], made)
    assert (9, 8) in made["trace"].heads
    assert made["before"].top(1)["token"].item() == " Tokyo"
    assert made["after"].top(1)["token"].item() == " Rome"


def test_a_task_of_ones_own_becomes_a_tested_diagram_in_ten_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, ten_lines, refuting, _ = examples("docs/getting-started.md")
    assert len([line for line in ten_lines.splitlines() if line]) <= 10
    made = {}
    exec(ten_lines + refuting, made)
    assert (9, 8) in made["mechanism"].heads
    assert made["test"].explained > 0.75
    assert (tmp_path / "capitals.png").read_bytes().startswith(b"\x89PNG")
    assert made["before"].accuracy == 1
    assert made["after"].accuracy < 0.5


@pytest.mark.slow
def test_getting_started_finds_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {}
    exec("\n".join(examples("docs/getting-started.md")), made)
    strongest = made["trace"].edges.iloc[0]
    assert (strongest["layer"], strongest["head"], strongest["key_token"]) == (9, 8, " Japan")
    assert (tmp_path / "trace.html").stat().st_size < 500_000
    assert (made["carried"].mechanism.model, made["carried"].model) == ("Sparse GPT-2", "GPT-2")


@pytest.mark.slow
def test_the_guide_to_traces_runs():
    made = {}
    exec("\n".join(examples("docs/traces.md")), made)
    assert made["contrast"].answer == "' Mary' over ' John'"
    assert made["pair"].explained == pytest.approx(1, abs=0.1)
    assert made["each"][-1].prediction == " Tokyo"
    assert made["profiles"].set_index(["layer", "head"])["name"][4, 11] == "previous"


def test_the_guide_to_interventions_runs():
    made = {}
    exec("\n".join(examples("docs/interventions.md")), made)
    assert made["vector"].grad.norm() > 0
    assert made["to_queries"].values.shape == (2, 12, 12)
    assert not made["to_queries"].values[:, 10:].any()  # no path leads back to an earlier layer
    assert made["after"].clean.mean() < made["before"].clean.mean()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("sparse-gpt2", 0.003), ("sparse-smollm2", 0.006)])
def test_a_shipped_model_is_sparse_on_held_out_text(name, most):
    assert sc.measure(sc.load_model(name), tiny.shared("text/heldout.jsonl")).density <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "sparse_gpt2"])
def test_fast_and_plain_paths_agree_on_real_models(request, name):
    model = request.getfixturevalue(name)
    task = sc.load_task("ioi", model, n=1)
    fast, plain = (sc.patch_heads(model, task, plain=p).values for p in (False, True))
    np.testing.assert_allclose(fast, plain, atol=1e-3)
    fast, plain = (
        sc.explained_effect(model, task, ranking="random", plain=p) for p in (False, True)
    )
    np.testing.assert_allclose(fast.mean, plain.mean, atol=1e-3)


@pytest.mark.slow
def test_name_movers_copy_and_negative_ones_suppress(gpt2):
    ranks = (
        sc.relation_scores(gpt2, "copy-names")
        .set_index(["layer", "head"])
        .rank(ascending=False, method="min")
    )
    assert ranks["score"][[(9, 6), (9, 9), (10, 0)]].max() <= 10
    assert ranks["suppression"][[(10, 7), (11, 10)]].max() <= 2


@pytest.mark.slow
def test_the_eap_ig_demo_is_reproduced(gpt2):
    """From the Greater Than demo of EAP-IG (Hanna)."""
    task = sc.load_task(tiny.shared("reference/greater_than_data.csv"), gpt2)
    scores = sc.score_task(gpt2, task)
    assert (scores.clean.mean(), scores.corrupt.mean()) == pytest.approx(
        (0.8143, -0.4566), abs=0.001
    )
    for method, expected in (("eap-ig", 0.745), ("eap", 0.656)):
        circuit = sc.attribute_edges(gpt2, task, method).top(200)
        metric = sc.evaluate_circuit(gpt2, task, circuit).metric
        print(f"{method}: {len(circuit)} circuit edges give {metric:.4f}")
        assert metric == pytest.approx(expected, abs=0.02)
