"""What `encode_chat` takes, and that it gives the ids of `apply_chat_template`."""

import copy
from dataclasses import make_dataclass

import pytest

from tests.runtime.text.styles import MARKERS, TOOLS, call, parts, said, tokenizer_of, with_template

HELLO = [said("user", "Hello")]
CALLING = {"role": "assistant", "tool_calls": call(a=1, b="[2] < 猫")}
RESULTS = [said("tool", "3"), said("tool", '{"sum": [3]}')]
CHATS = {
    "plain": ([said("system", " Be brief. "), *HELLO, said("assistant", "a b"), said("user", " c\n")], {}),
    "brackets": ([said("user", "if a < b[0] || c > 1: <div>, <|other|>, [INS]")], {}),
    "thinking": ([*HELLO, said("assistant", "<think>a < b</think>\n[c]"), *HELLO], {}),
    "reasoning": ([*HELLO, said("assistant", "b", reasoning="a")], {}),
    "content absent": ([*HELLO, CALLING, *RESULTS], {"tools": TOOLS}),
    "content null": ([*HELLO, CALLING | {"content": None}, *RESULTS], {"tools": TOOLS}),
    "tool_calls null": ([*HELLO, said("assistant", "a", tool_calls=None), *HELLO], {}),
    "arguments": (HELLO, {"enable_thinking": False, "date_string": "1 May"}),
}


@pytest.fixture(scope="module", params=MARKERS)
def both(request, styles, auto_tokenizer):
    return tokenizer_of(styles[request.param]), auto_tokenizer(styles[request.param])


@pytest.mark.parametrize("chat", CHATS)
def test_ids_match_transformers(both, chat):
    (ours, theirs), (messages, arguments) = both, CHATS[chat]
    given = copy.deepcopy(CHATS[chat])
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **arguments)
    assert ours.encode_chat(messages, template_args=arguments) == expected
    assert (messages, arguments) == given


@pytest.mark.parametrize("start", ["The answer is", "a b ", " <b>\n", ""])
def test_continuing_matches_transformers(both, start):
    (ours, theirs), messages = both, [*HELLO, said("assistant", start)]
    expected = theirs.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert ours.encode_chat(messages, continue_last=True) == expected


@pytest.mark.parametrize("continuing", [False, True])
def test_a_template_that_reads_parts_gets_them(styles, auto_tokenizer, continuing):
    messages = [said("user", parts("a ", " b")), said("assistant", parts("c ", "a"))]
    expected = auto_tokenizer(styles["gemma"]).apply_chat_template(
        messages, add_generation_prompt=not continuing, continue_final_message=continuing, return_dict=False
    )
    assert tokenizer_of(styles["gemma"]).encode_chat(messages, continue_last=continuing) == expected


@pytest.mark.parametrize("style", ["qwen", "llama", "mistral"])  # which drop the list, print it, and fail
def test_other_templates_get_the_parts_joined(styles, style):
    encode_chat = tokenizer_of(styles[style]).encode_chat
    roles = ("system", "user", "assistant", "tool")
    assert encode_chat([said(role, parts("a ", "b")) for role in roles]) == encode_chat([said(r, "a b") for r in roles])


def test_a_template_that_needs_content_gets_an_empty_one():
    assert with_template("{{ 'a' + messages[0].content + 'b' }}").encode_chat([said("user", None)]) == [*b"ab"]


def test_a_client_s_message_objects_are_taken(styles):
    encode_chat = tokenizer_of(styles["qwen"]).encode_chat
    assert encode_chat([make_dataclass("Message", ["role", "content"])("user", "Hello")]) == encode_chat(HELLO)


def test_template_helpers_and_fixed_date():
    template = "{% generation %}{{ strftime_now('%d %b %Y') }}{% endgeneration %} {{ {'b': '<é', 'a': 1} | tojson }}"
    assert bytes(with_template(template).encode_chat(HELLO)).decode() == '26 Jul 2024 {"b": "<é", "a": 1}'


def looped():
    message = said("user", "a")
    message["self"] = message
    return [message]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ("hello", {}, "list of dicts"),
        ([], {}, "empty"),
        (["hello"], {}, r"messages\[0\] must be a dict"),
        ([{"content": "a"}], {}, "no 'role'"),
        ([said(1, "a")], {}, r"\['role'\] must be a str"),
        ([said("user", 1)], {}, r"\['content'\] must be a str"),
        ([said("user", ["a"])], {}, r"\['content'\]\[0\] must be a dict"),
        ([said("user", [*parts("a"), {"type": "image_url"}])], {}, r"\[1\] has the type 'image_url'"),
        ([said("user", parts(None))], {}, r"\['text'\] must be a str"),
        ([said("user", "\ud800")], {}, "surrogate"),
        (looped(), {}, "nested too deeply"),
        (HELLO, {"template_args": []}, "template_args must be a dict"),
        (HELLO, {"template_args": {"messages": []}}, "cannot set 'messages'"),
        (HELLO, {"template_args": {"eos_token": ""}}, "cannot set 'eos_token'"),
        (HELLO, {"template_args": {"tools": [len]}}, "tools must be a list of dicts"),
        (HELLO, {"control_tokens": "no"}, "control_tokens must be True or False"),
        ([said("user", None)], {"continue_last": True}, "content to continue"),
        (HELLO * 2, {"continue_last": True}, "leaves out the last message"),
    ],
)
def test_bad_input_names_the_cause(messages, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        with_template("{{ messages[0].content }}").encode_chat(messages, **options)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages | random }}", "random"),
    ],
)
def test_a_failing_template_names_the_cause(template, cause):
    with pytest.raises(ValueError, match=cause):
        with_template(template).encode_chat(HELLO)
