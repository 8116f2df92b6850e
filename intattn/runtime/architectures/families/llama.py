"""Llama, and all that keeps its shape, such as SmolLM2."""

from ..family import ALL_BIASES, DEFAULTS, Family

LLAMA = Family("llama", ("LlamaForCausalLM",), DEFAULTS, keys=ALL_BIASES, predates_even8=True)
