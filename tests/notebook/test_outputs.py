"""What commands and notebooks write: a whole set of files, and never over a user's own."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import nbformat
import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.cli import main
from sparse_circuits.notebook.plan import declared

FIGURE = {f"explained_effect.{suffix}" for suffix in ("png", "pdf", "csv", "json")}
PAIR = ["--clean", " Mary went to", "--corrupt", " John went to", "--answer", "Mary"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder, (model, _) = tmp_path_factory.mktemp("planted"), tiny.planted()
    model._hf.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def result():
    model, task = tiny.planted()
    return sc.compare(model, model, task)


def compare(folders, *more):
    return main(["compare", *folders, "--task", "ioi", "-n", "2", "--force", "--no-loss", *more])


def test_training_deletes_nothing_that_it_did_not_write(tmp_path):
    own = [tmp_path / name for name in (".tmp_notes/a.txt", ".partial-draft/b.txt", ".lock")]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for _ in ("new", "finished"):
        sc.sparsify(tiny.load(), tmp_path, steps=1, batch=2, context=16)
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_each_command_gets_a_new_folder(planted, folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        assert main(["trace", planted, *PAIR]) == compare(folders) == 0
        said = capsys.readouterr().out
        for folder, table in (("trace", "trace.csv"), ("compare", "explained_effect.csv")):
            assert str(Path("runs", f"{folder}-{number}")) in said
            assert Path("runs", f"{folder}-{number}", table).exists()


def test_a_command_does_not_replace_its_own_input(folders, tmp_path, capsys):
    pd.DataFrame(tiny.RECORDS).to_csv(task := tmp_path / "explained_effect.csv")
    before = contents(tmp_path)
    assert compare(folders, "--task", str(task), "--out", str(tmp_path)) == 2
    assert "would be replaced" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_an_edited_table_is_not_replaced(result, tmp_path):
    study = sc.Study("mine", {"out": str(tmp_path)})
    study.publish(sc.plot(result), result)
    (tmp_path / "mine.csv").write_text("my notes")
    with pytest.raises(sc.InputError, match=r"mine\.csv would be replaced"):
        study.publish(sc.plot(result), result)


def test_a_new_figure_replaces_the_whole_of_an_earlier_one(folders, result, tmp_path):
    study = sc.Study("explained_effect", {"out": str(tmp_path)})
    for suffix in ("same.txt", "edited.txt"):
        study.path(suffix).write_text("ours")
    for _ in range(2):
        study.publish(sc.plot(result), result)
    assert len(contents(tmp_path)) == len(list(tmp_path.iterdir())) == 7
    (tmp_path / "explained_effect.edited.txt").write_text("edited")
    (tmp_path / "explained_effect.notes").write_text("mine")
    assert compare(folders, "--out", str(tmp_path)) == 0
    assert set(contents(tmp_path)) == FIGURE | {"explained_effect.notes"}
    kept = contents(tmp_path / "explained_effect-earlier-1")
    assert kept == {"explained_effect.edited.txt": b"edited"}


def test_a_released_figure_is_replaced_whole_too(folders, tmp_path):
    out = shutil.copytree(tiny.ROOT / "tests" / "released" / "v1" / "figure", tmp_path / "out")
    assert compare(folders, "--out", str(out)) == 0
    assert set(contents(out)) == FIGURE


@pytest.mark.parametrize("failing", [0, 3, 7, 9])
def test_a_publish_that_fails_halfway_leaves_the_earlier_set(
    result, tmp_path, monkeypatch, failing
):
    study = sc.Study("mine", {"out": str(tmp_path)})
    study.publish(sc.plot(result), [result])
    before, moves, real = contents(tmp_path), [], Path.replace

    def move(source, target):
        if tmp_path in (source.parent, target.parent):
            moves.append(target)
            if len(moves) == failing + 1:
                raise PermissionError(13, "It is open in another program")
        return real(source, target)

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(sc.InputError, match="another program"):
        study.publish(sc.plot([result] * 2), [result] * 2)
    assert contents(tmp_path) == before


def test_a_console_that_lacks_a_letter_still_gets_its_files(planted, tmp_path):
    pair = [part.replace("went", "é→") for part in PAIR]
    command = [*tiny.launcher(1), "trace", planted, *pair, "--out", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert len(pd.read_csv(tmp_path / "trace.csv")) == 2


def notebook(path, *parameter_cells, body=""):
    cells = [nbformat.v4.new_code_cell(source) for source in (*parameter_cells, body)]
    for cell in cells[:-1]:
        cell.metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return str(path)


def test_every_parameter_that_a_user_sets_is_used(tmp_path, capsys):
    first, second = 'out = "runs"\nlayer: int = 0', 'level = 0.9\ntext: str = "x = 1"  # or y = 2'
    body = "import sys\nprint('USED', layer, level, text, file=sys.stderr)"
    command = ["figures", notebook(tmp_path / "own.ipynb", first, second, body=body)]
    command += ["--out", str(tmp_path / "o{v1}"), "-p", "layer", "-1", "-p", "level", "0.5"]
    assert main([*command, "-p", "text", "z = 3"]) == 0
    assert "USED -1 0.5 z = 3" in capsys.readouterr().err
    assert set(contents(tmp_path / "o{v1}")) == {"own.ipynb", "own.html"}


def test_parameters_are_read_without_being_run(tmp_path, capsys):
    path = notebook(tmp_path / "own.ipynb", "n: int = 1 // 0\npair = (1, 2)\nnames = ['a']")
    assert [each.kind for each in declared(Path(path)).values()] == [int, None, list[str]]
    assert main(["figures", path, "-p", "pair", "3,4"]) == 2
    assert "Annotate it" in capsys.readouterr().err


def test_a_users_notebook_is_not_replaced_by_an_executed_copy(tmp_path, capsys):
    notebook(tmp_path / "explained_effect.ipynb", "n = 1")
    (tmp_path / "copy").mkdir()
    path = notebook(tmp_path / "copy" / "explained_effect.ipynb", "n = 2")
    assert main(["figures", path, "--out", str(tmp_path)]) == 2
    assert "would replace" in capsys.readouterr().err


@pytest.mark.parametrize("annotations", [{}, {"__annotations__": {"n": int}}])
def test_a_study_uses_parameters_that_have_no_annotation(result, tmp_path, annotations):
    variables = {"out": str(tmp_path), "threshold": 0.4, "n": -1, "In": ["a cell"]} | annotations
    study, (model, task) = sc.Study("mine", variables), tiny.planted()
    variables["a_later_result"] = 3
    assert study.compare(model, model, task).counts == [1, 1]
    study.publish(sc.plot(result), result)
    recorded = json.loads((tmp_path / "mine.json").read_text())["parameters"]
    assert recorded == {"out": str(tmp_path), "threshold": 0.4, "n": -1}


def test_one_prompt_can_be_paired_like_many():
    model, task = tiny.planted()
    trace = sc.trace(model, task[0])
    assert trace.paired(trace) == [[trace, trace]]
    assert trace.against(replace(trace, edges=trace.edges[:1]))["ratio"] == 2


def test_two_task_files_of_one_name_get_their_own_titles(tmp_path):
    files = [tmp_path / folder / "task.json" for folder in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_text(json.dumps(tiny.RECORDS))
    tasks = sc.Study("mine", {"out": str(tmp_path), "__annotations__": {"out": str}}).tasks(
        files, tiny.load(), 2
    )
    assert [task.title for task in tasks] == ["task", "task (2)"]
