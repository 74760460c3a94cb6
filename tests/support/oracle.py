"""Holds an engine's logits and greedy tokens against another's."""

import numpy as np

import steelyard
from support import tiny

BOUNDS = {"reference": 0.0001, "cpu": 0.005, "cuda": 0.005, "vulkan": 0.005}
QUANTIZED_BOUND = 0.02


def assert_matches(path, oracle, device, bound, prompt, generate=24, **asked):
    with steelyard.load(path, device=device, context=len(prompt) + generate, **asked) as engine:
        assert_engine_matches(engine, lambda ids: tiny.logits(oracle, ids), bound, prompt, generate)


def assert_engine_matches(engine, logits_of, bound, prompt, generate):
    reply = engine.generate(prompt, max_tokens=generate, temperature=0)
    ids = prompt + reply.token_ids
    actual, short, expected = engine.logits(ids), engine.logits(ids[:9]), logits_of(ids)
    assert actual.dtype == np.float32
    assert tiny.mean_kl(expected, actual) <= bound
    assert tiny.mean_kl(logits_of(ids[:9]), short) <= bound  # not expected[:9]: LongRoPE goes by the whole length
    # A near tie is a gap that an error within the bound could close: KL is about half the logits' variance.
    rows = expected[len(prompt) - 1 : -1]
    gaps = rows.max(1) - rows[np.arange(len(rows)), reply.token_ids]
    assert gaps.max() <= 2 * np.sqrt(2 * bound)


def assert_replies(model, prompts, replies):
    """Each token's log-probability is that of `transformers`, but where a near tie has tipped."""
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = tiny.logits(model, prompt + reply.token_ids)[len(prompt) - 1 : -1]
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        found = [token.chosen.logprob for token in reply.logprobs]
        errors = np.abs(expected[np.arange(len(logits)), reply.token_ids] - found)
        assert np.quantile(errors, 0.9) < 0.03
