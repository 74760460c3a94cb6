"""In every style, a grammar takes what the model's own template writes, and gives only what the parser reads back."""

import json
import os
import random
from dataclasses import replace
from itertools import islice, permutations

import jsonschema
import pytest

from steelyard.chat.constraints import InvalidReply, is_constrained
from steelyard.chat.request import ChatRequest, JsonSchema, Message, OneOf, Regex, Tool, ToolCall, ToolChoice
from steelyard.chat.styles import style_of
from steelyard.chat.styles.known import THINK
from steelyard.errors import BadUsage
from support import templates
from support.grammar import Constrained, forcing, optional_properties
from support.rendered import renders_calls, written_by_template
from support.replies import BY_NAME, parse
from support.tiers import slow_unless

ROUNDS = int(os.environ.get("STEELYARD_TEST_SEEDS", "1"))
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(required, **properties):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


# Keys are in sorted order, which some templates impose and the objects inside JSON arguments must keep.
EDIT = record(["line"], line=INTEGER | {"minimum": 1}, old=STRING, tags={"type": "array", "items": STRING})
WRITE = record(
    ["mode", "path"],
    edits={"type": "array", "items": {"$ref": "#/$defs/edit"}, "minItems": 1, "maxItems": 2},
    force={"type": "boolean"},
    mode={"enum": ["a", "ab", "1"]},
    path=STRING | {"minLength": 1},
    ratio={"type": "number", "maximum": 9},
    version={"anyOf": [STRING | {"pattern": r"^\d\.\d+$"}, {"type": "null"}]},
) | {"$defs": {"edit": EDIT}}
TOOLS = (Tool("write_file", "d", WRITE, strict=True), Tool("write", "d", record([], path=STRING), strict=True))
FRAGMENTS = ["a", "word", " x", "\nx", "3.10", "{", "]", "<b>", "true", "a=1", "/", ": ,"]
CENTRAL = ("Hermes", "Qwen3-Coder", "Harmony", "Gemma 4", "LFM", "Llama 3", "Mistral with ids", "DeepSeek-V4")
UNUSUAL = ("Functionary 3.2", "Kimi K3", "MiniMax-M3", "Cohere", "Muse", "Solar", "Inkling", "Apriel", "GLM-4.7")
EACH_STYLE = slow_unless(CENTRAL.__contains__, BY_NAME)
EACH_KIND = slow_unless(CENTRAL.__contains__, BY_NAME if ROUNDS > 1 else CENTRAL + UNUSUAL)


@pytest.fixture(scope="module")
def constrained():
    with Constrained() as constrained:
        yield constrained


def read(style, request, text, tail=""):
    settings = {"enforced": True, "structured": request.constraint is not None, "continued": request.continue_last}
    return parse(style, text, request.tools, shares=(0,), tail=tail, **settings)


def random_call(rng, fragments):
    def text():
        return "".join(rng.choices(fragments, k=rng.randint(1, 3)))

    if rng.random() < 0.2:
        return "write", rng.choice([{}, {"path": text()}])
    edits = [{"line": 1, "old": text(), "tags": [text(), "1"]}, {"line": 20}]
    optional = {"edits": edits[: rng.randint(1, 2)], "force": rng.random() < 0.5, "ratio": -0.5, "version": "3.10"}
    members = [("mode", rng.choice(["a", "ab", "1"])), ("path", text())]
    for member in rng.sample(list(optional.items()), rng.randrange(5)):
        members.insert(rng.randint(0, len(members)), member)
    return "write_file", dict(members)


# Where these differ from their style, the grammar has only one way to go on, so their models lose no choice.
FORCED_OTHERWISE = (
    "CohereForAI-c4ai-command-r-plus-tool_use",  # indents a call's head
    "inclusionai-ling-3.0-flash",  # ends no line after a value
    "mistralai-Mistral-Nemo-Instruct-2407",  # adds the call's id
)
ESCAPES_UNICODE = ("Reka-Edge", "meetkai-functionary-medium-v3.2")


