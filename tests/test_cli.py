"""The command line, apart from training and notebooks."""

import importlib.metadata
import json
import subprocess
import sys

import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits import cli
from sparse_circuits.cli import main
from sparse_circuits.train.memory import Size


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sparse_circuits", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "compare" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "numpy", "pandas"))


def test_check_prints_the_scores_and_stops_near_chance(folders, tmp_path, capsys):
    row = tiny.RECORDS[0]
    rows = [row, row | {"answer": row["wrong_answer"], "wrong_answer": row["answer"]}]
    (tmp_path / "task.json").write_text(json.dumps(rows))
    command = ["check", str(tmp_path / "task.json"), "--model", folders[0]]
    assert main(command) == 2
    shown = capsys.readouterr()
    assert shown.out.split()[:4] == ["pairs:", "2", "accuracy:", "0.500"]
    assert "cannot do task" in shown.err
    assert main([*command, "--force"]) == 0


def test_compare_gives_one_result_alone_and_under_torchrun(folders, tmp_path):
    command = [
        "compare",
        *folders,
        "--task",
        "ioi",
        "-n",
        "5",
        "--force",
        "--device",
        "cpu",
        "--out",
    ]
    assert main([*command, str(tmp_path / "one")]) == 0
    subprocess.run([*tiny.launcher(2), *command, str(tmp_path / "two")], check=True)
    one, two = (pd.read_csv(tmp_path / name / "explained_effect.csv") for name in ("one", "two"))
    pd.testing.assert_frame_equal(one, two, atol=1e-3)
    models = [sc.load_model(folder, device="cpu") for folder in folders]
    expected = sc.compare(*models, sc.load_task("ioi", models[0], 5), force=True).to_frame()
    assert one["mean"].tolist() == pytest.approx(expected["mean"].tolist(), abs=1e-4)


def test_an_unwritable_folder_is_refused_first(tmp_path, capsys):
    (tmp_path / "file").write_text("")
    assert main(["compare", "a", "b", "--task", "ioi", "--out", str(tmp_path / "file" / "x")]) == 2
    assert "Cannot write to the folder" in capsys.readouterr().err


def test_a_dry_run_needs_only_configurations(folders, tmp_path, capsys, monkeypatch):
    values = {"dense": folders[0], "sparse": folders[1]}
    flags = [part for key, value in values.items() for part in ("-p", key, str(value))]
    command = [
        "figures",
        "explained_effect",
        "--preset",
        "paper",
        "--out",
        str(tmp_path / "out"),
        *flags,
    ]
    assert main([*command, "--dry-run"]) == 0
    assert "52.3 GiB" in capsys.readouterr().out  # two models of 6.89e9 float32 weights, and 1 GiB
    assert not (tmp_path / "out").exists()

    monkeypatch.setattr("sparse_circuits.support.runtime.free_bytes", lambda device: 40 * 2**30)
    assert main([*command, "-p", "second_sparse", "allenai/OLMo-7B-hf"]) == 2
    assert "needs 52.3 GiB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "billions"), [("gpt2-xl", 1.558), ("pythia-6.9b", 6.857), ("olmo-7b", 6.888)]
)
def test_the_paper_models_have_their_published_sizes(name, billions):
    assert Size.of(name).parameters / 1e9 == pytest.approx(billions, abs=0.001)


def test_compare_names_its_heads_and_can_skip_the_loss(folders, tmp_path, capsys):
    command = ["compare", *folders, "--task", "ioi", "-n", "2", "--force", "--no-loss"]
    assert main([*command, "--out", str(tmp_path)]) == 0
    models = [sc.load_model(folder) for folder in folders]
    head = sc.compare(*models, sc.load_task("ioi", models[0], 2), force=True).dense.heads().iloc[0]
    assert f"keep each: {head['layer']:.0f}.{head['head']:.0f} (" in capsys.readouterr().out
    panel = json.loads((tmp_path / "explained_effect.json").read_text())["headline"]["panels"][
        "IOI"
    ]
    assert "loss" not in panel["price"]


def test_a_figure_needs_no_transformer_lens(folders, tmp_path, monkeypatch):
    version, find_spec = importlib.metadata.version, importlib.util.find_spec
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version(name.replace("-lens", "-absent"))
    )
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *_: find_spec(name.replace("_lens", "_absent"))
    )
    options = ["--task", "ioi", "-n", "2", "--force", "--no-loss", "--out", str(tmp_path)]
    assert cli.main(["compare", *folders, *options]) == 0
    packages = json.loads((tmp_path / "explained_effect.json").read_text())["packages"]
    assert "torch" in packages
    assert "transformer-lens" not in packages
    with pytest.raises(sc.InputError, match="Install the package"):
        tiny.load().to_transformer_lens()
