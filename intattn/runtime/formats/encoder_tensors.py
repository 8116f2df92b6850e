"""The integer tensors of a converted encoder: their names, dtypes and shapes follow from the config."""

from ...backend import padded_width
from ..encoder_config import EncoderConfig
from .tensors import Schema, vector_schema

# The checkpoint's matrices that each of ours stacks.
LAYER_MATRICES = {"qkv": ("q", "k", "v"), "out": ("out",), "up": ("up",), "down": ("down",)}
LAYER_NORMS = ("attention_norm", "mlp_norm")


def product_shapes(config: EncoderConfig) -> dict[str, tuple[int, int]]:
    """The rows and the width of every matrix but the words', in a pass's order."""
    hidden, mlp = config.hidden, config.mlp
    per_layer = {"qkv": (3 * hidden, hidden), "out": (hidden, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}
    shapes = {f"layers.{i}.{name}": shape for i in range(config.layers) for name, shape in per_layer.items()}
    return shapes | ({"pooler": (hidden, hidden), "scorer": (1, hidden)} if config.ranks else {})


def encoder_schema(config: EncoderConfig) -> Schema:
    products = product_shapes(config)
    norms = ["embedding_norm", *(f"layers.{i}.{name}" for i in range(config.layers) for name in LAYER_NORMS)]
    vectors = {"positions": config.positions * config.hidden, "types": config.types * config.hidden}
    vectors |= {name + part: config.hidden for name in norms for part in ("", "_bias")}
    vectors |= {f"{name}_bias": rows for name, (rows, _) in products.items()}
    tensors = vector_schema(vectors)
    for name, (rows, width) in (products | {"words": (config.vocab, config.hidden)}).items():
        tensors[f"{name}.codes"] = "int8", (rows, padded_width(width, 64))
        tensors |= {f"{name}.row_scales": ("int32", (rows,)), f"{name}.exponent": ("int32", (1,))}
    return tensors
