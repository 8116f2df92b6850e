"""OpenVINO GenAI, on the model that it makes of a GGUF file."""

from pathlib import Path
from typing import Any

import numpy as np

from ...backend import Array
from ...runtime.sources.checkpoint import Checkpoint
from . import gguf_file
from .decoder import GeneratingModel
from .libraries import openvino_properties, quiet_import

# Where the CPU has bfloat16 it is the default, but only float32 lets the library quantise activations for VNNI.
_FLOAT32 = "f32"


def convert(weights: str, checkpoint: Checkpoint, path: Path) -> None:
    """Keeps the model that the library saves beside the GGUF file: that one opens sooner, and gives logits."""
    path.mkdir()
    gguf_file.write(weights, checkpoint, source := path / "model.gguf", with_tokens=True)
    quiet_import("openvino_genai").LLMPipeline(str(source), "CPU", enable_save_ov_model=True)
    source.unlink()


class OpenVino(GeneratingModel):
    def __init__(self, path: str, vocab: int, tokens: int, threads: int) -> None:
        super().__init__(vocab)
        self._openvino, self._genai = quiet_import("openvino"), quiet_import("openvino_genai")
        self._path, self._threads = path, threads
        self._pipelines: dict[str, Any] = {}

    def settings(self) -> list[str]:
        usual = self._openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        return list(dict.fromkeys([usual, _FLOAT32]))

    def open(self, setting: str, ids: list[int]) -> Array:
        logits = self.logits(setting, ids)[-1]
        self._pipelines[setting] = self._genai.LLMPipeline(
            self._path, "CPU", **openvino_properties(setting, self._threads)
        )
        self._generate(setting, [], ids, 2)  # its first request lays out the weights
        return logits

    def logits(self, setting: str, ids: list[int]) -> Array:
        """A pipeline gives none, so its model is compiled once more, and dropped to spare the memory."""
        file, positions = Path(self._path, "openvino_model.xml"), np.arange(len(ids))[None]
        model = self._openvino.Core().compile_model(file, "CPU", openvino_properties(setting, self._threads))
        inputs = {"input_ids": np.array([ids]), "position_ids": positions, "attention_mask": np.ones_like(positions)}
        return model(inputs | {"beam_idx": np.zeros(1, np.int32)})[0][0]

    def _generate(self, setting: str, context: list[int], prompt: list[int], count: int) -> float:
        ids = self._openvino.Tensor(np.array([context + prompt], np.int64))
        result = self._pipelines[setting].generate(ids, max_new_tokens=count, ignore_eos=True)
        if len(result.tokens[0]) != count:
            raise ValueError(f"it generated {len(result.tokens[0])} tokens, not {count}")
        return 1e-3 * result.perf_metrics.get_tpot().mean * (count - 1)
