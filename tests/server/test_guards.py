"""Requests that the server must refuse, and none of which may get a 500."""

import copy
import random

import pytest

from intattn.server import bodies
from tests.runtime.decoding.test_tools import TOOLS
from tests.runtime.generating import opened
from tests.runtime.text.styles import said
from tests.server.conftest import JSON, running

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
BODIES = {
    CHAT: {"messages": [said("user", "a")], "max_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1},
}


def under(schema, strict=True):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}
    }


@pytest.mark.parametrize(
    ("path", "change", "status", "named"),
    [
        (CHAT, {"reasoning_effort": "some"}, 400, "reasoning_effort is not valid"),
        (CHAT, {"functions": []}, 400, "functions"),
        (CHAT, {"Novel": 1}, 400, "Novel"),
        (CHAT, {"modalities": ["audio"]}, 400, "modalities"),
        (CHAT, {"messages": [said("user", [{"type": "image_url"}])]}, 400, "image_url"),
        (CHAT, {"messages": [said("a\nb", "a")]}, 400, "role"),
        (CHAT, {"messages": [said("user", "a" * 600)]}, 400, "context"),
        (CHAT, {"messages": [said("user", "\ud800")]}, 400, "Unicode"),
        (CHAT, {"temperature": -1}, 400, "temperature"),
        (CHAT, {"max_completion_tokens": 2}, 400, "differ"),
        (CHAT, {"tools": [{"type": "custom"}]}, 400, "custom"),
        (CHAT, under({"uniqueItems": True}), 400, "uniqueItems"),
        (CHAT, under(None), 400, "needs a schema"),
        (CHAT, under({"title": "a" * 2**18}), 413, "past the limit"),
        (CHAT, {"n": 257}, 413, "257 choices"),
        (COMPLETIONS, {"suffix": "b"}, 400, "suffix"),
        (COMPLETIONS, {"best_of": 2}, 400, "best_of"),
        (COMPLETIONS, {"prompt": [[1], [999]]}, 400, "999"),
        (COMPLETIONS, {"prompt": []}, 400, "empty"),
        (COMPLETIONS, {"prompt": 5}, 400, "prompt is not valid"),
        (RESPONSES, {"previous_response_id": "a"}, 400, "previous_response_id"),
        (RESPONSES, {"reasoning": {"effort": "some"}}, 400, "reasoning.effort"),
        (RESPONSES, {"truncation": "auto"}, 400, "truncation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "store: false"),
        (RESPONSES, {"input": [said("user", [{"type": "input_image"}])]}, 400, "input_image"),
    ],
)
def test_a_refusal_names_its_cause(served, path, change, status, named):
    for stream in (False, True):
        found, answer = served.ask(path, BODIES[path] | change | {"stream": stream})
        assert found == status and named in answer["error"]["message"]
    assert served.queued() == 0


def test_bodies_and_paths(served, monkeypatch):
    for data in (b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"n": 1, "n": 2}', b'{"seed": ' + b"9" * 5000 + b"}"):
        assert served.ask(CHAT, data)[0] == 400
    assert served.ask(CHAT, b" " * (bodies.MAX_BODY_BYTES + 1))[0] == 413
    assert served.ask(CHAT, BODIES[CHAT], {"Content-Type": "text/plain"})[0] == 415
    assert (served.ask("/v1/embeddings", {})[0], served.ask(CHAT)[0]) == (404, 405)
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.01)
    assert served.ask(CHAT, b"{", JSON | {"Content-Length": "9"})[0] == 408


def test_the_key_and_the_host(folder):
    with running(opened(folder), api_keys=("key",), hosts=("Models.example",)) as server:
        assert server.client.models.list().data
        for header in ({}, {"Authorization": "Bearer other"}, {"Authorization": "key"}, {"Authorization": "Bearer é"}):
            for path, body in (("/v1/models", None), (CHAT, BODIES[CHAT]), ("/v1/verify", {})):
                assert server.ask(path, body, JSON | header)[0] == 401
        for host in ("localhost:1", "127.0.0.1", "[::1]:80", "models.example:80"):
            assert server.ask("/health", None, {"Host": host})[0] == 200
        for host in ("other.example", "localhost.other.example", "[", ""):
            for path in ("/health", "/v1/models"):
                status, answer = server.ask(path, None, {"Host": host, "Authorization": "Bearer key"})
                assert status == 400 and "--allow-host" in answer["error"]["message"]


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


def test_no_mangled_body_gets_a_500(served):
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    messages = [
        said("user", [{"type": "text", "text": "a"}]),
        said("assistant", None, tool_calls=[call]),
        said("tool", "b"),
    ]
    common = {"seed": 1, "temperature": 1, "top_p": 1, "logit_bias": {"1": 1}, "stream": False, "model": "m"}
    items = [said("user", [{"type": "input_text", "text": "a"}]), {"type": "reasoning", "content": []}]
    items += [{"type": "function_call", "call_id": "a"} | call["function"]]
    items += [{"type": "function_call_output", "call_id": "a", "output": "b"}]
    choice = {"type": "function", "function": {"name": "add"}}
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "b"}], "is_error": True}
    message = {"messages": [messages[0], said("assistant", blocks), said("user", [result])], "max_tokens": 1}
    message |= {"tools": [{"name": "add", "input_schema": {"type": "object"}}], "tool_choice": {"type": "any"}}
    message |= {"system": [{"type": "text", "text": "a"}], "thinking": {"type": "enabled", "budget_tokens": 1}}
    whole = [
        ("/v1/messages", message | common | {"stop_sequences": ["a"]}),
        ("/v1/messages/count_tokens", message),
        (CHAT, BODIES[CHAT] | common | {"messages": messages, "tools": TOOLS, "tool_choice": choice, "n": 1}),
        (CHAT, BODIES[CHAT] | common | under(TOOLS[0]["function"]["parameters"]) | {"template_args": {"a": 1}}),
        (
            COMPLETIONS,
            BODIES[COMPLETIONS] | common | {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1, "stop": ["a"]},
        ),
        (
            RESPONSES,
            BODIES[RESPONSES] | common | {"input": items, "tools": TOOLS[1:], "text": {"format": {"type": "text"}}},
        ),
        ("/v1/verify", served.model.generate([1], regex="ab", logit_bias={1: 1}).receipt),
    ]
    odd = [None, True, -1, 0, 2**64, 10**400, 1.5, float("nan"), "", "a", "\ud800", [], [[]], [None], {}, {"a": {}}]
    rng, statuses = random.Random(0), []
    for path, body in whole:
        assert served.ask(path, body)[0] == 200
        for _ in range(250):
            mangled = copy.deepcopy(body)
            holder, key = rng.choice(list(places(mangled)))
            holder[key] = rng.choice(odd)
            statuses.append(served.ask(path, mangled)[0])
            assert statuses[-1] in (200, 400, 404, 413), (path, mangled)
    assert statuses.count(200) > 100 and statuses.count(400) > 300
