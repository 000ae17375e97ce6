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
from matplotlib.figure import Figure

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


def publish_mine(out, text="ours"):
    """Publish a small figure with two further files."""
    study = sc.Study("mine", {"out": str(out)})
    for suffix in ("prompts.csv", "dense.json"):
        study.path(suffix).write_text(text)
    study.publish(Figure(figsize=(1, 1)), pd.DataFrame({"text": [text]}), text=text)


def annotate(path):
    if path.name == "mine.json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"note": "mine"}))
    else:
        path.write_bytes(path.read_bytes() + b"my notes")


@pytest.mark.parametrize("suffix", ["png", "pdf", "csv", "json", "prompts.csv", "dense.json"])
def test_an_edited_file_is_refused_before_the_work_and_after_it(tmp_path, suffix):
    publish_mine(tmp_path)
    started = sc.Study("mine", {"out": str(tmp_path)})
    annotate(tmp_path / f"mine.{suffix}")
    before, message = contents(tmp_path), f"mine.{suffix} would be replaced"
    with pytest.raises(sc.InputError, match=message):
        sc.Study("mine", {"out": str(tmp_path)})
    with pytest.raises(sc.InputError, match=message) as refusal:
        started.publish(Figure(), pd.DataFrame({"a": [1]}))
    assert contents(tmp_path) == before

    for name in str(refusal.value).split("move away ")[1].rstrip(".").split(", "):
        (tmp_path / name).unlink()
    started.publish(Figure(), pd.DataFrame({"a": [1]}))  # the way out works


def test_an_unlisted_file_is_not_replaced_by_a_further_one(tmp_path):
    sc.Study("mine", {"out": str(tmp_path)}).publish(Figure(), pd.DataFrame({"a": [1]}))
    (tmp_path / "mine.dense.json").write_text("my own")
    with pytest.raises(sc.InputError, match=r"mine\.dense\.json would be replaced"):
        publish_mine(tmp_path)
    assert (tmp_path / "mine.dense.json").read_text() == "my own"


def test_an_unedited_set_is_replaced_with_its_modes_unless_it_is_read_only(tmp_path):
    publish_mine(tmp_path, "é 日本 \r")
    (tmp_path / "mine.csv").chmod(0o600)
    publish_mine(tmp_path, "later")
    assert len(list(tmp_path.iterdir())) == 6
    assert (tmp_path / "mine.dense.json").read_text() == "later"
    assert (tmp_path / "mine.csv").stat().st_mode & 0o777 == 0o600
    (tmp_path / "mine.pdf").chmod(0o444)
    with pytest.raises(sc.InputError, match="read-only"):
        sc.Study("mine", {"out": str(tmp_path)})


def test_a_record_with_no_checksum_of_its_own_is_kept(tmp_path):
    publish_mine(tmp_path)
    record = json.loads((tmp_path / "mine.json").read_text())
    del record["sha256"]
    (tmp_path / "mine.json").write_text(text := json.dumps(record | {"note": "mine"}))
    publish_mine(tmp_path, "later")
    assert contents(tmp_path / "mine-earlier-1") == {"mine.json": text.encode()}
    assert (tmp_path / "mine.dense.json").read_text() == "later"


def test_trace_does_not_replace_a_picture_beside_its_record(planted, tmp_path, capsys):
    command = ["trace", planted, *PAIR, "--out", str(tmp_path)]
    assert main(command) == 0
    (tmp_path / "trace.png").write_text("my own")
    before = contents(tmp_path)
    assert main(command) == 2
    assert "trace.png would be replaced" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_new_figure_replaces_the_whole_of_an_earlier_one(folders, result, tmp_path):
    study = sc.Study("explained_effect", {"out": str(tmp_path)})
    for suffix in ("a.txt", "b.txt"):
        study.path(suffix).write_text("ours")
    for _ in range(2):
        study.publish(sc.plot(result), result)
    assert len(contents(tmp_path)) == len(list(tmp_path.iterdir())) == 7
    (tmp_path / "explained_effect.notes").write_text("mine")
    assert compare(folders, "--out", str(tmp_path)) == 0
    assert set(contents(tmp_path)) == FIGURE | {"explained_effect.notes"}


def test_a_released_figure_is_replaced_whole_too(folders, tmp_path):
    out = shutil.copytree(tiny.ROOT / "tests" / "released" / "v1" / "figure", tmp_path / "out")
    (out / "explained_effect.png").write_text("perhaps edited")
    unknown = contents(out)
    del unknown["explained_effect.csv"]  # the only file that version 1 has a checksum of
    assert compare(folders, "--out", str(out)) == 0
    assert set(contents(out)) == FIGURE
    assert contents(out / "explained_effect-earlier-1") == unknown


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
    assert set(contents(tmp_path / "o{v1}")) == {"own.ipynb", "own.html", "own.executed.json"}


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
    assert "explained_effect.ipynb would be replaced" in capsys.readouterr().err


def test_an_executed_copy_is_replaced_until_it_is_edited(tmp_path, capsys):
    out = tmp_path / "out"
    body = "open(out + '/own.json', 'a').write('run ')"  # the notebook's own use of that name
    own = notebook(tmp_path / "own.ipynb", "out = ''", body=body)
    for _ in range(2):
        assert main(["figures", own, "--out", str(out)]) == 0
    annotate(out / "own.ipynb")
    before = contents(out)
    first = notebook(tmp_path / "first.ipynb", "out = ''")
    assert main(["figures", first, own, "--out", str(out)]) == 2
    assert "own.ipynb would be replaced" in capsys.readouterr().err
    assert contents(out) == before
    assert before["own.json"] == b"run run "


def test_each_failed_copy_is_kept(tmp_path):
    own = notebook(tmp_path / "own.ipynb", "out = ''", body="1 / 0")
    (earlier := tmp_path / "out" / "own-failed-1").mkdir(parents=True)
    (earlier / "own.ipynb").write_text("my debugging")
    assert main(["figures", own, "--out", str(tmp_path / "out")]) == 1
    assert contents(earlier) == {"own.ipynb": b"my debugging"}
    assert "ZeroDivisionError" in (tmp_path / "out" / "own-failed-2" / "own.ipynb").read_text()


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
