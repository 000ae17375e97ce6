"""Files of tensors."""

from pathlib import Path

import pytest
import torch

from sparse_circuits.support.files import read_tensors, write_tensors


def test_a_file_that_was_read_is_no_longer_mapped(tmp_path):
    maps, file = Path("/proc/self/maps"), tmp_path / "checkpoint.safetensors"
    if not maps.exists():
        pytest.skip("needs Linux")
    write_tensors(file, {"x": torch.ones(1000)})
    tensors, _ = read_tensors(file)
    assert str(file) not in maps.read_text()
    assert tensors["x"].sum() == 1000
