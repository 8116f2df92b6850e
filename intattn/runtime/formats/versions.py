"""How the stored formats grow: readers take every version so far, and writers use the lowest that fits.

Version 1's field lists are frozen here. A field that comes later needs a default, and is stored only where it differs
from that default. So whatever does not use it keeps its bytes, its digest and its version.
"""

import json
from collections.abc import Collection
from dataclasses import fields
from typing import Any

MODEL_FILE_VERSIONS = (1, 2)
SAVED_STATE_VERSIONS = (1,)
RECEIPT_VERSIONS = (1, 2)

FIRST_CONFIG_FIELDS = (
    "family", "vocab", "hidden", "mlp", "layers", "heads", "kv_heads", "head_dim", "context", "norm_eps", "ropes",
    "layer_ropes", "layer_windows", "score_divisor", "activation", "tied_head", "qkv_bias", "out_bias", "mlp_bias",
    "qk_norm", "output_norms", "gain_offset", "scale_embedding", "score_softcap", "logit_softcap", "stop_tokens",
)  # fmt: skip
FIRST_ROPE_FIELDS = (
    "theta", "kind", "factor", "original_context", "slow_turns", "fast_turns", "truncate", "attention_factor",
    "mscale", "mscale_all_dim",
)  # fmt: skip
FIRST_ENCODER_FIELDS = (  # encoders start with version 2 of the model file
    "family", "vocab", "hidden", "mlp", "layers", "heads", "positions", "types", "norm_eps", "pad_token", "max_tokens",
    "lower_case", "prompts", "default_prompt", "pooling", "output", "dimensions",
)  # fmt: skip
FIRST_SETTINGS = (
    "max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop", "stop_tokens",
)  # fmt: skip


def canonical_json(value: Any) -> str:
    """Equal values give equal text, so the text can be hashed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def stored_fields(record: Any, first: Collection[str]) -> dict[str, Any]:
    """A dataclass's `first` fields, and every other that is not at its default. Tuples become lists, as in JSON."""
    stored = {}
    for field in fields(record):
        value = getattr(record, field.name)
        if field.name in first or value != field.default:
            stored[field.name] = _as_json(value)
    return stored


def _as_json(value: Any) -> Any:
    return list(map(_as_json, value)) if isinstance(value, tuple) else value


def later_fields(stored: dict[str, Any], first: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name not in first}


def check_version(subject: str, kind: str, found: int, known: tuple[int, ...]) -> None:
    if found not in known:
        remedy = ": a newer intattn wrote it, so upgrade" if found > max(known) else ""
        readable = " and ".join(map(str, known))
        raise ValueError(f"{subject} has {kind} version {found!r:.40}, but this intattn reads {readable}{remedy}")
