"""Training in each precision, and when memory or the disk runs out."""

import errno
import os
import re

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.cli import main
from sparse_circuits.models.adapter import Adapter
from sparse_circuits.support import runtime
from sparse_circuits.support.atomic import SCRATCH
from sparse_circuits.support.texts import read_texts
from sparse_circuits.train import objective
from sparse_circuits.train import precision as train_precision

SMALL = {"steps": 2, "batch": 2, "context": 32, "rank": 2}


def test_a_run_resumes_neither_in_another_dtype_nor_from_a_damaged_checkpoint(
    tmp_path, monkeypatch
):
    settings = SMALL | {"checkpoint_every": 1}
    with monkeypatch.context() as patch:
        patch.setattr("sparse_circuits.train.loop.rate_factor", lambda _, step: 1 / (1 - step))
        with pytest.raises(ZeroDivisionError):
            sc.sparsify(tiny.load(dtype="float32"), tmp_path, **settings)
    with pytest.raises(sc.InputError, match="dtype was 'float32' and is now 'bfloat16'"):
        sc.sparsify(tiny.load(dtype="bfloat16"), tmp_path, **settings)
    file = tmp_path / "checkpoint.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(sc.InputError, match=r"damaged.*delete it"):
        sc.sparsify(tiny.load(dtype="float32"), tmp_path, **settings)


def test_a_full_disk_is_one_line_and_a_resume_leaves_nothing_hidden(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(
            sc.InputError, match=f"^Cannot write to the folder {tmp_path} .No space"
        ):
            sc.sparsify(tiny.load(), tmp_path, **SMALL)
    (tmp_path / f"{SCRATCH}of-a-killed-run").mkdir()
    sc.sparsify(tiny.load(), tmp_path, **SMALL)
    assert {path.name for path in tmp_path.rglob(".*")} <= {".sparse-circuits.lock"}


GIB = 2**30


def test_a_second_model_or_a_run_that_cannot_fit_is_refused(folders, tmp_path, monkeypatch):
    dense = sc.load_model(folders[0], device="cpu")
    monkeypatch.setattr(runtime, "free_bytes", lambda device: 2**20)
    with pytest.raises(sc.InputError, match=r"training needs.*--accumulate"):
        sc.sparsify(dense, tmp_path, 0.1, steps=1)
    assert not any(tmp_path.iterdir())
    monkeypatch.setattr(runtime, "free_bytes", lambda device: 100)
    with pytest.raises(sc.InputError, match="A sparse model beside"):
        sc.load_model(folders[1], base=dense)


def test_training_that_runs_out_of_memory_says_how_to_resume(folders, tmp_path, monkeypatch):
    backward = objective.Objective.backward

    def full_unless_in_parts(self, batch, multiplier, step, parts, *rest):
        if step and parts == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return backward(self, batch, multiplier, step, parts, *rest)

    monkeypatch.setattr(objective.Objective, "backward", full_unless_in_parts)
    with pytest.raises(sc.InputError, match=r"ran out of memory\. Use --accumulate"):
        sc.sparsify(folders[0], tmp_path, 0.1, steps=2, batch=2, context=16, checkpoint_every=1)
    assert sc.sparsify(folders[0], tmp_path, accumulate=2).card["tokens_seen"] == 64


@pytest.mark.parametrize(("free", "precision"), [(0, "float32"), (GIB, "bfloat16")])
def test_the_precision_of_training_is_said(folders, tmp_path, monkeypatch, capsys, free, precision):
    monkeypatch.setattr(train_precision, "has_fast_bf16", lambda device: True)
    monkeypatch.setattr(train_precision, "free_bytes", lambda device: free)
    sparse = sc.sparsify(folders[0], tmp_path, 0.1, steps=1, batch=2, context=16)
    assert f"multiplied in {precision}" in capsys.readouterr().err
    assert sparse.card["stages"][0]["precision"] == [precision]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_works_in_mixed_precision(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("sparse_circuits.train.precision.has_fast_bf16", lambda device: True)
    dense = tiny.load("llama", dtype=dtype)
    sparse = sc.sparsify(dense, tmp_path, steps=3, batch=2, recompute=True)
    assert sparse.card["quality"]["loss"] == pytest.approx(
        sparse.card["quality"]["dense_loss"], abs=0.3
    )
    assert sc.attribute_edges(sparse, tiny.task(dense)).scores.any()


def test_bfloat16_weights_train_without_fast_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(train_precision, "has_fast_bf16", lambda device: False)
    for rank in (2, None):
        sparse = sc.sparsify(
            tiny.load(dtype="bfloat16"), tmp_path / str(rank), steps=2, batch=2, rank=rank
        )
        assert np.isfinite(sparse.card["quality"]["loss"])


def test_pythias_ungated_student_equals_its_exact_teacher(monkeypatch):
    monkeypatch.setattr(train_precision, "has_fast_bf16", lambda device: True)
    model = sc.load_model("pythia-70m", device="cpu")
    ids = torch.tensor([model.encode(list(read_texts(None))[1])[:64]])
    network = train_precision.working_copy(model)
    student = Adapter(network, "budget", 1e4, 2).attached(network)
    ours, theirs = (
        x.log_softmax(-1) for x in (student.unembed(student.hidden(ids)), model.logits(ids))
    )
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 5e-3


def test_the_olmo_recipe_fits_one_card_only_because_it_accumulates(capsys):
    def gibibytes(*flags):
        command = ["sparsify", "olmo-7b", "--out", "unused", "--recipe", "sparse-olmo-7b"]
        assert main([*command, "--dry-run", *flags]) == 0
        return float(re.search(r"needs about ([\d.]+) GiB", capsys.readouterr().out)[1])

    assert 26 < gibibytes() < 70 < gibibytes("--accumulate", "1")  # the weights alone take 26
    assert not os.path.exists("unused")
