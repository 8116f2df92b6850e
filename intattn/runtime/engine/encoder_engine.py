"""A converted encoder on one tier: its packed weights, as a body and a head."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from ... import tiers
from ...backend import ACTIVATIONS, Dense, Head, Rows, Vector, empty_rows
from ...fixed import scale_pair, square_root
from ..architectures.encoder_config import EncoderConfig
from ..architectures.parts import all_parts, head_parts
from ..tables.versions import PLAIN_PRECISION
from ..text.encoder_text import Tokenized
from .bert_body import BertBody
from .decoder_body import CALL_WORK, DecoderBody
from .engine import Engine
from .packing import PackedTensors, TensorStream

_LEAST_CALL_TOKENS = 1024


class EncoderEngine:
    def __init__(
        self,
        config: EncoderConfig,
        tensors: TensorStream,
        tier: str | None,
        threads: int | None,
        precision: str = PLAIN_PRECISION,
    ) -> None:
        """`tensors` follow `schema(config)`."""
        self.config, self.tier, self.threads = config, tiers.select(tier), tiers.thread_count(threads)
        self.backend = tiers.backend(self.tier.name)
        packed = PackedTensors(self.backend, all_parts(config), tensors, self.threads)
        self._head = self.backend.head(_head(config, packed))
        self.body: BertBody | DecoderBody
        if config.decoder:
            self.body = DecoderBody(Engine(config.decoder, packed, self.tier.name, self.threads, precision))
        else:
            self.body = BertBody(config, packed, self.tier, self.threads, precision)
        self._call_tokens = self.threads * max(CALL_WORK // packed.weight_bytes, _LEAST_CALL_TOKENS)

    def pool(self, texts: Sequence[Tokenized], unpooled: int) -> Rows:
        """Each text's vector or logits, as int32 codes on a grid. A mean or a maximum leaves out the first `unpooled`
        tokens, but never the last."""
        pooled = empty_rows(len(texts), self.config.outputs)
        calls: list[list[int]] = []
        room = 0
        # The longest go first, so that the short ones even out the threads.
        for index in sorted(range(len(texts)), key=lambda index: -len(texts[index].tokens)):
            if room <= 0:
                calls.append([])
                room = self._call_tokens
            calls[-1].append(index)
            room -= len(texts[index].tokens)
        for call in calls:
            pooled.codes[call], pooled.scales[call] = self._pool([texts[index] for index in call], unpooled)
        return pooled

    def shortened(self, vectors: Rows, dimensions: int) -> Rows:
        """The first channels of each, at the length 1 again if the whole vectors have that."""
        kept = Rows(np.ascontiguousarray(vectors.codes[:, :dimensions]), vectors.scales)
        if self.config.output != "unit_vector" or dimensions == self.config.dimensions:
            return kept
        head = self.backend.head(Head(dimensions, unit_gain=_unit_gain(dimensions)))
        return head.apply(kept, np.arange(len(kept.codes), dtype=np.int64)[:, None] + np.arange(2), self.threads)

    def _pool(self, texts: list[Tokenized], unpooled: int) -> Rows:
        """Any texts with no tokens come last. Only a decoder's tokenizer gives such, and they pool to zeros."""
        ranges, lengths = [self._pooled_range(text.tokens, unpooled) for text in texts], [len(t.tokens) for t in texts]
        count = sum(map(bool, lengths))
        rows = self.body.rows(texts[:count], ranges[:count]) if count else empty_rows(1, self.config.hidden)
        ends = [
            (first + own.start, first + own.stop)
            for first, own in zip(accumulate(lengths, initial=0), ranges, strict=False)
        ]
        return self._head.apply(rows, np.array(ends, np.int64), self.threads)

    def _pooled_range(self, tokens: list[int], unpooled: int) -> range:
        config, end = self.config, len(tokens)
        if not tokens or config.pooling == "first":
            return range(min(end, 1))
        if config.pooling != "last":
            return range(min(unpooled, end - 1), end)
        while config.decoder and end > 1 and tokens[end - 1] == config.pad_token:
            end -= 1
        return range(end - 1, end)


def _unit_gain(width: int) -> Vector:
    return Vector(np.ones(width, np.int32), scale_pair(square_root(Fraction(1, width))))


def _head(config: EncoderConfig, packed: PackedTensors) -> Head:
    parts = packed.take(head_parts(config))
    dense = (
        Dense(parts[name], ACTIVATIONS.index(spec.activation), parts.get(f"{name}_norm"))
        for name, spec in config.head.items()
    )
    return Head(
        config.hidden,
        tuple(dense),
        config.norm_eps,
        takes_max=config.pooling.startswith("max"),
        gives_vectors=config.embeds,
        unit_gain=_unit_gain(config.outputs) if config.output == "unit_vector" else None,
    )
