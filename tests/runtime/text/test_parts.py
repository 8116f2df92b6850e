import random

import pytest

from intattn.runtime.text.call_forms import LLAMA, MISTRAL, MISTRAL_NAMED, TAGGED, Call
from intattn.runtime.text.parts import ReplyLayout, Splitter

ADD, NOW = Call("add", {"a": "</tool_call> é"}), Call("now", {})
ONE = TAGGED.write([NOW])


def layout(form=TAGGED, **more):
    return ReplyLayout(form=form, tools=("add", "now"), **{"may_think": True} | more)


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
        (layout(is_thinking=True), f"a {ONE}</think>b", f"a {ONE}", "b", []),
        (layout(), f"<think></think>\nSo:\n{TAGGED.write([ADD, NOW])}\n", "", "So:", [ADD, NOW]),
        (layout(), f"a\n{ONE} b", "", "a\nb", [NOW]),
        (layout(), '<tool_call>[{"name": "now"}]', "", "", [NOW]),
        (layout(), f'{ONE}\n<tool_call>\n{{"na', "", '{"na', [NOW]),
        (layout(), "a " + ONE.replace("now", "other"), "", "a " + ONE.replace("now", "other"), []),
        (layout(), ONE.replace("{}", '{"a": NaN}'), "", ONE.replace("{}", '{"a": NaN}'), []),
        (layout(), "<tool_call>" + "[" * 5000, "", "<tool_call>" + "[" * 5000, []),
        (layout(LLAMA), f" <|python_tag|>{LLAMA.write([ADD])}; {LLAMA.write([NOW])}", "", "", [ADD, NOW]),
        (layout(bare_calls=True), '<think></think> {"name": "now", "arguments": {}}', "", "", [NOW]),
        (layout(), '{"name": "now", "arguments": {}}', "", '{"name": "now", "arguments": {}}', []),
        (layout(LLAMA), '{"name": "Ann"} ', "", '{"name": "Ann"} ', []),
        (layout(LLAMA), f"Say {LLAMA.write([NOW])}", "", f"Say {LLAMA.write([NOW])}", []),
        (layout(MISTRAL), "a" + MISTRAL.write([ADD, NOW]), "", "a", [ADD, NOW]),
        (layout(MISTRAL), '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a"}]', "", "", [NOW]),
        (layout(MISTRAL_NAMED), MISTRAL_NAMED.write([ADD, NOW]), "", "", [ADD, NOW]),
        (layout(MISTRAL_NAMED), "[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}", "", "", [NOW]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_reply_splits_alike_in_any_pieces(given, text, reasoning, answer, calls):
    rng = random.Random(0)
    for cuts in (0, 1, 1, 3, 3, 9, len(text)):
        ends = sorted(rng.sample(range(len(text)), min(cuts, len(text))))
        *pieces, last = (text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True))
        splitter = Splitter(given)
        parts = [*map(splitter.push, pieces), splitter.finish(last)]
        assert ["".join(column) for column in zip(*parts, strict=True)] == [reasoning, answer]
        assert splitter.calls == calls


def test_only_what_is_in_doubt_is_held_back():
    splitter = Splitter(layout())
    assert [splitter.push(piece) for piece in ("<think>a ", "b</think>c <", "d")] == [
        ("a", ""),
        (" b", "c"),
        ("", " <d"),
    ]
