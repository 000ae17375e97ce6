"""A model is known by all of its weights."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.controls import with_noise, with_threshold
from sparse_circuits.models.adapter import read_card
from sparse_circuits.models.families import describe
from sparse_circuits.models.identity import exact_hash, weights_hash
from sparse_circuits.models.sources import ADAPTERS
from sparse_circuits.notebook import prose
from sparse_circuits.train.sparsify import train_stage

TEXTS = [row[0] for row in tiny.ROWS]
SMALL = {"steps": 2, "batch": 2, "context": 16, "rank": 2, "validation": TEXTS}


def loaded(changed=None):
    """The tiny GPT-2, perhaps with one number of the parameter `changed` moved."""
    hf = tiny.hf_model("gpt2")
    if changed:
        hf.transformer.get_parameter(changed).data.view(-1)[-1] += 1
    return sc.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    sc.sparsify(loaded(), root / "finished", **SMALL)
    with pytest.MonkeyPatch.context() as patch:
        tiny.stop_after(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            sc.sparsify(loaded(), root / "unfinished", checkpoint_every=1, **SMALL)
    return root


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_the_hash_follows_every_parameter_and_not_the_dtype(family):
    hf = tiny.hf_model(family)
    seen = [weights_hash(describe(hf))]
    for parameter in hf.parameters():
        parameter.data.view(-1)[-1] += 1
        seen.append(weights_hash(describe(hf)))
    assert len(set(seen)) == len(seen)
    assert weights_hash(describe(hf.double())) == weights_hash(describe(hf.bfloat16())) == seen[-1]


def test_the_hash_that_cards_store_never_changes():
    dense = sc.load_model(tiny.ROOT / "tests" / "released" / "v1" / "adapter" / "base")
    assert weights_hash(dense.stored)[:16] == "ecb095ed9c56899a"


@pytest.mark.parametrize(
    "changed", ["h.1.attn.c_attn.weight", "h.2.ln_1.weight", "h.0.mlp.c_fc.bias", "wpe.weight"]
)
def test_an_adapter_and_a_run_refuse_other_weights(runs, tmp_path, changed):
    other, before = loaded(changed), {path: path.read_bytes() for path in runs.glob("*/*.*")}
    for call in (
        lambda: sc.load_model(runs / "finished", base=other),
        lambda: train_stage(other, runs / "finished", **SMALL),
        lambda: sc.sparsify(other, runs / "unfinished", **SMALL),
        lambda: sc.sparsify(other, tmp_path, init=runs / "finished", **SMALL),
    ):
        with pytest.raises(sc.InputError, match="trained on other weights"):
            call()
    assert before == {path: path.read_bytes() for path in before}
    assert not list(tmp_path.iterdir())


def test_an_adapter_takes_its_base_in_bfloat16(runs):
    assert sc.load_model(runs / "finished", dtype="bfloat16").is_sparse


def test_a_card_that_names_no_weights_is_refused(runs, tmp_path):
    card = read_card(runs / "finished")
    del card["base"]["weights_hash"]
    (tmp_path / "card.json").write_text(json.dumps(card))
    with pytest.raises(sc.InputError, match="lacks a field, weights_hash"):
        read_card(tmp_path)


def test_every_shipped_card_has_the_hash():
    for card in ADAPTERS.glob("*/card.json"):
        assert len(read_card(card.parent)["base"]["weights_hash"]) == 64


def test_the_exact_hash_follows_small_edits_and_gates():
    model = loaded()
    first = exact_hash(model._hf, model.stored)
    assert first == exact_hash(loaded()._hf, None)
    assert first != exact_hash(model._hf, with_threshold(model, 0.1).stored)
    model._hf.transformer.h[0].attn.c_attn.weight.data[0, 0] += 1e-4
    assert first != exact_hash(model._hf, model.stored)


def test_a_run_on_a_noise_control_keeps_those_weights(folders, tmp_path):
    noisy = with_noise(sc.load_model(folders[0]), 0.5, seed=0)
    trained = sc.sparsify(noisy, tmp_path, **SMALL)
    assert torch.equal(sc.load_model(tmp_path).logits([[1, 2]]), trained.logits([[1, 2]]))


def test_a_shipped_cards_price_is_only_for_the_models_that_it_measured(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(prose, "ADAPTERS", tmp_path)
    monkeypatch.setattr("sparse_circuits.support.texts.EVALUATION", tmp_path / "text.jsonl")
    (tmp_path / "text.jsonl").write_text(json.dumps(TEXTS[0]))  # which is not the card's text
    dense = loaded()
    sparse = sc.load_model(shutil.copytree(runs / "finished", tmp_path / "shipped"), base=dense)
    cost = prose.price(dense, sparse, None)
    assert [cost[name] for name in prose.COST] == [sparse.card["quality"][n] for n in prose.COST]
    assert f"KL {cost['kl']:.2f} nats, top-token agreement {cost['agreement']:.0%}" in cost["text"]

    noisy = replace(with_noise(dense, 0.5, seed=0), source=dense.source)
    assert prose.price(noisy, sparse, None)["dense_loss"] == pytest.approx(sc.measure(noisy).loss)
    sparse.stored.blocks[0].gate.b.data -= 1
    assert prose.price(dense, sparse, None)["density"] == sc.measure(sparse).density
