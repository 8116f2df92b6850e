"""Text that the int8 model samples from fixed seeds, and what each of its products takes in on that text."""

from collections.abc import Callable, Iterator

import numpy as np

from ..architectures.layers import layer_specs
from ..decoding.sampling import Sampler, draw
from ..decoding.settings import Settings
from ..engine.engine import Engine
from .balance import Inputs, tap_width, tapped_inputs

SAMPLES = 32
SAMPLE_TOKENS = 256
_TURN_SHARE = 4  # one sample in this many starts at a stop token, after which a chat model opens a new turn


def sample_length(engine: Engine) -> int:
    return min(SAMPLE_TOKENS, engine.config.context)


def sample_text(engine: Engine, opening: tuple[int, ...], tick: Callable[[], None]) -> list[list[int]]:
    """Each sample has the tokens that open any text, one first token of its own, and then the model's draws."""
    length = sample_length(engine)
    samples = [[*opening, _first_token(engine, index)][:length] for index in range(SAMPLES)]
    samplers = [Sampler(engine.backend, Settings(temperature=1.0, seed=i), start) for i, start in enumerate(samples)]
    for position in range(length - 1):
        placement = engine.placer.fixed_placement([([sample[position]], position) for sample in samples], length)
        logits = engine.forward.decode(placement, engine.threads)
        for sample, sampler, row in zip(samples, samplers, logits, strict=True):
            if len(sample) == position + 1:
                sample.append(sampler.next_token(row))
        tick()
    return samples


def _first_token(engine: Engine, index: int) -> int:
    stops = engine.config.stop_tokens
    if stops and index % _TURN_SHARE == 0:
        return stops[index // _TURN_SHARE % len(stops)]
    return draw(index, 0) % engine.config.vocab


def layer_inputs(engine: Engine, samples: list[list[int]]) -> Iterator[Inputs]:
    """For each layer, and last for the head. No row has its scale, since the fit makes them all equally large."""
    config, forward, length = engine.config, engine.forward, len(samples[0])
    placements = [engine.placer.fixed_placement([(sample, 0)], length, index) for index, sample in enumerate(samples)]
    states = [forward.embed(sample) for sample in samples]
    for spec in layer_specs(config):
        taps = np.empty((len(samples), length, tap_width(config, spec)), np.int32)
        for state, placement, tap in zip(states, placements, taps, strict=True):
            forward.run(state, placement, spec.number, spec.number + 1, engine.threads, tap)
        yield tapped_inputs(config, spec, taps.reshape(len(samples) * length, -1))
    normed = np.concatenate([forward.head_inputs(state).codes for state in states])
    yield {"embedding" if config.tied_head else "head": normed}
