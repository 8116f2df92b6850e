"""From an encoder's float weights to its integer tensors: rounded once, and then fitted to what that encoder's
products take in on random words. docs/arithmetic-encoders.md specifies it."""

from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np

from ..architectures.encoder_config import EncoderConfig
from ..architectures.parts import all_parts, parts_of
from ..decoding.sampling import draw
from ..engine.bert_body import BertBody
from ..engine.encoder_engine import EncoderEngine
from ..formats.tensors import Tensors
from ..text.encoder_text import Frame, Tokenized
from .assembly import Assembler
from .balance import Balance
from .feedback import MatrixFitter

SAMPLE_WORDS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)  # short texts come often, since their errors are the largest
TOKENS_A_CHANNEL = 5  # of the samples, for each of `hidden`


def encoder_tensors(assembler: Assembler, frame: Frame, advance: Callable[[int, int], None]) -> Iterator[Tensors]:
    config, backend, threads = assembler.config, assembler.backend, assembler.threads
    tensors = assembler.tensors(all_parts(config))
    body, fitter = EncoderEngine(config, tensors.items(), backend.name, threads).body, MatrixFitter(backend, threads)
    assert isinstance(body, BertBody)
    for layer, taps in enumerate(body.layer_inputs(sample_texts(config, frame))):
        matrices = [part for part in parts_of(config, layer) if part.kind == "matrix"]
        for part, inputs in zip(matrices, np.split(taps, config.hidden * np.arange(1, 4), axis=1), strict=True):
            fitted = fitter.fit(assembler.floats.matrix(part), inputs, Balance.even(part.width), part.bits)
            tensors |= assembler.matrix(part, [fitted])
        advance(layer + 1, config.layers)
    yield tensors


def sample_texts(config: EncoderConfig, frame: Frame) -> list[Tokenized]:
    """A pair's query has a quarter of the words."""
    samples: list[Tokenized] = []
    lengths, tokens = cycle(SAMPLE_WORDS), 0
    while tokens < TOKENS_A_CHANNEL * config.hidden:
        length = min(next(lengths), config.max_tokens - frame.added)
        words = [draw(len(samples), position) % config.vocab for position in range(length)]
        samples.append(frame.around([words[: length // 4], words[length // 4 :]] if not config.embeds else [words]))
        tokens += len(samples[-1].tokens)
    return samples
