"""OLMo 2: norms after each branch and none before, and one over all its queries and over all its keys."""

from ..family import ATTENTION_BIASES, DEFAULTS, OUTPUT_NORM_NAMES, Family

OLMO2 = Family(
    "olmo2",
    ("Olmo2ForCausalLM",),
    DEFAULTS | dict(vocab_size=50304, rms_norm_eps=1e-5, eos_token_id=50279),
    keys=ATTENTION_BIASES,
    fixed={"no_input_norms": True, "output_norms": True, "whole_qk_norm": True},
    names=OUTPUT_NORM_NAMES,
)
