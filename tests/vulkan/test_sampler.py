"""The sampler against NumPy's, and tokens that are carried from one step to the next."""

from contextlib import contextmanager

import numpy as np
import pytest

from steelyard.backends import sampling
from steelyard.backends.step import Carry, Output, SampledToken, SamplingParams, Span, Step
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.state import Limits
from support.rig import Rig
from support.sampler import random_params

pytestmark = pytest.mark.vulkan


@contextmanager
def sampler_of(rig, table):
    """A back end on which token t has the logits table[t]."""
    x = rig.input(table)
    logits = Buffer("logits", x.axis, Rows.OUTPUT)
    rig.record.add(ops.TakeOutputRows(x, logits))
    rig.record.sample(logits)
    with rig.open("vulkan", [], Limits(16, 16, 16, 16)) as backend:
        yield backend


@pytest.mark.parametrize(("vocabulary", "distinct"), [(304, 304), (20008, 20008), (12000, 6)])
def test_it_samples_what_numpy_samples(vocabulary, distinct):
    """With few distinct logits, more tokens tie for the best than the shortlist holds."""
    rig = Rig()
    table = np.tile(rig.rng.normal(0, 3, (16, distinct)), vocabulary // distinct).astype(np.float32)
    with sampler_of(rig, table) as backend:
        for number in range(1, 4):
            batch = [SamplingParams(), SamplingParams(logprobs=3, forced=7)]
            batch += [random_params(rig.rng, vocabulary) for _ in range(14)]
            for row, params in enumerate(batch[8:]):
                params.mask = np.packbits(rig.rng.random(vocabulary + 31 & ~31) < 0.5, bitorder="little").tobytes()
                params.logprobs = [0, 1, 5, 20][row % 4]
            outputs = [Output(row, 100 + row, params) for row, params in enumerate(batch)]
            for row, result in enumerate(backend.run(Step(number, [Span(range(16), 0, [0])], outputs))):
                assert result[:3] == (sampling.sample_token(table[row], batch[row]), number, 100 + row)
                if batch[row].logprobs is not None:
                    expected = sampling.score(table[row], result.token, batch[row].logprobs)
                    assert result.logprobs.logprob == pytest.approx(expected.logprob, abs=2e-5)
                    np.testing.assert_allclose(result.logprobs.top_logprobs, expected.top_logprobs, atol=2e-5)


def test_logits_that_are_not_finite_give_no_token():
    rig = Rig()
    table = rig.rng.normal(0, 1, (3, 304))
    table[0, 77] = np.nan
    table[1, 5] = np.inf
    table[2] = -np.inf
    with sampler_of(rig, table) as backend:
        outputs = [Output(row, 2, SamplingParams(temperature=row)) for row in range(3)]
        assert backend.run(Step(1, [Span(range(3), 0, [0])], outputs)) == [SampledToken(-1, 1, 2)] * 3


def test_a_carried_token_is_used_only_with_its_stamps():
    next_token = np.roll(np.eye(16), 1, axis=1)
    outputs = [Output(row, 10 + row, SamplingParams()) for row in range(3)]
    with sampler_of(Rig(), next_token) as backend:
        first = backend.launch(Step(5, [Span([token], 0, [0]) for token in (3, 4, 5)], outputs))
        carries = Carry(2, 5, 12), Carry(1, 4, 11), Carry(0, 5, 11)
        second = backend.launch(Step(6, [Span([0], 1, [0], carry) for carry in carries], outputs))
        assert [sampled.token for sampled in first()] == [4, 5, 6]
        assert [sampled.token for sampled in second()] == [7, -1, -1]
