import json
import re

import jsonschema
import pytest

from tests.checkpoints import EOS, byte_tokenizer, save_llama
from tests.runtime.generating import opened, scripted, steered
from tests.runtime.text.layouts import save_text
from tests.runtime.text.styles import said, save_style

SUM = {"type": "object", "properties": {"a": {"$ref": "#/$defs/digit"}, "b": {"enum": ["x", "é"]}}, "required": ["a"]}
SUM["$defs"] = {"digit": {"type": "integer", "minimum": 0, "maximum": 9}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SUM}}, {"name": "now"}]
STRICT = [{"name": "add", "parameters": SUM, "strict": True}]
ASK = [said("user", "a")]
TAGGED = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
WRITTEN = {
    "qwen": TAGGED,
    "llama": '{"name": "add", "parameters": {"a": 1}}',
    "mistral": '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}]',
    "gemma": TAGGED,  # its template takes no tools
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def styled(style):
        folder = save_style(tmp_path_factory.mktemp(style), style)
        return opened(save_llama(folder, tokenizer=False, vocab_size=288, max_position_embeddings=1024))

    return {style: styled(style) for style in WRITTEN}


def replying(model, text, messages=ASK, **options):
    (spelled,) = model.score_continuations([1], [text])
    with scripted([*spelled.tokens, EOS]):
        return model.chat(messages, **options)


def functions(result):
    return [call["function"] for call in result.tool_calls or ()]


@pytest.mark.parametrize("style", WRITTEN)
def test_a_call_is_parsed_and_goes_back_into_the_conversation(models, style):
    model = models[style]
    out = replying(model, WRITTEN[style], tools=TOOLS)
    assert (functions(out), out.answer, out.text) == ([{"name": "add", "arguments": {"a": 1}}], "", WRITTEN[style])
    (call,) = out.tool_calls
    assert re.fullmatch("[0-9a-z]{9}", call["id"])
    as_json = call | {"function": {"name": "add", "arguments": '{"a": 1}'}}
    result = said("tool", "seven</s>", tool_call_id=call["id"])
    ids, same = (
        model.encode_chat([*ASK, said("assistant", None, tool_calls=[c]), result], tools=TOOLS) for c in (call, as_json)
    )
    prompt = model.decode(ids)
    assert ids == same and all(part in prompt for part in ('{"a": 1}', "seven", '"now"', '"digit"'))
    assert ("You can call these tools" in prompt) == (style == "gemma")
    assert prompt.count("</s>") == ids.count(EOS) + 1
    assert replying(model, WRITTEN[style], tools=TOOLS, tool_choice="none").tool_calls is None
    assert model.encode_chat(ASK, tools=TOOLS, tool_choice="none") == model.encode_chat(ASK)


def test_the_built_in_prompt_asks_for_an_answer_after_the_last_result_unless_the_user_speaks(models):
    model, results = models["gemma"], [*ASK, said("assistant", "b"), said("tool", "one"), said("tool", "two")]
    prompt = model.decode(model.encode_chat(results, tools=TOOLS))
    assert "one\nThe tool's response:\ntwo\n\nIf that is enough" in prompt
    assert "two\nGo on" in model.decode(model.encode_chat([*results, said("user", "Go on")], tools=TOOLS))


@pytest.mark.parametrize("style", ["qwen", "llama", "mistral"])
def test_a_template_that_takes_tools_gets_them_as_in_transformers(models, style):
    model = models[style]
    assert model.encode_chat(ASK, tools=TOOLS[:1]) == model.encode_chat(ASK, template_args={"tools": TOOLS[:1]})


@pytest.mark.parametrize("style", WRITTEN)
@pytest.mark.parametrize("choice", ["required", "add", {"type": "function", "function": {"name": "now"}}])
def test_a_required_call_is_held_to_its_schema(models, style, choice):
    model, called = models[style], set()
    for seed in range(6):
        options = {"temperature": 50.0, "seed": seed, "max_tokens": 500, "thinking_budget": 4 * (seed % 2)}
        out = model.chat(ASK, tools=TOOLS, tool_choice=choice, **options)
        assert out.finish_reason == "stop" and out.answer == "" and (choice == "required" or len(out.tool_calls) == 1)
        for call in functions(out):
            called.add(call["name"])
            jsonschema.validate(call["arguments"], SUM if call["name"] == "add" else {"const": {}})
    assert called == ({"add", "now"} if choice == "required" else {"add"} if choice == "add" else {"now"})
    assert model.verify(json.loads(json.dumps(out.receipt))) == out
    if style == "mistral":
        assert model.decode(out.tokens[:1]) == "[TOOL_CALLS]"


@pytest.mark.parametrize("style", WRITTEN)
@pytest.mark.parametrize("more", [{}, {"schema": {"const": "b"}}, {"parallel_tool_calls": False}])
def test_a_strict_tool_may_be_left_alone_but_not_misused(models, style, more):
    model = models[style]

    def allows(text):
        stream = model.chat(ASK, tools=STRICT, stream=True, **more)
        masks, tokens = (
            stream._job.transcript.masks,
            model._tokenizer.backend.encode(text, add_special_tokens=False).ids,
        )
        for token in [*(tokens[1:] if model.token_bytes(tokens[0]) == b" " else tokens), EOS]:
            if not masks.next_mask()[token >> 3] >> (token & 7) & 1:
                return False
            masks.consume(token)
        return True

    call = WRITTEN[style]
    assert allows(call) and allows('"b"') and not allows(call.replace("1", "-1")) and not allows(call[:-1])
    assert allows("c, " + call.replace("1", "-1")) == (style == "llama" and "schema" not in more)
    if call == TAGGED:
        assert allows(f"{call}\n{call}") == ("parallel_tool_calls" not in more)


def test_a_call_without_its_tags_counts_and_is_held_too(tiny):
    model, bare = opened(tiny), TAGGED.splitlines()[1]
    assert functions(replying(model, bare, tools=[{"name": "add"}])) == [{"name": "add", "arguments": {"a": 1}}]
    strict = {"tools": [{"name": "now", "strict": True}]}
    for text in ('{"name": "now", "arguments": {}}', '{\n "name":"now", "arguments": {}}'):
        assert functions(steered(model, text, **strict)) == [{"name": "now", "arguments": {}}]
    assert steered(model, '{"name": "now", "arguments": {"a": 1}}', **strict) is None
    for text in ('{"name": "Ann"}', '{"arguments": {"a": 1}, "name": "now"}'):  # answers, which nothing holds
        out = steered(model, text, parallel_tool_calls=False, **strict)
        assert (out.answer, out.tool_calls) == (text, None)
    answer = {"name": "now", "arguments": {}}
    out = model.chat(ASK, tools=TOOLS[1:], schema={"const": answer}, logit_bias={ord("{"): 100})
    assert (json.loads(out.answer), out.tool_calls) == (answer, None)


def test_thinking_is_split_off_and_the_text_stays_whole(models, tiny):
    text = f"<think>\nHmm.\n</think>\n\nSo:\n{TAGGED}"
    out = replying(models["qwen"], text, tools=TOOLS)
    assert (out.text, out.reasoning, out.answer, len(out.tool_calls)) == (text, "Hmm.", "So:", 1)
    opened_by_prompt = replying(models["qwen"], "a</think>b", [*ASK, said("assistant", "<think>")], continue_last=True)
    assert (opened_by_prompt.reasoning, opened_by_prompt.answer) == ("a", "b")
    plain = replying(opened(tiny), text)
    assert (plain.reasoning, plain.answer, plain.tool_calls) == (None, text, None)


def test_the_built_in_prompt_keeps_roles_alternating(models):
    calls = [{"id": name, "function": {"name": "now", "arguments": ""}} for name in "ab"]
    messages = [*ASK, said("assistant", "", tool_calls=calls), said("tool", "1"), said("tool", "2"), *ASK]
    assert models["gemma"].decode(models["gemma"].encode_chat(messages, tools=[])).count("<start_of_turn>user") == 2


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"tools": {}}, "tools must be a list"),
        ({"tools": [1]}, "tools[0] must be a dict"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"name": "a b"}]}, "needs a name"),
        ({"tools": TOOLS + TOOLS}, "twice"),
        ({"tools": [{"name": "a", "parameters": 5}]}, "parameters of tools[0]"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice must be"),
        ({"tools": [{"name": "a", "parameters": {"not": {}}, "strict": True}]}, "tool 'a' cannot be enforced"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}], "tool_choice": "a"}, "type 'object'"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice must be"),
        ({"thinking_budget": -1}, "thinking_budget"),
        ({"thinking_budget": 5, "regex": "a</think>"}, "thinking_budget cannot go"),
        ({"tools": TOOLS, "regex": "a"}, "regex cannot go with tools"),
        ({"tools": TOOLS, "template_args": {"tools": []}}, "as well"),
    ],
)
def test_refusals(models, given, named):
    with pytest.raises((TypeError, ValueError), match=re.escape(named)):
        models["qwen"].chat(ASK, **given)


