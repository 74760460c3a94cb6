"""Searches for the largest context, batch and KV cache that fit a budget. Admission then judges what they choose."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from steelyard.errors import BadUsage
from steelyard.planner.deployment import Deployment
from steelyard.planner.estimator import MemoryEstimator
from steelyard.planner.options import MAX_BATCH, Options
from steelyard.spec.state import PAGE, pages_for
from steelyard.spec.weights import MAX_COUNT

USEFUL_CONTEXT = 4096  # sequences are given up, or cards added, before a context is cut to less
SHORTEST_DEFAULT_CONTEXT = 256  # below this, shortening would admit a model that is of no use

_INTERPOLATIONS = 4


def choose_context(deployment: Deployment, options: Options) -> int:
    """The context to admit: the user's, or else the longest that fits."""
    if options.context:
        context = min(options.context, _hard_limit(deployment))
        if options.cache_tokens and options.cache_tokens < context:
            raise BadUsage(f"--cache-tokens must hold at least one whole --context of {context:,} tokens")
    else:
        longest = context_limit(deployment, options)
        fitting = max_context(deployment.estimator(options), longest, options.batch)
        shortest = SHORTEST_DEFAULT_CONTEXT if fitting else max(SHORTEST_DEFAULT_CONTEXT, options.timed_tokens)
        context = max(fitting, min(longest, shortest))
    if options.timed_tokens > context:
        raise BadUsage(f"--depth and --prompt together are more than the context of {context:,} tokens")
    return context


def context_limit(deployment: Deployment, options: Options) -> int:
    """The longest context worth trying: the model's or the user's, and no more than the KV cache holds."""
    assert deployment.model
    longest = max(deployment.model.decoder.context, options.context or 0)
    return min(longest, options.cache_tokens or longest, _hard_limit(deployment))


def _hard_limit(deployment: Deployment) -> int:
    """A model for retrieval takes no text longer than its checkpoint says, and may have no position beyond that."""
    assert deployment.model
    return deployment.model.decoder.context if deployment.model.recipe else MAX_COUNT


def max_context(estimator: MemoryEstimator, limit: int, batch: int) -> int:
    def total(context: int) -> int:
        return estimator.needed_budget(context, batch)

    # Below one chunk of a prompt, the workspace grows with the context too.
    return largest(limit, total, estimator.budget, start=estimator.chunk, step=PAGE)


def max_sequences(estimator: MemoryEstimator, context: int) -> int:
    """The most sequences that fit with a whole context each."""
    return max_batch(estimator.unshared(), context, MAX_BATCH)


def max_batch(estimator: MemoryEstimator, context: int, limit: int) -> int:
    replicas = estimator.topology.dp

    def total(sequences: int) -> int:
        return estimator.needed_budget(context, sequences * replicas)

    return replicas * largest(max(1, limit // replicas), total, estimator.budget)


def max_cache_tokens(estimator: MemoryEstimator, limit: int, context: int, batch: int) -> int:
    """The largest shared KV cache, in whole pages. It is 0 where not even one context fits."""

    def total(pages: int) -> int:
        return replace(estimator, cache_tokens=PAGE * pages).needed_budget(context, batch)

    return PAGE * largest(pages_for(limit), total, estimator.budget)


def largest(limit: int, total: Callable[[int], int], budget: int, start: int = 1, step: int = 1) -> int:
    """The largest n up to `limit` whose total is within the budget, or 0.

    A total takes milliseconds. From `start` on it is nearly linear in n, rising after each multiple of `step`, so
    interpolation most often finds the answer at once. Bisection makes sure of it.
    """
    if total(limit) <= budget:
        return limit
    low = next((n for n in (min(start, limit), 1) if total(n) <= budget), 0)  # fits
    if not low:
        return 0
    high = limit if low >= start else min(start, limit)  # does not
    for _ in range(_INTERPOLATIONS):
        guess = low + (budget - total(low)) * (high - low) // (total(high) - total(low))
        last_of_step = max(guess // step, -(-low // step)) * step
        for n in (last_of_step, last_of_step + 1):
            if not low < n < high:
                continue
            if total(n) <= budget:
                low = n
            else:
                high = n
    return low + bisect_left(range(low + 1, high), True, key=lambda n: total(n) > budget)
