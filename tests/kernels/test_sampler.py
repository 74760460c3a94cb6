"""The sampler: its filters against `transformers`, its samples against their distribution, and CUDA against NumPy."""

import numpy as np
import pytest
import torch
from transformers import generation

from steelyard.backends import sampling
from steelyard.backends.step import Carry, Output, SampledToken, SamplingParams, Span, Step
from steelyard.spec.ops import Rows
from steelyard.spec.state import Limits
from steelyard.spec.weights import Linear
from support.rig import Rig
from support.sampler import random_params
from support.weights import stored


@pytest.mark.parametrize("seed", range(40))
def test_filters_keep_what_transformers_keeps(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, 500).astype(np.float32)
    params = random_params(rng, 500)
    seen = torch.tensor([params.penalized], dtype=torch.long)
    scores = generation.RepetitionPenaltyLogitsProcessor(params.repetition)(seen, torch.tensor(logits[None]))
    scores[0, seen[0]] -= torch.tensor(params.penalties)
    scores[0, list(params.bias)] += torch.tensor(list(params.bias.values()))
    for warper in (
        generation.TemperatureLogitsWarper(params.temperature),
        generation.TopKLogitsWarper(params.top_k or 500),
        generation.TopPLogitsWarper(params.top_p),
        generation.MinPLogitsWarper(params.min_p),
    ):
        scores = warper(seen, scores)
    expected = scores[0].softmax(0).numpy()

    tokens, weights = sampling.candidates(sampling.adjusted(logits, params), params)
    assert tokens.tolist() == np.flatnonzero(scores[0].isfinite()).tolist()
    np.testing.assert_allclose(weights / weights.sum(), expected[tokens], rtol=1e-4, atol=1e-12)


def test_samples_follow_the_distribution():
    logits = np.array([2, 1, 0, -1, 0.5, 1.5], np.float32)
    sampled = [sampling.sample_token(logits, SamplingParams(temperature=1.3, key=key)) for key in range(6000)]
    counts = np.bincount(sampled, minlength=6)

    def chi_squared(temperature):
        expected = 6000 * np.exp(logits / temperature) / np.exp(logits / temperature).sum()
        return ((counts - expected) ** 2 / expected).sum()

    assert chi_squared(1.3) < 20.5 < chi_squared(1.1)  # the 0.1% point of five degrees of freedom


def record_sampler(rig, head):
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (16, 32))), rig.norm(32), Rows.OUTPUT)
    (logits,) = rig.record.project(x, head)
    (unsampled,) = rig.record.project(x, head)
    rig.record.sample(logits)
    return unsampled


@pytest.mark.parametrize(("vocabulary", "distinct"), [(301, 301), (128257, 128257), (12000, 6)])
def test_the_device_samples_what_numpy_samples(fast_device, vocabulary, distinct):
    """With few distinct logits, more tokens tie for the best than CUDA's shortlist holds."""
    rig = Rig()
    values = np.resize(rig.rng.normal(0, 0.5, (distinct, 32)), (vocabulary, 32))
    head = rig.weight([vocabulary, 32], "F32", stored(values, "F32"))
    logits = record_sampler(rig, Linear(head))
    with rig.open(fast_device, [logits], Limits(16, 16, 16, 16)) as backend:
        for number in range(1, 9):
            batch = [SamplingParams(), *(random_params(rig.rng, vocabulary) for _ in range(15))]
            outputs = [Output(row, 100 + row, params) for row, params in enumerate(batch)]
            results = backend.run(Step(number, [Span(range(16), 0, [0])], outputs))
            expected = [
                sampling.sample_token(row, params) for row, params in zip(backend.read(logits, 16), batch, strict=True)
            ]
            assert results == [SampledToken(token, number, 100 + row) for row, token in enumerate(expected)]


@pytest.mark.parametrize("vocabulary", [301, 128257])
def test_masks_bind_and_logprobs_are_of_the_untouched_logits(device, vocabulary):
    rig = Rig()
    values = rig.rng.normal(0, 0.5, (vocabulary, 32))
    values[200:] = values[:-200].copy()  # equal logits, of which the lower token is listed first
    logits = record_sampler(rig, Linear(rig.weight([vocabulary, 32], "F32", stored(values, "F32"))))
    batch = [random_params(rig.rng, vocabulary) for _ in range(16)]
    allowed = rig.rng.random((16, -(-vocabulary // 32) * 32)) < rig.rng.choice([0.02, 0.5], (16, 1))
    for row, params in enumerate(batch):
        allowed[row, list(params.bias)] = True
        params.mask = np.packbits(allowed[row], bitorder="little").tobytes()
        params.logprobs = [0, 1, 5, 20][row % 4]
        params.bias = dict.fromkeys(params.bias, 40.0) if row % 3 == 0 else params.bias
    batch[15] = SamplingParams(logprobs=3, forced=7)
    with rig.open(device, [logits], Limits(16, 16, 16, 16)) as backend:
        results = backend.run(Step(1, [Span(range(16), 0, [0])], [Output(row, 1, batch[row]) for row in range(16)]))
        rows = backend.read(logits, 16)
    for row, (params, sampled) in enumerate(zip(batch, results, strict=True)):
        assert sampled.token == sampling.sample_token(rows[row], params)
        assert sampled.token == 7 if params.forced else allowed[row, sampled.token]
        expected = torch.tensor(rows[row]).double().log_softmax(0).numpy()
        tokens = [token for token, _ in sampled.logprobs.top_logprobs]
        scores = [score for _, score in sampled.logprobs.top_logprobs]
        assert tokens == np.argsort(-rows[row], kind="stable")[: params.logprobs].tolist()
        np.testing.assert_allclose([sampled.logprobs.logprob, *scores], expected[[sampled.token, *tokens]], atol=2e-5)
        assert (
            dict(sampled.logprobs.top_logprobs).get(sampled.token, sampled.logprobs.logprob) == sampled.logprobs.logprob
        )


@pytest.mark.cuda
def test_a_carried_token_is_used_only_with_its_stamps():
    rig = Rig()
    logits = record_sampler(rig, Linear(rig.weight([16, 32], "F32", stored(rig.rng.normal(0, 1, (16, 32)), "F32"))))
    outputs = [Output(row, 10 + row, SamplingParams()) for row in range(3)]
    with rig.open("cuda", [logits], Limits(16, 3, 16, 16)) as backend:
        first = backend.launch(Step(5, [Span([token], 0, [0]) for token in (3, 4, 5)], outputs))
        carries = Carry(2, 5, 12), Carry(1, 4, 11), Carry(0, 5, 11)
        second = backend.launch(Step(6, [Span([0], 1, [0], carry) for carry in carries], outputs))
        carried = first()[2].token
        tokens = [sampled.token for sampled in second()]
        assert tokens == [backend.run(Step(7, [Span([carried], 1, [0])], outputs[:1]))[0].token, -1, -1]


def test_logits_that_are_not_finite_give_no_token(device):
    rig = Rig()
    values = rig.rng.normal(0, 1, (301, 32))
    values[77, 3] = np.nan
    logits = record_sampler(rig, Linear(rig.weight([301, 32], "F32", stored(values, "F32"))))
    with rig.open(device, [logits], Limits(16, 2, 16, 16)) as backend:
        outputs = [Output(0, 1, SamplingParams()), Output(1, 2, SamplingParams(temperature=1.0, top_k=5))]
        assert backend.run(Step(1, [Span([0, 1], 0, [0])], outputs)) == [SampledToken(-1, 1, 1), SampledToken(-1, 1, 2)]
