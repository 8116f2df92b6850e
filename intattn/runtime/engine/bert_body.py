"""An encoder's body with BERT's layers. It takes whole texts, and keeps nothing between calls."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain

import numpy as np

from ... import tiers
from ...backend import Array, Backend, EncoderLayer, EncoderNetwork, Options, Rows, Texts, Vector, empty_rows
from ...fixed import Scale, square_root
from ..architectures.encoder_config import OFFSET_BUCKETS, EncoderConfig
from ..text.encoder_text import Tokenized
from .packing import PackedTensors
from .rope import RopeTable, attention_factor


class BertBody:
    def __init__(
        self, config: EncoderConfig, packed: PackedTensors, tier: tiers.Tier, threads: int, precision: str
    ) -> None:
        self._config, self._threads = config, threads
        precision = "wide" if config.fine_layers else precision
        backend, ends = tiers.backend(tier.name), packed.bound(None)
        if config.offset_biases:
            ends["offset_biases"] = _offset_biases(backend, ends.pop("offsets"), config.max_tokens - 1)
        if config.rope:
            ends["turns"] = RopeTable(config.rope, config.head_dim).rows(np.arange(config.max_tokens))
        layers = tuple(EncoderLayer(**packed.bound(index)) for index in range(config.layers))
        network = EncoderNetwork(
            vocab=config.vocab,
            hidden=config.hidden,
            mlp=config.mlp,
            heads=config.heads,
            layers=layers,
            eps=config.norm_eps,
            options=_options(config, tier, precision),
            precision=precision,
            **ends,
        )
        self._forward = backend.encoder(network)

    def rows(self, texts: Sequence[Tokenized], ranges: Sequence[range]) -> Rows:
        """Of all tokens, end to end. Only those in each text's range need be right."""
        return self._forward.rows(self._joined(texts), self._config.pooling == "first", self._threads)

    def layer_inputs(self, texts: Sequence[Tokenized]) -> Iterator[Array]:
        """For each layer, int32 [tokens, its four products' inputs side by side]; each is overwritten by the next."""
        config, joined = self._config, self._joined(texts)
        hidden = empty_rows(len(joined.tokens), config.hidden)
        taps = np.empty((len(joined.tokens), 3 * config.hidden + config.mlp), np.int32)
        for layer in range(config.layers):
            self._forward.tap(joined, hidden, layer, taps, self._threads)
            yield taps

    def _joined(self, texts: Sequence[Tokenized]) -> Texts:
        """Checked against the tables' sizes."""
        config, lengths = self._config, [len(text.tokens) for text in texts]
        if not 1 <= min(lengths) <= max(lengths) <= config.max_tokens:
            raise ValueError(f"a text must have 1 to {config.max_tokens} tokens")
        tokens = np.empty((sum(lengths), 3), np.int32)
        tokens[:, 0] = list(chain.from_iterable(text.tokens for text in texts))
        tokens[:, 1] = list(chain.from_iterable(_positions(text.tokens, config.pad_token) for text in texts))
        tokens[:, 2] = list(chain.from_iterable(text.types for text in texts))
        word, _, kind = tokens.view(np.uint32).max(axis=0).tolist()
        if word >= config.vocab or kind >= config.types:
            raise no_embedding(f"token {word}" if word >= config.vocab else f"token type {kind}")
        return Texts(tokens, np.array(lengths, np.int64))


def no_embedding(cause: str) -> ValueError:
    return ValueError(f"the tokenizer gives {cause}, for which the model has no embedding")


def offset_bucket(offset: int) -> int:
    """Of a key's place less its query's. Distances below 8 have their own, and from there each doubling has two."""
    side, distance = OFFSET_BUCKETS // 2, abs(offset)
    bucket = distance if distance < 8 else min((distance**2).bit_length() + 1, side - 1)
    return bucket + side * (offset > 0)


def _offset_biases(backend: Backend, table: Vector, reach: int) -> Array:
    by_head = table.codes.reshape(OFFSET_BUCKETS, -1).T
    codes = np.ascontiguousarray(by_head[:, list(map(offset_bucket, range(-reach, reach + 1)))])
    return backend.grid_floats(Rows(codes, np.array([table.scale] * len(codes), np.int32)))


def _options(config: EncoderConfig, tier: tiers.Tier, precision: str) -> Options:
    kinds = frozenset({"mask"} if config.offset_biases else ())
    request = tiers.CallKind("float32", precision, config.head_dim, 16, kinds)
    scale = square_root(Fraction(1, config.head_dim)) * (attention_factor(config.rope) ** 2 if config.rope else 1)
    return Options(float(Scale.from_float(scale)), scalar_sites=frozenset(tier.refusals(request)))


def _positions(tokens: list[int], pad: int) -> Iterable[int]:
    counting = range(pad + 1, pad + 1 + len(tokens))
    if pad not in tokens:
        return counting
    later = iter(counting)
    return [pad if token == pad else next(later) for token in tokens]
