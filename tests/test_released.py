"""What was stored with a released version still opens, and copies of its notebooks still run.

`released/v1` was written by the first release, on a tiny random model. Never regenerate it.
"""

import json
import shutil

import pytest

import sparse_circuits as sc
import tiny
import verify
from sparse_circuits.models import sources
from sparse_circuits.models.adapters import read_card
from sparse_circuits.training.stages import read_stages

V1 = tiny.ROOT / "tests" / "released" / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


def some_logits(model):
    return model.logits([list(range(5, 25))])[0, -1, :8].tolist()


@pytest.fixture(scope="module")
def dense():
    return sc.load_model(V1 / "adapter" / "base", device="cpu")


def test_an_adapter_opens():
    sparse = sc.load_model(V1 / "adapter", device="cpu")
    assert some_logits(sparse) == pytest.approx(EXPECTED["adapter_logits"], abs=1e-4)


def test_an_unfinished_run_resumes_to_the_released_result(dense, tmp_path, capsys):
    folder = shutil.copytree(V1 / "unfinished", tmp_path / "run")
    sparse = sc.sparsify(dense, folder, steps=10, init=V1 / "adapter", **EXPECTED["settings"])
    assert "Resuming after step 5" in capsys.readouterr().err
    assert some_logits(sparse) == pytest.approx(EXPECTED["finished_logits"], abs=2e-3)


def test_an_unfinished_run_resumes_after_its_start_has_been_renamed(dense, tmp_path, monkeypatch):
    shipped, settings = tmp_path / "shipped", EXPECTED["settings"]
    shutil.copytree(V1 / "adapter", shipped / "tiny-early")
    better = sc.sparsify(dense, shipped / "tiny", steps=2, init=V1 / "adapter", **settings)
    shutil.copytree(shipped / "tiny", shipped / "other")
    monkeypatch.setattr(sources, "ADAPTERS", shipped)

    folder = shutil.copytree(V1 / "unfinished", tmp_path / "run")
    with pytest.raises(sc.InputError, match="different recipe: init was"):
        sc.sparsify(dense, folder, steps=10, init="other", **settings)
    for _ in ("unfinished", "finished"):
        sparse = sc.sparsify(dense, folder, steps=10, init="tiny", **settings)
        assert some_logits(sparse) == pytest.approx(EXPECTED["finished_logits"], abs=2e-3)

    for _ in ("new", "finished"):
        later = sc.sparsify(dense, tmp_path / "new", steps=1, init="tiny", **settings)
        assert later.card["stages"][:-1] == better.card["stages"]


def test_a_call_that_names_the_released_rank_still_runs(dense, tmp_path, monkeypatch, capsys):
    early = shutil.copytree(V1 / "adapter", tmp_path / "shipped" / "tiny-early")
    card, settings = read_card(early), EXPECTED["settings"] | {"steps": 1}
    better = tmp_path / "shipped" / "tiny"
    sc.sparsify(dense, better, init=early, **settings | {"rank": 2 * card["rank"]})
    settings["rank"] = card["rank"]
    with pytest.raises(sc.InputError, match="cannot lower"):  # a user's folder has no such twin
        sc.sparsify(dense, tmp_path / "run", init=better, **settings)
    monkeypatch.setattr(sources, "ADAPTERS", better.parent)
    later = sc.sparsify(dense, tmp_path / "run", init="tiny", **settings)
    assert later.card["stages"][:-1] == card["stages"]
    assert "begins from tiny-early" in capsys.readouterr().err


def test_the_released_gpt2_and_its_recipe_are_kept():
    card = read_card(sources.ADAPTERS / "sparse-gpt2-early")
    assert card["sha256"] == "1bb3cb5f5db51f677075bfb704cd39e73a88e3aadd3f36a5781a379c2aa02cd1"
    released = read_stages(str(V1 / "recipe.json"))["stages"]
    assert read_stages("sparse-gpt2-early")["stages"] == released
    assert read_stages("sparse-gpt2")["stages"][: len(released)] == released


def test_a_circuit_opens(dense):
    circuit = sc.load_circuit(V1 / "circuit.json")
    found = sc.evaluate_circuit(dense, sc.load_task("ioi", dense, 3), circuit)
    assert len(circuit) == EXPECTED["circuit_edges"]
    assert found.faithfulness == pytest.approx(EXPECTED["faithfulness"], abs=1e-3)


def test_a_recipe_opens():
    assert [stage["steps"] for stage in read_stages(str(V1 / "recipe.json"))["stages"]] == [
        400,
        340,
        1280,
    ]


def test_a_figure_still_follows_from_its_models(monkeypatch):
    monkeypatch.chdir(V1)
    assert list(verify.failures(V1 / "figure", seed=0)) == []


@pytest.mark.parametrize("notebook", sorted(V1.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_copy_of_a_notebook_runs(notebook, tmp_path):
    base = str(V1 / "adapter" / "base")
    small = {"dense": base, "models": [base], "sparse": str(V1 / "adapter"), "force": True}
    small |= {"n_prompts": 2, "steps": 2, "lengths": [16], "device": "cpu"}
    tiny.run_cells(notebook, small | {"out": str(tmp_path), "cache": str(tmp_path / "cache")})
    assert (tmp_path / f"{notebook.stem}.csv").exists()
