"""Which version of a stored format brought each field. native/tools/make_formats.py writes this out for C and the page.

Readers take every version so far, and writers use the lowest that fits. A field that comes later is stored only where
it matters, so whatever does not use it keeps its bytes, its digest and its version. Released rows never change.
"""

import json
from typing import Any

from .fields import Field, Fields, NewerError
from .setting_table import SETTING_RULES
from .weight_formats import EVEN_WEIGHTS, PLAIN_WEIGHTS, WEIGHT_FORMATS

MODEL_FILE_VERSIONS = (1, 2, 3)
SAVED_STATE_VERSIONS = (1, 2)
RECEIPT_VERSIONS = (1, 2, 3)

# How a model computes with its weights, each with the version of model files and of receipts that brought it.
PLAIN_PRECISION = "int8"  # which fitting runs at
FAST_PRECISION = "fast"
MODEL_PRECISIONS = {PLAIN_PRECISION: 1, FAST_PRECISION: 3}


def _first(kind: str, *names: str) -> Fields:
    return dict.fromkeys(names, Field(kind))


def _later(kind: str, since: int, absent: Any, *names: str) -> Fields:
    return dict.fromkeys(names, Field(kind, since, absent))


def _choice(**versions: int) -> Field:
    return Field("text", choices=versions)


_ADAPTER = Field("object", 2, fields={"name": Field("text"), "revision": Field("text or null")})
_PRECISION = Field("text", 3, PLAIN_PRECISION, choices=MODEL_PRECISIONS)

# ---- Model files ----

ROPE_FIELDS = {
    "kind": _choice(default=1, linear=1, llama3=1, yarn=1, longrope=3, proportional=3, none=3),
    "original_context": Field("integer"),
    "truncate": Field("flag"),
    **_first("real", "theta", "factor", "slow_turns", "fast_turns", "attention_factor", "mscale", "mscale_all_dim"),
    "factors": Field("reals", 3, ()),
    **_later("integer", 3, 0, "pairs", "long_context"),
}
CONFIG_FIELDS = {
    "family": Field("text"),
    "activation": _choice(silu=1, gelu_tanh=1),
    "ropes": Field("objects", fields=ROPE_FIELDS),
    **_first("integer", "vocab", "hidden", "mlp", "layers", "heads", "kv_heads", "head_dim", "context"),
    **_first("integers", "layer_ropes", "layer_windows", "stop_tokens"),
    **_first("real", "norm_eps", "score_divisor", "score_softcap", "logit_softcap"),
    **_first("flag", "tied_head", "qkv_bias", "out_bias", "mlp_bias", "qk_norm", "output_norms"),
    **_first("flag", "gain_offset", "scale_embedding"),
    "weights": Field("text", 2, PLAIN_WEIGHTS, choices={name: w.file_version for name, w in WEIGHT_FORMATS.items()}),
    **_later("flag", 3, False, "layer_norm", "no_input_norms", "whole_qk_norm", "plain_mlp", "learned_positions"),
    **_later("real", 3, 1.0, "embedding_multiplier", "residual_multiplier", "logit_divisor"),
    **_later("integer", 3, 0, "experts", "active_experts", "expert_mlp"),
    **_later("integers", 3, (), "dense_layers", "layer_needs"),
    **_later("flag", 3, False, "softmax_of_all", "even_embedding", "fine_embedding"),
    "layer_mixers": Field("integers", 3, ()),
    **_later("integer", 3, 0, "conv_taps", "delta_key_heads", "delta_key_dim", "delta_heads", "delta_dim"),
    **_later("integer", 3, 0, "full_head_dim", "full_kv_heads", "shared_layers", "shared_mlp", "own_embedding"),
    **_later("flag", 3, False, "conv_bias", "gated_attention", "shared_expert"),
    **_later("flag", 3, False, "value_norm", "keys_as_values", "layer_gains"),
}
# A decoder's layers as an encoder's body. No language model's file has the further fields, so C never meets them.
DECODER_BODY_FIELDS = CONFIG_FIELDS | _later("flag", 3, False, "two_sided", "embedding_norm", "unbiased_norms")
DENSE_FIELDS = {
    "outputs": Field("integer"),
    "activation": _choice(none=3, tanh=3, relu=3, gelu=3, silu=3),
    **_first("flag", "has_bias", "has_norm"),
}
ENCODER_FIELDS = {
    # So every encoder's file has version 2 or later.
    "pooling": _choice(mean=2, mean_after_prompt=2, first=2, last=3, max=3, max_after_prompt=3),
    "output": _choice(vector=2, unit_vector=2, logit=2, sigmoid=2, softmax=3, sigmoids=3),
    "norm_eps": Field("real"),
    "lower_case": Field("flag"),
    "prompts": Field("object"),
    **_first("text", "family", "default_prompt"),
    **_first("integer", "vocab", "hidden", "mlp", "layers", "heads", "positions", "types"),
    **_first("integer", "pad_token", "max_tokens", "dimensions"),
    "weights": Field("text", 3, PLAIN_WEIGHTS, choices={PLAIN_WEIGHTS: 2, EVEN_WEIGHTS: 3}),
    **_later("flag", 3, False, "offset_biases", "gated_mlp", "unbiased_products", "no_types", "fine_layers"),
    "rope": Field("object", 3, fields=ROPE_FIELDS),
    "decoder": Field("object", 3, fields=DECODER_BODY_FIELDS),
    "dense": Field("objects", 3, (), fields=DENSE_FIELDS),
    "labels": Field("texts", 3, ()),
}
AMENDMENT_FIELDS = {
    "pipeline": Field("object", 2),
    "added_tokens": Field("objects", 2),
    "special_tokens": Field("object", 2),
    "tool_template": Field("text", 2),
    "chat_template": Field("text", 3),
}
MODEL_FILE_FIELDS = {
    **_first("integer", "format", "arithmetic"),
    **_first("text", "checksum", "digest", "name"),
    "revision": Field("text or null"),
    "config": Field("object", fields=CONFIG_FIELDS),
    "adapter": _ADAPTER,
    "export": Field("text", 2),
    "text_amendments": Field("object", 2, fields=AMENDMENT_FIELDS),
    "precision": _PRECISION,
}
ENCODER_FILE_FIELDS = MODEL_FILE_FIELDS | {"config": Field("object", fields=ENCODER_FIELDS)}

