"""What people meet on a Mac, an offline node, Windows, or in a container."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import huggingface_hub as hub
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits import cli, runtime
from sparse_circuits.files import read_tensors, write_tensors
from sparse_circuits.model import sources
from sparse_circuits.train import data, objective

GIB = 2**30


class WithoutFloat64(torch.Tensor):
    """Stands in for a tensor on MPS."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, cls) and result.as_subclass(torch.Tensor).dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        return result


def test_the_load_check_needs_no_float64_on_the_device():
    model = tiny.load(dtype="float32")
    assert model.agrees_with(lambda ids: model.logits(ids).as_subclass(WithoutFloat64))
    with pytest.raises(TypeError, match="MPS"):
        torch.ones(1).as_subclass(WithoutFloat64).double()


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """Puts a folder where `hf download` would, on a machine that is offline."""
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)

    def place(folder, name):
        home = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, home / "snapshots" / ("a" * 40))
        (home / "refs").mkdir()
        (home / "refs" / "main").write_text("a" * 40)
        return name

    return place


def test_a_sharded_model_loads_offline_and_a_name_brings_its_gate(tmp_path, downloaded):
    hf, ids = tiny.hf_model("olmo"), torch.arange(9)[None]
    hf.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    tiny.tokenizer().save_pretrained(tmp_path / "shards")
    model = sc.load_model(downloaded(tmp_path / "shards", "someone/sharded"))
    assert model.revision == "a" * 40
    torch.testing.assert_close(model.logits(ids), hf(ids).logits)

    theirs = sc.load_model(downloaded(tmp_path / "shards", "flodraye/sparse-olmo7b"))
    gated = sc.load_model("someone/sharded", gate="paper", gate_bias=0.0)
    assert (theirs.name, theirs.is_sparse) == ("Sparse OLMo-7B", True)
    assert torch.equal(theirs.logits(ids), gated.logits(ids))
    shared = downloaded(gated.save_pretrained(tmp_path / "export"), "someone/exported")
    assert torch.equal(sc.load_model(shared).logits(ids), gated.logits(ids))


def test_loading_leaves_the_hubs_bars_on(folders):
    hub.utils.enable_progress_bars()
    sc.load_model(folders[0])
    assert not hub.utils.are_progress_bars_disabled()


def test_a_dropped_download_is_refused(folders, monkeypatch):
    class DroppedError(Exception):
        """As the HTTP client's errors are: neither an OSError nor a ValueError."""

    def drop(*_):
        raise DroppedError("The peer closed the connection.")

    monkeypatch.setattr(sources, "_fetch", drop)
    with pytest.raises(sc.InputError, match="peer closed"):
        sc.load_model(folders[0])


def test_a_configuration_with_a_wrong_type_is_refused(tmp_path):
    config = Path(tiny.save("llama", tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_size": 32.0}))
    with pytest.raises(sc.InputError, match="hidden_size"):
        sc.load_model(tmp_path)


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
    monkeypatch.setattr(data, "has_fast_bf16", lambda device: True)
    monkeypatch.setattr(data, "free_bytes", lambda device: free)
    sparse = sc.sparsify(folders[0], tmp_path, 0.1, steps=1, batch=2, context=16)
    assert f"multiplied in {precision}" in capsys.readouterr().err
    assert sparse.card["stages"][0]["precision"] == [precision]


def test_a_file_that_was_read_is_no_longer_mapped(tmp_path):
    maps, file = Path("/proc/self/maps"), tmp_path / "checkpoint.safetensors"
    if not maps.exists():
        pytest.skip("needs Linux")
    write_tensors(file, {"x": torch.ones(1000)})
    tensors, _ = read_tensors(file)
    assert str(file) not in maps.read_text()
    assert tensors["x"].sum() == 1000
