"""Each form of calls: what a template of that form writes is read back, and what its grammar allows is valid."""

import json
import random
from functools import cache

import jsonschema
import pytest

from intattn.runtime.tables.forms import CALL_FORMS
from intattn.runtime.text.parts import Splitter
from tests.checkpoints import EOS
from tests.runtime.decoding.test_tools import functions
from tests.runtime.generating import opened, steered
from tests.runtime.text.forms import FORMS, save_form
from tests.runtime.text.styles import said

ASK = [said("user", "a")]
TEXTS = [
    "",
    "a",
    "12",
    "true",
    " two  spaces ",
    "\nline\n\n",
    'it\'s "so"',
    "\\n\\",
    "猫 😀 привет",
    "{a: [1,",
    "<b>",
    "x=1)",
]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def model_of(name):
        folder = save_form(tmp_path_factory.mktemp("form"), name, has_special_markers=True, num_hidden_layers=1)
        return opened(folder, threads=1)

    return model_of


def random_value(rng, depth=0):
    kinds = [
        *[lambda: rng.choice(TEXTS)] * 3,
        lambda: rng.choice([0, -7, 10**12, 1.5, -2.5e-07, True, False, None]),
        lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(3))],
        lambda: random_object(rng, depth + 1),
    ]
    return rng.choice(kinds if depth < 3 else kinds[:4])()


def random_object(rng, depth=0):
    return {
        key: random_value(rng, depth) for key in rng.sample(["a", "b_2", "name", "город", "type"], rng.randrange(4))
    }


def tool_for(name, arguments):
    types = {key: {"type": TYPES.get(type(value), "null")} for key, value in arguments.items()}
    return {"name": name, "parameters": {"type": "object", "properties": types, "required": list(types)}}


def as_written(model, message, tools):
    """The assistant's turn, as the template writes it."""
    prompt = model.decode(model.encode_chat([*ASK, message, *ASK], tools=tools))
    return prompt.partition("<|im_start|>assistant\n")[2].partition("<|im_end|>")[0]


def test_each_form_has_a_template_here(model_of):
    assert {name: model_of(name).tokenizer.call_form for name in FORMS} == CALL_FORMS


@pytest.mark.parametrize("name", FORMS)
def test_what_a_template_writes_is_read_back(model_of, name):
    model, rng, form = model_of(name), random.Random(name), CALL_FORMS[name]
    for _ in range(25):
        made = [
            {"name": f"f.{n}", "arguments": random_object(rng)} for n in range(rng.randint(1, 3) if form.joiner else 1)
        ]
        tools = [tool_for(**call) for call in made]
        before, after = (rng.choice(["", "Well, é:"]) if form.opening else "" for _ in range(2))
        thought = rng.choice([None, "Use <tool_call>?"])
        message = said("assistant", before, reasoning_content=thought, tool_calls=[{"function": c} for c in made])
        text = as_written(model, message, tools) + after
        stream = model.chat(ASK, tools=tools, stream=True)
        splitter = Splitter(stream.request.layout)
        pieces = [piece for character in text for piece in splitter.push(character)] + splitter.push("", is_last=True)
        assert [call._asdict() for call in splitter.calls] == made, text
        texts = {kind: "".join(piece.text for piece in pieces if piece.kind == kind) for kind, _ in pieces}
        assert (texts.get("reasoning"), texts.get("answer", "")) == (thought, "\n".join(filter(None, (before, after))))
        assert json.loads(f"[{texts['arguments'].replace('}{', '},{')}]") == [call["arguments"] for call in made]


ITEM = {"type": "object", "properties": {"id": {"type": "integer", "minimum": 1, "maximum": 9}}, "required": ["id"]}
ITEM["properties"]["next"] = {"anyOf": [{"$ref": "#/$defs/item"}, {"type": "null"}]}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[A-C]{2}[0-9]$"},
    "day": {"type": "string", "format": "date"},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 50, "maximum": 60}]},
    "flag": {"type": "boolean"},
    "item": {"$ref": "#/$defs/item"},
    "kind": {"enum": ["a b", "é", None]},
    "list": {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 3},
    "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 5},
    "pair": {"type": "array", "prefixItems": [{"const": 1}, {"type": "boolean"}], "items": False, "minItems": 2},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["code", "item", "note"], "$defs": {"item": ITEM}}
