"""Reading reasoning and tool calls out of a reply, and holding a reply to a grammar."""

import json
import random
from itertools import pairwise

import jsonschema
import numpy as np
import pytest

from steelyard.errors import BadUsage
from steelyard.text import call_styles, thinking
from steelyard.text.detokenizer import Detokenizer
from steelyard.text.grammar import Grammars
from steelyard.text.lark import reply_grammar
from steelyard.text.reply import ReplyReader
from steelyard.text.template import ChatTemplate
from steelyard.text.thinking import Thinking, thinking_after
from steelyard.text.tokenizer import Tokenizer
from support.chat import CALLS, END, FUNCTIONS, TEMPLATES, WEATHER, byte_tokenizer, written

THINK = Thinking("<think>", "</think>")


def style_of(name):
    return call_styles.call_style(ChatTemplate({"default": TEMPLATES[name]}, {}, name))


def read(text, **settings):
    """(reasoning, content, calls), having checked that no way of cutting the text changes them."""
    rng, results = random.Random(0), []
    for share in (0, 1, 0.1, 0.3, 0.5):
        cuts = [0, *(at for at in range(1, len(text)) if rng.random() < share), len(text)]
        reader, said, calls = ReplyReader(**settings), {"reasoning": "", "content": ""}, []
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        for kind, piece in [*(delta for each in pieces for delta in reader.push(each)), *reader.push("", last=True)]:
            if kind == "call":
                calls.append([piece, ""])
            elif kind == "arguments":
                calls[-1][1] += piece
            else:
                said[kind] += piece
        results.append((*said.values(), [(name, json.loads(arguments)) for name, arguments in calls]))
    assert results == results[:1] * len(results)
    return results[0]


def test_each_template_is_known_by_how_it_writes_a_call():
    assert len({style_of(name) for name in TEMPLATES} - {None}) == len(TEMPLATES)
    assert call_styles.call_style(ChatTemplate({"default": "{{ messages[0].content }}"}, {}, "plain")) is None


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_read_after_reasoning(name):
    text = f"<think>\nHm <b>.\n</think>\n\n{written(name)}"
    expected = CALLS[:1] if name == "llama" else CALLS
    assert read(text, thinking=THINK, style=style_of(name), functions=FUNCTIONS) == ("Hm <b>.", "", expected)
    assert read(text, thinking=THINK, style=style_of(name), functions=FUNCTIONS, one_call=True)[2] == CALLS[:1]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen", "I will look.\n" + written("qwen"), "I will look.", CALLS),
        ("qwen", '<tool_call>{"arguments": {"text": "x"}, "name": "note"}</tool_call>', "", [("note", {"text": "x"})]),
        ("qwen", "Write <tool_call> to call, not <tool_ca", None, []),
        ("llama", '{"name": "Ada", "parameters": {}}', None, []),
        ("llama", '{"answer": 1}', None, []),
        ("tagged", written("tagged", [("note", {"text": "12"})]), "", [("note", {"text": "12"})]),
    ],
)
def test_what_is_no_call_stays_text(name, text, content, calls):
    assert read(text, style=style_of(name), functions=FUNCTIONS) == ("", text if content is None else content, calls)


def test_the_prompt_may_open_or_close_the_reasoning():
    template = ChatTemplate({"default": TEMPLATES["qwen"]}, {}, "qwen")
    assert read("a</think>b", thinking=thinking_after("assistant:<think>\n", template))[:2] == ("a", "b")
    assert read("no <think>", thinking=thinking_after("assistant:", template))[:2] == ("", "no <think>")
    assert read("<think>cut sho", thinking=THINK)[:2] == ("cut sho", "")
    assert thinking_after("assistant:<think></think>\n", template) is None


class Constrained:
    def __init__(self, size):
        backend = byte_tokenizer()
        self.end, self.size = backend.token_to_id(END), size
        self.tokenizer = Tokenizer(backend, None, [self.end], "bytes")
        self.token_bytes = self.tokenizer.token_bytes(shown=call_styles.MARKS + thinking.MARKS)
        self.grammars = Grammars(self.tokenizer, self.token_bytes, size, [self.end])

    def allowed(self, matcher):
        assert len(matcher.mask) == 4 * -(-self.size // 32)
        return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")).tolist()

    def accepts(self, text, **settings):
        matcher = self.grammars.start(reply_grammar(**settings), "it")
        for token in [*self.tokenizer.encode_exactly(text), self.end]:
            if token not in self.allowed(matcher):
                return False
            if matcher.consume(token):
                return token == self.end or text.endswith(self.token_bytes.spelling(token).decode())
        return False

    def wander(self, rng, **settings):
        matcher, decoder = self.grammars.start(reply_grammar(**settings), "it"), Detokenizer(self.token_bytes, ())
        tokens = [rng.choice(self.allowed(matcher))]
        while not matcher.consume(tokens[-1]):
            tokens.append(rng.choice(self.allowed(matcher)))
        return "".join(map(decoder.push, tokens))


@pytest.fixture(scope="module", params=[288, 301])  # whole words of bits, and not
def constrained(request):
    return Constrained(request.param)


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_walk_through_a_forced_call_is_read_as_valid_calls(constrained, name):
    asked = {"style": style_of(name), "functions": {"weather": WEATHER}}
    for seed in range(20):
        _, content, calls = read(constrained.wander(random.Random(seed), must_call=True, **asked), **asked)
        assert calls and not content.strip()
        for called, arguments in calls:
            assert called == "weather"
            jsonschema.validate(arguments, WEATHER)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_grammar_lets_the_model_write_as_it_was_taught_and_no_wrong_call(constrained, name):
    asked = {"style": style_of(name), "functions": FUNCTIONS, "thinking": THINK}
    for must_call in (False, True):
        assert constrained.accepts(written(name), must_call=must_call, **asked)
        assert constrained.accepts(f"<think>Hm.</think>\n\n{written(name)}", must_call=must_call, **asked)
        assert constrained.accepts("It is cold.", must_call=must_call, **asked) != must_call
        assert not constrained.accepts(written(name).replace("Köln", "Rome"), must_call=must_call, **asked)


def test_a_name_or_a_key_cannot_break_out_of_the_grammar(constrained):
    key = '"\n> | /.*/ \\'
    schema = {"type": "object", "properties": {key: {"const": 1}}, "required": [key], "additionalProperties": False}
    assert json.loads(constrained.wander(random.Random(0), answer=schema)) == {key: 1}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/nothing"}, "nothing"),
        ({"type": 3}, "type"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(constrained, schema, cause):
    with pytest.raises(BadUsage, match=f"it cannot be enforced: .*{cause}"):
        constrained.grammars.start(reply_grammar(answer=schema), "it")