@pytest.mark.parametrize("style", ["qwen", "gemma"])
def test_with_a_schema_the_prompt_says_how_to_answer(models, style):
    model, results = models[style], [*ASK, said("assistant", "b"), said("tool", "one")]
    out = model.chat(results, tools=TOOLS[1:], schema={"const": "c"}, max_tokens=1, stop="c")
    prompt = model.decode(out.receipt["prompt"])
    assert 'follows this schema: {"const":"c"}' in prompt and "plain text" not in prompt
    assert out.receipt["prompt"] == model.encode_chat(results, tools=TOOLS[1:], schema={"const": "c"})


# Each refuses some conversation, as published templates do.
PICKY = """{% for tool in tools %}{{ tool.function.name + tool.function.description }}{% endfor %}
<|start_header_id|>"parameters": {#  #}
{%- for turn in messages %}[{{ turn.role }}]{% if 'tool_calls' in turn %}
    {%- if turn.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}
    {{- turn.tool_calls[0].function | tojson }}
{%- else %}{{ turn.content }}{% endif %}{% endfor %}"""


def test_a_history_always_renders(tmp_path):
    templates = [
        {"name": "default", "template": PICKY.replace("in tools", "in []")},
        {"name": "tool_use", "template": PICKY},
    ]
    model = opened(save_llama(save_text(tmp_path, byte_tokenizer(), chat_template=templates), tokenizer=False))

    def prompt(*arguments, tools=TOOLS[1:]):
        calls = [{"id": str(n), "function": {"name": "now", "arguments": given}} for n, given in enumerate(arguments)]
        results = [said("tool", f"r{n}", tool_call_id=str(n)) for n in reversed(range(len(calls)))]
        return model.decode(model.encode_chat([*ASK, said("assistant", "b", tool_calls=calls), *results], tools=tools))

    assert prompt().endswith("[user]a[assistant]b") and prompt(tools=None).endswith("[user]a[assistant]b")
    assert re.search(r'^now<.*{"n": 1}}\[tool\]r1\[assistant\].*{"n": 0}}\[tool\]r0$', prompt('{"n": 0}', {"n": 1}))
    assert "r0" in prompt("{}", tools=[])
    assert '{"arguments": "{\\"a"}' in prompt('{"a') and '"\ufffd\\n"' in prompt('{"a": "\\ud800\n"}')
