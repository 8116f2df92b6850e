"""A checkpoint as a GGUF file. It has no real tokenizer: the benchmark feeds ids."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.architectures.config import Config
from ...runtime.architectures.parts import tensor_shapes
from ...runtime.sources.checkpoint import Checkpoint

_NAMES = {
    "embedding": "token_embd",
    "head": "output",
    "final_norm": "output_norm",
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "out": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "router": "ffn_gate_inp",
    **{f"experts.0.{role}": f"ffn_{role}_exps" for role in ("gate", "up", "down")},  # each stacks all the experts
}
_ARCHITECTURES = ("llama", "smollm3", "granite", "granitemoe")  # it has the same names for them
_BLOCK = 32


def _add_placeholder_tokens(writer: Any, vocab: int) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt2")
    writer.add_token_list(["<s>", "a", "b", "ab", *(f"t{token}" for token in range(4, vocab))])
    writer.add_token_types([3] + [1] * (vocab - 1))  # one control token, and normal ones
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def _is_writable(config: Config) -> bool:
    """It takes every fourth layer of a SmolLM3, and no other, to be without RoPE."""
    kinds = ["none" if config.family == "smollm3" and layer % 4 == 3 else "default" for layer in range(config.layers)]
    return config.family in _ARCHITECTURES and kinds == [config.ropes[rope].kind for rope in config.layer_ropes]


def write(weights: str, checkpoint: Checkpoint, path: Path, *, with_tokens: bool = False) -> None:
    """`weights` is F16, Q8_0 or Q4_0. `with_tokens` is for a reader that insists on a tokenizer."""
    import gguf

    config, shapes = checkpoint.config, tensor_shapes(checkpoint.config)
    shapes = {key: shape for key, shape in shapes.items() if not re.match(r"experts\.[1-9]", key[0])}
    if not _is_writable(config) or any(role not in _NAMES for role, _ in shapes):
        raise ValueError(
            f"a GGUF file is written only for {', '.join(_ARCHITECTURES)}, with default RoPE and no biases"
        )
    if any(shape[-1] % _BLOCK for shape in shapes.values()):
        raise ValueError(f"GGUF needs widths that are multiples of {_BLOCK}")
    writer = gguf.GGUFWriter(path, config.family)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{weights}"])
    if with_tokens:
        _add_placeholder_tokens(writer, config.vocab)
    else:
        writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.mlp)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.ropes[config.layer_ropes[0]].theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.family.startswith("granite"):
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_attention_scale(config.score_divisor**-0.5)
        writer.add_logit_scale(config.logit_divisor)
    if config.experts:
        writer.add_expert_count(config.experts)
        writer.add_expert_used_count(config.active_experts)
    for (role, layer), shape in shapes.items():
        name = ("" if layer is None else f"blk.{layer}.") + f"{_NAMES[role]}.weight"
        tensor = checkpoint.tensor(role, layer).astype(np.float32)
        if role.startswith("experts."):
            roles = (role.replace("0", str(expert)) for expert in range(config.experts))
            tensor = np.stack([checkpoint.tensor(own, layer) for own in roles], dtype=np.float32)
        if role in ("q", "k"):  # its RoPE pairs neighbouring channels, not the two halves of a head
            tensor = tensor.reshape(-1, 2, config.head_dim // 2, shape[1]).swapaxes(1, 2).reshape(shape)
        if tensor.ndim > 1 and role != "router":
            is_head = role == ("embedding" if config.tied_head else "head")  # no usual Q4_0 file has it in 4 bits
            kind = gguf.GGMLQuantizationType["Q8_0" if is_head and weights == "Q4_0" else weights]
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
