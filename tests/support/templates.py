"""Short chat templates with the markup and the demands of published ones, and the tokens that each needs."""

_MESSAGES = "{% for m in messages %}{% set calls = m.tool_calls | default([]) %}"
_AFTER_LAST_QUESTION = "'user' not in messages[loop.index:] | map(attribute='role')"

_GEMMA = (
    """{% macro spelt(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for k, own in v | dictsort %}{{ k }}:{{ spelt(own) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for own in v %}{{ spelt(own) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{{ '<|think|>' if enable_thinking }}{{ tools | map(attribute='function.name') | join if tools }}"
    + _MESSAGES
    + "{% if m.role != 'tool' %}"
    "{% if loop.first or m.role == 'user' or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}"
    "{% if calls and m.reasoning_content and " + _AFTER_LAST_QUESTION + " %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in calls %}<|tool_call>call:{{ c.function.name }}{{ spelt(c.function.arguments) }}<tool_call|>"
    "{% endfor %}"
    "{% for c in calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>{{ spelt(r.content) }}<tool_response|>{% endfor %}{% endfor %}"
    "{% if m.content or not calls %}{{ m.content }}<|im_end|>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)

_QWEN = (
    "{{ tools | map(attribute='function.name') | join if tools }}" + _MESSAGES + "<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and " + _AFTER_LAST_QUESTION + " %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in calls %}{{ '\n' if not loop.first else '\n\n' if m.content }}<tool_call>\n"
    "<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)


def _mistral(calls, system="{{ system }}"):
    return (
        "{% set system = messages[0].content if messages[0].role == 'system' %}"
        + system
        + "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{{ raise_exception('roles must alternate') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
        "{{ tools | map(attribute='function.name') | join if tools }}"
        + _MESSAGES
        + "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.role == 'assistant' %}{{ m.content }}{% for c in calls %}" + calls + "{% endfor %}<|im_end|>"
        "{% endif %}{% endfor %}"
    )


_ID = "{{ c.id if c.id | length == 9 else raise_exception('an id has nine characters') }}"
_NAME = "[TOOL_CALLS]{{ c.function.name }}"
_ARGUMENTS = "[ARGS]{{ c.function.arguments | tojson }}"
_LISTED = (
    "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (c.function | tojson)[:-1] }}, \"id\": \"" + _ID + '"}'
    "{{ ']' if loop.last }}"
)
_MISTRAL_TOKENS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[ARGS]", "[CALL_ID]"]
_GEMMA_TOKENS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]

# Each with its control tokens, and those that are only added.
TEMPLATES = {
    "gemma 4": (_GEMMA, ["<|turn>", "<|think|>", '<|"|>', *_GEMMA_TOKENS], []),
    "gemma 4 from gguf": (_GEMMA, ["<|turn>", "<|think|>"], ['<|"|>', *_GEMMA_TOKENS]),
    "qwen3.5": (_QWEN, [], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "mistral nemo": (_mistral(_LISTED, "{{ system if messages[-1].role == 'user' }}"), _MISTRAL_TOKENS, []),
    "mistral small": (_mistral(f"{_NAME}[CALL_ID]{_ID}{_ARGUMENTS}"), _MISTRAL_TOKENS, []),
    "ministral": (
        _mistral(_NAME + _ARGUMENTS, "{{ system or 'Think between [THINK] and [/THINK].' }}"),
        [*_MISTRAL_TOKENS, "[THINK]", "[/THINK]"],
        [],
    ),
}
