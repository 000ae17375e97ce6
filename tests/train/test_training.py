"""Sparsifying: it reaches its target, resumes exactly, and protects its folder."""

import json
import math
import subprocess
import time

import pandas as pd
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.cli import main
from sparse_circuits.core.sites import Tape
from sparse_circuits.models.adapter import Adapter
from sparse_circuits.models.sampling import FREE, sample
from sparse_circuits.support.files import read_tensors
from sparse_circuits.train import objective
from sparse_circuits.train import precision as train_precision
from sparse_circuits.train.data import Batches
from sparse_circuits.train.recipe import make_recipe
from sparse_circuits.train.stages import read_stages
from sparse_circuits.train.text import opening_rows

SMALL = {"batch": 4, "context": 32, "rank": 4, "pool": 3}
MIXED = SMALL | {"context": 48, "short_context": 24, "long_share": 0.5}
IDS = [list(range(5, 25))]


def weights(folder):
    return read_tensors(folder / "weights.safetensors")[0]


def dense(family="gpt2"):
    return tiny.load(family, dtype="float32")


@pytest.mark.parametrize("gate", ["budget", "paper"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_every_family_trains_and_reloads(tmp_path, family, gate):
    before = dense(family).logits(IDS)
    settings = SMALL | {"rank": None if gate == "paper" else 4, "gate": gate, "steps": 3}
    model = sc.sparsify(dense(family), tmp_path, **settings)
    reloaded = sc.load_model(tmp_path, tokenizer=tiny.tokenizer(), device="cpu")
    assert torch.equal(reloaded.logits(IDS), model.logits(IDS))
    assert not torch.equal(model.logits(IDS), before)
    assert torch.equal(dense(family).logits(IDS), before)
    assert reloaded.card["quality"]["density"] == sc.measure(reloaded).density
    assert reloaded.card["tokens_seen"] == 3 * 4 * 32
    assert len({(tmp_path / f).stat().st_mode for f in ("weights.safetensors", "card.json")}) == 1


@pytest.mark.parametrize("rank", [3, None])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_merging_keeps_what_was_trained(family, rank):
    model = sc.load_model(
        tiny.hf_model(family), tokenizer=tiny.tokenizer(), dtype="float64", device="cpu"
    )
    adapter = Adapter(model.network, "budget", 2.0, rank)
    for parameter in adapter.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    attached = adapter.attached(model.network).hidden(torch.tensor(IDS))
    torch.testing.assert_close(adapter.merged(model.network).hidden(torch.tensor(IDS)), attached)


def test_the_sampled_vocabulary_estimates_the_whole_kl(tmp_path, monkeypatch):
    for name, size in (("COMMON", 100), ("TAIL", 600)):
        monkeypatch.setattr(f"sparse_circuits.train.data.{name}", size)
    model, recipe = dense(), make_recipe(SMALL)
    batch, adapter = (
        Batches(model, recipe, None, tmp_path, 0)[0],
        Adapter(model.network, "budget", 1.0, 4),
    )
    reading = objective.Objective(model.network, adapter, recipe, False).backward(batch, 0.1, 0)
    sparse = adapter.attached(model.network)
    ours, theirs = (
        sparse.unembed(sparse.hidden(batch.ids)).log_softmax(-1),
        model.logits(batch.ids).log_softmax(-1),
    )
    sparse.hidden(batch.ids, {"pattern": (patterns := Tape())})
    opened = patterns.stack().count_nonzero()
    assert len(batch.columns) < model.vocab / 2
    assert reading.fit == pytest.approx(
        (theirs.exp() * (theirs - ours)).sum(-1).mean().item(), rel=0.1
    )
    assert reading.density == pytest.approx(opened / (4 * 12 * 32 * 33 / 2))


@pytest.mark.slow
def test_the_bfloat16_working_copy_predicts_what_the_model_does(gpt2, monkeypatch):
    monkeypatch.setattr(train_precision, "has_fast_bf16", lambda device: True)
    ids = torch.tensor([gpt2.encode("When Mary and John went to the store, John gave a drink to")])
    network = train_precision.working_copy(gpt2)
    ours = network.unembed(network.hidden(ids)).log_softmax(-1)
    theirs = gpt2.logits(ids).log_softmax(-1)
    assert 0 < (theirs.exp() * (theirs - ours)).sum(-1).mean() < 2e-3


def test_the_controller_reaches_a_density(tmp_path):
    sc.sparsify(dense(), tmp_path, density=0.05, steps=150, **SMALL | {"pool": 75})
    log = pd.read_csv(tmp_path / "log.csv")
    assert log["density"].iloc[0] > 0.25
    assert log["density"].tail(20).mean() == pytest.approx(0.05, rel=0.25)


def test_the_multiplier_holds_the_papers_gate_at_a_loss(tmp_path):
    settings = SMALL | {"gate_bias": 3.0, "rate": 0.01, "pool": 200}
    sc.sparsify(dense(), tmp_path, gate="paper", loss_gap=0.25, steps=200, **settings)
    log = pd.read_csv(tmp_path / "log.csv")
    assert log["density"].tail(40).mean() < log["density"].iloc[0] / 2
    assert log["loss_gap"].tail(60).mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("settings", [{"gate": "paper", "density": 0.1}, {"loss_gap": 0.1}])
def test_next_token_loss_is_taken_on_fresh_text(settings):
    recipe = make_recipe(settings)
    assert (recipe.passes, recipe.temperature) == (1, 1)


def command(model, out, *extra):
    settings = [part for key, value in SMALL.items() for part in ("--set", key, str(value))]
    return ["sparsify", model, "--out", str(out), "--device", "cpu", *settings, *extra]


def test_a_killed_run_resumes_to_the_same_weights(folders, tmp_path):
    extra = ["--steps", "60", "--gate", "paper", "--checkpoint-every", "2", "--rehearse", "ioi"]
    killed, whole = (command(folders[0], tmp_path / name, *extra) for name in ("killed", "whole"))
    with subprocess.Popen([*tiny.launcher(1), *killed]) as process:
        while (
            not (tmp_path / "killed" / "checkpoint.safetensors").exists() and process.poll() is None
        ):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed" / "card.json").exists()
    with pytest.raises(sc.InputError, match="has not finished"):
        sc.load_model(tmp_path / "killed")
    assert main(killed) == main(whole) == 0
    torch.testing.assert_close(
        weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0
    )


STOPS_AT_STEP_7 = """
import sys
from sparse_circuits.cli import main
from sparse_circuits.train import loop

def factor(recipe, step, real=loop.rate_factor):
    if step == 7:
        raise KeyboardInterrupt
    return real(recipe, step)

loop.rate_factor = factor
assert main(sys.argv[1:]) == 130
"""


@pytest.mark.parametrize("gate", ["budget", pytest.param("paper", marks=pytest.mark.slow)])
def test_two_processes_give_one_result_and_share_checkpoints(folders, tmp_path, monkeypatch, gate):
    """One process starts and two go on. They finish, or stop and leave the rest to one."""
    extra = f"--steps 10 --gate {gate} --checkpoint-every 2 --rehearse ioi --dtype float64".split()
    whole, relay = (command(folders[0], tmp_path / name, *extra) for name in ("one", "two"))
    assert main(whole) == 0
    with monkeypatch.context() as patch:
        tiny.stop_after(patch, 2)
        assert main(relay) == 130
    if gate == "budget":
        subprocess.run([*tiny.launcher(2), *relay], check=True)
        cards = (json.loads((tmp_path / name / "card.json").read_text()) for name in ("one", "two"))
        alone, shared = (card["stages"][0]["hardware"] for card in cards)
        assert "processes" not in alone
        assert shared.endswith(", in each of 2 processes")
    else:
        (tmp_path / "stop.py").write_text(STOPS_AT_STEP_7)
        subprocess.run([*tiny.launcher(2)[:-2], tmp_path / "stop.py", *relay], check=True)
        assert len(pd.read_csv(tmp_path / "two" / "log.csv")) == 6
        assert main(relay) == 0
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-5, rtol=1e-3
    )


def test_a_stream_resumes_and_recomputing_changes_nothing(tmp_path, monkeypatch):
    def run(name, **options):
        stream = (f"{row[0]} {n}" for n in range(20) for row in tiny.ROWS)
        sc.sparsify(
            dense(), tmp_path / name, text=stream, steps=20, checkpoint_every=1, **SMALL, **options
        )
        return weights(tmp_path / name)

    whole = run("whole")
    with monkeypatch.context() as patch:
        tiny.stop_after(patch, 8)
        with pytest.raises(KeyboardInterrupt):
            run("stopped")
    torch.testing.assert_close(run("stopped"), whole, atol=0, rtol=0)
    torch.testing.assert_close(run("recomputed", recompute=True), whole)


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    real = objective.Objective.backward
    monkeypatch.setattr(
        objective.Objective,
        "backward",
        lambda self, batch, m, step, *_: real(self, batch, math.nan if step == 5 else m, step),
    )
    with pytest.raises(sc.InputError, match="finite at step 6"):
        sc.sparsify(dense(), tmp_path, steps=9, checkpoint_every=2, **SMALL)
    tensors, header = read_tensors(tmp_path / "checkpoint.safetensors")
    assert len(header["log"]) == 4
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_a_folder_belongs_to_one_run(tmp_path):
    sc.sparsify(dense(), tmp_path / "run", steps=2, **SMALL)
    before = {path: path.read_bytes() for path in tmp_path.glob("run/*.*")}
    sc.sparsify(dense(), tmp_path / "run", steps=2, **SMALL)
    with pytest.raises(sc.InputError, match="steps was 2 and is now 3"):
        sc.sparsify(dense(), tmp_path / "run", steps=3, **SMALL)
    with pytest.raises(sc.InputError, match="text was None"):
        sc.sparsify(dense(), tmp_path / "run", steps=2, text=[tiny.ROWS[0][0]] * 9, **SMALL)
    with pytest.raises(sc.InputError, match="holds other files"):
        sc.sparsify(dense(), tmp_path, steps=2, **SMALL)
    assert before == {path: path.read_bytes() for path in before}


def test_stages_continue_from_each_other_and_are_recorded(folders, tmp_path, capsys):
    stages = [{"density": 0.2, "rehearse": ["ioi"]}, {"density": 0.1, "rate": 1e-9}]
    recipe = {"version": 1, "runs_tried": 3, "shared": SMALL | {"steps": 3}, "stages": stages}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    assert (
        main(
            [
                "sparsify",
                folders[0],
                "--out",
                str(tmp_path),
                "--recipe",
                str(tmp_path / "recipe.json"),
            ]
        )
        == 0
    )
    said = capsys.readouterr().err
    assert "Rehearsing ioi" in said
    assert "Estimated time" in said
    card = sc.load_model(tmp_path / "stage-2").card
    assert (card["rehearsed"], card["runs_tried"]) == (["ioi"], 3)
    rehearsing, plain = (stage["tokens"] for stage in card["stages"])
    assert 3 * 3 * 32 < rehearsing < plain == 3 * 4 * 32  # A rehearsal row ends in padding.
    assert card["tokens_seen"] == rehearsing + plain
    assert [stage["recipe"]["density"] for stage in card["stages"]] == [0.2, 0.1]
    assert pd.read_csv(tmp_path / "stage-2" / "log.csv")["stage"].tolist() == [1, 1, 1, 2, 2, 2]
    first, second = (weights(tmp_path / f"stage-{n}")["updates.0.up.b"] for n in (1, 2))
    assert first.abs().max() > 0
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("name", ["sparse-gpt2-early", "sparse-gpt2-gpu", "sparse-olmo-7b"])
def test_shipped_recipes_lower_the_density_stage_by_stage(name):
    densities = [stage["density"] for stage in read_stages(name)["stages"]]
    assert densities == sorted(densities, reverse=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"density": 3}, "density=3"),
        ({"density": 0.1, "loss_gap": 0.1}, "only one"),
        ({"steps": 0}, "steps=0"),
        ({"step": 5}, "Did you mean 'steps'"),
        ({"rehearse": ["induction"]}, "skill to rehearse"),
        ({"context": 500}, "context window"),
        ({"text": ["short"]}, "fewer than 127 tokens"),
        ({"batch": 10**7}, "batch=.* 65536"),
        *(({name: 10**9}, f"{name}=.*less than") for name in ("rank", "pool", "steps")),
        ({"batch": 60_000, "pool": 10**5, "steps": 10**6}, "pool of text needs"),
        ({"init": "nowhere"}, "not an adapter"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(sc.InputError, match=message):
        sc.sparsify(dense(), tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_a_higher_rank_starts_from_the_same_model(tmp_path):
    first = sc.sparsify(dense(), tmp_path / "a", steps=3, **SMALL)
    still = dict.fromkeys(["rate", "scalar_rate", "vector_rate"], 1e-12)
    settings = SMALL | still | {"steps": 1, "init": tmp_path / "a"}
    second = sc.sparsify(dense(), tmp_path / "b", **settings | {"rank": 7})
    assert weights(tmp_path / "b")["updates.0.up.a"].shape[1] == second.card["rank"] == 7
    torch.testing.assert_close(second.logits(IDS), first.logits(IDS))
    with pytest.raises(sc.InputError, match="cannot lower"):
        sc.sparsify(dense(), tmp_path / "c", **settings | {"rank": 2})


def test_openings_start_their_share_of_rows_and_have_the_teachers_states(tmp_path):
    model = dense()
    starts = opening_rows(model, 0.5, 200, 32, seed=0)
    assert (starts[:, 1] != FREE).float().mean() == pytest.approx(0.5, abs=0.1)
    draws = torch.rand(32, 9, 1, generator=torch.Generator().manual_seed(0))
    ids, states = sample(model.network, starts[:9], draws, 1.0, given=1)
    assert torch.equal(ids[starts[:9] != FREE], starts[:9][starts[:9] != FREE])
    torch.testing.assert_close(states, model.network.hidden(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{"emphasis": 0.5}, {"gate": "paper"}, MIXED])
def test_a_batch_in_parts_has_the_whole_batchs_gradient(tmp_path, settings):
    model, recipe = tiny.load(), make_recipe(SMALL | settings | {"rehearse": "ioi"})
    batch, found = Batches(model, recipe, None, tmp_path, 0)[0], []
    adapter = Adapter(model.network, recipe.gate, 1.0, 4)
    for parts in (1, 3):
        reading = objective.Objective(model.network, adapter, recipe, False).backward(
            batch, 0.1, 0, parts
        )
        found.append([torch.tensor(reading), *(p.grad for p in adapter.parameters())])
    torch.testing.assert_close(*found)


def test_passages_can_keep_their_own_rows_and_the_card_the_users_text(tmp_path):
    texts = [row[0] for row in tiny.ROWS]
    recipe = make_recipe(SMALL | {"own_rows": True})
    batch = Batches(dense(), recipe, texts, tmp_path, 0)[0]
    rows = [ids[kept > 0].tolist() for ids, kept in zip(batch.ids, batch.weights, strict=True)]
    assert all(row in [dense().encode(text) for text in texts] for row in rows)
    options = {"text": texts, "validation": texts, "own_rows": True, "validate_every": 2}
    sparse = sc.sparsify(dense(), tmp_path / "run", steps=4, **SMALL | options)
    log, quality = pd.read_csv(tmp_path / "run" / "log.csv"), sc.measure(sparse, texts)
    assert sparse.card["quality"]["loss"] == quality.loss
    assert log["validation_loss"].isna().tolist() == [True, False, True, False]
    assert log["validation_loss"].iloc[-1] == pytest.approx(quality.loss, abs=0.01)