@pytest.mark.slow
@pytest.mark.nightly
def test_a_valid_call_that_a_template_writes_is_allowed(constrained):
    names = [name for name in templates.names() if renders_calls(name) and name not in FORCED_OTHERWISE]
    for name in names:
        style = style_of(templates.load(name))
        for seed in range(ROUNDS):
            rng = random.Random(f"{name} {seed}")
            count = 1 if style.calls.between is None else 2
            calls = [random_call(rng, FRAGMENTS + ["é😀"] * (name not in ESCAPES_UNICODE)) for _ in range(count)]
            tail, reply = written_by_template(name, calls, "I see." if style.thinking else "", "")
            has_text = "<|content_text|>" in reply  # an empty message, which no forced call may follow
            request = ChatRequest((), TOOLS, ToolChoice("auto" if has_text else rng.choice(["required", "auto"])))
            rest = constrained.refused_at(constrained.compile(request, style, tail), reply.rstrip())
            assert rest is None, (name, seed, reply)
    assert len(names) > 60


@pytest.mark.parametrize("name", EACH_STYLE)
def test_any_walk_through_forced_calls_is_read_as_valid_calls(constrained, name):
    style = BY_NAME[name]
    tail = style.primer + "".join(style.thinking or ())
    request = ChatRequest((), TOOLS, ToolChoice("required"))
    enforcement = constrained.compile(request, style, tail)
    rng = random.Random(name)
    weights = constrained.weights({"a1 .-": 5, "\n\"'<>[]{}(),/": 10})
    walks = (constrained.wander(enforcement, rng, weights, most=600) for _ in range(20 * ROUNDS))
    texts = list(islice(filter(None, walks), ROUNDS))
    assert texts
    for text in texts:
        got = read(style, request, text, tail)
        assert got.calls and not got.text and not got.unfinished, text
        for tool, arguments in got.calls:
            jsonschema.validate(arguments, WRITE if tool == "write_file" else TOOLS[1].parameters)


def thinking_style(name):
    return replace(BY_NAME[name], thinking=BY_NAME[name].thinking or THINK)


@pytest.mark.parametrize("name", EACH_KIND)
def test_reasoning_is_free_and_the_answer_after_it_is_not(constrained, name):
    style = thinking_style(name)
    request = ChatRequest((), TOOLS[1:], constraint=JsonSchema(record(["a"], a=STRING)))
    opening, closing = style.thinking
    thought = f'Say {{"a": 1}} <tool_call>.{closing}'
    answer = '{"a": "</think><tool_call>"}'
    starts = {"": style.lead + opening + thought, style.lead + opening: thought, style.lead + opening + closing: ""}
    for tail, start in starts.items():
        enforcement = constrained.compile(request, style, tail)
        start += style.answer.opening
        assert constrained.refused_at(enforcement, start + answer + style.answer.closing) is None
        assert not constrained.accepts(enforcement, start + '{"a": 1}')
        assert read(style, request, start + answer + style.answer.closing, tail).text == answer


@pytest.mark.sweep
@pytest.mark.parametrize("name", EACH_KIND)
def test_text_is_free_beside_a_strict_tool_and_so_are_the_arguments_of_another(constrained, name):
    style = replace(BY_NAME[name], thinking=None)
    loose = Tool("loose", "d", {"type": 3, "properties": {"a": {"$ref": "nowhere"}}})
    enforcement = constrained.compile(ChatRequest((), (TOOLS[1], loose)), style, "")

    def call(tool, arguments):
        return style.calls.write([ToolCall("abcdefghi", tool, json.dumps(arguments))])

    text = style.answer.opening + "Plain <b> {text}." + style.answer.closing
    allowed = [text, call("write", {"path": "x"}), call("loose", {"a": [1], "b": "x"})]
    if style.preamble and (style.calls.marker or style.preamble.closing):
        allowed.append(f"{style.preamble.opening}Wait.{style.preamble.closing}{call('write', {})}")
        assert not constrained.accepts(enforcement, style.lead + allowed[-1].replace("write", "other"))
    for reply in allowed:
        assert constrained.refused_at(enforcement, style.lead + reply) is None
    assert not constrained.accepts(enforcement, style.lead + call("write", {"other": "x"}))
    enforcement.check_call("loose", "{}")
    with pytest.raises(InvalidReply, match="the call breaks '#/properties/path/type' of the schema of the tool write"):
        enforcement.check_call("write", '{"path": 1}')


def test_a_tool_that_is_not_enforced_needs_no_grammar():
    assert not is_constrained(ChatRequest((), (Tool("f", "", {"type": 3}),)))
    assert not is_constrained(ChatRequest((), TOOLS, ToolChoice("none")))


