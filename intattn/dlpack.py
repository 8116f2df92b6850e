"""Reads bfloat16 through DLPack, which numpy refuses: the tensor is shown to numpy as uint16."""

import ctypes
from typing import Any

import numpy as np

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
_DTYPE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12  # in a DLTensor, after data, device and ndim

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _AsUnsigned:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **_: object) -> object:
        capsule = self._tensor.__dlpack__()  # a fresh description of the data, which is ours to edit
        code_and_bits = (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + _DTYPE_OFFSET)
        if tuple(code_and_bits) != (_BFLOAT, 16):
            raise BufferError("not bfloat16")
        code_and_bits[0] = _UNSIGNED
        return capsule


def import_bfloat16(tensor: object) -> np.ndarray | None:
    """The bits of a bfloat16 tensor on the CPU, or None for any other tensor."""
    try:
        return np.from_dlpack(_AsUnsigned(tensor))  # type: ignore[arg-type]
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
