"""How models write tool calls and thinking, an entry each. native/tools/make_formats.py writes them out for the page.

An entry is all that the parser, the writer and the grammar know of its form. The parser ignores its white space.
"""

from typing import NamedTuple


class Syntax(NamedTuple):
    """Arguments are `start`, then each as `key`, its value and `after` with `separator` between, and then `end`."""

    start: str
    key: str  # %s is the argument's name
    after: str
    separator: str
    end: str
    # Around a string, which then has no escapes. Empty if an argument's string stands bare, and None for JSON's.
    quote: str | None = None
    sorts: bool = False  # keys come in the order of the alphabet


JSON = Syntax("{", '"%s": ', "", ", ", "}")
_PYTHON = Syntax("(", "%s=", "", ", ", ")")
_GEMMA = Syntax("{", "%s:", "", ",", "}", '<|"|>', sorts=True)
_XML = Syntax("", "<parameter=%s>\n", "\n</parameter>\n", "", "</function>", "")
_GLM = Syntax("", "<arg_key>%s</arg_key><arg_value>", "</arg_value>", "", "</tool_call>", "")
_GLM_LINES = _GLM._replace(key="<arg_key>%s</arg_key>\n<arg_value>", after="</arg_value>\n")


class CallForm(NamedTuple):
    """Calls are `opening`, `lead`, then each as `head`, its arguments and `foot` with `joiner` between, then `end`."""

    signs: tuple[str, ...]  # a chat template has this form if its source holds all of these
    opening: str  # empty if a call is known only by being the whole reply
    lead: str
    head: str  # %s is the tool's name
    foot: str
    joiner: str | None  # None if a reply has one call at most
    end: str
    syntax: Syntax = JSON
    unless: str | None = None  # a sign of some other form
    other_opening: str = ""  # that its models write too, whatever the template tells them
    id_mark: str = ""  # the model may write this and an id of its own after the name
    turn_end: str = ""  # the token with which the model then waits for the results
    short_ids: bool = False  # its templates take only ids of nine letters and digits
    tools_in_system: bool = False  # they take the tools as JSON in the system message, and not as a variable
    result_role: str = "tool"


_NAMED = '{"name": "%s", "arguments": '
_TAGS = "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
_MISTRAL = CallForm(("[TOOL_CALLS]",), "[TOOL_CALLS]", "[", _NAMED, "}", ", ", "]", short_ids=True)
_LIQUID = CallForm(("<|tool_call_start|>",), "<|tool_call_start|>", "[", "%s", "", ", ", "]<|tool_call_end|>", _PYTHON)
_ZHIPU = CallForm(("</arg_key><arg_value>",), "<tool_call>", "", "%s", "", "<tool_call>", "", _GLM)
TAGGED = CallForm(("<tool_call>",), "<tool_call>", "\n", _NAMED, "}", *_TAGS, unless="<function=")

# The first whose signs fit is the template's.
CALL_FORMS = {
    "mistral, named": _MISTRAL._replace(
        signs=("[TOOL_CALLS]", "[ARGS]"), lead="", head="%s[ARGS]", foot="", joiner="[TOOL_CALLS]", end=""
    )._replace(id_mark="[CALL_ID]"),
    "mistral, spaced": _MISTRAL._replace(signs=("[TOOL_CALLS] ",), lead=" ["),
    "mistral": _MISTRAL,
    "xml": CallForm(
        ("<tool_call>", "<function=", "<parameter="), "<tool_call>", "\n", "<function=%s>\n", "", *_TAGS, _XML
    ),
    "glm": _ZHIPU._replace(turn_end="<|observation|>"),
    "glm, in lines": _ZHIPU._replace(
        signs=("<arg_key>",), head="%s\n", joiner="\n<tool_call>", syntax=_GLM_LINES, turn_end="<|observation|>"
    ),
    "gemma": CallForm(
        ("<|tool_call>call:",), "<|tool_call>", "", "call:%s", "", "<tool_call|><|tool_call>", "<tool_call|>", _GEMMA
    )._replace(turn_end="<|tool_response>"),
    "lfm": _LIQUID,
    "lfm, unwritten": _LIQUID._replace(signs=("List of tools: ", "<|im_start|>"), unless="<tool_call>"),
    "phi": CallForm(("<|/tool|>",), "<|tool_call|>", "[", _NAMED, "}", ", ", "]<|/tool_call|>")._replace(
        tools_in_system=True, result_role="tool_response"
    ),
    "granite": CallForm(("<|tool_call|>", "<|start_of_role|>"), "<|tool_call|>", "[", _NAMED, "}", ", ", "]")._replace(
        other_opening="<tool_call>"
    ),
    "tagged": TAGGED,
    "llama": CallForm(
        ("<|start_header_id|>", '"parameters": '), "", "", '{"name": "%s", "parameters": ', "}", None, ""
    )._replace(unless="<function="),
}


class Thinking(NamedTuple):
    """A reply may open with a thought between these."""

    start: str  # empty if the prompt has opened it already
    end: str


# A model has the first whose end is in its chat template, or else in its vocabulary.
THINKING_FORMS = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)
