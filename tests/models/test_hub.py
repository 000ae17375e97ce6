"""Models from the hub: offline, in shards, and when a download fails."""

import shutil

import huggingface_hub as hub
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.models import sources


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
