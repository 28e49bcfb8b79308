"""The built-in ChatML template, for a base model that has none."""

import json

CHATML = "chatml"
CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")

_SOURCE = r"""
{%- set has_system = messages and messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (messages[0].content + '\n\n' if has_system else '') + 'You may call these tools:' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages[1 if tools and has_system else 0:] %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}
"""


def chatml_source(bos: str) -> str:
    """The template for a tokenizer that begins every text with `bos`."""
    return (f"{{{{- {json.dumps(bos, ensure_ascii=False)} }}}}" if bos else "") + _SOURCE.strip()
