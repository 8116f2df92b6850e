"""A thought is free of constraints and of stop strings, up to its budget."""

import json

import pytest
from tokenizers import AddedToken

import intattn
from intattn import cli
from intattn.runtime.tables.forms import THINKING_FORMS
from tests.checkpoints import EOS, byte_tokenizer, save_llama
from tests.runtime.decoding.test_tools import STRICT, TAGGED, functions
from tests.runtime.generating import opened, steered
from tests.runtime.text.layouts import save_text
from tests.runtime.text.styles import said

ASK = [said("user", "a")]
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
TEMPLATE = """{# END <tool_call> #}{{ tools | tojson if tools }}
{%- for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}
{%- if add_generation_prompt %}assistant:{{ 'START' if opens }}{% endif %}"""


@pytest.fixture(scope="module", params=[(0, "text"), (0, "added"), (1, "special"), (2, "special")], ids=str)
def thinker(request, tmp_path_factory):
    """A model, and its tags: as plain text, or as tokens of their own."""
    number, kind = request.param
    start, end = THINKING_FORMS[number]
    backend, folder = byte_tokenizer(), tmp_path_factory.mktemp("thinker")
    tags = [] if kind == "text" else [start.removesuffix("thought"), end]
    backend.add_tokens([AddedToken(tag, normalized=False, special=kind == "special") for tag in tags])
    save_text(folder, backend, chat_template=TEMPLATE.replace("START", start).replace("END", end))
    return (
        opened(save_llama(folder, tokenizer=False, vocab_size=288, max_position_embeddings=2048), threads=1),
        start,
        end,
    )


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize(
    ("options", "answer"),
    [({"schema": SCHEMA}, '{"a": 1}'), ({"tools": STRICT}, TAGGED), ({"tools": STRICT, "tool_choice": "add"}, TAGGED)],
)
def test_a_thought_is_free_and_then_comes_the_form(thinker, opens, options, answer):
    model, start, end = thinker
    options, thought = (
        options | {"template_args": {"opens": opens}},
        f"{'' if opens else start}\nSay <tool_call> {{?\n{end}",
    )
    out = steered(model, f"{thought}\n\n{answer}", **options)
    assert out.reasoning == "Say <tool_call> {?" and out.finish_reason == "stop"
    assert out.answer == answer or functions(out) == [{"name": "add", "arguments": {"a": 1}}]
    assert steered(model, thought + answer.replace("1", "-1"), **options) is None
    assert steered(model, thought.removesuffix(end), **options) is None  # it cannot end unanswered
    assert (steered(model, answer, **options) is None) == opens  # and need not think


@pytest.mark.parametrize("options", [{}, {"schema": SCHEMA}])
def test_the_budget_ends_a_thought_and_the_receipt_holds_it(thinker, options):
    model, _, end = thinker
    options |= {"template_args": {"opens": True}, "logit_bias": {97: 100, EOS: 50}, "max_tokens": 40}
    out = model.chat(ASK, thinking_budget=7, **options)
    assert out.text.startswith("a" * 7 + "\n" + end) and out.answer and out.receipt["settings"]["thinking_budget"] == 7
    assert (
        model.verify(json.loads(json.dumps(out.receipt)))
        == out
        == model.generate(out.receipt["prompt"], **out.receipt["settings"])
    )
    with pytest.raises(intattn.ReceiptError):
        model.verify(out.receipt | {"settings": out.receipt["settings"] | {"thinking_budget": 8}})
    none = model.chat(ASK, thinking_budget=0, **options)
    assert none.reasoning is None and model.decode(none.receipt["prompt"]).endswith(end) and none.receipt["version"] < 3


def test_the_command_takes_a_budget(thinker, capsys):
    model = thinker[0]
    flags = ["--model", model.name, "--template-args", '{"opens": true}', "--thinking-budget=3", "--max-tokens=30"]
    assert cli.main(["generate", "a", "--json", *flags]) == 0
    out = model.chat(ASK, template_args={"opens": True}, thinking_budget=3, max_tokens=30)
    assert json.loads(capsys.readouterr().out)["digest"] == out.digest


def test_stop_strings_apply_to_the_answer(thinker):
    model, start, end = thinker
    out = steered(model, f"{start}a\n\nb{end}\n\nc\n\nd", stop=["\n\n", "<", "["])
    assert (out.reasoning, out.answer, out.finish_reason) == ("a\n\nb", "c", "stop")
    assert (
        "think_end" not in steered(model, f"{start}a{end}b\n\nc", stop="\n\n").receipt["settings"]
    )  # it decided nothing
    stream = model.chat(ASK, template_args={"opens": True}, stop="aa", logit_bias={97: 100}, max_tokens=5, stream=True)
    assert list(stream) == ["a"] * 5 and model.verify(stream.result.receipt) == stream.result


def test_no_stop_string_cuts_a_call_that_is_held(thinker):
    model = thinker[0]
    for choice in ("add", "auto"):
        assert len(steered(model, TAGGED, tools=STRICT, tool_choice=choice, stop=["\n", "}"]).tool_calls) == 1
    assert steered(model, f"So\n{TAGGED}", tools=STRICT, stop="\n").text == "So"
    out = model.chat(ASK, tools=STRICT, stop="aa", logit_bias={97: 100})
    assert out.text == "" and model.verify(out.receipt) == out


def test_a_thought_that_is_continued_is_split(thinker):
    model, start, end = thinker
    out = steered(model, f" on{end}b", [*ASK, said("assistant", f"{start}Going")], continue_last=True)
    assert (out.reasoning, out.answer) == ("on", "b")
    out = steered(model, f"c{end}b", [said("user", f"What is {start}?"), said("assistant", "It")], continue_last=True)
    assert out.reasoning is None
