"""DFlash 2, against the plain implementation in `support/dflash.py`."""

import numpy as np
import pytest

import steelyard
from steelyard.spec.ops import UNLISTED_LOGIT
from steelyard.spec.program import DRAFT
from support import dflash, tiny
from support.inside import scheduler_of

pytestmark = pytest.mark.usefixtures("insisting")

RELEASED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "is_causal": False}
TOP_K = dflash.SECOND["selector_top_k"]


def test_its_paths_are_those_of_a_plain_implementation(device, pairs, tmp_path, monkeypatch):
    """For a greedy reply and a sampled one in the same steps, down to the short blocks at their ends."""
    pair = pairs("qwen3")
    weights = dflash.save(tmp_path / "draft", pair.model, second=True, **RELEASED)
    blocks = []
    with steelyard.load(pair.path, device=device, context=128, batch=2, draft=tmp_path / "draft") as engine:
        backend = engine.core.local_backend
        run = backend.run

        def watched(step):
            results = run(step)
            if step.pass_name == DRAFT:
                logits = backend.read(backend.program.trace.ops[-1].logits, len(results))
                known = {len(each.tokens) - 1: each.tokens for each in scheduler_of(engine).running}
                first = 0
                for span in step.spans:
                    rows = slice(first, first + len(span.tokens) - 1)
                    blocks.append((list(known[span.start]), [each.token for each in results[rows]], logits[rows]))
                    first = rows.stop
            return results

        monkeypatch.setattr(backend, "run", watched)
        for temperature in (0.0, 2.0):
            engine.generate([tiny.tokens(40), tiny.tokens(3)], max_tokens=10, temperature=temperature, seed=1)

    assert {len(path) for _, path, _ in blocks} >= {7, 1}
    tolerance = 0.01 if device == "reference" else 0.2
    for known, path, found in blocks:
        states = dflash.block_states(weights, pair.model, known, block=len(path) + 1, window=12, causal=False)
        logits = pair.model.lm_head(states).numpy()
        edges = dflash.edge_scores(weights, states, [known[-1], *path[:-1]])
        listed = found != np.float32(UNLISTED_LOGIT)
        assert (listed.sum(1) == TOP_K).all()
        assert (logits > np.sort(logits)[:, -TOP_K, None] - tolerance)[listed].all()
        assert np.abs(found - logits - edges)[listed].max() < tolerance < edges.std() / 5


@pytest.mark.filterwarnings("ignore:the draft is")
def test_it_changes_no_token_and_auto_finds_it(pairs, tmp_path):
    pair = pairs("qwen3_5_moe_text")
    (tmp_path / "model").symlink_to(pair.path)
    dflash.save(tmp_path / "draft", pair.model, second=True)
    replies = []
    for draft in ("off", "auto"):
        with steelyard.load(tmp_path / "model", device="cpu", context=64, draft=draft) as engine:
            replies.append(engine.generate(tiny.tokens(20), max_tokens=20, temperature=1.0, seed=1))
    assert replies[0] == replies[1] and replies[1].draft.proposed > 50
    assert engine.plan.draft == str(tmp_path / "draft")
