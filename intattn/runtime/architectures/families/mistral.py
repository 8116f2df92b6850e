"""Mistral: a sliding window. transformers saves one that lists its `layer_types` as a Ministral."""

from ..family import DEFAULTS, Family, has_window

_DEFAULTS = DEFAULTS | dict(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072)

MISTRAL = Family("mistral", ("MistralForCausalLM",), _DEFAULTS, slides=has_window, predates_even8=True)
MINISTRAL = Family("ministral", ("MinistralForCausalLM", "MistralForCausalLM"), _DEFAULTS, slides=has_window)
