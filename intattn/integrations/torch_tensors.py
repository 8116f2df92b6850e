"""Between torch's tensors and numpy's arrays, with no copy."""

import numpy as np
import torch

from ..backend import Array
from ..floats import bfloat16, name_of

_READ_AS = {
    torch.float32: np.dtype(np.float32).str,
    torch.float64: np.dtype(np.float64).str,
    torch.float16: np.dtype(np.float16).str,
    torch.bfloat16: np.dtype(np.uint16).str,
    torch.bool: np.dtype(bool).str,
}
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)  # the second counts as a write


class _Memory:
    """What numpy reads an array from. It keeps the tensor alive."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: torch.Tensor, typestr: str) -> None:
        size = tensor.itemsize
        self.tensor = tensor
        self.__array_interface__ = {
            "data": (_address(tensor), True),
            "shape": tensor.shape,
            "strides": None if tensor.is_contiguous() else tuple([stride * size for stride in tensor.stride()]),
            "typestr": typestr,
            "version": 3,
        }


def to_numpy(tensor: torch.Tensor, name: str) -> Array:
    """A read-only view of a CPU tensor. `Tensor.numpy` would refuse bfloat16, and forbid resizing it ever after."""
    dtype = tensor.dtype
    typestr = _READ_AS.get(dtype)
    if typestr is None:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, not {dtype}")
    if tensor.numel():
        array = np.asarray(_Memory(tensor.resolve_neg() if tensor.is_neg() else tensor, typestr))
    else:
        array = np.empty(tensor.shape, typestr)
    return array.view(bfloat16()) if dtype is torch.bfloat16 else array


def to_torch(x: Array) -> torch.Tensor:
    if name_of(x.dtype) == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def needs_operator(*tensors: torch.Tensor | None) -> bool:
    """Whether torch has to see the call, to trace or transform it. Otherwise its dispatcher would only cost time."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or (recording and tensor.requires_grad)):
            return True
    return False
