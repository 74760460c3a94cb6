"""Hit rates of the expert cache's policy and of others, on a trained model's routing and on synthetic routing.

    python benchmarks/expert_cache.py ibm-granite/granite-3.1-1b-a400m-instruct ROUTING.npy

The routing is recorded with `transformers`, unless ROUTING.npy has it from an earlier run. One sequence after another
has a prompt and then decodes. Each cell gives the hits, and after them the experts that were brought into the cache,
as shares of the decoded pairs. Both a miss and an expert that is brought in are read from host memory.
"""

import json
import sys
import sysconfig
from collections import OrderedDict, deque
from importlib.resources import files
from pathlib import Path

import numpy as np

from steelyard.backends.offload.expert_policy import HALF_LIFE, MARGIN, ExpertPolicy
from steelyard.backends.offload.experts import MOST_IN_BATCH

TEXTS = 16
TOKENS = 256  # of a text
PROMPT = 32
LAG = 2  # steps, after which a GPU's policy learns of one


def texts():
    """Chats, prose, and a quarter of code."""
    entries = json.loads(files("steelyard.quantizer").joinpath("calibration.json").read_bytes())["texts"]
    written = [each if isinstance(each, str) else "\n\n".join(each) for each in entries]
    written = iter(np.random.default_rng(0).permutation([text for text in written if len(text) > 5 * TOKENS]))
    sources = iter(sorted(Path(sysconfig.get_path("stdlib")).glob("[c-z]*.py"))[::7])
    return [next(sources).read_text()[1000:] if index % 4 == 3 else next(written) for index in range(2 * TEXTS)]


def record(name):
    """Each token's experts, as [text, token, layer, choice]."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    encoded = AutoTokenizer.from_pretrained(name)(list(map(str, texts()))).input_ids
    routing = []
    for ids in [ids[:TOKENS] for ids in encoded if len(ids) >= TOKENS][:TEXTS]:
        with torch.no_grad():
            logits = model(torch.tensor([ids]), output_router_logits=True, logits_to_keep=1).router_logits
        routing.append(torch.stack(logits, dim=1).topk(model.config.num_experts_per_tok).indices.numpy())
    return np.array(routing)


def synthetic(skew, by_text=False, recurrence=0.0, experts=128, top_k=8, layers=24):
    """Experts whose popularity follows Zipf's law, in an order that may change with each text.

    With `recurrence`, a token's noise is so much correlated with the last token's, which makes it reuse its experts.
    """
    rng = np.random.default_rng(0)
    popularity = -skew * np.log(np.arange(1, experts + 1))
    logits = rng.permuted(np.broadcast_to(popularity, (TEXTS if by_text else 1, 1, layers, experts)), axis=-1)
    noise = rng.normal(0, 1, (TEXTS, TOKENS, layers, experts))
    for token in range(1, TOKENS):
        noise[:, token] = recurrence * noise[:, token - 1] + np.sqrt(1 - recurrence**2) * noise[:, token]
    return np.argsort(-(logits + 1.3 * noise), axis=-1)[..., :top_k]


def steps_of(routing, batch=1):
    """For each step, its rows, whether it decodes, and how many of its rows chose each [layer, expert]."""
    chosen = np.eye(routing.max() + 1, dtype=np.int8)[routing].sum(axis=-2, dtype=np.int32)
    for group in np.split(chosen, len(chosen) // batch):
        yield batch * PROMPT, False, group[:, :PROMPT].sum(axis=(0, 1))
        yield from ((batch, True, counts) for counts in group[:, PROMPT:].sum(axis=0))


def scored(steps, slots, half_life=HALF_LIFE, margin=MARGIN):
    """The product's policy."""
    layers, experts = steps[0][2].shape
    policy = ExpertPolicy([experts] * layers, slots, half_life, margin)
    policy.swap(layers * slots)
    unseen = deque()
    hits = swaps = 0
    for rows, decodes, counts in steps:
        if len(unseen) == LAG:
            policy.observe(*unseen.popleft())
        swaps += len(policy.swap(MOST_IN_BATCH))
        hits += decodes * counts[policy.slot_of >= 0].sum()
        unseen.append((counts, rows))
    return hits, swaps


def least_recently_used(steps, slots):
    """Every miss is brought in, at once."""
    caches = [OrderedDict.fromkeys(range(slots)) for _ in steps[0][2]]
    hits = swaps = 0
    for counts in (counts for _, decodes, counts in steps if decodes):
        for cache, of_layer in zip(caches, counts, strict=True):
            used = np.flatnonzero(of_layer).tolist()
            hits += sum(of_layer[expert] for expert in used if expert in cache)
            swaps += sum(expert not in cache for expert in used)
            for expert in used:
                cache[expert] = cache.pop(expert, None)
            while len(cache) > slots:
                cache.popitem(last=False)
    return hits, swaps


def best_fixed(steps, slots):
    """The experts that prove the most used over the whole run."""
    totals = sum(counts for _, decodes, counts in steps if decodes)
    return np.sort(totals, axis=1)[:, -slots:].sum(), 0


POLICIES = {
    "Steelyard": scored,
    "LRU": least_recently_used,
    "Most frequent so far": lambda steps, slots: scored(steps, slots, half_life=1e4),
    "Best fixed set": best_fixed,
}


def main(model, path):
    if not Path(path).exists():
        np.save(path, record(model))
    trained = np.load(path)
    cases = {
        "Trained, a quarter cached": (trained, 1, 1 / 4),
        "Trained, half cached": (trained, 1, 1 / 2),
        "Trained, half cached, batch of 8": (trained, 8, 1 / 2),
        "Uniform": (synthetic(0), 1, 1 / 4),
        "Skewed": (synthetic(1), 1, 1 / 4),
        "Skewed anew for each text": (synthetic(1, by_text=True), 1, 1 / 4),
        "Tokens reuse recent experts": (synthetic(0, recurrence=0.95), 1, 1 / 4),
    }
    print("| Routing |", " | ".join(POLICIES), "|")
    for name, (routing, batch, share) in cases.items():
        steps = list(steps_of(routing, batch))
        pairs = sum(counts.sum() for _, decodes, counts in steps if decodes)
        results = [policy(steps, int(share * (routing.max() + 1))) for policy in POLICIES.values()]
        print(f"| {name} |", " | ".join(f"{hits / pairs:.0%} + {swaps / pairs:.0%}" for hits, swaps in results), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
