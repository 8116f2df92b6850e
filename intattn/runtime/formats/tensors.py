"""The integer tensors of a converted model: their names, dtypes and shapes follow from the config."""

import numpy as np

from ...backend import EXPONENT_LIMIT, packed_width, padded_width
from ..config import Config
from .limits import MAX_CODE, MAX_RATIO
from .weight_formats import WEIGHT_FORMATS

Tensors = dict[str, np.ndarray]
Schema = dict[str, tuple[str, tuple[int, ...]]]  # by name: a dtype and a shape

DERIVED = "derived."  # starts the names of what an export adds, outside the model's digest
# The checkpoint's matrices that each of ours stacks.
MATRICES = {"qkv": ("q", "k", "v"), "out": ("out",), "gate_up": ("gate", "up"), "down": ("down",)}
_RANGES = {
    "row_scales": (1, MAX_CODE),
    "exponent": (-EXPONENT_LIMIT, EXPONENT_LIMIT),
    "ratios": (0, MAX_RATIO),
    "wide_layers": (0, 1),
}


def matrix_bits(config: Config, name: str) -> int:
    weights = WEIGHT_FORMATS[config.weights]
    return weights.layer_bits if name.startswith("layers.") else weights.table_bits


def codes_name(config: Config, name: str) -> str:
    """Of the tensor that holds a matrix's weights."""
    return f"{name}.codes" if matrix_bits(config, name) == 8 else f"{name}.indices"


def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
    """Rows, and the width rounded up to 64."""
    query_width = config.heads * config.head_dim
    per_layer = {
        "qkv": (query_width + 2 * config.kv_heads * config.head_dim, config.hidden),
        "out": (config.hidden, query_width),
        "gate_up": (2 * config.mlp, config.hidden),
        "down": (config.hidden, config.mlp),
    }
    shapes = dict.fromkeys(["embedding"] if config.tied_head else ["embedding", "head"], (config.vocab, config.hidden))
    shapes |= {f"layers.{i}.{name}": shape for i in range(config.layers) for name, shape in per_layer.items()}
    return {name: (rows, padded_width(width, 64)) for name, (rows, width) in shapes.items()}


def layer_norms(config: Config) -> dict[str, int]:
    widths = dict.fromkeys(("attention_norm", "mlp_norm"), config.hidden)
    if config.output_norms:
        widths |= dict.fromkeys(("attention_output_norm", "mlp_output_norm"), config.hidden)
    return widths | (dict.fromkeys(("q_norm", "k_norm"), config.head_dim) if config.qk_norm else {})


def biased_matrices(config: Config) -> list[str]:
    present = {"qkv": config.qkv_bias, "out": config.out_bias, "gate_up": config.mlp_bias, "down": config.mlp_bias}
    return [name for name, there in present.items() if there]


def schema(config: Config) -> Schema:
    """Every tensor's dtype and shape."""
    matrices = matrix_shapes(config)
    vectors = {"final_norm": config.hidden}
    tensors: Schema = {"wide_layers": ("int8", (config.layers,))}
    for layer in (f"layers.{i}" for i in range(config.layers)):
        vectors |= {f"{layer}.{name}": width for name, width in layer_norms(config).items()}
        vectors |= {f"{layer}.{name}_bias": matrices[f"{layer}.{name}"][0] for name in biased_matrices(config)}
        if config.qk_norm:
            tensors[f"{layer}.ratios"] = "int64", (config.head_dim,)
    for name, (rows, width) in matrices.items():
        bits = matrix_bits(config, name)
        tensors[codes_name(config, name)] = "int8" if bits == 8 else "uint8", (rows, packed_width(width, bits))
        tensors |= {f"{name}.row_scales": ("int32", (rows,)), f"{name}.exponent": ("int32", (1,))}
    return tensors | vector_schema(vectors)


def vector_schema(widths: dict[str, int]) -> Schema:
    tensors: Schema = {}
    for name, width in widths.items():
        tensors |= {f"{name}.codes": ("int32", (width,)), f"{name}.exponent": ("int32", (1,))}
    return tensors


def derived_schema(config: Config, token_bytes: int) -> Schema:
    """The further tensors of an exported file."""
    lengths = {
        "frequencies": ("int64", len(config.ropes) * config.head_dim // 2),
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
