"""intattn as a contestant, through the calls that its users make."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...backend import Array
from ...runtime.architectures.config import Weights
from ...runtime.conversion.recipe import default_precision
from ...runtime.engine.engine import Engine
from ...runtime.identity import Identity
from ...runtime.loading.loader import open_model
from ...runtime.loading.places import converted_file
from ...runtime.model import Model
from ...runtime.sources.checkpoint import Checkpoint
from ...runtime.text.assets import TextAssets
from ..harness.session import Session
from ..harness.shapes import SHAPES, synthetic_tensors

OUTSIDE = "python"  # the time that no C stage accounts for


class Source(NamedTuple):
    """A name in SHAPES, or anything that `intattn.load` takes."""

    name: str
    revision: str | None = None

    def checkpoint(self) -> Checkpoint:
        if self.name in SHAPES or converted_file(self.name):
            raise ValueError(f"it needs a float checkpoint, which {self.name} is not")
        return Checkpoint.open(self.name, self.revision)


class Ours(Session):
    def __init__(
        self,
        source: Source,
        tier: str,
        threads: int,
        weights: Weights | None = None,
        draft: Model | None = None,
        precision: str | None = None,
    ) -> None:
        if config := SHAPES.get(source.name):
            config = replace(config, weights=weights or "int8")
            precision = precision or default_precision(config)
            identity = Identity(source.name, None, "0" * 64, None, weights=config.weights, precision=precision)
            engine, text = Engine(config, synthetic_tensors(config), tier, threads, identity.precision), TextAssets()
        else:
            engine, text, identity = open_model(
                source.name, revision=source.revision, weights=weights, precision=precision, tier=tier, threads=threads
            )
        super().__init__(engine.config.vocab)
        self.engine, self.model = engine, Model(engine, text, identity, draft=draft)
        self.label = Path(identity.name).name or identity.name
        self._sequence = self.model.sequence()

    def logits(self, ids: list[int]) -> Array:
        """[tokens, vocab], in nats."""
        return self.model.logits(ids) * float(self.model.logit_scale)

    def _feed(self, ids: list[int]) -> Array:
        return self._sequence.feed(ids)

    def _rewind(self, length: int) -> None:
        """It feeds the last token anew, so that no timed call has to compute what a state had forgotten."""
        last = self._sequence.tokens[length - 1 : length]
        self._sequence.rewind(length - len(last))
        if last:
            self._sequence.feed(last)


class Metered:
    """A call that keeps account of where the engine's time went."""

    def __init__(
        self, engine: Engine, call: Callable[[], object], clock: Callable[[], int] = time.perf_counter_ns
    ) -> None:
        self._totals, self._call, self._clock = engine.stage_nanoseconds, call, clock
        self._calls: list[dict[str, int]] = []

    def __call__(self) -> None:
        before, start = self._totals(), self._clock()
        self._call()
        wall = self._clock() - start
        stages = {stage: total - before[stage] for stage, total in self._totals().items()}
        self._calls.append(stages | {OUTSIDE: wall - sum(stages.values())})

    def shares(self) -> dict[str, float]:
        """Over all calls but the first, which may have had to grow the pools."""
        calls = self._calls[1:] or self._calls
        spent = {stage: sum(call[stage] for call in calls) for stage in calls[0]}
        return {stage: nanoseconds / sum(spent.values()) for stage, nanoseconds in spent.items()}
