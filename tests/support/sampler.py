"""Random settings for a sampler."""

from steelyard.backends.step import SamplingParams


def random_params(rng, vocabulary):
    seen = sorted(set(rng.integers(0, vocabulary, rng.integers(0, 12)).tolist()))
    return SamplingParams(
        temperature=float(rng.choice([0.3, 1.0, 1.7])),
        top_k=int(rng.choice([0, 1, 5, 40, 3000, 10**6])),
        top_p=float(rng.choice([1.0, 0.95, 0.5, 0.0])),
        min_p=float(rng.choice([0.0, 0.0, 0.05])),
        repetition=float(rng.choice([1.0, 1.3])),
        penalized=seen,
        penalties=rng.normal(size=len(seen)).tolist(),
        bias={token: float(rng.normal(0, 8)) for token in [*seen[:2], *rng.integers(0, vocabulary, 3).tolist()]},
        key=int(rng.integers(1 << 63)) * 2,
    )
