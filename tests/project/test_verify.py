"""The committed numbers agree with each other, and an altered one is caught."""

import json
import shutil

import pandas as pd
import pytest

import sparse_circuits as sc
import tables
import tiny
import verify

FIGURES = tiny.ROOT / "figures"


def test_the_committed_figures_and_tables_agree():
    assert list(verify.failures(FIGURES, seed=None)) == []
    assert tables.outdated() == {}


@pytest.mark.parametrize(
    ("file", "column", "check"),
    [
        ("explained_effect.csv", "mean", "Greater Than"),
        ("explained_effect.csv", "high", "curve"),
        ("explained_effect.prompts.csv", "7", "Greater Than"),
        ("head_statistics.csv", "output_space", "output_space"),
        ("robustness.csv", "low", "rows"),
        ("circuits.csv", "high", "as it was written"),
    ],
)
def test_an_altered_cell_is_caught(tmp_path, file, column, check):
    shutil.copytree(FIGURES, tmp_path, dirs_exist_ok=True)
    table = pd.read_csv(tmp_path / file)
    table.loc[5, column] += 0.2
    table.to_csv(tmp_path / file, index=False)
    failure = next(verify.failures(tmp_path, seed=None))
    assert failure.startswith(file.split(".")[0])
    assert check in failure


@pytest.mark.parametrize("name", ["explained_effect", "cumulative_mass", "circuits"])
def test_an_altered_ratio_is_caught(tmp_path, name):
    shutil.copytree(FIGURES, tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / f"{name}.json").read_text())
    next(iter(record["headline"]["panels"].values()))["ratio"] += 0.1
    (tmp_path / f"{name}.json").write_text(json.dumps(record))
    assert "ratio: stored" in next(verify.failures(tmp_path, seed=None))


def test_an_altered_table_is_caught(tmp_path, monkeypatch):
    for name in ("figures", "data", "benchmarks"):
        (tmp_path / name).symlink_to(tiny.ROOT / name)
    text = (tiny.ROOT / "README.md").read_text()
    (tmp_path / "README.md").write_text(text.replace("| 2.2x |", "| 2.3x |"))
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    assert tables.outdated() == {tmp_path / "README.md": text}


def test_an_altered_skill_is_caught(folders, tmp_path):
    folder = shutil.copytree(folders[1], tmp_path / "adapter")
    dense, sparse = (sc.load_model(name, device="cpu") for name in folders)
    table = sc.skills(sparse, dense, ["agreement"])

    def failures(**changes):
        table.assign(**changes).to_csv(folder / "skills.csv", index=False)
        return "".join(verify.skill_failures(tmp_path, seed=0))

    assert failures() == ""
    assert failures(kept=table["kept"] + 0.1).startswith("adapter: shares kept: stored")
    assert failures(accuracy=table["accuracy"] + 0.1).startswith("adapter: agreement: stored")
