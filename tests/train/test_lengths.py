"""Training on mixed lengths, the length that a sparse model takes, and measuring past it."""

import json
import shutil

import pandas as pd
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.cli import main
from sparse_circuits.core.sites import Tape
from sparse_circuits.models.adapter import Adapter
from sparse_circuits.train.data import Batches
from sparse_circuits.train.objective import Objective
from sparse_circuits.train.recipe import make_recipe
from sparse_circuits.train.stages import read_stages

MIXED = {"batch": 4, "rank": 2, "context": 48, "short_context": 16, "long_share": 0.5}
TEXTS = [row[0] for row in tiny.ROWS]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """The folder of a model that was trained on 16 tokens."""
    folder = tmp_path_factory.mktemp("short")
    sc.sparsify(tiny.load(dtype="float32"), folder, 0.2, steps=2, batch=2, context=16)
    return folder


def test_the_default_mixes_long_rows_with_short_ones():
    assert make_recipe({}).lengths == [256] * 2 + [64] * 8
    assert make_recipe({"context": 40}).lengths == [40] * 10
    assert make_recipe({}, window=100).lengths == [100] * 2 + [64] * 8


@pytest.mark.parametrize("text", [None, TEXTS * 9])
def test_a_mixed_batch_is_read_as_its_rows_are_alone(tmp_path, text):
    model, recipe = tiny.load(), make_recipe(MIXED)
    batch = Batches(model, recipe, text, tmp_path, 0)[0]
    adapter = Adapter(model.network, "budget", 2.5, 2)
    reading = Objective(model.network, adapter, recipe, False).backward(batch, 0.1, 0)
    assert batch.weights.sum(1).tolist() == [48, 48, 16, 16]

    early = late = 0
    for ids, teacher, length in zip(batch.ids, batch.teacher, recipe.lengths, strict=True):
        states = model.network.hidden(ids[None, :length])[0]
        torch.testing.assert_close(teacher[:length], states, atol=5e-3, rtol=0)
        adapter.attached(model.network).hidden(
            ids[None, :length], {"pattern": (patterns := Tape())}
        )
        opened = patterns.stack().count_nonzero((0, 1, 2, 4))
        early, late = early + opened[:16].sum().item(), late + opened[16:].sum().item()
    assert reading.density == pytest.approx(early / (4 * 12 * 16 * 17 / 2))
    assert (reading.early_edges, reading.late_edges) == pytest.approx((early / 64, late / 64))


@pytest.mark.parametrize("late_budget", [0.8, 1.5])
def test_late_tokens_are_held_to_their_budget(tmp_path, late_budget):
    settings = MIXED | {"steps": 160, "pool": 80, "ramp": 0.3, "late_budget": late_budget}
    sc.sparsify(tiny.load(dtype="float32"), tmp_path, 0.1, **settings)
    end = pd.read_csv(tmp_path / "log.csv").tail(40).mean()
    assert end["density"] == pytest.approx(0.1, rel=0.2)
    assert end["late_edges"] / end["early_edges"] == pytest.approx(late_budget, rel=0.2)


@pytest.mark.parametrize(
    ("version", "shared", "lengths"),
    [(1, {}, {64}), (1, {"context": 128}, {128}), (2, {}, {64, 256})],
)
def test_a_recipe_keeps_the_lengths_of_its_version(tmp_path, version, shared, lengths):
    file = tmp_path / "recipe.json"
    file.write_text(json.dumps({"version": version, "shared": shared, "stages": [{}]}))
    assert set(make_recipe(read_stages(str(file))["stages"][0]).lengths) == lengths


def test_a_sparse_model_refuses_more_than_it_was_trained_on(short):
    model = sc.load_model(short)
    task = sc.load_task([tiny.RECORDS[2] | {"clean": " to" * 16, "corrupt": " a" * 16}], model)
    assert model.logits([[1] * 16]).shape[1] == 16
    for too_long in (
        lambda m: m.logits([[1] * 17]),
        lambda m: m.generate(" to" * 10, tokens=6),
        lambda m: sc.patch_heads(m, task),
        lambda m: sc.mediation(m, [" to" * 16]),
        lambda m: m.to_transformer_lens()(torch.ones(1, 17, dtype=torch.long)),
    ):
        with pytest.raises(sc.InputError, match=r"trained on up to 16.*context=17"):
            too_long(model)
        too_long(sc.load_model(short, context=17))
    with pytest.raises(sc.InputError, match="context window"):
        sc.load_model(short, context=129)


def test_the_commands_take_a_context(short, capsys):
    command = ["check", "ioi-long", "-n", "2", "--force", "--model", str(short)]
    assert main(command) == 2
    assert "--context" in capsys.readouterr().err
    assert main([*command, "--context", "128"]) == 0


