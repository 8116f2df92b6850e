import base64
import copy
import json
import random
import re
import zlib

import jsonschema
import pydantic
import pytest

import intattn
from intattn.runtime.decoding import constraint
from intattn.runtime.formats.masks import Masks
from tests.checkpoints import EOS, TURN, VOCAB, save_llama
from tests.runtime.generating import opened, passes
from tests.runtime.text.layouts import piece_tokenizer

# The tiny models know no JSON, so they are nudged towards whatever closes it.
CLOSING = {"logit_bias": dict.fromkeys(b'"]},', 3), "max_tokens": 450}
PERSON = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [1, 20, 300]}}}
PERSON["required"] = ["name", "age"]
LEAVES = [
    {"type": "null"},
    {"type": "boolean"},
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}\\d$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -7, "exclusiveMaximum": 130},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": ["integer", "null"]},
    {"enum": ["the", " a b", "猫🦉", "e\u0301", 'a"\\\n', 1.5, None]},
    {"const": "</s><|turn|>"},
    {"$ref": "#/$defs/person"},
]


def random_schema(rng, depth=2):
    kind = rng.choice(["leaf", "object", "object", "array", "anyOf"]) if depth else "leaf"
    inner = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))] if kind != "leaf" else []
    if kind == "object":
        properties = dict(zip(rng.sample(["a", "the", "é", "a b", "type", "<s>"], 3), inner, strict=False))
        return {"type": "object", "properties": properties, "required": [n for n in properties if rng.random() < 0.7]}
    if kind == "array":
        return {"type": "array", "items": inner[0], "minItems": rng.randint(0, 2), "maxItems": 3}
    return {"anyOf": inner} if inner else rng.choice(LEAVES)


@pytest.fixture(scope="module", params=["byte level", "pieces"])
def folder(request, tiny, tmp_path_factory):
    if request.param == "byte level":
        return tiny
    folder = save_llama(tmp_path_factory.mktemp("pieces"))
    piece_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def stored(result):
    return json.loads(json.dumps(result.receipt))


def test_every_finished_reply_validates_and_verifies_on_another_tier(folder):
    compiled = [tier for tier in intattn.available_tiers() if tier != "numba"] or ["numba"]
    model, other, batch = opened(folder), opened(folder, tier=compiled[-1], threads=1), opened(folder).batch()
    schemas = [random_schema(random.Random(seed)) | {"$defs": {"person": PERSON}} for seed in range(90)]
    options = [
        CLOSING | {"schema": s, "seed": n, "temperature": (0, 0.7, 1.5, 4)[n % 4]} for n, s in enumerate(schemas)
    ]
    results = [stream.wait() for stream in [batch.add("a", **given) for given in options]]
    assert sum(result.finish_reason == "stop" for result in results) > 60
    for number, (schema, result) in enumerate(zip(schemas, results, strict=True)):
        if result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())
        assert other.verify(stored(result)) == result
        if number < 12:
            assert model.generate("a", speculate=False, **options[number]).receipt == result.receipt


@pytest.mark.parametrize("pattern", [r" a( [bc]){2}", r"\d{3}-[猫🦉]{2}", "", "the|</s>"])
def test_a_regex_matches_the_whole_text_with_any_leading_space(folder, pattern):
    model = opened(folder)
    for seed in range(4):
        for call, prompt in ((model.chat, [{"role": "user", "content": "a"}]), (model.generate, "")):
            result = call(prompt, regex=pattern, temperature=3.0, seed=seed)
            assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"
            assert model.verify(stored(result)) == result


@pytest.mark.parametrize("grammar", ['start: "(" start ")" | "x"', 'root ::= "(" root ")" | "x"'])
def test_a_grammar_in_lark_or_gbnf(tiny, grammar):
    texts = [opened(tiny).generate("a", grammar=grammar, temperature=50.0, seed=seed).text for seed in range(8)]
    assert all(text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2) for text in texts) and len(set(texts)) > 1


def test_a_class_gives_its_properties_in_order_and_no_others(tiny):
    class Mail(pydantic.BaseModel):
        urgent: bool
        copies: int = pydantic.Field(ge=0, le=9)

    for seed in range(6):
        result = opened(tiny).generate("a", schema=Mail, temperature=50.0, seed=seed)
        assert list(json.loads(result.text)) == ["urgent", "copies"]


def test_schemas_that_describe_one_object_together_stay_open(tiny):
    halves = [{"properties": {name: {"const": 1}}, "required": [name]} for name in "ab"]
    result = opened(tiny).generate("a", schema={"type": "object", "allOf": halves}, logit_bias={ord("}"): 50})
    assert result.text == '{"a": 1, "b": 1}'


