"""From config.json to the RoPE of one kind of layer."""

import math
from fractions import Fraction
from typing import Any

from ...checks import integer
from ..tables.limits import MAX_CONTEXT
from .config import Rope, real
from .family import Family, Settings

FULL, SLIDING = "full_attention", "sliding_attention"
NO_ROPE = Rope(1e4, "none")

_ORIGINAL = "original_max_position_embeddings"
# By kind: the keys that it needs, for the fields that take them as they are.
_KEYS = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {"factor": "factor", "slow_turns": "low_freq_factor", "fast_turns": "high_freq_factor"},
    "yarn": {},
    "longrope": {"factors": "short_factor", "long_factors": "long_factor"},
}


def choose(what: str, name: Any, choices: dict[str, Any]) -> Any:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"unsupported {what} {name!r:.60}; supported: {', '.join(choices)}")
    return choices[name]


def read_rope(family: Family, settings: Settings, layer_kind: str, context: int | None) -> Rope:
    """`context` is what the model is to be loaded with, which decides between LongRoPE's two sets of factors."""
    given = _parameters(family, settings, layer_kind)
    kind: Any = given.get("rope_type", given.get("type", "default"))
    kind = family.rope_aliases.get(str(kind), kind)
    keys = choose("rope_type", kind, _KEYS | ({"proportional": {}} if family.has_proportional_rope else {}))
    if missing := [key for key in keys.values() if key not in given]:
        raise ValueError(f"rope_type {kind!r} needs {missing[0]}")
    values = {name: given[key] for name, key in keys.items()} | {"pairs": _turning_pairs(family, kind, given, settings)}
    if kind == "proportional":
        values["factor"] = given.get("factor", 1)
    if kind in ("llama3", "yarn", "longrope"):
        values["original_context"] = settings.get(_ORIGINAL) or given.get(
            _ORIGINAL, settings["max_position_embeddings"]
        )
    if kind in ("yarn", "longrope"):
        values["factor"] = given["factor"] if "factor" in given else _stretch(settings, values["original_context"])
        if given.get("attention_factor") == 0:
            raise ValueError("RoPE attention_factor must be positive, not 0")
        values["attention_factor"] = given.get("attention_factor", 0)
    if kind == "yarn":
        values |= _yarn(family, given)
    try:
        return Rope(
            given["rope_theta"], kind, **(_one_set(values, settings, context) if kind == "longrope" else values)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"RoPE {error}") from None


def _section(settings: Settings, key: str) -> Settings:
    """An object's non-null entries; null and absent mean the same in RoPE settings, but a null `truncate` is false."""
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} must be a JSON object, not {section!r:.40}")
    given = {name: value for name, value in section.items() if value is not None}
    return {"truncate": False} | given if "truncate" in section else given


def _parameters(family: Family, settings: Settings, kind: str) -> Settings:
    """From the old spelling (`rope_scaling`), the new one or a mix."""
    old, new = _section(settings, "rope_scaling"), _section(settings, "rope_parameters")
    by_kind = bool(new.keys() & {FULL, SLIDING})
    if family.sliding_theta_key is None:
        if by_kind or old.keys() & {FULL, SLIDING}:
            raise ValueError(f"unsupported setting: rope_parameters by layer type in {family.model_type}")
        return {"rope_theta": settings["rope_theta"]} | (old or new)
    if new and not by_kind:
        raise ValueError(f"rope_parameters must be keyed by layer type in {family.model_type}")
    if kind == SLIDING:
        return {"rope_theta": settings[family.sliding_theta_key]} | _section(new, kind)
    return {"rope_theta": settings["rope_theta"]} | _section(new, kind) | old


def _turning_pairs(family: Family, kind: str, given: Settings, settings: Settings) -> int:
    """0 if all turn."""
    share = given.get("partial_rotary_factor", settings.get("partial_rotary_factor"))
    if share in (None, 1):
        return 0
    if family.has_partial_rope or kind == "proportional":
        # transformers rounds the product to a double before it cuts it off.
        channels = math.floor(float(Fraction(real(share, "partial_rotary_factor", 0, 1)) * settings["head_dim"]))
        if channels and channels % 2 == 0:
            return channels // 2
    raise ValueError(f"unsupported setting partial_rotary_factor = {share!r:.40}")


def _stretch(settings: Settings, original_context: Any) -> float:
    """The factor where none is given. Python rounds a quotient of integers correctly on every machine."""
    context = integer(settings["max_position_embeddings"], "max_position_embeddings", 1, MAX_CONTEXT)
    return context / integer(original_context, _ORIGINAL, 1, context)


def _yarn(family: Family, given: Settings) -> Settings:
    values = {"slow_turns": given.get("beta_slow") or 1, "fast_turns": given.get("beta_fast") or 32}
    values["truncate"] = given.get("truncate", True)
    if values["truncate"] is False and family.sliding_theta_key:
        raise ValueError("unsupported setting truncate, which transformers does not apply by layer type")
    if "attention_factor" not in given and given.get("mscale") and given.get("mscale_all_dim"):
        values |= {key: given[key] for key in ("mscale", "mscale_all_dim")}
    return values


def _one_set(values: Settings, settings: Settings, context: int | None) -> Settings:
    """transformers changes factors as a text grows, which would change the bits of its start."""
    longest = integer(settings["max_position_embeddings"], "max_position_embeddings", 1, MAX_CONTEXT)
    original, long_factors = integer(values["original_context"], _ORIGINAL, 2, longest), values.pop("long_factors")
    if original < min(context or 0, longest):
        return values | {"factors": tuple(long_factors)}
    return values | {"factors": tuple(values["factors"]), "long_context": longest if longest > original else 0}
