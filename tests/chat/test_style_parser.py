"""What holds for every style: cut-off calls, streaming, linear time, reasoning, and the types of tagged values."""

import json
import random
import re
import tracemalloc

import pytest

from steelyard.chat.events import CallArguments
from steelyard.chat.request import Tool, ToolCall
from steelyard.chat.styles import ReplyParser, style_of
from steelyard.chat.styles.cursor import Cursor
from steelyard.text.template import ChatTemplate
from support.replies import BY_NAME, Reply, parse, with_thinking
from support.tiers import slow_unless

STRING = {"type": "string"}
PROPERTIES = {"text": STRING, "days": {"type": "array", "items": {"type": "integer"}}}
TOOLS = [Tool("note", parameters={"properties": PROPERTIES, "required": ["text"]})]
CALLS = [("note", {"text": 'a "b"\n', "days": [1, 22]}), ("note", {"text": "c"})]
CENTRAL = ("Hermes", "Qwen3-Coder", "Harmony", "Gemma 4", "LFM")
NAMES = slow_unless(CENTRAL.__contains__, BY_NAME)
HERMES = with_thinking(BY_NAME["Hermes"])
TAGGED = BY_NAME["Qwen3-Coder"]


def written(style, calls=CALLS):
    calls = calls[:1] if style.calls.between is None else calls
    return style.calls.write([ToolCall("abcdefghi", name, json.dumps(each)) for name, each in calls]), calls


def thought(style):
    return style.lead + "So.".join(style.thinking)


@pytest.mark.parametrize("name", NAMES)
def test_a_style_reads_what_it_writes(name):
    style = with_thinking(BY_NAME[name])
    text, calls = written(style)
    start = "" if style.primer else thought(style)
    for settings in ({}, {"enforced": True}, {"enforced": True, "structured": True}):
        settings["tail"] = style.primer
        reasoning = "So." if start else ""
        assert parse(style, start + text, TOOLS, **settings) == Reply(reasoning, "", calls)
        assert parse(style, start + text, TOOLS, parallel=False, **settings) == Reply(reasoning, "", calls[:1])
        assert parse(style, start + "It is.".join(style.answer), TOOLS, **settings) == Reply(reasoning, "It is.")


def test_a_line_is_another_call_only_until_the_closing_marker():
    call = 'note(text="c")'
    got = parse(BY_NAME["OLMo 3"], f"<function_calls>{call}\n{call}</function_calls>\n{call} is done.", TOOLS)
    assert got == Reply(text=f"{call} is done.", calls=[CALLS[1]] * 2)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_was_cut_off_is_never_whole(name):
    style = BY_NAME[name]
    text, calls = written(style)
    for end in range(len(text)):
        got = parse(style, text[:end], TOOLS, shares=(0,), tail=style.primer, cut_off=True)
        assert got.calls == calls[: len(got.calls)], text[:end]
        assert not got.text or not (got.calls or got.unfinished), text[:end]
    assert parse(style, text, TOOLS, tail=style.primer, cut_off=True) == Reply(calls=calls)


@pytest.mark.parametrize("name", NAMES)
def test_a_long_string_is_streamed(name):
    style = BY_NAME[name]
    text, _ = written(style, [("note", {"text": "word " * 50 + "END"})])
    parser = ReplyParser(style, style.primer, TOOLS)
    events = parser.push(text.partition("END")[0])
    assert "word " * 49 in "".join(event.text for event in events if isinstance(event, CallArguments))


@pytest.mark.parametrize("name", NAMES)
def test_no_way_of_cutting_a_garbled_reply_changes_it(name):
    style = with_thinking(BY_NAME[name])
    rng = random.Random(name)
    pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", f"{thought(style)} I will\n{written(style)[0]}", re.DOTALL)
    pieces.insert(rng.randrange(len(pieces)), "\n```")
    for _ in range(6):
        garbled = "".join(piece * rng.choices([0, 1, 2], [1, 30, 1])[0] for piece in pieces)
        text = garbled[: rng.randint(len(garbled) // 2, 2 * len(garbled))]
        flags = {flag: rng.random() < 0.25 for flag in ("cut_off", "enforced", "structured", "continued")}
        got = parse(style, text, TOOLS, tail=style.primer, **flags)
        assert all(isinstance(arguments, dict) for _, arguments in got.calls)


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        ("", "\n"),
        ("<think>a", " "),
        ('<think><tool_call>{"name": "note", "arguments": {"text": "', "a"),
        ("<tool_call>", " "),
        ('<tool_call>{"name": "note", "arguments": {"text": "', "a"),
        ("<tool_call><function=note><parameter=text>", "a"),
        ("<tool_call><function=note><parameter=days>", "1"),
    ],
)
def test_a_piece_does_not_read_or_copy_what_came_before(opening, repeated):
    parser = ReplyParser(HERMES, "", TOOLS)
    parser.push(opening + repeated * 100_000)
    peaks = []
    for _ in range(4):  # a buffer may grow at any one of them
        tracemalloc.start()
        parser.push(repeated)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 10_000


def test_marks_that_come_to_nothing_are_read_a_bounded_number_of_times(monkeypatch):
    reread = []
    seek = Cursor.seek
    monkeypatch.setattr(Cursor, "seek", lambda self, to: (reread.append(max(0, self.tell() - to)), seek(self, to)))
    text = ("see <function=note><parameter=text>" + "a" * 2000) * 150
    assert parse(TAGGED, text, TOOLS, shares=(0,)) == Reply(text=text)
    assert sum(reread) < 40 * len(text)


