"""`intattn verify` on whole results: what they show must be what their receipts prove."""

import json

import pytest

from tests.runtime.text.styles import said
from tests.server.conftest import folder, served  # noqa: F401

ASK = [said("user", "Café?")]


@pytest.fixture
def judge(run, tmp_path):
    def judge(result, *changes):
        """The verdict on it as it is, and after each replacement in what it shows."""
        receipts = []
        hidden = json.loads(json.dumps(result), object_hook=lambda o: receipts.append(o) or "@" if "chain" in o else o)
        text = json.dumps(hidden)
        assert all(old in text for old, _ in changes)
        lines = [text, *(text.replace(*change) for change in changes)]
        (path := tmp_path / "log").write_text("\n".join(lines).replace('"@"', json.dumps(receipts[0])))
        return [json.loads(line)["verdict"] for line in run("verify", path, "--json")[1].splitlines()]

    return judge


def test_completions(served, judge):  # noqa: F811
    for prompt in ("Café", served.model.encode("Café")):
        body = {"prompt": prompt, "regex": "not guilty", "receipt": True}
        plain, echoed = (served.ask("/v1/completions", body | {"echo": echo})[1] for echo in (False, True))
        assert (
            judge(plain, ("not guilty", "guilty"), ("not", "maybe not"), ("stop", "length"))
            == ["valid"] + ["invalid"] * 3
        )
        assert judge(echoed, ("Caf", "Tea"), ("not ", "")) == ["valid", "invalid", "invalid"]


def test_thinking_and_calls(served, judge, run, tmp_path):  # noqa: F811
    """A grammar cannot go with tools, so one reply thinks and another calls."""
    parameters = {"type": "object", "properties": {"a": {"const": "one"}}, "required": ["a"]}
    tools = [{"type": "function", "name": "add", "parameters": parameters}]
    thinks = {"regex": "<think>Hmm</think>So", "receipt": True}
    calls = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "receipt": True}
    calls |= {"thinking_budget": 0}
    for asked, changes in (
        (thinks, [("Hmm", "Ha"), ('"So"', '"S"'), ('"So"', "[5]")]),
        (calls, [("one", "two"), ('"add"', '"sum"'), ('"arguments"', '"other"')]),
    ):
        (path := tmp_path / "batch").write_text(json.dumps(asked | {"messages": ASK}))
        line = json.loads(run("generate", "--model", served.model.name, "--batch", path)[1])
        del line["text"]  # so that only its parts change
        chat = served.client.chat.completions.create(model="m", messages=ASK, extra_body=asked).model_dump()
        response = served.client.responses.create(model="m", input=ASK, extra_body=asked).model_dump()
        for result in (line, chat, response):
            assert judge(result, *changes) == ["valid", "invalid", "invalid", "invalid"]
            if asked is calls and result is not line:  # the server's arguments are JSON text, where a key can repeat
                assert judge(result, (r"{\"a", r"{\"a\": 2, \"a")) == ["valid", "invalid"]