STRICT = [{"name": "put", "parameters": SCHEMA, "strict": True}, {"name": "put_2", "strict": True}]
GOOD = {"code": "AB1", "day": "2024-02-29", "item": {"id": 1, "next": {"id": 2}}, "list": ["a", ""], "note": "a\nb"}


@pytest.mark.parametrize("name", FORMS)
def test_what_a_grammar_allows_is_a_valid_call(model_of, name):
    model, seen = model_of(name), set()
    options = {
        "tools": STRICT,
        "tool_choice": "required",
        "temperature": 50.0,
        "max_tokens": 2000,
        "thinking_budget": 0,
    }
    batch = model.batch()
    for stream in [batch.add_chat(ASK, seed=seed, logit_bias={EOS: 100}, **options) for seed in range(16)]:
        out = stream.wait()
        assert (out.finish_reason, out.answer) == ("stop", ""), out.text
        for call in functions(out):
            schema = SCHEMA if call["name"] == "put" else {"const": {}}
            jsonschema.validate(call["arguments"], schema, format_checker=jsonschema.FormatChecker())
            seen |= {call["name"], *call["arguments"]}
    assert len(seen) >= len(PROPERTIES) and model.verify(out.receipt) == out


@pytest.mark.parametrize("name", FORMS)
def test_a_grammar_allows_what_the_template_writes_and_no_wrong_argument(model_of, name):
    model = model_of(name)
    tools = [*STRICT, {"name": "free"}]

    def reply(tool, arguments, **options):
        calls = [{"function": {"name": tool, "arguments": arguments}}]
        text = as_written(model, said("assistant", "", tool_calls=calls), tools).strip()
        out = steered(model, "<think>Hm.</think>\n" + text.replace("'", '"'), tools=tools, **options)
        return out and functions(out)

    for choice in ("auto", "required"):
        assert reply("put", GOOD, tool_choice=choice) == [{"name": "put", "arguments": GOOD}]
        for wrong in ({"code": "AB"}, {"day": "2023-02-29"}, {"item": {"id": 0}}, {"note": "a long one"}, {"z": 1}):
            assert reply("put", dict(sorted((GOOD | wrong).items())), tool_choice=choice) is None
    assert reply("free", {"a": [1, {"b": "c"}], "d": "e"}) == [
        {"name": "free", "arguments": {"a": [1, {"b": "c"}], "d": "e"}}
    ]


@pytest.mark.parametrize("name", ["granite", "lfm, unwritten", "phi"])
def test_calls_that_we_write_have_the_special_tokens_and_their_arguments_do_not(model_of, name):
    model, opening = model_of(name), CALL_FORMS[name].opening
    calls = [{"function": {"name": "f", "arguments": {"a": opening}}}]
    ids = model.encode_chat(
        [*ASK, said("assistant", opening, tool_calls=calls), said("tool", "b")], tools=[{"name": "f"}]
    )
    in_offer = name == "granite"
    assert ids.count(model.tokenizer.backend.token_to_id(opening)) == 1 + in_offer
    assert model.decode(ids).count(opening) == 3 + in_offer and '"f"' in model.decode(ids).partition("user")[0]


def test_gemma_waits_for_its_results(model_of):
    out = steered(model_of("gemma"), "<|tool_call>call:f{}<tool_call|><|tool_response>more", tools=[{"name": "f"}])
    assert (out.answer, out.finish_reason, len(out.tool_calls)) == ("", "stop", 1)


@pytest.mark.parametrize("options", [{}, {"schema": {"const": 1}}])
def test_granite_is_held_in_the_opening_that_it_really_writes(model_of, options):
    def reply(arguments):
        return steered(
            model_of("granite"), f'<tool_call>[{{"name": "put_2", "arguments": {arguments}}}]', tools=STRICT, **options
        )

    assert functions(reply("{}")) == [{"name": "put_2", "arguments": {}}] and reply('{"a": 1}') is None
