"""What the driver sends is what a worker gets, and the other way round."""

import json
import math
from dataclasses import fields

import numpy as np
import pydantic
import pytest

from steelyard.backends.step import Carry, Logprobs, Output, SampledToken, SamplingParams, Slots, Span, Step
from steelyard.engine.ranks.rpc import encode, results_decoder, with_decoded_arguments


def sent(annotation, value):
    def method(argument: annotation):
        return argument

    return with_decoded_arguments(method)(**json.loads(encode(argument=value)))


def test_every_field_of_a_step_reaches_a_worker():
    span = Span([7, 8], 40, [3, 1], Carry(0, 4, 2), 1, [5], Slots(0, 1, 2, 1, (2,)), 1, True, 41, 2)
    span.held_tokens = [Carry(64, 4, 2)]
    span.images = []  # several ranks take none
    params = SamplingParams(0.5, 3, 0.9, 0.1, 1.2, [4], [0.25], {9: -math.inf}, b"\x01\xff\xfe\0", (1 << 64) - 1, 2, 6)
    step = Step(5, [span], [Output(1, 2, params)], "draft", True, 64)
    received = sent(Step, step)
    assert received == step
    assert isinstance(received.spans[0].carry, Carry) and isinstance(received.spans[0].slots, Slots)
    for part in (span, params, step):
        assert all(getattr(part, field.name) != field.default for field in fields(part)), "set the new field above"


def test_numpy_values_and_ranges_arrive_as_plain_ones():
    params = SamplingParams(np.float32(0.5), np.int64(3), bias={np.int64(9): np.float32(2)})
    received = sent(SamplingParams, params)
    assert (received.temperature, received.top_k, received.bias) == (0.5, 3, {9: 2.0})
    span = sent(Span, Span(range(3), 0, np.arange(2)))
    assert (span.tokens, span.block_table) == ([0, 1, 2], [0, 1])


def test_a_file_name_need_not_be_utf8():
    assert sent(str, "model\udcff") == "model\udcff"


def test_an_argument_of_the_wrong_type_is_refused():
    with pytest.raises(pydantic.ValidationError):
        sent(Step, {"number": "one"})


def test_sampled_tokens_reach_the_driver():
    tokens = [SampledToken(3, 1, 0, Logprobs(-0.5, [(3, -0.5), (9, -math.inf)])), SampledToken(-1, 1, 2)]
    [received] = results_decoder(list[SampledToken])([json.loads(encode(result=tokens))["result"]])
    assert received == tokens and isinstance(received[0].logprobs, Logprobs)
