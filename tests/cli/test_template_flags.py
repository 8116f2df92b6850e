"""The options of the chat template, as flags and as keys of a batch file."""

import io
import json

import pytest

from tests.checkpoints import CHAT_TEMPLATE, save_llama, save_tokenizer
from tests.runtime.generating import opened

TEXT = "Hi</s>"
ASKED = [{"role": "user", "content": TEXT}]
BEGUN = [*ASKED, {"role": "assistant", "content": "Well"}]


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("moody"))
    save_tokenizer(folder, template="{{ mood }}" + CHAT_TEMPLATE)
    return folder


def digest(folder, messages, **options):
    return opened(folder).chat(messages, max_tokens=2, **options).digest


@pytest.mark.parametrize("command", [["generate", TEXT], ["chat"]])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--template-args", '{"mood": "calm"}'], {"template_args": {"mood": "calm"}}),
        (["--control-tokens"], {"control_tokens": True}),
    ],
)
def test_a_flag_reaches_the_template(moody, result, monkeypatch, command, flags, options):
    monkeypatch.setattr("sys.stdin", io.StringIO(TEXT))
    shown = result(*command, "--model", moody, "--max-tokens", 2, *flags)
    assert shown["digest"] == digest(moody, ASKED, **options) != digest(moody, ASKED)


def test_a_batch_line_overrides_the_flags(moody, run, tmp_path):
    defaults = {"template_args": {"mood": "calm"}, "control_tokens": True}
    overrides = [{}, {"template_args": {"mood": "wild"}}, {"control_tokens": False}, {"continue_last": True}]
    lines = [{"messages": BEGUN} | override for override in overrides]
    lines += [{"prompt": TEXT}, {"prompt": [1], "continue_last": True}, {"messages": BEGUN, "continue_last": "yes"}]
    (path := tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--max-tokens", 2, "--template-args", '{"mood": "calm"}', "--control-tokens"
    *good, raw, mistyped = map(json.loads, run("generate", "--batch", path, "--model", moody, *flags)[1].splitlines())
    expected = [digest(moody, BEGUN, **defaults | override) for override in overrides]
    expected.append(digest(moody, ASKED, **defaults))
    assert [line["digest"] for line in good] == expected and len(set(expected)) == len(expected)
    assert "needs the chat template" in raw["error"] and "continue_last cannot be a str" in mistyped["error"]
