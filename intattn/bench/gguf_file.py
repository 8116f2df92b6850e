"""A llama checkpoint as the Q8_0 file that llama.cpp reads. It has no tokenizer: the benchmark feeds ids."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..runtime.checkpoint.reader import Checkpoint
from ..runtime.checkpoint.weights import tensor_shapes
from ..runtime.loading import cache_folder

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


def q8_file(checkpoint: Checkpoint) -> Path:
    """Written into the cache once."""
    config, shapes = checkpoint.config, tensor_shapes(checkpoint.config)
    if config.family != "llama" or config.ropes[0].kind != "default" or any(role not in _NAMES for role, _ in shapes):
        raise ValueError("a GGUF file is written only for llama models with default RoPE and no biases")
    if any(shape[-1] % _BLOCK for shape in shapes.values()):
        raise ValueError(f"Q8_0 needs widths that are multiples of {_BLOCK}")
    path = cache_folder() / f"bench-{checkpoint.fingerprint}-q8_0.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            _write(checkpoint, Path(folder, path.name))
            os.replace(Path(folder, path.name), path)
    return path


def _write(checkpoint: Checkpoint, path: Path) -> None:
    import gguf

    config, writer, q8 = checkpoint.config, gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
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
    for (role, layer), shape in tensor_shapes(config).items():
        name = ("" if layer is None else f"blk.{layer}.") + f"{_NAMES[role]}.weight"
        tensor = checkpoint.tensor(role, layer).astype(np.float32)
        if role in ("q", "k"):  # its RoPE pairs neighbouring channels, not the two halves of a head
            tensor = tensor.reshape(-1, 2, config.head_dim // 2, shape[1]).swapaxes(1, 2).reshape(shape)
        if tensor.ndim == 2:
            writer.add_tensor(name, gguf.quantize(tensor, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
