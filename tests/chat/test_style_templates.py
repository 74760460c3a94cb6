"""Any call that a model's own template writes is read back equal, however it is cut into pieces.

Jinja renders the templates here, with nothing of ours between. docs/tools.md has the command that prints the count.
"""

import json
import os
import random
import re

import pytest

from steelyard.chat.request import Tool
from steelyard.chat.styles import fill, style_of
from steelyard.text.template import ChatTemplate
from support import templates
from support.rendered import renders_calls, supports_tools, written_by_template
from support.replies import parse

STRING = {"type": "string", "description": "d"}
INTEGER = {"type": "integer", "description": "d"}
EDIT = {"old": STRING, "line": INTEGER, "tags": {"type": "array", "description": "d", "items": STRING}}
PROPERTIES = {
    "path": STRING,
    "text": STRING,
    "version": {"anyOf": [STRING, {"type": "null"}]},
    "count": INTEGER,
    "ratio": {"type": "number", "description": "d"},
    "force": {"type": "boolean", "description": "d"},
    "edits": {
        "type": "array",
        "description": "d",
        "items": {"type": "object", "properties": EDIT, "additionalProperties": STRING},
    },
}
TOOLS = [
    Tool("write_file", "d", {"type": "object", "properties": PROPERTIES, "required": ["path"]}),
    Tool("mcp__files.list-all", "d", {"type": "object", "properties": {"path": STRING}, "required": []}),
]
FRAGMENTS = [
    *("a", "word", " ", "  ", "\n", "\n\n", "\t", "\r\n", '"', "'", "`", "```", "\\", "\\n", "\\u0041", ",", ":", "="),
    *(
        "{",
        "}",
        "[",
        "]",
        "(",
        ")",
        "<",
        ">",
        "&amp;",
        "<b>",
        "é",
        "日本語",
        "😀",
        "\u2028",
        "\x01",
        "3.10",
        "007",
        "1e3",
    ),
    *("true", "null", '{"kg": 4}', '"quoted"', "[1]", "print('a')", "x=1", "<think>", "</think>", "</tool_call>"),
]
REASONING = "I wonder <b> {if} `so`.\n\nYes."
PREAMBLE = 'One <moment>,\n\n- "please" [1].'
CENTRAL = [
    *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "GLM-4.7-Flash", "MiniMax-M3"),
    *("deepseek-ai-DeepSeek-V4", "Kimi-K2-Thinking", "LFM2.5-8B-A1B", "meta-llama-Llama-3.2-3B-Instruct"),
]
SPLIT_TURNS = (
    "Nemotron-Nano-v2",
    "R1-Distill",
    "deepseek-r1",
    "gpt-oss",
    "llm-jp",
)  # they write text as another turn, or as reasoning


def _pythonic(calls):
    written = (f"{name}({', '.join(f'{key}={value!r}' for key, value in each.items())})" for name, each in calls)
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


# For templates that show tools but write no call, the form that their models are documented to write.
UNRENDERED = {
    "LFM": _pythonic,
    "Granite 3": lambda calls: (
        "<|tool_call|>" + json.dumps([{"name": name, "arguments": each} for name, each in calls])
    ),
}


def own_markers(style):
    form = style.calls
    strings = [form.opening, form.head, form.tail, form.closing, *(style.thinking or ()), *style.answer]
    if form.parameters:
        strings += [*form.parameters.json, *(form.parameters.text or ())]
    values = {"name": "write_file", "key": "path", "id": "abcdefghi", "index": "0", "type": "string"}
    markers = [fill(each, **values) for each in strings if each.strip() and "message_sep" not in each]
    # Muse Spark's template changes a control token in a value, by putting a space into it.
    return [each for each in markers if style.name != "Muse" or "<|" not in each]


def random_text(rng, style):
    """Any text but those that docs/tools.md lists as ambiguous. A word follows each of the style's own markers."""
    markers = own_markers(style)
    while True:
        parts = [
            rng.choice(markers) + "z" if rng.random() < 0.15 else rng.choice(FRAGMENTS) for _ in range(rng.randrange(7))
        ]
        text = "".join(parts) + (rng.choice(markers) if rng.random() < 0.1 else "")
        is_ambiguous = style.name == "LFM" and re.search(r"""\\|['"]\s*(,\s*[\w.:/-]+\s*=|,?\s*\))""", text)
        is_changed = style.name == "Command R" and "\u2028" in text  # by its template's `indent`
        if text != "null" and not is_ambiguous and not is_changed:
            return text


def random_call(rng, style):
    def text():
        return random_text(rng, style)

    if rng.random() < 0.2:
        return TOOLS[1].name, {"path": text()} if rng.random() < 0.5 else {}
    optional = {
        "text": text(),
        "version": rng.choice(["3.10", "3", '{"kg": 4}', "true", text()]),
        "count": rng.choice([0, -7, 2**70]),
        "ratio": rng.choice([0.5, -1e-9, 3]),
        "force": rng.random() < 0.5,
        "edits": [
            {"old": text(), "line": 1, "tags": [text(), "1"][: rng.randrange(3)]} for _ in range(rng.randrange(3))
        ],
    }
    members = [("path", text()), *rng.sample(list(optional.items()), rng.randrange(len(optional) + 1))]
    rng.shuffle(members)
    return TOOLS[0].name, dict(members)


def check(name, seeds):
    style = style_of(templates.load(name))
    assert style.calls, "no style"
    for seed in seeds:
        rng = random.Random(f"{name} {seed}")
        count = 1 if style.calls.between is None else rng.choice([1, 2, 3])
        calls = [random_call(rng, style) for _ in range(count)]
        reasoning = REASONING if style.thinking and seed % 2 else ""
        text = PREAMBLE if seed % 3 == 1 and not any(word in name for word in SPLIT_TURNS) else ""
        tail, reply = written_by_template(name, calls, reasoning, text)
        if reply is None:
            assert not renders_calls(name)
            reply = text + UNRENDERED[style.name](calls)
        got = parse(style, reply, TOOLS, tail=tail)
        assert json.dumps(got.calls, sort_keys=True) == json.dumps(calls, sort_keys=True), reply
        assert not got.unfinished, reply
        assert got.reasoning == (reasoning if reasoning in reply else ""), reply
        assert got.text == (text if text in reply else ""), reply


@pytest.mark.parametrize("name", CENTRAL)
def test_a_call_that_a_template_writes_is_read_back(name):
    check(name, range(6))


@pytest.mark.slow
def test_the_count_of_templates_whose_calls_are_read_back():
    names = [name for name in templates.names() if supports_tools(name)]
    for name in names:
        check(name, range(int(os.environ.get("STEELYARD_TEST_SEEDS", "3"))))
    assert len(names) >= 70
    print(f"{len(names)} of {len(templates.names())} templates support tools, and all of them pass.")
    print("These write no call:", [name for name in names if not renders_calls(name)])


@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"])
def test_a_template_without_tools_has_no_form_of_calls(name):
    assert style_of(templates.load(name)).calls is None


def test_mimos_values_keep_their_line_breaks():
    """MiMo-V2 writes Qwen3-Coder's tags with nothing around a value. llama.cpp has no template of it."""
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<tool_call>\n<function={{ call.function.name }}>\n"
        "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>\n"
        "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    style = style_of(ChatTemplate({"default": source}, {"eos_token": "<|im_end|>"}, "MiMo"))
    call = "<tool_call>\n<function=write_file>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"
    got = parse(style, f"<think>So.</think>{call}", TOOLS)
    assert (got.reasoning, got.calls) == ("So.", [("write_file", {"path": "\na\n"})])
