"""CTranslate2 with int8 weights."""

import json
import time
from pathlib import Path

import numpy as np

from ...backend import Array
from ...runtime.sources.checkpoint import Checkpoint
from .decoder import GeneratingModel


def convert(checkpoint: Checkpoint, path: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(checkpoint.name, revision=checkpoint.revision).convert(str(path), quantization="int8")


class CTranslate(GeneratingModel):
    def __init__(self, path: str, vocab: int, tokens: int, threads: int) -> None:
        import ctranslate2

        super().__init__(vocab)
        self._generator = ctranslate2.Generator(path, compute_type="int8", intra_threads=threads)
        self._names = json.loads(Path(path, "vocabulary.json").read_bytes())  # it generates from tokens' names only

    def settings(self) -> list[str]:
        return [self._generator.compute_type]

    def open(self, setting: str, ids: list[int]) -> Array:
        return self.logits(setting, ids)[-1]

    def logits(self, setting: str, ids: list[int]) -> Array:
        return np.array(self._generator.forward_batch([ids]))[0]

    def _generate(self, setting: str, context: list[int], prompt: list[int], count: int) -> float:
        times: list[float] = []
        self._generator.generate_batch(
            [[self._names[token] for token in prompt]],
            static_prompt=[self._names[token] for token in context] or None,
            include_prompt_in_result=False,  # else it reads the prompt a token at a time
            max_length=count,
            end_token=[],
            callback=lambda step: times.append(time.perf_counter()),
        )
        if len(times) != count:
            raise ValueError(f"it generated {len(times)} tokens, not {count}")
        return times[-1] - times[0]
