"""A template that runs away is refused, and one that does a real template's work is not."""

import pytest

from tests.runtime.text.styles import MARKERS, TOOLS, call, said, tokenizer_of, with_template

HELLO = [said("user", "Hello")]
LONG = "{% set long = 'ab ' * 300000 %}"
# 2^40 items in the memory of 40.
SHARED = "{% set box = namespace(x=[1]) %}{% for _ in range(40) %}{% set box.x = [box.x, box.x] %}{% endfor %}"


def repeated(body):
    return "{% for _ in range(99999) %}" + body + "{% endfor %}"


def doubled(start, expression):
    return "{% set box = namespace(x=" + start + ") %}" + repeated("{% set box.x = " + expression + " %}")


RUNAWAYS = {
    "nested loops": repeated(repeated("")),
    "filtered loop": repeated("{% for _ in range(99999) if false %}{% endfor %}"),
    "macros": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    "repeat": '{{ "ab " * 10**7 }}',
    "repeat a list": "{{ (10**10 * [1]) | length }}",
    "power": "{{ 9 ** (9 ** 9) }}",
    "square": doubled("3", "box.x * box.x"),
    "add": doubled("'a'", "box.x + box.x"),
    "concatenate": doubled("'a'", "box.x ~ box.x"),
    "escape": doubled("'\"'", "box.x | tojson"),
    "output": LONG + repeated("{{ long }}"),
    "block": LONG + "{% set all %}" + repeated("{{ long }}") + "{% endset %}",
    "search": LONG + repeated("{% if 'c' in long %}{% endif %}"),
    "slice": LONG + repeated("{% set _ = long[1:] %}"),
    "method": LONG + repeated("{% set _ = long.count('c') %}"),
    "replace": LONG + "{{ long.replace('a', long) }}",
    "join": LONG + "{{ long.join(long) }}",
    "join filter": LONG + "{{ range(9999) | map('string') | join(long) }}",
    "pad": "{{ 'a'.ljust(10**10) }}",
    "center": "{{ 'a' | center(width=10**10) }}",
    "indent": "{{ [[1]] | tojson(indent=10**10) }}",
    "percent": "{{ '%9999999999d' % 1 }}",
    "format": "{{ '{:9999999999}'.format(1) }}",
    "computed width": "{{ '{:{}}'.format(1, 10**10) }}",
    "print shared": SHARED + "{{ box.x }}",
    "compare shared": SHARED + "{{ box.x == [box.x] }}",
    "source": "a" * 300_000,
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_is_refused(name):
    with pytest.raises(ValueError, match=r"chat template failed.*(too much work|more than|computed width)"):
        with_template(RUNAWAYS[name]).encode_chat(HELLO)


@pytest.mark.parametrize("style", MARKERS)
def test_real_templates_pass_on_long_conversations(styles, style):
    answer = [said("assistant", None, tool_calls=call(a=1)), said("tool", "c" * 200)]
    messages = [message for turn in range(200) for message in (said("user", f"a {turn} " * 50), *answer)]
    tokenizer, arguments = tokenizer_of(styles[style]), {"tools": TOOLS * 100}
    text = tokenizer.decode(tokenizer.encode_chat(messages, template_args=arguments))
    assert text.count("c" * 200) == 200


@pytest.mark.parametrize("style", MARKERS)
def test_a_huge_message_is_refused_for_its_length_alone(styles, style):
    with pytest.raises(ValueError, match="too long for the context"):
        tokenizer_of(styles[style]).encode_chat([said("user", "ab " * 3_000_000)], limit=100)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'%s=%3d' % ('a', 1)", "a=  1"),
        ("'{}{x:>3}'.format(1, x=2)", "1  2"),
        ("'-'.join(['a', 'b'] | map('upper'))", "A-B"),
        ("[1, 2, 3] | reverse | select('gt', 1) | join(',')", "3,2"),
        ("{'a': 1} | items | list | count", "1"),
        ("'a\nb' | indent(2) | replace('a', 'cc', 1)", "cc\n  b"),
        ("(2 ** 5 // 3 - 1) ~ '=' * 2", "9=="),
        ("[1] | tojson(indent=1, separators=(',', ':'))", "[\n 1\n]"),
        ("nothing | default('a') ~ nothing | length ~ nothing | join", "a0"),
        ("1 < 2 < 3 and 'a' not in {'b': 1}.keys()", "True"),
    ],
)
def test_paying_changes_no_value(expression, expected):
    assert bytes(with_template("{{ " + expression + " }}").encode_chat(HELLO)).decode() == expected
