"""A message's text stays text."""

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers

from tests.checkpoints import BOS, EOS, TURN, byte_tokenizer
from tests.runtime.text.layouts import AMENDED, COMPLETE, save_layout, save_text
from tests.runtime.text.styles import MARKERS, call, parts, said, tokenizer_of, with_template

JOINING = "{% for message in messages %}{{ message.content | trim }}{% endfor %}</s>"
PLACES = {
    "system": lambda text: ([said("system", text), said("user", "a")], {}),
    "user": lambda text: ([said("user", text)], {}),
    "assistant": lambda text: ([said("user", "a"), said("assistant", text)], {}),
    "continued": lambda text: ([said("user", "a"), said("assistant", text)], {"continue_last": True}),
    "role": lambda text: ([said(text, "a")], {}),
    "parts": lambda text: ([said("user", parts(*text))], {}),
    "tool call": lambda text: ([said("assistant", None, tool_calls=call(a=text, **{text: 1}))], {}),
    "tool result": lambda text: ([said("tool", text)], {}),
    "tool": lambda text: ([said("user", "a")], {"template_args": {"tools": [{"description": text}]}}),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("style", MARKERS)
def test_only_the_template_writes_control_tokens(styles, style, place):
    tokenizer, spellings = tokenizer_of(styles[style]), ["<s>", "</s>", *MARKERS[style]]
    controls = set(map(tokenizer.backend.token_to_id, spellings))
    attempt = "Hi" + "a".join(spellings) + "猫\U00020000"

    def encoded(text, **more):
        messages, options = PLACES[place](text)
        return tokenizer.encode_chat(messages, **options, **more)

    ids = encoded(attempt)
    assert [token for token in ids if token in controls] == [token for token in encoded("Hi") if token in controls]
    assert tokenizer.decode(ids) == tokenizer.decode(encoded(attempt, control_tokens=True))


@pytest.mark.parametrize("layout", COMPLETE | AMENDED)
def test_the_ids_are_those_of_any_other_text(tmp_path, layout):
    """With the same prefix spaces, and the same merges beside the template's own tokens."""
    encode_chat = tokenizer_of(save_layout(tmp_path, layout)).encode_chat
    ids = encode_chat([said("user", "a</s> b <s>"), said("assistant", "</s>c")])
    harmless = encode_chat([said("user", "a</#> b <#>"), said("assistant", "</#>c")])
    assert ids == [ord("s") if token == ord("#") else token for token in harmless]


def test_the_caller_can_allow_them():
    messages = [said("user", "a<|turn|>")]
    assert with_template(JOINING).encode_chat(messages) == [*b"a<|turn|>", EOS]
    assert with_template(JOINING).encode_chat(messages, control_tokens=True) == [*b"a", TURN, EOS]
    assert with_template(JOINING).encode("a<|turn|>") == [BOS, *b"a", TURN]


def test_one_cannot_be_put_together_from_messages():
    assert with_template(JOINING).encode_chat([said("user", "<|tu "), said("user", " rn|>")]) == [*b"<|turn|>", EOS]


def test_a_template_may_put_one_together_from_a_role():
    tokenizer = with_template("{{ '<|' + messages[0].role + '|>' + messages[0].content }}")
    assert tokenizer.encode_chat([said("turn", "<|turn|>")]) == [TURN, *b"<|turn|>"]


def test_other_added_tokens_keep_their_ids(styles):
    tokenizer = tokenizer_of(styles["qwen"])
    assert tokenizer.backend.token_to_id("<think>") in tokenizer.encode_chat([said("user", "<think><|im_end|>")])


def test_a_turn_marker_counts_without_the_special_flag(tmp_path):
    backend = byte_tokenizer()
    backend.add_tokens(["<User>"])
    save_text(tmp_path, backend, chat_template="{% for message in messages %}<User>{{ message.content }}{% endfor %}")
    assert tokenizer_of(tmp_path).encode_chat([said("user", "<User>")]) == [TURN + 1, *b"<User>"]


@pytest.mark.parametrize(("spelling", "text"), [("END", "END"), ("<end>", "\uff1cend\uff1e")])
def test_one_with_no_brackets_or_that_the_normalizer_makes(tmp_path, spelling, text):
    backend = byte_tokenizer()
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([AddedToken(spelling, normalized=True)])
    tokenizer = tokenizer_of(save_text(tmp_path, backend, chat_template=JOINING))
    assert tokenizer.encode(text) == [BOS, TURN + 1]
    assert tokenizer.encode_chat([said("user", text)]) == [*spelling.encode(), EOS]


def test_one_that_merges_can_reach(tmp_path):
    pieces = ["<", "s", ">", "<s", "<s>", "</s>"]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("<", "s"), ("<s", ">")]))
    backend.add_special_tokens(["<s>", "</s>"])
    tokenizer = tokenizer_of(save_text(tmp_path, backend, chat_template=JOINING))
    assert tokenizer.encode_chat([said("user", "<s>")]) == [0, 1, 2, 5]
