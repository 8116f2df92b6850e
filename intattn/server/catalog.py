"""The models that are served, their names, and which of them answers a request."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from ..runtime.encoder import Encoder
from ..runtime.model import Model
from .errors import ApiError
from .fields import Json

Task = Literal["generate", "embed", "rerank", "classify"]

_KINDS: dict[Task, str] = {
    "generate": "a language model",
    "embed": "an embedding model",
    "rerank": "a cross-encoder",
    "classify": "a classifier",
}


def _task(model: Model | Encoder) -> Task:
    if isinstance(model, Model):
        return "generate"
    return "rerank" if model.ranks else "classify" if model.labels else "embed"


def _serves(model: Model | Encoder, task: Task) -> bool:
    """A cross-encoder whose score is a probability classifies too."""
    return _task(model) == task or (task == "classify" and isinstance(model, Encoder) and bool(model.labels))


class Catalog:
    """The aliases are the first model's."""

    def __init__(self, models: Sequence[Model | Encoder], aliases: Sequence[str]) -> None:
        self._models, self._started = models, int(time.time())
        self._named: dict[str, Model | Encoder] = {}
        for model in models:
            for name in (model.name, *(aliases if model is models[0] else ())):
                if self._named.setdefault(name, model).full_digest != model.full_digest:
                    raise ValueError(f"two different models would be served as {name!r:.200}")

    def listing(self) -> list[Json]:
        return list(map(self.described, self._named))

    def described(self, name: str) -> Json:
        model = self._find(name)
        entry = {"id": name, "object": "model", "created": self._started, "owned_by": "intattn"}
        entry |= {"task": _task(model), "digest": model.full_digest, "precision": model.precision}
        if isinstance(model, Model):
            return entry | {"weights": model.weights, "context": model.config.context}
        if _task(model) == "embed":
            entry |= {"dimensions": model.dimensions, "prompts": model.prompts}
        return entry | {"max_tokens": model.max_tokens} | ({"labels": model.labels} if model.labels else {})

    def first(self, task: Task) -> Model | Encoder:
        for model in sorted(self._models, key=lambda model: _task(model) != task):
            if _serves(model, task):
                return model
        flag = "--model" if task == "generate" else "--encoder"
        message = f"this route needs {_KINDS[task]}, and none is served here; {flag} names one"
        raise ApiError(404, message, code="model_not_found")

    def chosen(self, task: Task, name: str | None) -> Any:
        """A `Model` to generate, and otherwise an `Encoder`."""
        first = self.first(task)
        model = first if name is None else self._find(name)
        if not _serves(model, task):
            message = f"{name!r} is {_KINDS[_task(model)]}, but this route needs {_KINDS[task]}, such as {first.name!r}"
            raise ApiError(400, message, param="model", code="invalid_value")
        return model

    def _find(self, name: str) -> Model | Encoder:
        known = {model.full_digest: model for model in reversed(self._models)} | self._named
        if name not in known:
            names = ", ".join(dict.fromkeys(repr(model.name) for model in self._models))
            message = f"the model {name!r:.200} is not served here, only {names}; --alias adds a name for the first"
            if any(name == model.digest for model in self._models):
                message = f"the digest {name} leaves out the model's amendments: /v1/models has one that covers them"
            raise ApiError(404, message, param="model", code="model_not_found")
        return known[name]