def test_short_passages_in_their_own_rows_are_the_trained_length(tmp_path):
    model = tiny.load(dtype="float32")
    sparse = sc.sparsify(model, tmp_path, steps=2, batch=3, text=TEXTS, own_rows=True)
    assert sparse.context == max(len(model.encode(text)) for text in TEXTS)


def test_measure_goes_further_and_gives_the_loss_by_position(short):
    model, free = sc.load_model(short), sc.load_model(short, context=128)
    texts = [" ".join(TEXTS * 5), " ".join(TEXTS[::-1] * 5), TEXTS[0]]
    rows = [torch.tensor(free.encode(text)[:100]) for text in texts]
    losses = [-free.logits(r)[0, :-1].log_softmax(-1).gather(1, r[1:, None])[:, 0] for r in rows]
    quality = sc.measure(model, texts, context=100)
    table = quality.by_position
    assert table.loc[[3, 98], "texts"].tolist() == [3, 2]
    assert table.loc[3, "loss"] == pytest.approx(sum(x[3].item() for x in losses) / 3, abs=1e-4)
    opened = sum(free.patterns(r)[..., 70, :].count_nonzero().item() for r in rows[:2])
    assert table.loc[70, "edges_per_token"] == opened / 2
    spans = quality.spans()
    assert spans[["first", "last"]].to_numpy().tolist() == [[0, 63], [64, 98]]
    assert spans["loss"][1] == pytest.approx(
        torch.cat([x[64:] for x in losses]).mean().item(), abs=1e-4
    )


def test_measure_reaches_the_length_asked_for_or_refuses(short):
    long = sc.load_model(
        tiny.hf_model("llama", max_position_embeddings=10**5), tokenizer=tiny.tokenizer()
    )
    for context in (128, 1500):
        texts = sc.measure(long, context=context).by_position["texts"]
        assert (len(texts), texts.nunique()) == (context - 1, 1)
    with pytest.raises(sc.InputError, match="No text reaches context=50"):
        sc.measure(long, TEXTS, context=50)
    with pytest.raises(sc.InputError, match="No text reaches"):
        sc.measure(long, context=50_000)


def test_a_card_records_the_loss_by_position(short):
    model = sc.load_model(short)
    table = pd.DataFrame(model.card["quality"]["by_position"])
    assert table["last"].tolist() == [63, 126]
    for column, each in (("loss", model), ("dense_loss", tiny.load(dtype="float32"))):
        assert table[column].tolist() == pytest.approx(
            sc.measure(each, context=128).spans()["loss"]
        )


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize("fate", ["deleted", "replaced", "left out"])
def test_a_run_resumes_whatever_became_of_its_start(short, tmp_path, monkeypatch, step, fate):
    dense, start = tiny.load(dtype="float32"), shutil.copytree(short, tmp_path / "start")
    settings = MIXED | {"rank": 32, "density": 0.3, "steps": 5, "checkpoint_every": 1}
    whole = sc.sparsify(dense, tmp_path / "whole", init=start, **settings)
    with monkeypatch.context() as patch:
        tiny.stop_after(patch, step)
        with pytest.raises(KeyboardInterrupt):
            sc.sparsify(dense, tmp_path / "run", init=start, **settings)
    with pytest.raises(sc.InputError, match="init was"):
        sc.sparsify(dense, tmp_path / "run", init=tmp_path / "whole")
    shutil.rmtree(start)
    if fate == "replaced":
        shutil.copytree(tmp_path / "whole", start)

    again = {} if fate == "left out" else {"init": start}  # every setting comes from run.json
    resumed = sc.sparsify(dense, tmp_path / "run", **again)
    assert resumed.card["sha256"] == whole.card["sha256"]
    assert resumed.card["stages"][0] == whole.card["stages"][0]
    assert pd.read_csv(tmp_path / "run" / "log.csv")["stage"].tolist() == [1] * 2 + [2] * 5


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"rank": 4}, {"rank": 2}], "cannot lower"),
        ([{}, {"gate": "paper"}], "change the gate"),
        ([{}, {"context": 500}], "context window"),
        ([{}, {"rehearse": ["nothing"]}], "skill to rehearse"),
        ([{"density": None}], "density or loss_gap is null"),
    ],
)
def test_a_recipe_is_refused_before_its_first_stage(folders, tmp_path, capsys, stages, message):
    file, out = tmp_path / "recipe.json", tmp_path / "out"
    file.write_text(json.dumps({"version": 2, "shared": {"steps": 1}, "stages": stages}))
    assert main(["sparsify", folders[0], "--out", str(out), "--recipe", str(file)]) == 2
    assert message in capsys.readouterr().err
    assert not list(out.glob("*"))
