"""Classes for Ray Data's `map_batches`. Each adds columns to Arrow batches; docs/ray.md lists them."""

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from ..files import checked_text, json_object
from ..runtime.audit.checker import Audit
from ..runtime.audit.saved import Found
from ..runtime.decoding.batch import Batch
from ..runtime.decoding.generation import Generation, Scored
from ..runtime.decoding.stream import Pending, Stream
from ..runtime.formats.receipt import ReceiptError, UncheckedReceiptError
from ..runtime.loading.loader import load, load_encoder
from ..runtime.loading.places import Location
from ..tiers.selection import MAX_THREADS
from .ray_columns import (
    Row,
    cell,
    check_batch,
    message_of,
    messages_of,
    reply_columns,
    shown_reply,
    whole,
    with_columns,
)

__all__ = ["Chat", "Classify", "Embed", "Generate", "Score", "Verify"]

_RUNNING = 16
_ROW_FAULTS = (MemoryError, OverflowError, TypeError, ValueError)
_LOAD_OPTIONS = inspect.signature(load).parameters.keys()
_IDS, _LOGPROBS = pa.list_(pa.int32()), pa.list_(pa.float64())
_CANDIDATE = pa.struct({"token": pa.int32(), "bytes": pa.binary(), "logprob": pa.float64()})


def _assigned_threads() -> int | None:
    """None outside a worker. Within one, the default would take every core of a node that it shares."""
    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return None
    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    return min(max(int(cpus), 1), MAX_THREADS)


def _load_pinned(loader: Callable[..., Any], model: Location, digest: str, options: dict[str, Any]) -> Any:
    """Ray restarts a worker that dies, but ends the job if a constructor raises."""
    if not (isinstance(digest, str) and re.fullmatch("[0-9a-fA-F]{64}", digest)):
        raise ValueError(f"digest must be the 64 hex digits of a loaded model's `full_digest`, not {digest!r:.80}")
    if options.get("threads") is None:
        options = options | {"threads": _assigned_threads()}
    loaded = loader(model, **options)
    if loaded.digest == digest.lower() != loaded.full_digest:
        raise ValueError(f"the digest of {loaded.name} leaves out its tokenizer's amendments: give its `full_digest`")
    if loaded.full_digest != digest.lower():
        raise ValueError(
            f"{loaded.name} is another model on this worker: its digest is {loaded.full_digest}, not {digest.lower()}"
            f" (it is loaded at the precision {loaded.precision}; precision= chooses it)"
        )
    return loaded