def calling(style, *keys):
    """A call of f, in which a key may come twice."""
    form = style.calls
    if form.parameters:
        arguments = form.parameters.between.join(form.parameters.write({key: 1}) for key in keys)
    else:
        arguments = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
    return form.opening + form.head.replace("{name}", "f") + arguments + form.tail + form.closing


@pytest.mark.parametrize("name", ["Hermes", "Qwen3-Coder", "Gemma 4", "LFM"])
def test_arguments_come_in_any_order_but_once_each_and_the_required_ones_always(constrained, name):
    style = BY_NAME[name]
    enforcement = constrained.compile(forcing(record(["a"], ab=INTEGER, a=INTEGER, c=INTEGER)), style)
    for keys in permutations(["a", "ab", "c"]):
        assert constrained.accepts(enforcement, calling(style, *keys))
    for keys in ([], ["c", "ab"], ["a", "a"], ["c", "a", "c"]):
        assert not constrained.accepts(enforcement, calling(style, *keys))


@pytest.mark.parametrize("name", ["Hermes", "Qwen3-Coder", "Gemma 4"])
def test_a_key_stays_text_and_is_offered_only_if_it_is_read_back(constrained, name):
    style = BY_NAME[name]
    keys = ["a b", "$é", 'a"b', "a>b", "/a", "a[0]", "a:b", "a\\", "{key}", "a\nb", '" | /.*/']
    request = forcing(record([], **dict.fromkeys(keys, INTEGER)))
    enforcement = constrained.compile(request, style)
    for key in keys:
        text = style.calls.write([ToolCall("", "f", json.dumps({key: 1}, ensure_ascii=False))])
        if constrained.accepts(enforcement, text):
            assert read(style, request, text).calls == [("f", {key: 1})]
        else:
            assert style.calls.parameters and key not in keys[:2]


def test_required_arguments_in_json_keep_their_order(constrained):
    style = BY_NAME["Hermes"]
    enforcement = constrained.compile(forcing(record(["b", "a"], a=INTEGER, b=INTEGER, c=INTEGER)), style)
    assert constrained.accepts(enforcement, calling(style, "a", "c", "b"))
    assert not constrained.accepts(enforcement, calling(style, "b", "a"))


def test_many_parameters_come_in_any_order_within_groups(constrained):
    style = BY_NAME["Qwen3-Coder"]
    enforcement = constrained.compile(forcing(optional_properties(300) | {"required": ["p299"]}), style)
    assert constrained.accepts(enforcement, calling(style, "p62", "p299", "p0", "p290", "p260"))
    assert not constrained.accepts(enforcement, calling(style, "p0", "p290"))
    assert not constrained.accepts(enforcement, calling(style, "p299", "p290", "p290"))


@pytest.mark.parametrize("name", ["Hermes", "Harmony"])
@pytest.mark.parametrize(
    ("constraint", "written", "rest"),
    [
        (JsonSchema(record(["a"], a={"const": "é"})), '{"a": ', '"é"}'),
        (OneOf(("yes", "no")), "yes", ""),
        (Regex("a b"), "a", " b"),
    ],
)
def test_a_continued_answer_keeps_to_its_constraint_as_a_whole(constrained, name, constraint, written, rest):
    style = thinking_style(name)
    request = ChatRequest((Message("assistant", written),), constraint=constraint, continue_last=True)
    tail = style.answer.opening + written
    enforcement = constrained.compile(request, style, tail)
    assert constrained.wander(enforcement, random.Random(0)) == rest
    enforcement.check_answer(read(style, request, rest, tail).text)
    with pytest.raises(BadUsage, match="already written does not keep to it"):
        constrained.compile(replace(request, messages=(Message("assistant", "Well"),)), style, "Well")


@pytest.mark.parametrize("name", ["Hermes", "Harmony"])
def test_a_forced_call_follows_a_continued_message(constrained, name):
    style = thinking_style(name)
    request = replace(forcing(record([])), messages=(Message("assistant", "Well"),), continue_last=True)
    tail = style.answer.opening + "Well"
    text = constrained.wander(constrained.compile(request, style, tail), random.Random(0))
    assert read(style, request, text, tail).calls == [("f", {})]