@pytest.mark.parametrize(
    ("tail", "text", "settings", "expected"),
    [
        ("assistant:<think>\n", "a\n</think>\n\nb ", {}, ("a", "b ")),
        ("assistant:<think>\n", "<think>a</think>b", {}, ("a", "b")),
        ("assistant:<think></think>\n", " b</think>", {}, ("", " b</think>")),
        ("user:<think>\nassistant:", "no <think>", {}, ("", "no <think>")),
        ("assistant:", "</think>\nb", {}, ("", "b")),
        ("assistant:", "<think>cut sho</thi", {"cut_off": True}, ("cut sho</thi", "")),
        ("assistant:<think>I", " see</think>b", {"continued": True}, (" see", "b")),
        ("assistant:<think></think>I", " see", {"continued": True}, ("", " see")),
        ("assistant:", "<think>a</think>\n\n\n b ", {"structured": True}, ("a", "\n b ")),
        (
            "assistant:",
            ' "<tool_call>{"name": "note"}" ',
            {"structured": True},
            ("", ' "<tool_call>{"name": "note"}" '),
        ),
    ],
)
def test_the_prompt_may_open_or_close_the_reasoning(tail, text, settings, expected):
    assert parse(HERMES, text, TOOLS, tail=tail, **settings) == Reply(*expected)


def test_a_structured_answer_that_looks_like_a_call_is_text():
    text = '{"name": "note", "arguments": {"text": "a"}}'
    assert parse(HERMES, text, TOOLS, enforced=True, structured=True) == Reply(text=text)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("{{ '<|tool|>' + messages[0].tools | default('') + '<|/tool|>' }}", "Phi-4-mini"),
        ("{{ '<start_function_call>call:' + raise_exception('no') }}", "FunctionGemma"),
        ('assistant\n{"name": "probe_tool", "parameters": {"probe_key": "probe_value"}}', "Llama 3"),
        ('assistant\n<odd>{"name": "probe_tool", "parameters": {"probe_key": "probe_value"}}', "plain"),
    ],
)
def test_a_style_is_found_by_its_signs_and_never_inside_unknown_markers(source, name):
    assert style_of(ChatTemplate({"default": source}, {}, "test")).name == name


def test_which_special_tokens_a_parser_sees():
    harmony = BY_NAME["Harmony"]
    assert all(map(harmony.shows, ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>")))
    assert not any(map(harmony.shows, ("<|call|>", "<|return|>", "<|endoftext|>")))
    assert BY_NAME["DeepSeek-V4"].shows("\uff5cDSML\uff5c")


def tagged(value, key="x"):
    return f"<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "null"]}, "3.10", '"3.10"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"anyOf": [STRING, {"type": "null"}]}, '{"kg": 4}', r'"{\"kg\": 4}"'),
        ({"type": "string", "minLength": 1}, '"a"', r'"\"a\""'),
        ({"$ref": "#/$defs/name"}, "12", '"12"'),
        ({"allOf": [{"$ref": "#/$defs/name"}, {"type": ["string", "integer"]}]}, "12", '"12"'),
        ({"$ref": "#/$defs/loop"}, "12", "12"),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"enum": ["1", 2]}, "2", "2"),
        ({"enum": ["a"]}, '"a"', '"a"'),
        ({"oneOf": [STRING, {"type": "integer", "minimum": 5}]}, "4", '"4"'),
        ({"oneOf": [STRING, {"type": "integer", "minimum": 5}]}, "5", "5"),
        ({"anyOf": [STRING, {"type": "object", "required": ["a"]}]}, '{"kg": 4}', r'"{\"kg\": 4}"'),
        ({"type": ["string", "number"]}, "3.10", '"3.10"'),
        ({"type": ["string", "number"]}, "3.1", "3.1"),
        ({"type": "number"}, "0.12345678901234567890120", "0.12345678901234567890120"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, " True ", "true"),
        ({"type": "object"}, "{'a': [None,]}", '{"a": [null]}'),
        ({"type": "array"}, "", "[]"),
        ({}, "[1]", "[1]"),
        ({}, "{a: 1}", '"{a: 1}"'),
    ],
)
def test_a_tagged_value_is_typed_by_the_whole_schema(schema, text, expected):
    definitions = {"name": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9}}
    for root in ({"properties": {"x": schema}}, {"allOf": [{"additionalProperties": schema}]}):
        tools = [Tool("f", parameters={**root, "$defs": definitions})]
        assert parse(TAGGED, tagged(text), tools, load=str).calls == [("f", f'{{"x": {expected}}}')]


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM-4.7", "DeepSeek-V4", "MiniMax-M3", "Kimi K3"])
def test_a_tagged_value_may_quote_whole_calls(name):
    style = BY_NAME[name]
    quoted, _ = written(style)
    for text in (quoted, f"A call is\n{quoted}\nand no more."):
        reply, calls = written(style, [("note", {"text": text}), CALLS[0]])
        assert parse(style, reply, TOOLS) == Reply(calls=calls)
        assert not parse(style, reply[: reply.index(quoted) + len(quoted)], TOOLS, cut_off=True).calls


@pytest.mark.parametrize("enforced", [False, True])
def test_a_tagged_value_may_hold_tags(enforced):
    text = "a</function>\n</tool_call>b</parameter>c\n<parameter=days>\nd\n<parameter=other>\n"
    reply, calls = written(TAGGED, [("note", {"text": text, "days": [1]})])
    assert parse(TAGGED, reply, TOOLS, enforced=enforced) == Reply(calls=calls)