# ---- Receipts, in the order in which they are written ----

SETTING_FIELDS = {name: Field(rule.kind, rule.since, rule.default) for name, rule in SETTING_RULES.items()}
RECEIPT_MODEL_FIELDS = {
    "name": Field("text"),
    "revision": Field("text or null"),
    "digest": Field("text"),
    "adapter": _ADAPTER,
    "weights": Field("text", 2, PLAIN_WEIGHTS, choices={name: w.receipt_version for name, w in WEIGHT_FORMATS.items()}),
    "precision": _PRECISION,
}
MASK_FIELDS = {
    "library": Field("text"),
    "bits": Field("text"),
    "order": Field("integers"),
    "tightened": Field("flag", 3, False),
}
RECEIPT_FIELDS = {
    "format": Field("text"),
    **_first("integer", "version", "arithmetic"),
    "model": Field("object", fields=RECEIPT_MODEL_FIELDS),
    "settings": Field("object", fields=SETTING_FIELDS),
    **_first("integers", "prompt", "tokens"),
    **_first("text", "text", "finish_reason"),
    "chain": Field("texts"),
    "context": Field("integer", 2),
    "reading": Field("object", 2, fields=_first("flag", "continues", "amended")),
    "masks": Field("object", 2, fields=MASK_FIELDS),
}


def canonical_json(value: Any) -> str:
    """Equal values give equal text, so the text can be hashed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def check_version(subject: str, kind: str, found: int, known: tuple[int, ...]) -> None:
    if found not in known:
        listed = " and ".join(map(str, known)) if len(known) < 3 else f"{known[0]} to {known[-1]}"
        finding = f"{kind} version {found!r:.40}, but this intattn reads {listed}"
        raise NewerError.about(subject, finding) if found > max(known) else ValueError(f"{subject} has {finding}")
