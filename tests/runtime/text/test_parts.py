import json
import random
from itertools import chain, groupby

import pytest

from intattn.runtime.tables.forms import CALL_FORMS, TAGGED, THINKING_FORMS
from intattn.runtime.text.calls.reading import Calling
from intattn.runtime.text.calls.writing import Call, write_calls
from intattn.runtime.text.parts import Parts, ReplyLayout, Splitter

LLAMA, MISTRAL, MISTRAL_NAMED, XML, LFM = map(CALL_FORMS.get, ("llama", "mistral", "mistral, named", "xml", "lfm"))
THINK, BRACKETED, CHANNEL = THINKING_FORMS
ADD, NOW = Call("add", {"a": "</tool_call> é"}), Call("now", {})
ONE = write_calls(TAGGED, [NOW])
OTHER = ONE.replace("now", "other")
DEFINITION = '{"type": "object", "properties": {"a": {"type": "string"}}}'
TYPES = {"add": {"a": {"string"}, "n": {"number"}, "o": {"string", "null"}}, "now": {}}


def layout(form=TAGGED, thinking=THINK, **more):
    return ReplyLayout(thinking, Calling(form, TYPES, **more))


def tagged(arguments, key="arguments"):
    return f'<tool_call>{{"name": "add", "{key}": {arguments}}}</tool_call>'


def xml(**values):
    return write_calls(XML, [Call("add", values)])


def split(given, text, rng, cuts):
    """Its pieces, and its calls."""
    ends = sorted(rng.sample(range(len(text)), min(cuts, len(text))))
    *parts, last = (text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True))
    splitter = Splitter(given)
    pieces = [*chain.from_iterable(map(splitter.push, parts)), *splitter.push(last, is_last=True)]
    runs = groupby(pieces, lambda piece: piece.kind)
    return [(kind, "".join(piece.text for piece in run)) for kind, run in runs], splitter.calls


