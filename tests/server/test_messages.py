"""The `anthropic` package against /v1/messages. Every reply is compared with the Python API's."""

import json

import anthropic
import pytest
from anthropic.types import Message

from tests.runtime.decoding.test_tools import TAGGED
from tests.runtime.generating import opened
from tests.runtime.text.styles import said
from tests.server.conftest import running
from tests.server.test_routes import ASK, THOUGHTFUL, Mail, saying

ASKED = {"model": "m", "system": "Be brief.", "messages": ASK[1:], "max_tokens": 40}
SUM = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [{"name": "add", "description": "Adds", "input_schema": SUM, "cache_control": {"type": "ephemeral"}}]
FUNCTIONS = [{"name": "add", "description": "Adds", "parameters": SUM}]
PLAIN = {"temperature": 1.0, "max_tokens": 40, "thinking_budget": 0}


def client_of(server, key="key"):
    url, transport = f"http://127.0.0.1:{server.port}", anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=transport)


@pytest.fixture(scope="module")
def messages(served):
    with client_of(served) as client:
        yield client.messages


@pytest.fixture
def model(folder, monkeypatch):
    monkeypatch.setattr("intattn.server.worker.CHUNK_INTERVAL", 0)
    return opened(folder)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, messages):
    def ask(**given):
        if request.param == "whole":
            message = messages.create(**ASKED | given)
            return Message.model_validate(message.to_dict())
        with messages.stream(**ASKED | given) as stream:
            last = [event for event in stream if event.type == "message_delta"][-1]
            return stream.get_final_message().model_copy(update={"digest": last.digest})

    return ask


def test_text_and_its_ending(ask, model):
    hot = {"temperature": 6.0, "seed": 3, "top_k": 50}
    out, message = model.chat(ASK, **PLAIN | hot), ask(extra_body=hot)
    assert (message.content[0].text, message.digest, message.stop_reason) == (out.answer, out.digest, "max_tokens")
    assert (message.usage.input_tokens + message.usage.cache_read_input_tokens, message.usage.output_tokens) == (
        out.prompt_tokens,
        40,
    )
    stop = next(character for character in out.text[5:] if character.isalpha())
    message = ask(extra_body=hot, stop_sequences=["never", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == out.text.partition(stop)[0] and message.usage.cache_read_input_tokens > 0


def test_a_last_message_of_the_assistant_is_continued(ask, model):
    start = [*ASK, said("assistant", "It is")]
    assert ask(messages=start[1:]).digest == model.chat(start, continue_last=True, **PLAIN).digest


def test_thinking_has_its_budget_and_then_comes_the_schema(ask, model):
    form = {"format": {"type": "json_schema", "schema": Mail.model_json_schema()}}
    message = ask(thinking={"type": "enabled", "budget_tokens": 5}, output_config=form, max_tokens=99)
    out = model.chat(ASK, schema=Mail, temperature=1.0, max_tokens=99, thinking_budget=5)
    assert (message.digest, message.stop_reason) == (out.digest, "end_turn")
    assert (message.content[0].thinking, message.content[1].text) == (out.reasoning, out.answer)
    Mail.model_validate_json(out.answer)


@pytest.mark.parametrize("kind", ["disabled", "between_tools"])
def test_thinking_can_be_turned_off_whatever_the_effort(ask, model, kind):
    message = ask(thinking={"type": kind}, output_config={"effort": "high"})
    assert message.digest == model.chat(ASK, **PLAIN).digest


def test_calls_and_their_results(ask, model):
    thinking = {"thinking": {"type": "adaptive"}, "tools": TOOLS, "max_tokens": 200}
    with saying(model, f"{THOUGHTFUL}\n{TAGGED}"):
        message = ask(**thinking)
    thought, text, first, second = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hmm.", "So:", "tool_use")
    assert (first.name, first.input, second.input) == ("add", {"a": 1}, {"a": 1}) and first.id != second.id
    results = [{"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "2"}]}]
    results += [{"type": "tool_result", "tool_use_id": second.id, "content": "no", "is_error": True}]
    later = [ASK[1], said("assistant", message.content), said("user", [*results, {"type": "text", "text": "Go"}])]
    again = ask(
        messages=later, tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True}, max_tokens=70
    )
    calls = [{"function": {"name": "add", "arguments": {"a": 1}}}] * 2
    same = [*ASK, said("assistant", "So:", reasoning_content="Hmm.", tool_calls=calls), said("tool", "2")]
    same += [said("tool", "Error: no"), said("user", "Go")]
    out = model.chat(same, tools=FUNCTIONS, tool_choice="add", **PLAIN | {"max_tokens": 70})
    assert again.digest == out.digest


def test_tokens_are_counted_past_the_context_too(messages, model):
    for text in ("a", "a" * 600):
        counted = messages.count_tokens(model="m", messages=[said("user", text)], tools=TOOLS)
        assert counted.input_tokens == len(model.encode_chat([said("user", text)], tools=FUNCTIONS, thinking_budget=0))


def test_a_cut_call_is_streamed_and_is_no_call(served, model):
    body = ASKED | {"tools": TOOLS, "tool_choice": {"type": "any"}, "max_tokens": 38, "receipt": True, "stream": True}
    stream = served.ask("/v1/messages", body)[1]
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data:")]
    assert [e["content_block"]["type"] for e in events if "content_block" in e] == ["tool_use", "text"]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens" and served.ask("/v1/verify", stream)[1]["valid"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"messages": [said("user", "a" * 600)]}, "prompt is too long"),
        ({"messages": [said("user", [{"type": "image"}])]}, "image"),
        ({"messages": [said("tool", "a")]}, "role"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"container": "a"}, "container is not supported"),
    ],
)
def test_refusals_have_their_shape(messages, change, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        messages.create(**ASKED | change)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_key_comes_in_its_own_header(folder):
    with running(opened(folder), api_keys=("key",)) as server:
        assert client_of(server).messages.create(**ASKED).content
        with pytest.raises(anthropic.AuthenticationError):
            client_of(server, "other").messages.create(**ASKED)
