"""Chat templates that work as those of four families do, each with a tokenizer that has its markers."""

from tokenizers import AddedToken

from intattn.runtime.text.assets import TEXT_FILES, TextAssets
from intattn.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import byte_tokenizer
from tests.runtime.text.layouts import piece_tokenizer, save_text

# Looks back for the last question, drops the thinking before it, and groups tool results.
_QWEN = r"""
{%- if tools %}{{ '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}{{ '\n' ~ tool | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- set question = namespace(at=-1) %}
{%- for turn in messages[::-1] %}
    {%- if question.at < 0 and turn.role == 'user' %}{% set question.at = messages | length - loop.index %}{% endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set said = turn.content if turn.content is string else '' %}
    {%- if turn.role == 'tool' %}
        {%- if loop.first or messages[loop.index0 - 1].role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\n<tool_response>\n' + said + '\n</tool_response>' }}
        {%- if loop.last or messages[loop.index].role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
        {%- continue %}
    {%- endif %}
    {%- if turn.role == 'assistant' and loop.index0 < question.at and '</think>' in said %}
        {%- set said = said.split('</think>')[-1].lstrip('\n') %}
    {%- elif turn.reasoning_content %}{% set said = '<think>' + turn.reasoning_content + '</think>' + said %}
    {%- endif %}
    {{- '<|im_start|>' + turn.role + '\n' + said }}
    {%- for call in turn.tool_calls %}{{ '\n<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
# Trims messages, indents its tools, and writes tool results as JSON.
_LLAMA = r"""
{%- macro header(role) %}{{ '<|start_header_id|>%s<|end_header_id|>\n\n' % role }}{% endmacro %}
{{- bos_token + header('system') + 'Date: ' + (date_string | default('today')) }}
{%- if tools %}{{ '\nCall one as {"name": ..., "parameters": ...}.' }}{% endif %}
{%- for tool in tools or [] %}{{ '\n' + tool | tojson(indent=4) }}{% endfor %}
{%- if messages[0]['role'] == 'system' %}{{ messages[0]['content'] | trim }}{% set messages = messages[1:] %}{% endif %}
{{- '<|eot_id|>' }}
{%- for turn in messages %}{{ header(turn.role) }}
    {%- if 'tool_calls' in turn %}{{ turn.tool_calls | map(attribute='function') | list | tojson(ensure_ascii=true) }}
    {%- elif turn.role == 'tool' %}{{ turn.content | tojson }}
    {%- else %}{{ turn.content | trim }}
    {%- endif %}{{ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""
# Appends to one long string, and puts the tools before the last question.
_MISTRAL = r"""
{%- set questions = messages | selectattr('role', 'equalto', 'user') | list %}
{%- set out = namespace(text=bos_token) %}
{%- for turn in messages %}
    {%- if tools is not none and turn == questions[-1] %}
        {%- set out.text = out.text + '[AVAILABLE_TOOLS] ' + tools | tojson + '[/AVAILABLE_TOOLS]' %}
    {%- endif %}
    {%- if turn.tool_calls is defined %}
        {%- set out.text = out.text + '[TOOL_CALLS] ' + turn.tool_calls | tojson + eos_token %}
    {%- elif turn.role == 'assistant' %}{% set out.text = out.text + ' ' + turn.content | trim + eos_token %}
    {%- elif turn.role == 'tool' %}{% set out.text = out.text + '[TOOL_RESULTS] ' + turn.content + '[/TOOL_RESULTS]' %}
    {%- else %}{% set out.text = out.text + '[INST] ' + turn.content + '[/INST]' %}
    {%- endif %}
{%- endfor %}
{{- out.text }}"""
# Reads lists of parts, and for each turn goes through all those before it.
_GEMMA = r"""
{{- bos_token }}
{%- for turn in messages %}
    {%- set before = namespace(role=none) %}
    {%- for earlier in messages[:loop.index0] %}{% set before.role = earlier.role %}{% endfor %}
    {%- if before.role == turn.role == 'user' %}{{ raise_exception('roles must alternate') }}{% endif %}
    {{- '<start_of_turn>' + turn.role.replace('assistant', 'model') + '\n' }}
    {%- if turn.content is string %}{{ turn.content | trim }}
    {%- else %}{% for part in turn.content if part.type == 'text' %}{{ part.text | trim }}{% endfor %}
    {%- endif %}
    {%- for call in turn.tool_calls %}{{ '{}({})'.format(call.function.name, call.function.arguments) }}{% endfor %}
    {{- '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

_TEMPLATES = {"qwen": _QWEN, "llama": _LLAMA, "mistral": _MISTRAL, "gemma": _GEMMA}
MARKERS = {
    "qwen": ["<|im_start|>", "<|im_end|>"],
    "llama": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "mistral": ["[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"],
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "a + b, if a < b", "parameters": {}}}]


def save_style(folder, style):
    backend = {"mistral": piece_tokenizer("metaspace"), "gemma": piece_tokenizer(None)}.get(style) or byte_tokenizer()
    backend.add_special_tokens(MARKERS[style])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>", "<tool_call>")])
    return save_text(folder, backend, chat_template=_TEMPLATES[style])


def tokenizer_of(folder):
    """By way of the bytes that a model file stores."""
    assets = TextAssets.from_files({name: folder / name for name in TEXT_FILES if (folder / name).exists()})
    return Tokenizer(TextAssets.from_bytes(assets.to_bytes(), assets.amendments))


def with_template(template):
    return Tokenizer(TextAssets(byte_tokenizer().to_str(), template, {"bos_token": "<s>", "eos_token": "</s>"}))


def said(role, content, **more):
    return {"role": role, "content": content} | more


def call(**arguments):
    return [{"type": "function", "function": {"name": "add", "arguments": arguments}}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]
