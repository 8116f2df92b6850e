"""A chat template for each form of calls. Each writes calls by itself, and knows nothing of the product's table."""

from tokenizers import AddedToken

from tests.checkpoints import byte_tokenizer, save_llama
from tests.runtime.text.layouts import save_text

_FRAME = """
{%- macro spelled(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
    {%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort(true) %}
        {{- k }}:{{ spelled(x) }}{{ ',' * (not loop.last) }}
        {%- endfor %}{{ '}' }}
    {%- elif v is sequence %}[{% for x in v %}{{ spelled(x) }}{{ ',' * (not loop.last) }}{% endfor %}]
    {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}{{ '<|im_start|>system\\nOFFER' ~ tools | tojson ~ '<|im_end|>' }}{% endif %}
{%- for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' }}
    {%- if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
    {{- turn.content }}CALLS{{ '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def _each(body, opening="", joiner="", closing=""):
    loop = "{% for call in turn.tool_calls %}{% set f = call.function %}"
    loop += body + "{% if not loop.last %}{{ '" + joiner + "' }}{% endif %}{% endfor %}"
    return "{% if turn.tool_calls %}{{ '" + opening + "' }}" + loop + "{{ '" + closing + "' }}{% endif %}"


def _arguments(body):
    return "{% for k, v in f.arguments.items() %}" + body + "{% endfor %}"


_JSON, _BARE = "{{ f | tojson }}", "(v if v is string else v | tojson)"
_XML_VALUE = "(v | tojson if v is mapping or (v is sequence and v is not string) else v | string)"
_XML = _arguments("{{ '<parameter=' ~ k ~ '>\\n' ~ " + _XML_VALUE + " ~ '\\n</parameter>\\n' }}")
_GLM = _arguments("{{ '<arg_key>' ~ k ~ '</arg_key><arg_value>' ~ " + _BARE + " ~ '</arg_value>' }}")
_GLM_LINES = _GLM.replace("</arg_key>", "</arg_key>\\n").replace("</arg_value>", "</arg_value>\\n")
_PYTHON = _arguments("{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' * (not loop.last) }}")
_LIQUID = "<|tool_call_start|>", "<|tool_call_end|>"
# By form: how it writes a turn's calls, the special tokens that it has, and how it offers the tools.
FORMS = {
    "tagged": (_each("{{ '\\n<tool_call>\\n' }}" + _JSON + "{{ '\\n</tool_call>' }}"), (), ""),
    "llama": (_each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'), (), "<|start_header_id|>"),
    "mistral": (_each(_JSON, "[TOOL_CALLS][", ", ", "]"), ("[TOOL_CALLS]",), ""),
    "mistral, spaced": (_each(_JSON, "[TOOL_CALLS] [", ", ", "]"), ("[TOOL_CALLS]",), ""),
    "mistral, named": (
        _each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ("[TOOL_CALLS]", "[ARGS]"),
        "",
    ),
    "xml": (
        _each(
            "{{ '<tool_call>\\n<function=' ~ f.name ~ '>\\n' }}" + _XML + "{{ '</function>\\n</tool_call>' }}",
            "",
            "\\n",
        ),
        (),
        "",
    ),
    "glm": (_each("<tool_call>{{ f.name }}" + _GLM + "</tool_call>"), ("<arg_value>", "</arg_value>"), ""),
    "glm, in lines": (_each("{{ '\\n<tool_call>' ~ f.name ~ '\\n' }}" + _GLM_LINES + "</tool_call>"), (), ""),
    "gemma": (
        _each("<|tool_call>call:{{ f.name }}{{ spelled(f.arguments) }}<tool_call|>"),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
        "",
    ),
    "lfm": (_each("{{ f.name }}(" + _PYTHON + ")", _LIQUID[0] + "[", ", ", "]" + _LIQUID[1]), _LIQUID, ""),
    # These leave the writing of calls to the caller.
    "lfm, unwritten": ("", _LIQUID, "List of tools: "),
    "granite": ("", ("<|tool_call|>",), "<|start_of_role|>Answer with <|tool_call|> and a list. "),
    "phi": ("{% if turn.tools %}<|tool|>{{ turn.tools }}<|/tool|>{% endif %}", ("<|tool_call|>", "<|/tool_call|>"), ""),
}


def save_form(folder, name, *, has_special_markers=False, **config):
    """A tiny checkpoint with that form's template."""
    calls, markers, offer = FORMS[name]
    backend = byte_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *(markers if has_special_markers else ())])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    save_text(folder, backend, chat_template=_FRAME.replace("CALLS", calls).replace("OFFER", offer))
    return save_llama(folder, tokenizer=False, vocab_size=288, max_position_embeddings=8192, **config)
