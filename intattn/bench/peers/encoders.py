"""The peers of `bench embed`, each from texts to vectors. Each runs in a process of its own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...backend import Array
from ...runtime.sources.encoder_checkpoint import EncoderCheckpoint
from ...runtime.sources.hub import locate
from ..harness import texts as samples
from ..harness.timing import wait_until_idle
from .libraries import openvino_has_bfloat16, openvino_properties, quiet_import, quiet_onnxruntime


class Int8Peer:
    """Sorts texts into padded batches, as sentence-transformers does. Threads share a batch, or each takes its own."""

    def __init__(self, name: str, revision: str | None, threads: int) -> None:
        import tokenizers

        checkpoint = EncoderCheckpoint(locate(name, revision))
        self._config, self._threads, self._pool = checkpoint.config, threads, ThreadPoolExecutor(threads)
        if self._config.dense or self._config.pooling not in ("first", "mean"):
            raise ValueError("it pools only by the mean or the first token, with no Dense module")
        self._tokenizer = tokenizers.Tokenizer.from_str(str(checkpoint.text_assets.tokenizer_json))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._config.max_tokens)
        with TemporaryDirectory() as folder:
            self._models = self._open(name, revision, Path(folder))

    def _open(self, name: str, revision: str | None, folder: Path) -> dict[tuple[str, bool], Any]:
        """By form, and by whether threads work apart."""
        raise NotImplementedError

    def _hidden(self, model: Any, rows: list[list[int]], mask: Array) -> Array:
        raise NotImplementedError

    def settings(self) -> list[tuple[str, bool]]:
        return list(self._models)

    def embed(self, texts: list[str], form: str, apart: bool, batch: int) -> Array:
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        batches = [[rows[index] for index in order[start : start + batch]] for start in range(0, len(rows), batch)]
        run = partial(self._vectors, self._models[form, apart])
        return np.concatenate(list(self._pool.map(run, batches) if apart else map(run, batches)))[np.argsort(order)]

    def seconds(self, groups: list[list[str]], form: str, apart: bool, batch: int) -> float:
        """Of one call for each group."""
        start = time.perf_counter()
        for texts in groups:
            self.embed(texts, form, apart, batch)
        return time.perf_counter() - start

    def rest(self) -> None:
        wait_until_idle()

    def _vectors(self, model: Any, rows: list[list[int]]) -> Array:
        mask = np.arange(len(rows[0])) < np.array([[len(row)] for row in rows])
        hidden, weights = self._hidden(model, rows, mask), mask[:, None].astype(np.float32)
        pooled = hidden[:, 0] if self._config.pooling == "first" else (weights @ hidden)[:, 0] / weights.sum(axis=2)
        if self._config.output == "unit_vector":
            pooled = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        return pooled[:, : self._config.dimensions]


def _float_body(name: str, revision: str | None) -> Any:
    """A torch module from ids and a mask to the last layer's rows."""
    import torch
    from transformers import AutoModel

    class Body(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(name, revision=revision, dtype=torch.float32)

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    return Body().eval()


def _exported(name: str, revision: str | None, folder: Path) -> str:
    import torch

    path, inputs = str(folder / "float.onnx"), _inputs([[1, 2, 3], [1, 2]], np.arange(3) < np.array([[3], [2]]))
    torch.onnx.export(
        _float_body(name, revision),
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        dynamic_axes={key: {0: "texts", 1: "tokens"} for key in inputs},
        dynamo=False,
    )
    return path


def _inputs(rows: list[list[int]], mask: Array) -> dict[str, Array]:
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


class OnnxRuntime(Int8Peer):
    """A float export, fused by ONNX Runtime's tools and then quantised; and Xenova's int8 file, where there is one."""

    def _open(self, name: str, revision: str | None, folder: Path) -> dict[tuple[str, bool], Any]:
        onnxruntime = quiet_onnxruntime()
        from huggingface_hub import hf_hub_download
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        fetch, files, export = partial(hf_hub_download, f"Xenova/{Path(name).name}"), {}, None
        with suppress(OSError):
            files["published"], export = fetch("onnx/model_quantized.onnx"), fetch("onnx/model.onnx")
        files["fused"] = str(folder / "fused.onnx")
        fused = optimize_model(
            export or _exported(name, revision, folder), "bert", self._config.heads, self._config.hidden
        )
        quantize_dynamic(fused.model, files["fused"], extra_options={"DefaultTensorType": TensorProto.FLOAT})

        def session(file: str, apart: bool) -> Any:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1 if apart else self._threads
            return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

        return {(form, apart): session(file, apart) for form, file in files.items() for apart in (False, True)}

    def _hidden(self, model: Any, rows: list[list[int]], mask: Array) -> Array:
        inputs = _inputs(rows, mask) | {"token_type_ids": np.zeros(mask.shape, np.int64)}
        return model.run(None, {wanted.name: inputs[wanted.name] for wanted in model.get_inputs()})[0]


class OpenVino(Int8Peer):
    """NNCF's static int8, calibrated on prose, as sentence-transformers makes it. The rest is float32 or bfloat16."""

    def _open(self, name: str, revision: str | None, folder: Path) -> dict[tuple[str, bool], Any]:
        core = quiet_import("openvino").Core()
        nncf = quiet_import("nncf")
        rows = (encoding.ids for encoding in self._tokenizer.encode_batch_fast(samples.prose(32)))
        dataset = nncf.Dataset([_inputs([row], np.ones((1, len(row)), bool)) for row in rows])
        export = core.read_model(_exported(name, revision, folder))
        model = nncf.quantize(export, dataset, subset_size=32, model_type=nncf.ModelType.TRANSFORMER)
        forms = ["f32", "bf16"] if openvino_has_bfloat16() else ["f32"]
        self._requests: dict[tuple[int, int], Any] = {}
        return {
            (form, apart): core.compile_model(
                model, "CPU", openvino_properties(form, self._threads) | {"NUM_STREAMS": self._threads if apart else 1}
            )
            for form in forms
            for apart in (False, True)
        }

    def _hidden(self, model: Any, rows: list[list[int]], mask: Array) -> Array:
        if (key := (id(model), threading.get_ident())) not in self._requests:
            self._requests[key] = model.create_infer_request()
        return self._requests[key].infer(_inputs(rows, mask))[0]


class CTranslate(Int8Peer):
    def _open(self, name: str, revision: str | None, folder: Path) -> dict[tuple[str, bool], Any]:
        import ctranslate2

        path = str(folder / "converted")
        ctranslate2.converters.TransformersConverter(name, revision=revision).convert(path, quantization="int8")
        encoder = partial(ctranslate2.Encoder, path, compute_type="int8")
        return {
            ("int8", False): encoder(intra_threads=self._threads),
            ("int8", True): encoder(intra_threads=1, inter_threads=self._threads),
        }

    def _hidden(self, model: Any, rows: list[list[int]], mask: Array) -> Array:
        return np.asarray(model.forward_batch(rows).last_hidden_state)


class Float32:
    """sentence-transformers, which says what is right."""

    def __init__(self, name: str, revision: str | None, ranks: bool) -> None:
        import sentence_transformers

        kind = sentence_transformers.CrossEncoder if ranks else sentence_transformers.SentenceTransformer
        self._model = kind(name, revision=revision, device="cpu").float()

    def embed(self, texts: list[str]) -> Array:
        return self._model.encode(texts, batch_size=8)

    def rank(self, query: str, texts: list[str]) -> Array:
        return self._model.predict([(query, text) for text in texts], batch_size=8)
