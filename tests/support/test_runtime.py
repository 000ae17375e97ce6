"""Devices and memory limits."""

import pytest
import torch

import sparse_circuits as sc
from sparse_circuits.support import runtime
from sparse_circuits.support.runtime import pick_device


@pytest.mark.parametrize(
    ("listed", "files"),
    [
        (  # a container
            "0::/",
            {"memory.max": 5000, "memory.current": 3000, "memory.stat": "inactive_file 1000"},
        ),
        (  # a Slurm step, whose job has the limit
            "0::/job/step",
            {"job/step/memory.max": "max", "job/memory.max": 5000, "job/memory.current": 3000}
            | {"job/memory.stat": "anon 2000\nactive_file 400\ninactive_file 600"},
        ),
        (  # a container under version 1, which shows its own group as the root
            "5:cpu:/other\n4:memory:/docker/0a",
            {"memory/memory.limit_in_bytes": 5000, "memory/memory.usage_in_bytes": 3000}
            | {"memory/memory.stat": "inactive_file 7\ntotal_inactive_file 1000"},
        ),
    ],
)
def test_a_memory_limit_counts(folders, tmp_path, monkeypatch, listed, files):
    for name, content in (files | {"listed": listed}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(runtime, "CGROUPS", tmp_path)
    monkeypatch.setattr(runtime, "OWN_CGROUPS", tmp_path / "listed")
    assert runtime.free_bytes(torch.device("cpu")) == 3000
    with pytest.raises(sc.InputError, match="is free on cpu"):
        sc.load_model(folders[0], device="cpu")


@pytest.mark.parametrize(
    ("asked", "given"), [("cuda", "cuda:1"), ("auto", "cuda:1"), ("cpu", "cpu")]
)
def test_each_process_takes_its_own_gpu_and_only_if_asked(monkeypatch, asked, given):
    selected = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: selected.append(str(device)))
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    assert str(pick_device(asked)) == given
    assert selected == [given] * (asked != "cpu")


def test_a_gpu_that_torch_has_no_kernels_for_is_refused_with_the_way_out(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)  # which needs no kernel
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(sc.InputError, match=r"no kernel image.*CUDA 12\.6"):
        pick_device("cuda")
