"""A pretend CUDA device, for finding misplaced tensors on a machine that has no GPU.

Every tensor really lives on the CPU. Those that were put on "cuda" have a mark on their storage,
and report that device. As with CUDA, mixing devices raises, and so does `.numpy()`. This checks
placement only: no CUDA kernel runs, and no memory runs out.
"""

import contextlib
import types
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA, CPU, MEMORY = torch.device("cuda", 0), torch.device("cpu"), 2**33
# These may take tensors of both devices.
CROSSING = {"copy_", "to", "type_as", "new_tensor", "__set__", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def is_marked(tensor):
    return not tensor.is_meta and getattr(tensor.untyped_storage(), "is_pretend", False)


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_pretend = _is_cuda(device)


class PretendDevice(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = any(map(is_marked, tensors))
        if name == "__get__" and there:
            said = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in said:
                return said[attribute]
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if there:
            self._check(name, args, tensors)

        # Find where the result goes, and run the function on the CPU.
        asked = kwargs.get("device")
        if name == "to":
            named = [x for x in args[1:] if isinstance(x, str | torch.device)]
            asked = named[0] if named else asked
        if asked is not None:
            there = _is_cuda(asked)
        elif name in ("cpu", "tensor") and not (name == "tensor" and torch.is_tensor(args[0])):
            there = False
        elif name in ("to", "type_as"):
            there = is_marked(tensors[-1])
        elif name in CROSSING:
            there = is_marked(tensors[0])
        rng = kwargs.get("generator")
        if rng is not None and getattr(rng, "is_pretend", False) != there:
            raise RuntimeError(f"The generator of {name} is on another device than its result.")
        args, kwargs = tree_map(lambda x: CPU if _is_cuda(x) else x, (args, kwargs))
        result = function(*args, **kwargs)

        if name in ("to", "cpu", "type_as", "as_tensor") and tensors:
            is_shared = result.untyped_storage() is tensors[0].untyped_storage()
            result = result.clone() if is_shared and is_marked(result) != there else result
        for output in tree_leaves(result) if there else ():
            if isinstance(output, Tensor):
                output.untyped_storage().is_pretend = True
        return result

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot become an array. Use .cpu() first.")
        if name in INDEXING and is_marked(args[0]):  # its indices may be on the CPU
            tensors = [x for x in tree_leaves(args[2:]) if isinstance(x, Tensor)]
            tensors = [] if name == "__setitem__" and _is_plain(args[1]) else tensors
        if name == "__setitem__" and _is_plain(args[1]):  # that is a copy
            return
        if name not in CROSSING and any(x.ndim and not is_marked(x) for x in tensors):
            raise RuntimeError(f"{name} got tensors on both cuda:0 and cpu.")


def _is_plain(index):
    """Whether an index holds only numbers and slices."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, int | slice | types.EllipsisType | None) for part in parts)


@contextlib.contextmanager
def pretend_device():
    """Let "cuda" name the pretend device."""
    queries = {
        "mem_get_info": lambda device: (MEMORY, MEMORY),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "is_bf16_supported": lambda **_: True,
        "get_device_name": lambda device: "a pretend GPU",
        "get_device_properties": lambda device: types.SimpleNamespace(total_memory=MEMORY),
    }
    with (
        mock.patch.multiple(torch.cuda, **queries),
        mock.patch.object(torch, "Generator", Generator),
        PretendDevice(),
    ):
        yield
