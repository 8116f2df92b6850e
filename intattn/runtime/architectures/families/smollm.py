"""SmolLM3: a llama in which every few layers go without RoPE."""

from ....checks import integer
from ...tables.limits import MAX_CONTEXT
from ..family import ALL_BIASES, DEFAULTS, Family, Settings, has_window


def _turns(settings: Settings, layer: int) -> bool:
    listed = settings["no_rope_layers"]
    if listed is None:
        return (layer + 1) % integer(settings["no_rope_layer_interval"], "no_rope_layer_interval", 1, MAX_CONTEXT) > 0
    if not isinstance(listed, list) or layer >= len(listed):
        raise ValueError("no_rope_layers must have an entry for each layer")
    return bool(listed[layer])  # despite the name, 1 is a layer that has RoPE


SMOLLM3 = Family(
    "smollm3",
    ("SmolLM3ForCausalLM",),
    DEFAULTS
    | dict(vocab_size=128256, hidden_size=2048, num_hidden_layers=36, num_attention_heads=16, num_key_value_heads=4)
    | dict(max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True, eos_token_id=128001)
    | dict(use_sliding_window=False, sliding_window=None, no_rope_layers=None, no_rope_layer_interval=4),
    keys=ALL_BIASES,
    slides=lambda settings, layer: has_window(settings, layer) and not _turns(settings, layer),
    window_switch="use_sliding_window",
    turns=_turns,
)
