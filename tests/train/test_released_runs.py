"""Runs and recipes of format 2 keep their meaning.

`released/v2` was written by the release that had that format, in float32, on the tiny model of
`released/v1`. Its settings are those whose meaning has changed since. Never regenerate it.
"""

import json
import shutil

import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.controls import with_noise
from sparse_circuits.models.identity import weights_hash
from sparse_circuits.train.sparsify import train_stages
from sparse_circuits.train.stages import read_stages

RELEASED = tiny.ROOT / "tests" / "released"
EXPECTED = json.loads((RELEASED / "v2" / "expected.json").read_text())
TEXT = {"text": EXPECTED["text"], "validation": EXPECTED["text"][-1:]}


@pytest.fixture(autouse=True)
def _in_float32(monkeypatch):
    monkeypatch.setattr("sparse_circuits.train.precision.has_fast_bf16", lambda device: False)


@pytest.fixture(scope="module")
def dense():
    return sc.load_model(RELEASED / "v1" / "adapter" / "base", device="cpu")


def assert_as_released(model, name):
    logits = model.logits([list(range(5, 15))])[0, -1, :8].tolist()
    assert logits == pytest.approx(EXPECTED["logits"][name], abs=2e-4)


@pytest.mark.parametrize("settings", [EXPECTED["settings"], {}])
def test_an_unfinished_run_resumes_twice(dense, tmp_path, monkeypatch, capsys, settings):
    folder = shutil.copytree(RELEASED / "v2" / "unfinished", tmp_path / "run")
    with monkeypatch.context() as patch:
        tiny.stop_after(patch, 4)
        with pytest.raises(KeyboardInterrupt):
            sc.sparsify(dense, folder, checkpoint_every=1, **TEXT, **settings)
    assert "Resuming after step 3" in capsys.readouterr().err
    sparse = sc.sparsify(dense, folder, **TEXT, **settings)
    assert_as_released(sparse, "budget")
    assert sparse.context == 20
    assert sparse.card["base"]["weights_hash"] == weights_hash(dense.stored)


def test_an_unfinished_run_refuses_another_model(dense, tmp_path):
    folder = shutil.copytree(RELEASED / "v2" / "unfinished", tmp_path / "run")
    with pytest.raises(sc.InputError, match="trained on other weights"):
        sc.sparsify(with_noise(dense, 0.5, seed=0), folder, **TEXT)


def test_a_recipe_trains_what_it_did(dense, tmp_path):
    recipe = read_stages(str(RELEASED / "v2" / "recipe.json"))
    folder = train_stages(dense, recipe, tmp_path, None, **TEXT)
    assert_as_released(sc.load_model(folder, base=dense), "recipe")


def test_the_papers_gate_learns_what_it_did(dense, tmp_path):
    settings = EXPECTED["settings"] | {"gate": "paper", "truncate": True, "min_long_rows": 1}
    assert_as_released(sc.sparsify(dense, tmp_path, **TEXT, **settings), "paper")
