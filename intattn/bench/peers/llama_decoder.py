"""llama.cpp and ik_llama.cpp through their C APIs. They export the same symbols, so each runs in its own process."""

import ctypes
import time
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...backend import Array
from ...runtime.sources.checkpoint import Checkpoint
from ..harness.session import CHUNK, Session
from . import gguf_file
from .decoder import PeerModel

UPSTREAM, IK = "llama_cpp", "ik_llama_cpp"  # their modules
_F16, _Q8_0 = 1, 8  # ggml's type numbers


class Setting(NamedTuple):
    flash_attention: bool
    cache_type: int


# Without flash attention, neither can keep values in Q8_0.
SETTINGS = {
    "flash, f16": Setting(True, _F16),
    "no flash, f16": Setting(False, _F16),
    "flash, q8_0": Setting(True, _Q8_0),
}


def convert(weights: str, checkpoint: Checkpoint, path: Path) -> None:
    """By llama.cpp's own quantiser, which chooses each tensor's type."""
    api = import_module(UPSTREAM)
    gguf_file.write("F16", checkpoint, source := path.with_name("f16.gguf"))
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{weights}")
    if status := api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise ValueError(f"llama_model_quantize returned {status}")
    source.unlink()


class _Context(Session):
    def __init__(self, api: Any, context: Any, vocab: int) -> None:
        super().__init__(vocab)
        self._api, self._context = api, context
        self._batch = api.llama_batch_init(CHUNK, 0, 1)

    def _decode(self, ids: list[int], rows: int) -> Array:
        """The logits of the last `rows` tokens."""
        batch, first = self._batch, len(ids) - rows
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, self.length + i, i >= first
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if status := self._api.llama_decode(self._context, batch):
            raise ValueError(f"llama_decode returned {status}")
        addresses = (self._api.llama_get_logits_ith(self._context, i) for i in range(first, len(ids)))
        return np.array([np.frombuffer(ctypes.string_at(row, 4 * self.vocab), np.float32) for row in addresses])

    def _feed(self, ids: list[int]) -> Array:
        return self._decode(ids, 1)[0]

    def logits(self, ids: list[int]) -> Array:
        self.seek(0)
        parts = []
        for start in range(0, len(ids), CHUNK):
            chunk = ids[start : start + CHUNK]
            parts.append(self._decode(chunk, len(chunk)))
            self.length += len(chunk)
        return np.concatenate(parts)

    def _rewind(self, length: int) -> None:
        if hasattr(self._api, "llama_get_memory"):
            self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)
        else:  # ik's binding does not declare this one
            self._api._lib.llama_kv_cache_seq_rm(ctypes.c_void_p(self._context), 0, length, -1)


class Llama(PeerModel):
    """One model, with a context for each setting."""

    def __init__(self, module: str, path: str, vocab: int, tokens: int, threads: int) -> None:
        self._is_ik = module == IK
        self._api = import_module(module + ("._ctypes_api" if self._is_ik else ""))
        self._vocab, self._tokens, self._threads = vocab, tokens, threads
        self._sessions: dict[str, _Context] = {}
        self._api.llama_backend_init()
        params = self._api.llama_model_default_params()
        params.n_gpu_layers = 0
        if self._is_ik:
            params.repack_tensors, params.use_mmap = True, False  # its interleaved layout, which upstream picks itself
        self._model = self._api.llama_model_load_from_file(path.encode(), params)
        if not self._model:
            raise ValueError(f"it cannot load {path}")

    def settings(self) -> list[str]:
        return list(SETTINGS)

    def open(self, setting: str, ids: list[int]) -> Array:
        """All but one of `ids` are prefilled, and one is decoded."""
        params, (flash_attention, cache_type) = self._api.llama_context_default_params(), SETTINGS[setting]
        params.n_ctx, params.n_batch, params.n_ubatch = -(-self._tokens // CHUNK) * CHUNK, CHUNK, CHUNK
        params.n_threads = params.n_threads_batch = self._threads
        params.type_k = params.type_v = cache_type
        setattr(params, "flash_attn" if self._is_ik else "flash_attn_type", flash_attention)
        context = self._api.llama_init_from_model(self._model, params)
        if not context:
            raise ValueError("it refuses this setting")
        session = self._sessions[setting] = _Context(self._api, context, self._vocab)
        session.feed(ids)  # and rewound, so that the check covers rewinding too
        session.seek(len(ids) - 1)
        return session.feed(ids[-1:])

    def logits(self, setting: str, ids: list[int]) -> Array:
        return self._sessions[setting].logits(ids)

    def seek(self, setting: str, depth: int) -> None:
        self._sessions[setting].seek(depth)

    def advance(self, setting: str, tokens: int, chunk: int) -> float:
        start = time.perf_counter()
        self._sessions[setting].advance(tokens, chunk)
        return time.perf_counter() - start
