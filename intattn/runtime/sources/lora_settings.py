"""adapter_config.json as PEFT reads it. A setting is honoured, known to change no result, or refused by name."""

import re
from fractions import Fraction
from typing import Any

from ...fixed import square_root

MAX_RANK = 4096
_MAX_ALPHA = 1e9

_HONOURED = {
    "peft_type", "task_type", "init_lora_weights", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "ensure_weight_tying",
}  # fmt: skip
# Notes, settings for training, and details of features that another key turns on.
_INERT = {
    "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config",
    "lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config",
    "lora_ga_config",
    "fan_in_fan_out",  # PEFT sets it by each module's own type
}  # fmt: skip
# The others subtract the first factors from the base weights, which the adapter then needs but does not carry.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
MERGE_FIRST = "merge it with PEFT's merge_and_unload, and load the saved model"


class LoraSettings:
    """Modules go by their names in transformers, such as model.layers.0.self_attn.q_proj."""

    def __init__(self, settings: dict[str, Any]) -> None:
        _refuse_unsupported(settings)
        self._settings = settings
        self._rank, self._alpha = _rank(settings.get("r", 8)), _alpha(settings.get("lora_alpha", 8))
        self._ranks = [(key, _rank(value)) for key, value in self._patterns("rank_pattern")]
        self._alphas = [(key, _alpha(value)) for key, value in self._patterns("alpha_pattern")]
        self._copied, self._layers = self._list("modules_to_save", str), self._list("layers_to_transform", int)
        self._targeted, self._excluded = self._selector("target_modules"), self._selector("exclude_modules")
        self.ties_head = bool(settings.get("ensure_weight_tying"))

    def rank(self, module: str) -> int:
        return next((rank for key, rank in self._ranks if key.match(module)), self._rank)

    def scale(self, module: str) -> Fraction:
        alpha = next((alpha for key, alpha in self._alphas if key.match(module)), self._alpha)
        rank = Fraction(self.rank(module))
        return alpha / (square_root(rank) if self._settings.get("use_rslora") else rank)

    def copies(self, module: str) -> bool:
        """Whether the adapter trained a copy of its own, which a tied module does not share."""
        return any(f".{name}." in f".{module}." for name in self._copied)

    def targets(self, module: str, layer: int | None) -> bool:
        """Whether PEFT would give the module factors."""
        targets = self._settings.get("target_modules")
        if self._excluded.fullmatch(module) or self.copies(module):
            return False
        if targets is None or str(targets).lower() == "all-linear":  # PEFT chooses among the layers' matrices
            return layer is not None
        if not self._targeted.fullmatch(module):
            return False
        return isinstance(targets, str) or module in targets or not self._layers or layer in self._layers

    def _selector(self, key: str) -> re.Pattern[str]:
        """A string is a regular expression for the whole name; a list holds its possible endings."""
        value = self._settings.get(key)
        if isinstance(value, str):
            return _compiled(key, value)
        return re.compile("|".join(rf"(.*\.)?{re.escape(ending)}" for ending in self._list(key, str)))

    def _list(self, key: str, kind: type) -> list[Any]:
        value = self._settings.get(key)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(item) is kind for item in items):
            raise ValueError(f"{key} must be a list of {kind.__name__}, not {value!r:.60}")
        return items

    def _patterns(self, key: str) -> list[tuple[re.Pattern[str], Any]]:
        """Each matches a name's end, from a dot or from the start. The first that matches decides."""
        patterns = self._settings.get(key) or {}
        if not isinstance(patterns, dict):
            raise ValueError(f"{key} must be a JSON object, not {patterns!r:.60}")
        return [(_compiled(key, rf"(.*\.)?({pattern})$"), value) for pattern, value in patterns.items()]


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise ValueError(f"unsupported peft_type {settings.get('peft_type')!r:.40}; supported: LORA")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise ValueError(f"unsupported task_type {settings['task_type']!r:.40}; supported: CAUSAL_LM")
    init = settings.get("init_lora_weights", True)
    if str(init).lower() not in _PLAIN_INITS:
        raise ValueError(f"unsupported init_lora_weights {init!r:.40}, which changes the base weights: {MERGE_FIRST}")
    for key, value in settings.items():
        if value and key not in _HONOURED | _INERT:
            raise ValueError(f"unsupported setting {key!r:.60} = {value!r:.60}: {MERGE_FIRST}")


def _compiled(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        raise ValueError(f"{key} holds an invalid regular expression, {pattern!r:.60}") from None


def _rank(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= MAX_RANK:
        raise ValueError(f"r and each rank_pattern must be an integer from 1 to {MAX_RANK}, not {value!r:.40}")
    return value


def _alpha(value: Any) -> Fraction:
    if type(value) not in (int, float) or not (value == 0 or 1 / _MAX_ALPHA <= abs(value) <= _MAX_ALPHA):
        raise ValueError(f"lora_alpha and each alpha_pattern must be 0 or of size 1e-9 to 1e9, not {value!r:.40}")
    return Fraction(value)
