"""Holds a draft that predicts one token in each pass to a plain implementation of it."""

import numpy as np

import steelyard
from steelyard.spec.program import DRAFT
from support import tiny
from support.inside import scheduler_of
from support.oracle import BOUNDS

PROMPT = tiny.tokens(64, vocabulary=128)
FEW = dict.fromkeys(range(2), 100)  # so few tokens that random weights are often right


def assert_drafts_match(model, path, device, monkeypatch, draft="mtp"):
    """Past a page's end, after rejected and accepted tokens, and from the prefix cache."""
    seen = []
    with steelyard.load(path, device=device, context=128, draft=draft) as engine:
        backend = engine.core.local_backend
        method = "launch" if backend.holds_tokens else "run"
        start = getattr(backend, method)

        def watched(step):
            started = start(step)
            if step.pass_name == DRAFT:
                (sampled,) = started() if backend.holds_tokens else started
                known = list(scheduler_of(engine).running[0].tokens)
                drafted = seen[-1][1] + [seen[-1][2]] if seen and seen[-1][0] == known else []
                logits = backend.read(backend.program.trace.ops[-1].logits, 1)
                if backend.holds_tokens:  # a GPU's sampler has added the bias in place
                    logits[:, list(FEW)] -= list(FEW.values())
                seen.append((known, drafted, sampled.token, logits))
            return started

        monkeypatch.setattr(backend, method, watched)
        for prompt, tokens in ((PROMPT[:27], 12), (PROMPT[:40], 5), (PROMPT[:33], 5)):
            reply = engine.generate(prompt, max_tokens=tokens, logit_bias=FEW, temperature=4.0, seed=1)
        totals = engine.core.stats().draft
    assert reply.usage.cached_tokens == 32 and 0 < totals.accepted < totals.proposed
    assert {len(drafted) for _, drafted, _, _ in seen} == {0, 1, 2}
    expected = np.stack([model.draft_logits(known, drafted) for known, drafted, _, _ in seen])
    assert tiny.mean_kl(expected, np.concatenate([logits for *_, logits in seen])) < BOUNDS[device] / 5
