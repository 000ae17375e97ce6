"""What was stored with a released version still opens.

`released/v1` was written by `4cbc556` and `released/v2` by `0ec2858`, on tiny random models.
Never write them again. The tests of training and of exports open the rest of `released/v2`.
"""

import json
import shutil
import subprocess

import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
import verify
from sparse_circuits.cli import main
from sparse_circuits.models import sources
from sparse_circuits.notebook.publish import read_record
from sparse_circuits.train.stages import read_stages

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


@pytest.mark.parametrize("init", [None, "gone", "better"])
def test_an_unfinished_run_resumes_without_its_start_or_its_settings(dense, tmp_path, init):
    sc.sparsify(dense, tmp_path / "better", steps=2, init=V1 / "adapter", **EXPECTED["settings"])
    folder = shutil.copytree(V1 / "unfinished", tmp_path / "run")
    for _ in ("unfinished", "finished"):
        sparse = sc.sparsify(dense, folder, init=init and tmp_path / init)
        assert some_logits(sparse) == pytest.approx(EXPECTED["finished_logits"], abs=2e-3)
    numbers = [stage.get("number", 1) for stage in sparse.card["stages"]]
    assert numbers == ([1, 2] if init == "better" else [2])  # the later card lists the first stage


def test_a_retired_model_is_refused_with_a_command_that_fetches_it(dense, tmp_path, monkeypatch):
    name = "sparse-gpt2-early"
    with pytest.raises(sc.InputError, match="no longer ships"):
        sc.sparsify(dense, tmp_path / "run", init=name)
    with pytest.raises(sc.InputError, match="no longer ships") as refusal:
        sc.load_model(name)
    if subprocess.run(["git", "cat-file", "-e", sources.RETIRED[name]], cwd=tiny.ROOT).returncode:
        pytest.skip("needs the repository's history")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_DIR", str(tiny.ROOT / ".git"))
    subprocess.run(str(refusal.value).split("`")[1], shell=True, check=True)
    early = sc.load_model(name, device="cpu")
    assert early.card["sha256"].startswith("1bb3cb5f5db51f677075bfb704cd39e7")
    assert (
        early.generate("When Mary and John went to the store, John gave a drink to", 1) == " Mary"
    )


def test_the_first_released_recipe_is_kept():
    released = read_stages(str(V1 / "recipe.json"))["stages"]
    assert read_stages("sparse-gpt2-early")["stages"] == released
    assert read_stages("sparse-gpt2")["stages"][: len(released)] == released


def test_a_circuit_opens(dense):
    circuit = sc.load_circuit(V1 / "circuit.json")
    found = sc.evaluate_circuit(dense, sc.load_task("ioi", dense, 3), circuit, force=True)
    assert len(circuit) == EXPECTED["circuit_edges"]
    assert found.faithfulness == pytest.approx(EXPECTED["faithfulness"], abs=1e-3)


def test_a_recipe_opens():
    assert [stage["steps"] for stage in read_stages(str(V1 / "recipe.json"))["stages"]] == [
        400,
        340,
        1280,
    ]


def test_a_figure_opens_and_its_sample_follows_from_its_models(monkeypatch, capsys):
    monkeypatch.chdir(V1)
    assert list(verify.failures(V1 / "figure", seed=0)) == []
    assert "skipped its counts, for an earlier definition" in capsys.readouterr().out


def test_a_traces_files_open_and_can_be_replaced(tmp_path):
    folder = shutil.copytree(V1.with_name("v2") / "trace", tmp_path / "trace")
    record, prompt = read_record(folder / "trace.json"), "When Mary and John went to the store"
    (stored,) = record["headline"]["traces"]
    model, edges = sc.load_model(V1 / "adapter", device="cpu"), pd.read_csv(folder / "trace.csv")
    found = sc.trace(model, prompt, edges=edges)
    assert found.probability == pytest.approx(stored["probability"], rel=1e-3)
    assert sorted(found.summary()["places"]) == sorted(stored["places"])

    assert main(["trace", str(V1 / "adapter"), "--prompt", prompt, "--out", str(folder)]) == 0
    assert read_record(folder / "trace.json")["definitions"]["trace"] == "mean messages"