@pytest.mark.parametrize(
    ("given", "text", "reasoning", "answer", "calls"),
    [
        (ReplyLayout(), f" <think>a</think> {ONE} ", "", f" <think>a</think> {ONE} ", []),
        (layout(), " plain <tool text \n", "", " plain <tool text \n", []),
        (layout(), "", "", "", []),
        (layout(), " <thi", "", " <thi", []),
        (layout(), "\n<think>\n a \n b\n</think>\n\n c ", "a \n b", "c ", []),
        (layout(), "<think>a </thi", "a </thi", "", []),
        (layout(), "a<think>b</think>", "", "a<think>b</think>", []),
        (layout(thinking=THINK._replace(start="")), f"a {ONE}</think>b", f"a {ONE}", "b", []),
        (layout(), f"<think></think>\nSo:\n{write_calls(TAGGED, [ADD, NOW])}\n", "", "So:", [ADD, NOW]),
        (layout(), f"a\n{ONE} b", "", "a\nb", [NOW]),
        (layout(), '<tool_call>[{"name": "now"}]', "", "", [NOW]),
        (layout(), f'{ONE}\n<tool_call>\n{{"na', "", '{"na', [NOW]),
        (layout(), "a " + ONE.replace("now", "other"), "", "a " + ONE.replace("now", "other"), []),
        (layout(), ONE.replace("{}", '{"a": NaN}'), "", ONE.replace("{}", '{"a": NaN}'), []),
        (layout(), "<tool_call>" + "[" * 5000, "", "<tool_call>" + "[" * 5000, []),
        (layout(LLAMA), f" <|python_tag|>{write_calls(LLAMA, [ADD])}; {write_calls(LLAMA, [NOW])}", "", "", [ADD, NOW]),
        (layout(bare=True), '<think></think> {"name": "now", "arguments": {}}', "", "", [NOW]),
        (layout(), '{"name": "now", "arguments": {}}', "", '{"name": "now", "arguments": {}}', []),
        (layout(LLAMA), '{"name": "Ann"} ', "", '{"name": "Ann"} ', []),
        (layout(LLAMA), f"Say {write_calls(LLAMA, [NOW])}", "", f"Say {write_calls(LLAMA, [NOW])}", []),
        (layout(MISTRAL), "a" + write_calls(MISTRAL, [ADD, NOW]), "", "a", [ADD, NOW]),
        (layout(MISTRAL), '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a"}]', "", "", [NOW]),
        (layout(MISTRAL_NAMED), write_calls(MISTRAL_NAMED, [ADD, NOW]), "", "", [ADD, NOW]),
        (layout(MISTRAL_NAMED), "[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}", "", "", [NOW]),
        (layout(thinking=BRACKETED), "[THINK]a[/THINK]b", "a", "b", []),
        (layout(thinking=CHANNEL), "<|channel>thought\na\n<channel|>b", "a", "b", []),
        (layout(), f"{ONE}\nAnd now:\n{ONE} Done.", "", "And now:\nDone.", [NOW, NOW]),
        (layout(bare=True), '{"name": "now"} And now: {"name": "now"} {a}', "", "And now:\n{a}", [NOW, NOW]),
        (layout(), f"{OTHER}\n{ONE}", "", OTHER.removesuffix("\n</tool_call>"), [NOW]),
        (layout(), f"<tool_call>{{broken</tool_call> {ONE}", "", "<tool_call>{broken</tool_call>", [NOW]),
        (layout(MISTRAL), '[TOOL_CALLS][{"name": "x"}, {"name": "now"}]', "", '[TOOL_CALLS][{"name": "x"}', [NOW]),
        (layout(), tagged('{"a": "b"}', "args"), "", "", [Call("add", {"a": "b"})]),
        (layout(), tagged(json.dumps('{"a": "b"}')), "", "", [Call("add", {"a": "b"})]),
        (layout(), tagged('{"a": "b\nc",}'), "", "", [Call("add", {"a": "b\nc"})]),
        (layout(), tagged(r'{"a": "\ud83d\ude00\ud83d\d"}'), "", "", [Call("add", {"a": "😀\ufffd\\d"})]),
        (layout(), '<tool_call>{"arguments": {"a": 1}, "name": "add"}', "", "", [Call("add", {"a": 1})]),
        *((layout(), text, "", text, []) for text in (tagged('"b"', "a"), tagged(DEFINITION, "parameters"))),
        *((layout(), text, "", text, []) for text in (tagged('"Adds"', "description"), tagged('{"n": 1e400}'))),
        (layout(XML), xml(a="1", n=1, o="None", z=[2]), "", "", [Call("add", {"a": "1", "n": 1, "o": None, "z": [2]})]),
        (layout(XML), xml(a="\n  indented\n", n="x"), "", "", [Call("add", {"a": "\n  indented\n", "n": "x"})]),
        (layout(LFM), "<|tool_call_start|>[add(a='it's', o=None)]", "", "", [Call("add", {"a": "it's", "o": None})]),
        (layout(LFM), write_calls(LFM, [NOW]) + "now() is it", "", "now() is it", [NOW]),
        (layout(alone=True, is_held=True), f'"{ONE}"', "", f'"{ONE}"', []),
        (layout(bare=True, is_held=True), '{"id": 1, "name": "now"}', "", '{"id": 1, "name": "now"}', []),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_reply_splits_alike_in_any_pieces(given, text, reasoning, answer, calls):
    rng = random.Random(0)
    whole, _ = split(given, text, rng, 0)
    for cuts in (0, 1, 1, 3, 3, 9, len(text)):
        pieces, found = split(given, text, rng, cuts)
        assert (Parts.of(pieces), found, pieces) == ((reasoning, answer), calls, whole)


def test_only_what_is_in_doubt_is_held_back():
    splitter = Splitter(layout())
    assert [Parts.of(splitter.push(piece)) for piece in ("<think>a ", "b</think>c <", "d")] == [
        ("a", ""),
        (" b", "c"),
        ("", " <d"),
    ]


@pytest.mark.parametrize("form", CALL_FORMS.values(), ids=CALL_FORMS)
def test_arguments_come_as_they_are_written_and_a_cut_call_never_reads_as_whole(form):
    text = write_calls(form, [Call("add", {"a": "a long text, then more"})])
    splitter = Splitter(layout(form))
    assert splitter.push(text[: text.index(", then")]) == [("call", "add"), ("arguments", '{"a": "a long text')]
    for end in range(len(text)):
        pieces, calls = split(layout(form), text[:end], random.Random(0), 0)
        if not calls:
            assert Parts.of(pieces).answer == text[:end] and not dict(pieces).get("arguments", "").endswith("}")
