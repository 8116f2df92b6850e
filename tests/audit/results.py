"""True results of every kind that the product writes, and edits of each of their fields. For every checker's tests."""

import copy
import json
from typing import NamedTuple

import pytest

from intattn.runtime.results.line import result_fields
from intattn.server import worker
from tests.checkpoints import save_llama
from tests.runtime.text.styles import said, save_style
from tests.server.conftest import running

ASK = [said("user", "Café?")]
TOOLS = [{"type": "function", "name": "add", "parameters": {"properties": {"a": {"const": "one"}}, "required": ["a"]}}]
THINKS = {"regex": "<think>Hm</think>Sé"}
CALLS = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "thinking_budget": 0}
SAMPLED = {"temperature": 6.0, "seed": 7, "top_p": 0.9}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_SCHEMA = {"type": "json_schema", "name": "n", "schema": {"const": [1]}}


class Sample(NamedTuple):
    values: list  # one JSON object, or the chunks or events of a stream
    is_stream: bool = False

    def saved(self):
        """The bytes that a redirection or `curl` leaves in a file."""
        if not self.is_stream:
            return json.dumps(self.values[0]).encode() + b"\n"
        names = [f"event: {value['type']}\n" if "type" in value else "" for value in self.values]
        events = (f"{name}data: {json.dumps(value)}\n\n" for name, value in zip(names, self.values, strict=True))
        return ("".join(events) + "data: [DONE]\n\n" * (not any(names))).encode()


class Edit(NamedTuple):
    how: str  # "changed", "added" or "removed"
    path: tuple  # keys and indices, from the sample's list of values
    old: object  # None if it is added
    sample: Sample

    def __str__(self):
        return f"{self.how} {'.'.join(map(str, self.path))}"


def save_model(folder):
    """A tiny checkpoint whose template takes tools and thinks."""
    return save_llama(save_style(folder, "qwen"), tokenizer=False, vocab_size=288, num_hidden_layers=1)


def true_results(model):
    """By label. The model is that of `save_model`."""
    receipts = {
        "receipt": model.generate("Café", max_tokens=3, stop=["zz"], **SAMPLED),
        "receipt, steered": model.chat(ASK, regex="ab", logit_bias={5: 1}, presence_penalty=1),
    }
    lines = {
        "line": model.generate("Café", max_tokens=3, top_logprobs=2, **SAMPLED),
        "line, thinking": model.chat(ASK, logprobs=True, **THINKS),
        "line, calls": model.chat(ASK, **CALLS),
    }
    samples = {label: Sample([result.receipt]) for label, result in receipts.items()}
    for label, result in lines.items():
        samples[label] = Sample([{"line": 1, "id": "a"} | result_fields(result) | {"receipt": result.receipt}])
    with pytest.MonkeyPatch.context() as patch, running(model) as server:
        patch.setattr(worker, "CHUNK_INTERVAL", 0)  # a chunk for each token, whatever the clock says
        for label, (path, body) in _requests().items():
            status, answer = server.ask(f"/v1/{path}", body | {"receipt": True})
            assert status == 200, answer
            samples[label] = Sample([answer])
            streamed = {"stream": True} if path == "messages" else _STREAMED
            events = server.ask(f"/v1/{path}", body | {"receipt": True} | streamed)[1].splitlines()
            samples[f"{label}, stream"] = Sample([json.loads(e[6:]) for e in events if e.startswith(b"data: {")], True)
    return {label: Sample(json.loads(json.dumps(values)), is_stream) for label, (values, is_stream) in samples.items()}


def _requests():
    chat, response = {"messages": ASK}, {"input": ASK}
    short, scored = (
        SAMPLED | {"max_tokens": 2, "stop_tokens": []},
        {"top_logprobs": 1, "include": ["message.output_text.logprobs"]},
    )
    described = [{"name": "add", "input_schema": TOOLS[0]["parameters"]}]
    return {
        "chat": ("chat/completions", chat | short | {"n": 2, "logprobs": True, "top_logprobs": 1}),
        "chat, thinking": ("chat/completions", chat | THINKS),
        "chat, calls": ("chat/completions", chat | CALLS),
        "chat, cut call": ("chat/completions", chat | CALLS | {"max_tokens": 42}),
        "message": ("messages", chat | {"temperature": 0, "logit_bias": {"97": 100}, "stop_sequences": ["aa"]}),
        "message, thinking": ("messages", chat | THINKS),
        "message, calls": ("messages", chat | {"tools": described, "tool_choice": {"type": "tool", "name": "add"}}),
        "completion": ("completions", short | {"prompt": ["a", "Café"], "logprobs": 0}),
        "completion, echo": ("completions", short | {"prompt": "Café", "echo": True, "logprobs": 2}),
        "response": ("responses", response | SAMPLED | scored | {"max_output_tokens": 2, "instructions": "Be brief."}),
        "response, thinking": ("responses", response | THINKS),
        "response, calls": ("responses", response | CALLS),
        "response, schema": ("responses", response | {"text": {"format": _SCHEMA}, "metadata": {"a": "b"}}),
    }


def edits(sample):
    """Each field changed and removed, each object with a field more, and each list with an item more and fewer.

    A list of plain values is edited at its ends only. So is a receipt inside a result, only in its text.
    """

    def edited(how, path, old, new=None):
        values = holder = copy.copy(sample.values)
        for key in path[:-1]:
            holder[key] = copy.copy(holder[key])
            holder = holder[key]
        if how == "removed":
            del holder[path[-1]]
        elif how == "added" and isinstance(holder, list):
            holder.insert(path[-1], new)
        else:
            holder[path[-1]] = new
        return Edit(how, path, old, sample._replace(values=values))

    for path, value in _fields(sample.values, ()):
        if len(path) > 1 or sample.is_stream:
            yield edited("removed", path, value)
        if isinstance(value, dict):
            yield edited("added", (*path, "extra"), None, "x")
        elif isinstance(value, list):
            yield edited("added", (*path, len(value)), None, value[-1] if value else "x")
        else:
            yield edited("changed", path, value, _other(value))


def _fields(holder, path):
    keys = range(len(holder)) if isinstance(holder, list) else ["text"] if path[-1] == "receipt" else holder
    is_plain = isinstance(holder, list) and not any(isinstance(item, dict | list) for item in holder)
    for key in sorted({*keys[:1], *keys[-1:]}) if is_plain else keys:
        yield (*path, key), holder[key]
        if isinstance(holder[key], dict | list):
            yield from _fields(holder[key], (*path, key))


def _other(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value ^ 1 if isinstance(value, int) else value / 2 or 0.5
    return "x" if not value else value[:-1] + ("1" if value[-1] == "0" else "0")  # which keeps a digest's form
