import json
import re

import jsonschema
import pytest

from tests.checkpoints import EOS, save_llama
from tests.runtime.generating import opened, scripted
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
        out = model.chat(ASK, tools=TOOLS, tool_choice=choice, temperature=50.0, seed=seed, max_tokens=500)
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
    out = model.chat(ASK, tools=[{"name": "now", "strict": True}], logit_bias={ord("{"): 100})
    assert out.text == '{"name": "now", "arguments": {}}' and functions(out) == [{"name": "now", "arguments": {}}]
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
        ({"tools": [{"name": "a", "parameters": {"not": {}}}], "tool_choice": "a"}, '"not"'),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}], "tool_choice": "a"}, "type 'object'"),
        ({"tools": TOOLS, "tool_choice": "add", "stop": "}"}, "stop cannot"),
        ({"tools": TOOLS, "regex": "a"}, "regex cannot go with tools"),
        ({"tools": TOOLS, "template_args": {"tools": []}}, "as well"),
    ],
)
def test_refusals(models, given, named):
    with pytest.raises((TypeError, ValueError), match=re.escape(named)):
        models["qwen"].chat(ASK, **given)
