"""The integer tensors of a converted model or encoder: their names, dtypes and shapes follow from the config."""

import numpy as np

from ...backend import EXPONENT_LIMIT, packed_width, padded_width
from ..architectures.config import Config
from ..architectures.encoder_config import AnyConfig
from ..architectures.parts import Part, all_parts
from ..tables.limits import MAX_CODE, MAX_RATIO

Tensors = dict[str, np.ndarray]
Schema = dict[str, tuple[str, tuple[int, ...]]]  # by name: a dtype and a shape

DERIVED = "derived."  # starts the names of what an export adds, outside the model's digest
_RANGES = {
    "row_scales": (1, MAX_CODE),
    "exponent": (-EXPONENT_LIMIT, EXPONENT_LIMIT),
    "ratios": (0, MAX_RATIO),
    "wide_layers": (0, 1),
}


def schema(config: AnyConfig) -> Schema:
    """Every tensor's dtype and shape."""
    return {part.path + suffix: entry for part in all_parts(config) for suffix, entry in _schema_of(part).items()}


def _schema_of(part: Part) -> Schema:
    if part.kind in ("ratios", "flags"):
        return {"": ("int64" if part.kind == "ratios" else "int8", (part.rows,))}
    exponent: Schema = {".exponent": ("int32", (1,))}
    if part.kind not in ("matrix", "table"):
        return exponent | {".codes": ("int32", (part.rows * max(part.width, 1),))}
    shape = rows, _ = stored_shape(part)
    codes: Schema = {".codes": ("int8", shape)} if part.bits == 8 else {".indices": ("uint8", shape)}
    return exponent | codes | {".row_scales": ("int32", (rows,))}


def stored_shape(matrix: Part) -> tuple[int, int]:
    """Its rows, and the bytes of each."""
    return matrix.planes * matrix.rows, packed_width(padded_width(matrix.width, 64), matrix.bits)


def derived_schema(config: Config, token_bytes: int) -> Schema:
    """The further tensors of an exported file."""
    lengths = {
        "frequencies": ("int64", sum(config.rope_dims) // 2),
        "longest_context": ("int64", 1),
        "scales": ("int32", 4),
        "score_scales": ("int64", len(config.ropes)),
        "softcaps": ("int64", 2),
        "token_bytes": ("uint8", token_bytes),
        "token_ends": ("int32", 2 * config.vocab),
    }
    return {DERIVED + name: (dtype, (length,)) for name, (dtype, length) in lengths.items()}


def check_ranges(name: str, tensor: np.ndarray) -> None:
    """The kernels' bounds rest on these, and a file with a right checksum may still come from another writer."""
    if name.endswith(".indices") or name.startswith(DERIVED):  # every index names a code, and only C reads the others
        return
    if name.endswith(".codes"):
        limit = 127 if tensor.dtype == np.int8 else MAX_CODE
        low, high = -limit, limit
    else:
        low, high = _RANGES[name.rpartition(".")[2]]
    type_bounds_it = tensor.dtype == np.int8 and high == 127  # which spares the weights a second pass
    if tensor.min() < low or (not type_bounds_it and tensor.max() > high):
        raise ValueError(f"tensor {name} has values outside {low} to {high}")


def bounded(tensors: Tensors, name: str) -> Tensors:
    """What a reader would refuse is neither run nor written."""
    try:
        for item in tensors.items():
            check_ranges(*item)
    except ValueError as error:
        raise ValueError(f"model {name!r} is beyond the integer formats: {error}") from None
    return tensors
