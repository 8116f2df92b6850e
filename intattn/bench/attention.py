"""`bench attention`: one causal prefill or one decoded query, in float32, beside the float libraries."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..attend import attention
from ..backend import Array
from ..cache import KVCache
from ..runtime.accuracy.float_model import FloatModel
from ..runtime.checkpoint.reader import Checkpoint
from ..runtime.config import Config
from ..runtime.text.tokenizer import Tokenizer
from .attention_peers import courteous, entrants
from .divergence import python_manual
from .problem import Operands, Problem, random_operands
from .report import OURS, Report
from .timing import Contestant
from .torch_attention import BFLOAT16

_TITLE = "Attention, one call. A peer's ratio is its time over ours; our row has that of the fastest float32 peer"


def captured_operands(checkpoint: Checkpoint, tokens: int) -> Operands:
    """The middle layer's, as the float model reads Python's own manual."""
    ids = Tokenizer(checkpoint.text_assets).encode(python_manual()[: 8 * tokens])
    found: list[Array] = []

    def observe(layer: int, *operands: Array) -> None:
        if layer == checkpoint.config.layers // 2:
            found.extend(np.ascontiguousarray(x[None], np.float32) for x in operands)
            raise StopIteration  # the later layers are not needed

    with suppress(StopIteration):
        FloatModel(checkpoint).hidden(np.resize(ids, tokens), on_attention=observe)
    return found[0], found[1], found[2]


def _ours(report: Report, operands: Operands, *, threads: int | None = None, **options: Any) -> Callable[[], Array]:
    """One query goes through a cache, as in decoding."""
    q, k, v = operands
    options |= {"tier": report.tier, "threads": threads or report.threads}
    if q.shape[2] > 1:
        return partial(attention, q, k, v, is_causal=True, **options)
    cache = KVCache(k.shape[1], k.shape[3], **options)
    cache.append(k[0], v[0])
    return partial(cache.attend, q[0])


def _beside_peers(report: Report, label: str, operands: Operands, peers: Sequence[str]) -> None:
    ours, is_prefill = _ours(report, operands), operands[0].shape[2] > 1
    case = {"shape": label, "case": "prefill" if is_prefill else "decode", "keys": operands[1].shape[2]}
    name = " ".join(map(str, case.values()))
    others = entrants(report, name, Problem(*operands, causal=is_prefill), ours(), peers)
    timings = report.race(name, [courteous(OURS, ours, report.tier), *others])
    report.standings(report.table("attention", _TITLE), case, timings, unranked=[BFLOAT16])


def beside_itself(report: Report, label: str, config: Config, tokens: int, keys: int) -> None:
    """What a padding mask and wide precision cost, and what threads gain on one KV head."""
    prefill = random_operands(config.heads, config.kv_heads, config.head_dim, tokens, tokens)
    # Few keys are hidden, so that skipping them cannot pay for the mask.
    shown = np.arange(tokens) >= min(7, tokens - 1)
    masks = {"no mask": None, "padding mask": shown, "float padding mask": np.where(shown, 0, -1e9).astype(np.float32)}
    masked = [Contestant(name, _ours(report, prefill, attn_mask=mask)) for name, mask in masks.items()]
    report.compare(f"{label} prefill {tokens}", masked)
    decode = random_operands(config.heads, config.kv_heads, config.head_dim, 1, keys)
    for case, operands in ((f"prefill {tokens}", prefill), (f"decode {keys}", decode)):
        precisions = [Contestant(name, _ours(report, operands, precision=name)) for name in ("int8", "wide")]
        report.compare(f"{label} {case}", precisions)
    if report.threads > 1:
        single = random_operands(config.heads, 1, config.head_dim, 1, keys)
        counts = {"1 thread": 1, f"{report.threads} threads": report.threads}
        threaded = [Contestant(name, _ours(report, single, threads=count)) for name, count in counts.items()]
        report.compare(f"{label} decode {keys}, one KV head", threaded)
    else:
        report.skipped["one KV head on all threads"] = "this run has one thread"


def on_random(
    report: Report, shapes: dict[str, Config], *, lengths: Sequence[int], depths: Sequence[int], peers: Sequence[str]
) -> None:
    for label, config in shapes.items():
        for queries, keys in [(n, n) for n in lengths] + [(1, n) for n in depths]:
            operands = random_operands(config.heads, config.kv_heads, config.head_dim, queries, keys)
            _beside_peers(report, label, operands, peers)


def on_captured(report: Report, model: str, revision: str | None, *, tokens: int, peers: Sequence[str]) -> None:
    report.progress(f"Capturing tensors from {model}")
    try:
        checkpoint = Checkpoint.open(model, revision)
        q, k, v = captured_operands(checkpoint, min(tokens, checkpoint.config.context))
    except ValueError as reason:  # such as being offline, which should not cost the rest of the run
        report.skipped["captured tensors"] = str(reason)
        return
    for queries in (q, q[:, :, -1:].copy()):
        _beside_peers(report, "captured", (queries, k, v), peers)
