"""What a server adds to a deployment: its memory, and defaults for the batch, the context and the KV cache."""

from dataclasses import replace

from steelyard.planner import capacity
from steelyard.planner.allowances import IMAGE_REQUEST_BYTES, server_bytes
from steelyard.planner.deployment import Deployment
from steelyard.planner.draft import OFF
from steelyard.planner.options import Options
from steelyard.planner.planner import plan_without_advice
from steelyard.planner.planning import Admission

_TOKENS_PER_SEQUENCE = 1024  # of cache: a fair length
_MODEST_CONTEXT = 32_768
_OFFLOADED_BATCHES = (8, 4, 2, 1)
_OFFLOADED_BATCH_SHARE = 0.05  # of the budget


def with_server_memory(deployment: Deployment) -> Deployment:
    if deployment.model is None:
        return deployment
    nbytes = server_bytes(deployment.model.trace.vocabulary)
    return replace(deployment, extra_host_bytes=nbytes, extra_image_bytes=IMAGE_REQUEST_BYTES)


def serving_batch(deployment: Deployment, options: Options, *, one_of_several: bool = False) -> int:
    """The batch that `serve` takes by default: a power of two a replica. One of several models has the usual one.

    Its own memory, such as recurrent state and windows, takes at most half of what one sequence would leave free.
    It is above the device's usual batch only if the cache then holds a fair length for every sequence.
    An offloaded model has a small one, since each sequence brings experts of its own to the CPU.
    """
    kernels = deployment.device.kernels
    alone = _alone(deployment, options)
    if not (kernels.largest_serving_batch and alone.plan.admitted and deployment.model) or deployment.model.recipe:
        return options.batch
    assert alone.estimator and alone.plan.context
    if alone.plan.host:
        return _offloaded_batch(alone)
    context = options.context or min(alone.plan.context, _TOKENS_PER_SEQUENCE)
    replicas = options.topology.dp
    least = replace(alone.estimator, cache_tokens=options.cache_tokens or context)
    if one_of_several:  # less than the usual batch is better than offloading
        shortest = options.context or min(context, capacity.SHORTEST_DEFAULT_CONTEXT)
        least = replace(least, cache_tokens=options.cache_tokens or shortest)
        return capacity.max_batch(least, shortest, options.batch) or options.batch
    halfway = (least.peak_bytes(context, 1) + least.budget) // 2

    def suits(sequences: int) -> bool:
        batch = sequences * replicas
        if least.peak_bytes(context, batch) > halfway:
            return False
        wanted = sequences * min(context, _TOKENS_PER_SEQUENCE)
        cache_tokens = options.cache_tokens or capacity.max_cache_tokens(least, wanted, context, batch)
        return sequences <= kernels.serving_batch or cache_tokens >= wanted

    sequences = kernels.largest_serving_batch
    while sequences > 1 and not suits(sequences):
        sequences //= 2
    return sequences * replicas


def _alone(deployment: Deployment, options: Options) -> Admission:
    """The plan for one sequence. A draft that was not asked for has no say in the batch or the context."""
    return plan_without_advice(deployment, replace(options, batch=1, draft=options.draft or OFF))[1]


def _offloaded_batch(alone: Admission) -> int:
    """The largest batch that takes little of the card from the weights."""
    estimator = alone.estimator
    context = alone.plan.context
    assert estimator and context
    most = estimator.peak_bytes(context, 1) + _OFFLOADED_BATCH_SHARE * estimator.budget
    return next(batch for batch in _OFFLOADED_BATCHES if estimator.peak_bytes(context, batch) <= most)


def serving_options(
    deployment: Deployment, options: Options, *, one_of_several: bool = False
) -> tuple[Options, list[str]]:
    """The options with the context and the cache that `serve` takes by default, and notes on what was chosen.

    One sequence gets the longest context that fits, and the batch shares a cache. On a GPU that takes the budget.
    A host has other work, and a server makes its whole cache resident, so there it is modest without `--memory`.
    One of several models leaves room for the others on any device: its cache holds a single modest context.
    """
    if options.cache_tokens and (options.context or not one_of_several):
        return options, []
    alone = _alone(deployment, options)
    if not alone.plan.admitted:  # the refusal is to count the least cache that a server would take
        return replace(options, cache_tokens=options.cache_tokens or options.context), []
    if alone.plan.offload:  # which has defaults of its own
        return options, []
    assert alone.estimator and alone.plan.context and deployment.model
    estimator = alone.estimator
    modest = one_of_several or (estimator.kernels.on_host and options.memory is None)

    context = alone.plan.context
    notes = []
    if options.context is None:
        longest = min(context, _MODEST_CONTEXT) if modest else context
        smallest_cache = replace(estimator, cache_tokens=1)  # it is rounded up to one whole context
        context = capacity.max_context(smallest_cache, longest, options.batch)
        context = context or min(longest, capacity.SHORTEST_DEFAULT_CONTEXT)
        trained = deployment.model.decoder.context
        if context < trained:
            notes.append(f"the context is {context:,} of the model's {trained:,} tokens; see --context")

    if deployment.model.recipe:  # its cache holds only the texts of one step
        return replace(options, context=context), notes
    if one_of_several:
        return replace(options, context=context, cache_tokens=options.cache_tokens or context), notes
    tokens_per_sequence = min(context, _TOKENS_PER_SEQUENCE) if modest else context
    sequences = estimator.limits(context, options.batch).sequences  # of one replica, which has a cache of its own
    wanted = max(context, sequences * tokens_per_sequence)
    cache_tokens = max(context, capacity.max_cache_tokens(estimator, wanted, context, options.batch))
    roomiest = replace(options, context=context, cache_tokens=cache_tokens)
    seeing = replace(deployment, vision=alone.vision) if alone.vision else deployment
    if not options.draft and (drafted := seeing.self_drafting):
        # The prediction layer may take its room from the cache, while that still holds a fair length for each sequence.
        beside_draft = capacity.max_cache_tokens(drafted.estimator(options), wanted, context, options.batch)
        smaller = replace(roomiest, cache_tokens=beside_draft)
        is_enough = beside_draft >= max(context, sequences * min(context, _TOKENS_PER_SEQUENCE))
        if is_enough and plan_without_advice(deployment, smaller)[1].draft:
            return smaller, notes
    return roomiest, notes
