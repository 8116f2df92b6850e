"""The peers that run a language model: each one's weights, its conversion, and its class."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...runtime.sources.checkpoint import Checkpoint
from . import ctranslate_decoder, gguf_file, llama_decoder, openvino_decoder
from .decoder import PeerModel

# Relative errors of the logits past which a peer is computing something else; unrelated logits give more than 1.
_FINE = 0.2
_COARSE = 0.95  # for 4-bit weights and coarse activations: dropping a fast, inaccurate peer would flatter us


class Kind(NamedTuple):
    modules: tuple[str, ...]
    weights: str
    bits: int
    agreement: float
    file: str  # how its name in the cache ends
    convert: Callable[[Checkpoint, Path], None]
    model: Callable[[str, int, int, int], PeerModel]  # of the file, the vocabulary, the room in tokens and the threads


def _llama_q8(module: str) -> Kind:
    convert = partial(gguf_file.write, "Q8_0")
    return Kind((module, "gguf"), "Q8_0", 8, _FINE, "q8_0.gguf", convert, partial(llama_decoder.Llama, module))


def _llama_q4(weights: str) -> Kind:
    file, convert = f"{weights.lower()}.gguf", partial(llama_decoder.convert, weights)
    return _llama_q8(llama_decoder.UPSTREAM)._replace(
        weights=weights, bits=4, agreement=_COARSE, file=file, convert=convert
    )


def _openvino(weights: str, bits: int) -> Kind:
    file, convert = f"{weights.lower()}-openvino", partial(openvino_decoder.convert, weights)
    return Kind(("openvino_genai", "gguf"), weights, bits, _COARSE, file, convert, openvino_decoder.OpenVino)


KINDS = {
    "llama.cpp": _llama_q8(llama_decoder.UPSTREAM),
    "llama.cpp-q4_0": _llama_q4("Q4_0"),
    "llama.cpp-q4_k_m": _llama_q4("Q4_K_M"),
    "ik_llama.cpp": _llama_q8(llama_decoder.IK),
    "ctranslate2": Kind(
        ("ctranslate2", "transformers", "torch"),
        "int8",
        8,
        _COARSE,
        "int8-ctranslate2",
        ctranslate_decoder.convert,
        ctranslate_decoder.CTranslate,
    ),
    "openvino": _openvino("Q8_0", 8),
    "openvino-q4_0": _openvino("Q4_0", 4),
}