def _checked_name(name: Any, argument: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a str, not {type(name).__name__}")
    return name


class _Stage(ABC):
    """Reads a column, and adds those of `_types`."""

    _types: dict[str, pa.DataType]
    _error_column: str  # each kind has its own, so that they can follow one another

    def __init__(self, column: str, prefix: str) -> None:
        self._column, self._prefix = _checked_name(column, "column"), _checked_name(prefix, "prefix")
        self._inputs = [column]

    def __call__(self, batch: pa.Table) -> pa.Table:
        types = self._types | {self._error_column: pa.string()}
        check_batch(batch, self._inputs, [self._prefix + name for name in types])
        return with_columns(batch, list(self._rows(batch)), types, self._prefix)

    @abstractmethod
    def _rows(self, table: pa.Table) -> Iterable[Row]: ...

    def _failed(self, error: Exception) -> Row:
        return {self._error_column: message_of(error)}


class _EncoderStage(_Stage):
    def __init__(
        self, model: Location, digest: str, column: str, prefix: str, reading: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """`reading` is for `Encoder.tokenize`."""
        super().__init__(column, prefix)
        self._encoder, self._reading = _load_pinned(load_encoder, model, digest, options), reading

    @abstractmethod
    def _encoded(self, texts: list[str]) -> Iterable[Row]: ...

    def _rows(self, table: pa.Table) -> list[Row]:
        rows: dict[int, Row] = {}
        texts: dict[int, str] = {}
        for index in range(len(table)):
            try:
                text = checked_text(cell(table, self._column, index), self._column)
                (tokenized,) = self._encoder.tokenize([text], **self._reading)
                texts[index], rows[index] = text, {"truncated": tokenized.truncated}
            except _ROW_FAULTS as error:
                rows[index] = self._failed(error)
        for index, row in zip(texts, self._encoded(list(texts.values())), strict=True):
            rows[index] = {**rows[index], **row}
        return list(rows.values())


class Embed(_EncoderStage):
    """`Encoder.embed` on a column of texts. `options` are those of `intattn.load_encoder`."""

    _error_column = "embed_error"

    def __init__(
        self,
        model: Location,
        *,
        digest: str,
        column: str = "text",
        prefix: str = "",
        dtype: Any = np.float32,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, digest, column, prefix, {"prompt": prompt, "prompt_name": prompt_name}, options)
        self._embed = partial(self._encoder.embed, dtype=dtype, dimensions=dimensions, **self._reading)
        none = self._embed([])  # a bad setting would fail every row
        self._types = {"embedding": pa.list_(pa.from_numpy_dtype(none.dtype)), "truncated": pa.bool_()}

    def _encoded(self, texts: list[str]) -> list[Row]:
        return [{"embedding": vector} for vector in self._embed(texts)]


class Classify(_EncoderStage):
    """`Encoder.classify` on a column of texts. `options` are those of `intattn.load_encoder`."""

    _error_column = "classify_error"

    def __init__(
        self,
        model: Location,
        *,
        digest: str,
        column: str = "text",
        prefix: str = "",
        query: str | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        **options: Any,
    ) -> None:
        reading = {"query": query, "prompt": prompt, "prompt_name": prompt_name}
        super().__init__(model, digest, column, prefix, reading, options)
        self._encoded([])  # a bad setting would fail every row
        self._types = {"prediction": pa.string(), "probabilities": pa.list_(pa.float32()), "truncated": pa.bool_()}

    def _encoded(self, texts: list[str]) -> list[Row]:
        labels, rows = self._encoder.labels, self._encoder.classify(texts, **self._reading)
        return [{"prediction": labels[row.argmax()], "probabilities": row} for row in rows]


class _ModelStage(_Stage):
    """Each row is a request in a `Batch`."""

    def __init__(self, model: Location, digest: str, column: str, prefix: str, load_options: dict[str, Any]) -> None:
        super().__init__(column, prefix)
        self._model = _load_pinned(load, model, digest, load_options)

    @abstractmethod
    def _add(self, batch: Batch, table: pa.Table, index: int) -> Stream | Pending[Any]: ...

    @abstractmethod
    def _row(self, result: Any) -> Row: ...

    def _rows(self, table: pa.Table) -> Iterator[Row]:
        """A row joins only when there is room, since a block may be large and a request holds its constraint."""
        batch, index = self._model.batch(size=_RUNNING), 0
        started = deque[Stream | Pending[Any] | Exception]()
        while started or index < len(table):
            if index < len(table) and len(batch) < _RUNNING:
                try:
                    started.append(self._add(batch, table, index))
                except _ROW_FAULTS as error:
                    started.append(error)
                index += 1
            else:
                batch.step()
            while started and (row := self._outcome(started[0])):
                started.popleft()
                yield row

    def _outcome(self, request: Stream | Pending[Any] | Exception) -> Row | None:
        if isinstance(request, Exception):
            return self._failed(request)
        if request.error is not None:
            return self._failed(request.error)
        return None if request.result is None else self._row(request.result)


class _ReplyStage(_ModelStage):
    def __init__(
        self, model: Location, digest: str, column: str, prefix: str, seed_column: str | None, options: dict[str, Any]
    ) -> None:
        if seed_column is not None and "seed" in options:
            raise ValueError("seed and seed_column cannot both be given")
        load_options = {name: value for name, value in options.items() if name in _LOAD_OPTIONS}
        super().__init__(model, digest, column, prefix, load_options)
        self._settings = {name: value for name, value in options.items() if name not in load_options}
        self._seed_column = seed_column
        if seed_column is not None:
            self._inputs.append(_checked_name(seed_column, "seed_column"))
        self._types = {"text": pa.string(), "tokens": _IDS, "finish_reason": pa.string(), "digest": pa.string()}
        self._types |= {"prompt_tokens": pa.int32(), "receipt": pa.string()}
        if options.get("logprobs") or options.get("top_logprobs"):
            self._types["logprobs"] = _LOGPROBS
        if options.get("top_logprobs"):
            self._types["top_logprobs"] = pa.list_(pa.list_(_CANDIDATE))

    def _settings_of(self, table: pa.Table, index: int) -> dict[str, Any]:
        if self._seed_column is None:
            return self._settings
        return self._settings | {"seed": whole(cell(table, self._seed_column, index))}

    def _row(self, result: Generation) -> Row:
        row = {name: getattr(result, name) for name in self._types}
        calls = result.tool_calls and json.dumps(result.tool_calls)
        return row | {"receipt": json.dumps(result.receipt), "tool_calls": calls}


class Generate(_ReplyStage):
    """`Model.generate` on a column of texts or of token ids. `options` are its own, and those of `intattn.load`.

    All rows have the same seed, unless `seed_column` gives each its own.
    """

    _error_column = "generate_error"

    def __init__(
        self,
        model: Location,
        *,
        digest: str,
        column: str = "prompt",
        prefix: str = "",
        seed_column: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, digest, column, prefix, seed_column, options)
        self._model.batch().add([0], **self._settings).cancel()  # a bad setting would fail every row

    def _add(self, batch: Batch, table: pa.Table, index: int) -> Stream:
        return batch.add(whole(cell(table, self._column, index)), **self._settings_of(table, index))


class Chat(_ReplyStage):
    """`Generate`, with `Model.chat`, on a column of lists of messages or of their JSON."""

    _error_column = "chat_error"

    def __init__(
        self,
        model: Location,
        *,
        digest: str,
        column: str = "messages",
        prefix: str = "",
        seed_column: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, digest, column, prefix, seed_column, options)
        self._types |= {"answer": pa.string(), "reasoning": pa.string(), "tool_calls": pa.string()}
        shortest = [{"role": "user", "content": "Hi"}]
        self._model.batch().add_chat(shortest, **self._settings).cancel()  # a bad setting would fail every row

    def _add(self, batch: Batch, table: pa.Table, index: int) -> Stream:
        messages = messages_of(cell(table, self._column, index), self._column)
        return batch.add_chat(messages, **self._settings_of(table, index))


class Score(_ModelStage):
    """`Model.score` on a column of texts or of token ids. `options` are those of `intattn.load`."""

    _error_column = "score_error"

    def __init__(self, model: Location, *, digest: str, column: str = "text", prefix: str = "", **options: Any) -> None:
        super().__init__(model, digest, column, prefix, options)
        self._types = {"logprobs": _LOGPROBS, "total": pa.float64()}

    def _add(self, batch: Batch, table: pa.Table, index: int) -> Pending[Scored]:
        return batch.add_score(whole(cell(table, self._column, index)))

    def _row(self, result: Scored) -> Row:
        return {"logprobs": result.logprobs, "total": result.total}


class Verify(_Stage):
    """Checks a column of receipts as JSON, and the reply's columns beside it. `options` are those of `intattn.load`."""

    _error_column = "verify_error"

    def __init__(
        self, model: Location, *, digest: str, column: str = "receipt", prefix: str = "", **options: Any
    ) -> None:
        super().__init__(column, prefix)
        self._model = _load_pinned(load, model, digest, options)
        self._types = {"verdict": pa.string(), "not_checked": pa.list_(pa.string())}

    def _rows(self, table: pa.Table) -> Iterator[Row]:
        columns = reply_columns(table, self._column)
        others = sorted(set(table.column_names) - {self._column, *columns.values()})
        for first in range(0, len(table), _RUNNING):
            batch, rows = self._model.batch(size=_RUNNING), range(first, min(first + _RUNNING, len(table)))
            audits = [Audit(self._found(table, columns, index)) for index in rows]
            for audit in audits:
                audit.start(lambda _: self._model, batch)
            for verdict in map(Audit.verdict, audits):
                if verdict["valid"]:
                    yield {"verdict": "valid", "not_checked": others + verdict["not_checked"]}
                else:
                    yield {"verdict": verdict["verdict"], **self._failed(ValueError(verdict["error"]))}

    def _found(self, table: pa.Table, columns: dict[str, str], index: int) -> Found:
        try:
            text = cell(table, self._column, index)
            if not isinstance(text, str):  # a struct takes on the fields of its neighbours, so a true one could fail
                raise UncheckedReceiptError(f"{self._column} must be JSON text, not {type(text).__name__}")
            return Found(self._column, json_object(text, self._column), shown_reply(table, columns, index))
        except MemoryError as error:
            return Found(self._column, UncheckedReceiptError(message_of(error)), {})
        except ValueError as error:
            return Found(self._column, error if isinstance(error, ReceiptError) else ReceiptError(str(error)), {})
