"""Every write respects a file's mode, survives a kill, and leaves a live process's write alone."""

import csv
import os
import signal
import stat
from pathlib import Path

import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.support import sets
from sparse_circuits.support.atomic import staged, writable_folder, write_bytes
from sparse_circuits.support.tables import write_table

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


def write_one(path):
    write_bytes(path, b"new")


def write_two(path):
    with staged(path.parent) as scratch:
        (scratch / "another").write_text("new")
        (scratch / path.name).write_text("new")


@pytest.mark.parametrize("write", [write_one, write_two])
def test_a_read_only_file_is_refused(tmp_path, write):
    (path := tmp_path / "page.html").write_text("old")
    path.chmod(0o444)
    with pytest.raises(sc.InputError, match=r"page\.html is read-only\. Make it writable"):
        write(path)
    assert contents(tmp_path) == {"page.html": "old"}


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("write", [write_one, write_two])
def test_a_replaced_file_keeps_its_mode(tmp_path, write, mode):
    (path := tmp_path / "page.html").write_text("old")
    path.chmod(mode)
    write(path)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def kill_after(moves, folder, call):
    """Run `call` in a child process, which dies after that many moves into or out of `folder`."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return
    made, real = [], Path.replace

    def move(source, target):
        real(source, target)
        if folder in (source.parent, target.parent):
            made.append(target)
        if len(made) == moves:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        Path.replace = move
        call()
    finally:
        os._exit(0)


def write_set(folder, text):
    with sets.replacing(folder, "run") as scratch:
        for name in ("run.a", "run.b"):
            (scratch / name).write_text(text)


@needs_fork
@pytest.mark.parametrize("moves", range(1, 7))
def test_a_killed_set_is_taken_back_and_the_same_call_completes(tmp_path, moves):
    write_set(tmp_path, "old")
    before = contents(tmp_path)
    kill_after(moves, tmp_path, lambda: write_set(tmp_path, "new"))
    kill_after(1, tmp_path, lambda: writable_folder(tmp_path))  # the undoing is killed as well
    assert contents(writable_folder(tmp_path)) == before
    write_set(tmp_path, "new")
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert after["run.a"] == after["run.b"] == "new"


@needs_fork
def test_a_file_that_was_edited_after_a_kill_stays(tmp_path):
    kill_after(2, tmp_path, lambda: write_set(tmp_path, "new"))
    (tmp_path / "run.a").write_text("my notes")
    assert contents(writable_folder(tmp_path)) == {"run.a": "my notes"}


@needs_fork
def test_a_killed_export_is_completed_by_the_same_call(tmp_path):
    model, whole, out = tiny.load(gate="budget"), tmp_path / "whole", tmp_path / "out"
    model.save_pretrained(whole)

    def copy_export():  # torch is not safe in a forked process, so the child only moves files
        with staged(out) as scratch:
            for path in whole.iterdir():
                (scratch / path.name).write_bytes(path.read_bytes())

    kill_after(2, out, copy_export)
    assert len(list(out.glob("[!.]*"))) == 2
    model.save_pretrained(out)
    assert sorted(os.listdir(out)) == sorted(os.listdir(whole))


def test_a_live_write_is_left_alone_at_every_move(tmp_path, monkeypatch):
    (tmp_path / "page.html").write_text("old")
    real = Path.replace

    def move(source, target):
        writable_folder(tmp_path)
        real(source, target)
        writable_folder(tmp_path)

    monkeypatch.setattr(Path, "replace", move)
    write_two(tmp_path / "page.html")
    write_one(tmp_path / "third")
    assert contents(tmp_path) == {"page.html": "new", "another": "new", "third": "new"}


def test_line_ends_in_a_cell_stay_in_that_cell(tmp_path):
    tokens = ["\r", "\r\n", 'a"\r\n"b', "\n", "x\ry", "plain"]
    write_table(path := tmp_path / "a.csv", pd.DataFrame({"to\rken": tokens, "n": range(6)}))
    assert pd.read_csv(path).to_dict("list") == {"to\rken": tokens, "n": list(range(6))}
    with path.open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["to\rken", *tokens]
    assert path.read_bytes().endswith(b"\nplain,5\n")
