"""A converted encoder on one tier: its packed weights, and the tier's pass over them."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain

import numpy as np

from ... import tiers
from ...backend import Array, EncoderLayer, EncoderNetwork, Options, Rows, Texts, Vector, empty_rows
from ...fixed import Scale, scale_pair, square_root
from ..architectures.encoder_config import EncoderConfig
from ..architectures.parts import all_parts
from ..tables.versions import PLAIN_PRECISION
from ..text.encoder_text import Tokenized
from .packing import PackedTensors, TensorStream

_CALL_WORK = 1 << 36  # multiply-adds of one thread in one call, which Ctrl-C has to wait for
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
        self._forward = self.backend.encoder(_network(config, packed, self.tier, precision))
        self._call_tokens = self.threads * max(_CALL_WORK // packed.weight_bytes, _LEAST_CALL_TOKENS)

    def pool(self, texts: Sequence[Tokenized], unpooled: int) -> Rows:
        """Each text's vector or score, as int32 codes on a grid. There is at least one text."""
        pooled = empty_rows(len(texts), 1 if self.config.ranks else self.config.hidden)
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
            joined = self._joined([texts[index] for index in call])
            pooled.codes[call], pooled.scales[call] = self._forward.pool(joined, unpooled, self.threads)
        return pooled

    def layer_inputs(self, texts: Sequence[Tokenized]) -> Iterator[Array]:
        """For each layer, int32 [tokens, its four products' inputs side by side]; each is overwritten by the next."""
        config, joined = self.config, self._joined(texts)
        hidden = empty_rows(len(joined.tokens), config.hidden)
        taps = np.empty((len(joined.tokens), 3 * config.hidden + config.mlp), np.int32)
        for layer in range(config.layers):
            self._forward.tap(joined, hidden, layer, taps, self.threads)
            yield taps

    def _joined(self, texts: Sequence[Tokenized]) -> Texts:
        """Checked against the tables' sizes."""
        config, lengths = self.config, [len(text.tokens) for text in texts]
        if not 1 <= min(lengths) <= max(lengths) <= config.max_tokens:
            raise ValueError(f"a text must have 1 to {config.max_tokens} tokens")
        tokens = np.empty((sum(lengths), 3), np.int32)
        tokens[:, 0] = list(chain.from_iterable(text.tokens for text in texts))
        tokens[:, 1] = list(chain.from_iterable(_positions(text.tokens, config.pad_token) for text in texts))
        tokens[:, 2] = list(chain.from_iterable(text.types for text in texts))
        word, _, kind = tokens.view(np.uint32).max(axis=0).tolist()
        if word >= config.vocab or kind >= config.types:
            cause = f"token {word}" if word >= config.vocab else f"token type {kind}"
            raise ValueError(f"the tokenizer gives {cause}, for which the model has no embedding")
        return Texts(tokens, np.array(lengths, np.int64))


def _positions(tokens: list[int], pad: int) -> Iterable[int]:
    counting = range(pad + 1, pad + 1 + len(tokens))
    if pad not in tokens:
        return counting
    later = iter(counting)
    return [pad if token == pad else next(later) for token in tokens]


def _network(config: EncoderConfig, packed: PackedTensors, tier: tiers.Tier, precision: str) -> EncoderNetwork:
    request = tiers.CallKind("float32", precision, config.head_dim, 16, frozenset())
    score_scale = float(Scale.from_float(square_root(Fraction(1, config.head_dim))))
    unit_gain = Vector(np.ones(config.hidden, np.int32), scale_pair(square_root(Fraction(1, config.hidden))))
    return EncoderNetwork(
        hidden=config.hidden,
        mlp=config.mlp,
        heads=config.heads,
        layers=tuple(EncoderLayer(**packed.bound(index)) for index in range(config.layers)),
        eps=config.norm_eps,
        options=Options(score_scale, scalar_sites=frozenset(tier.refusals(request))),
        pools_first=config.pooling == "first",
        unit_gain=unit_gain if config.output == "unit_vector" else None,
        precision=precision,
        **packed.bound(None),
    )
