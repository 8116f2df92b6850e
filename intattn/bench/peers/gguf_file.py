"""A llama checkpoint as a GGUF file. It has no real tokenizer: the benchmark feeds ids."""

from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.checkpoint.reader import Checkpoint
from ...runtime.checkpoint.weights import tensor_shapes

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
}
_BLOCK = 32


def _add_placeholder_tokens(writer: Any, vocab: int) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt2")
    writer.add_token_list(["<s>", "a", "b", "ab", *(f"t{token}" for token in range(4, vocab))])
    writer.add_token_types([3] + [1] * (vocab - 1))  # one control token, and normal ones
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def write(weights: str, checkpoint: Checkpoint, path: Path, *, with_tokens: bool = False) -> None:
    """`weights` is F16, Q8_0 or Q4_0. `with_tokens` is for a reader that insists on a tokenizer."""
    import gguf

    config, shapes = checkpoint.config, tensor_shapes(checkpoint.config)
    if config.family != "llama" or config.ropes[0].kind != "default" or any(role not in _NAMES for role, _ in shapes):
        raise ValueError("a GGUF file is written only for llama models with default RoPE and no biases")
    if any(shape[-1] % _BLOCK for shape in shapes.values()):
        raise ValueError(f"GGUF needs widths that are multiples of {_BLOCK}")
    writer = gguf.GGUFWriter(path, "llama")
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
    writer.add_rope_freq_base(config.ropes[0].theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    for (role, layer), shape in shapes.items():
        name = ("" if layer is None else f"blk.{layer}.") + f"{_NAMES[role]}.weight"
        tensor = checkpoint.tensor(role, layer).astype(np.float32)
        if role in ("q", "k"):  # its RoPE pairs neighbouring channels, not the two halves of a head
            tensor = tensor.reshape(-1, 2, config.head_dim // 2, shape[1]).swapaxes(1, 2).reshape(shape)
        if tensor.ndim == 2:
            is_head = role == ("embedding" if config.tied_head else "head")  # no usual Q4_0 file has it in 4 bits
            kind = gguf.GGMLQuantizationType["Q8_0" if is_head and weights == "Q4_0" else weights]
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
