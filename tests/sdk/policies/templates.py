"""Every chat template that trl ships, each with a tokenizer that has its control tokens."""

import importlib.util
import re
from pathlib import Path

from tests.tiny import tiny_tokenizer

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.jinja"))}
# trl ships none for Kimi K2 or for Mistral's list of calls. These write what those models do.
SOURCES["kimi"] = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.role }}"
    "<|im_middle|>{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
SOURCES["mistral_list"] = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('id') }}"
    "{% endif %}[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}[/TOOL_RESULTS]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}'
    "{% endfor %}]{{ eos_token }}{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)

_TOKEN = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<｜[^<>｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>'
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|function_calls)>"
)


def tokenizer_of(name):
    """None of its control tokens is flagged as special, but for the end of the text."""
    tokenizer = tiny_tokenizer(SOURCES[name], eos="<EOS>", special=(), bos="<BOS>")
    tokenizer.add_tokens(sorted(set(_TOKEN.findall(SOURCES[name]))))
    return tokenizer