def test_forced_tokens_go_through_as_drafts(tiny):
    with passes() as rows:
        result = opened(tiny).generate([1], regex="0123456789" * 3, prefix_cache=False)
    assert len(result.tokens) == 31 and len(rows) <= 4


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"properties": {"a": {"not": {}}}}}, '"not"'),
        ({"schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"schema": {"oneOf": [{}, {"type": "null"}]}}, "oneOf"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"schema": {"x-guidance": {"lenient": True}, "not": {}}}, "x-guidance"),
        ({"schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"schema": {"enum": [2**53 + 1]}}, "enum holds an integer past"),
        ({"schema": {"type": "integer", "const": 1e22}}, "an integer past 2^53"),
        ({"schema": {"allOf": [{"type": ["integer"]}, {"enum": [1, -1e22]}]}}, "an integer past 2^53"),
        ({"schema": {"const": [123456789.12345679]}}, "123456789.12345679, which would be rounded"),
        ({"grammar": 'start: "a" %json {"type": "integer", "const": -1e22}'}, "an integer past 2^53"),
        ({"schema": {"const": 5e-324}}, "a number that llguidance cannot take"),
        ({"schema": {"type": "integer", "multipleOf": 2**32 - 1}}, "multipleOf 4294967295 has too many digits"),
        ({"schema": {"const": float("nan")}}, "not JSON data"),
        ({"schema": {"const": "\ud800"}}, "not valid Unicode"),
        ({"schema": {"title": "a" * 2**18}}, "past the limit"),
        ({"schema": [1]}, "must be a dict"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": 5}, "regex must be a str"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: a\n" + "".join(f'r{n}: "a"\n' for n in range(2048))}, "2049 rules"),
        ({"regex": "a", "schema": {}}, "cannot both"),
        ({"regex": "a", "stop": "b"}, "stop cannot go with regex"),
        ({"regex": "a", "stop_tokens": []}, "needs stop_tokens"),
        ({"regex": "a", "stop_tokens": [ord("a")]}, "special tokens"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tiny, given, named):
    with pytest.raises((TypeError, ValueError), match=re.escape(named)):
        opened(tiny).batch().add("a", **given)


def allows(model, schema, text):
    """Whether a request under the schema could give that text."""
    masks = model._intake.guide(model._intake.from_prompt("a", {"schema": schema}))
    for token in [*text.encode(), EOS]:
        if not masks.next_mask()[token >> 3] >> (token & 7) & 1:
            return False
        masks.consume(token)
    return True


def test_a_constant_is_given_exactly_or_refused(tiny):
    rng, given = random.Random(0), 0
    for value in [1e22, 0.1, *(rng.uniform(-1, 1) * 10.0 ** rng.randint(-12, 30) for _ in range(60))]:
        try:
            text = opened(tiny).generate("a", schema={"const": value}).text
        except ValueError as error:
            assert "would be rounded" in str(error) and value not in (1e22, 0.1)
        else:
            assert float(text) == value
            given += 1
    assert 40 < given < 62


def test_no_number_gets_past_a_bound(tiny):
    model, rng = opened(tiny), random.Random(0)
    for low, high, outside, inside in ((0, 0.5, "0", "0.001"), (1, 1.05, "1", "1.01"), (-0.5, 0, "-0", "-0.001")):
        schema = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
        assert allows(model, schema, inside) and not allows(model, schema, outside)
    for bound in (rng.uniform(1, 1000) for _ in range(40)):
        for key in ("exclusiveMinimum", "exclusiveMaximum"):
            assert not allows(model, {"type": "number", key: bound}, repr(bound))
    in_grammar = model.generate("a", grammar=f'start: "a" %json {json.dumps(schema)} "b"', max_tokens=1)
    assert re.fullmatch(
        r'start: "a" %json {.*"exclusiveMaximum":-5e-07} "b"', in_grammar.receipt["settings"]["grammar"]
    )
    result = model.generate("a", schema=schema, max_tokens=6)
    assert model.verify(stored(result)) == result


def test_a_receipt_keeps_the_masks_of_the_schema_that_it_names(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("intattn.runtime.decoding.request.exact_schema", str)
        result = opened(tiny).generate("a", schema={"type": "integer", "const": 1e22})
        with pytest.raises(ValueError, match="cannot take"):  # and does not crash
            opened(tiny).generate("a", schema={"type": "integer", "const": -1e22})
    assert opened(tiny).verify(stored(result)) == result


def test_a_long_chain_of_references_does_not_crash_the_library(tiny):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {"type": "null"}}
    assert opened(tiny).generate("a", schema={"$ref": "#/$defs/0", "$defs": chain}).text == "null"


def test_a_dead_end_fails_only_its_own_request(tiny):
    batch, plain = opened(tiny).batch(), {"max_tokens": 20, "stop_tokens": ()}
    mate, stuck = batch.add("a", **plain), batch.add("a", grammar=f'start: "abc" <[{EOS}]> "d"')
    assert mate.wait() == opened(tiny).generate("a", **plain)
    assert (stuck.result.finish_reason, stuck.result.text) == ("error", "abc")
    with pytest.raises(ValueError, match="grammar cannot be enforced"):
        stuck.wait()


@pytest.fixture
def receipt(tiny):
    options = {"schema": PERSON, "temperature": 2.0, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    return stored(opened(tiny).generate("a", **options | CLOSING))


def with_masks(receipt, change):
    masks = [bytearray(mask) for mask in Masks(**receipt["masks"]).unpacked(VOCAB // 8)]
    change(masks)
    return receipt | {"masks": Masks.packed(receipt["masks"]["library"], list(map(bytes, masks)))._asdict()}


def allow_turn(masks):
    masks[10][TURN >> 3] ^= 1 << (TURN & 7)


def test_any_change_to_a_receipt_makes_it_fail(tiny, receipt):
    settings, masks = receipt["settings"], receipt["masks"]
    changes = {"schema": settings["schema"].replace("300", "301"), "presence_penalty": 0.51, "frequency_penalty": 0}
    forged = [receipt | {"settings": settings | {name: value}} for name, value in changes.items()]
    forged += [receipt | {"settings": settings | {"logit_bias": settings["logit_bias"][1:]}}]
    forged += [with_masks(receipt, allow_turn), with_masks(receipt, list.reverse)]
    forged += [with_masks(receipt | {"masks": masks | {"library": "other"}}, allow_turn)]
    forged += [{name: value for name, value in receipt.items() if name != "masks"}]
    inflated = zlib.decompress(base64.b64decode(masks["bits"]))
    for data in (inflated[:-1], inflated + b"\0", bytes(len(inflated)), bytes(10**7)):
        forged += [receipt | {"masks": masks | {"bits": base64.b64encode(zlib.compress(data)).decode()}}]
    for part in ({"bits": "?"}, {"bits": "AAAA"}, {"order": []}, {"order": [-1] * len(masks["order"])}, {"order": "a"}):
        forged += [receipt | {"masks": masks | part}]
    assert opened(tiny).verify(copy.deepcopy(receipt)).receipt == receipt
    for untrue in forged:
        with pytest.raises(intattn.ReceiptError) as caught:
            opened(tiny).verify(untrue)
        assert not isinstance(caught.value, intattn.UncheckedReceiptError)


def test_masks_from_another_version_are_not_confirmed_and_a_forger_gains_nothing(tiny, monkeypatch):
    def laxer(self):
        return b"\xff" * (VOCAB // 8), []

    with monkeypatch.context() as patch:
        patch.setattr(constraint.Constraint, "next_choices", laxer)
        patch.setattr(constraint.Constraint, "consume", lambda *_: None)
        receipt = stored(opened(tiny).generate("a", schema=PERSON, max_tokens=5, speculate=False))
    with pytest.raises(intattn.ReceiptError, match="mask of output token 0 differs") as caught:
        opened(tiny).verify(receipt)
    assert not isinstance(caught.value, intattn.UncheckedReceiptError)
    receipt["masks"]["library"] = "llguidance 0.1"
    with pytest.raises(intattn.UncheckedReceiptError, match=r"true under the masks that it carries.*llguidance 0.1"):
        opened(tiny).verify(receipt)
    receipt["text"] += "!"
    with pytest.raises(intattn.ReceiptError, match="text is not what its tokens give"):
        opened(tiny).verify(receipt)


@pytest.mark.hub
def test_the_default_model_fills_a_schema_for_ten_mails(smol):
    schema = {"type": "object", "required": ["sender", "urgent"]}
    schema["properties"] = {"sender": {"type": "string"}, "urgent": {"type": "boolean"}}
    batch, mail = (
        smol.batch(),
        "Give the sender and the urgency as JSON.\nFrom: desk{0}@example.org\nPrinter {0} is down.",
    )
    streams = [batch.add_chat([{"role": "user", "content": mail.format(n)}], schema=schema) for n in range(10)]
    for stream in streams:
        jsonschema.validate(json.loads(stream.wait().text), schema)
    assert smol.verify(stored(streams[0].result)) == streams[0].result
