"""Granite: a llama with multipliers on its embedding, its scores, its branches and its logits."""

from fractions import Fraction

from ..config import real
from ..family import ALL_BIASES, DEFAULTS, Family, Settings


def _score_divisor(settings: Settings) -> Settings:
    multiplier = Fraction(real(settings["attention_multiplier"], "attention_multiplier", 1e-4, 30))
    return {"score_divisor": float(1 / multiplier**2)}


GRANITE = Family(
    "granite",
    ("GraniteForCausalLM",),
    DEFAULTS | dict(embedding_multiplier=1, residual_multiplier=1, attention_multiplier=1, logits_scaling=1),
    keys=ALL_BIASES
    | {name: name for name in ("embedding_multiplier", "residual_multiplier", "score_divisor")}
    | {"logit_divisor": "logits_scaling"},
    derive=_score_divisor,
)
