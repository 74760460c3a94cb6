"""Chooses what goes to host memory when a model does not fit its card. Admission then judges the choice."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from steelyard.backends.offload.layers import cuts
from steelyard.planner import capacity
from steelyard.planner.admission import obstacles_to_planning
from steelyard.planner.deployment import Deployment
from steelyard.planner.options import Options
from steelyard.spec.program import Offload, Space

LONGEST_CONTEXT = 32_768  # by default

# The shares of the card that the KV cache of a default context may take. A layer on the CPU costs more than an expert.
_KV_SHARE = 1 / 2
_KV_SHARE_WITH_LAYERS = 1 / 4
_LARGE_TABLES = 1 / 8  # of the card: tables that take more leave it before any expert does
_LARGE_ON_A_CPU = 1 << 30  # bytes of tables, from which a CPU that is short of memory leaves them on disk


def could_offload(deployment: Deployment, options: Options) -> bool:
    """Whether the planner is free to offload, were it not for the ranks."""
    model = deployment.model
    has_room = bool(options.host_memory or deployment.device.host_memory)
    return options.offload is True and has_room and model is not None and not model.recipe


def offloaded(deployment: Deployment, options: Options) -> Options | None:
    """The options with a split, a context and a cache, if the model needs to be offloaded and then fits its card.

    The split is the fastest that the host has room for too, or else the one that asks least of the host.
    """
    if not could_offload(deployment, options) or options.topology.ranks > 1:
        return None
    if obstacles_to_planning(deployment, options.topology):
        return None
    least = _sized(options, options.context or _shortest_context(deployment, options))
    if _Split(deployment, least).fits_card():  # only the batch's cache is too large, which remedies mend
        return None
    tried = []
    for split in _splits(deployment, options):
        if split.fits_host():
            return split.with_most_slots().options
        tried.append(split)
    return min(tried, key=_Split.host_bytes).with_most_slots().options if tried else None


class _Split:
    """One way to offload, in options that leave nothing to be chosen."""

    def __init__(self, deployment: Deployment, options: Options) -> None:
        assert options.context
        self.deployment = deployment
        self.options = options
        self._estimator = deployment.estimator(options)
        self._load = options.context, options.batch

    def but(self, offload: Offload) -> "_Split":
        return _Split(self.deployment, replace(self.options, offload=offload))

    def card_bytes(self) -> int:
        return self._estimator.peak_bytes(*self._load)

    def host_bytes(self) -> int:
        return self._estimator.host_bytes(*self._load)

    def fits_card(self) -> bool:
        return self.card_bytes() <= self._estimator.budget

    def fits_host(self) -> bool:
        return self.host_bytes() <= self._estimator.host_budget(*self._load)

    def with_fewest_layers(self) -> "_Split | None":
        offload = self._estimator.offload
        counts = cuts(self._estimator.drafted_stages[0].trace)

        def with_layers(layers: int) -> _Split:
            return self.but(replace(offload, layers=layers))

        first = bisect_left(counts, True, key=lambda layers: with_layers(layers).fits_card())
        return with_layers(counts[first]) if first < len(counts) else None

    def with_most_slots(self) -> "_Split":
        """The split with the rest of the card as its expert cache."""
        offload = self._estimator.offload
        if offload.expert_slots is None:
            return self

        def with_slots(slots: int) -> _Split:
            return self.but(replace(offload, expert_slots=slots))

        experts = self._estimator.drafted_stages[0].trace.experts
        return with_slots(capacity.largest(experts, lambda n: with_slots(n).card_bytes(), self._estimator.budget))


def _splits(deployment: Deployment, options: Options) -> Iterator[_Split]:
    """The splits that fit the card, fastest first. A default context is shortened rather than take a slower kind."""
    for kind, needs_layers in _kinds(deployment, options):
        for context in _contexts(deployment, options, _KV_SHARE_WITH_LAYERS if needs_layers else _KV_SHARE):
            start = _Split(deployment, replace(_sized(options, context), offload=kind))
            split = start.with_fewest_layers() if needs_layers else start
            if split and split.fits_card():
                yield split


def _kinds(deployment: Deployment, options: Options) -> Iterator[tuple[Offload, bool]]:
    """What the back end could offload, each with whether layers are to go too. Tables cost least, and layers most."""
    estimator = deployment.estimator(options)
    stage = estimator.drafted_stages[0]
    built = estimator.kernels.offloads
    table_bytes = sum(stage.formats[table].weight_bytes(table) for table in stage.trace.tables)
    places = [Space.HOST, Space.DISK] if table_bytes and "tables" in built else []
    if estimator.kernels.on_host:
        if places and table_bytes >= _LARGE_ON_A_CPU:
            yield Offload(tables=Space.DISK), False
        return
    has_experts = stage.trace.experts > 0 and "expert_slots" in built

    for tables in places:
        yield Offload(tables=tables), False
    if has_experts:
        stay = not places or table_bytes < _LARGE_TABLES * estimator.budget
        for tables in [Space.DEVICE] * stay + places:
            yield Offload(expert_slots=0, tables=tables), False
    if "layers" in built:
        # Experts stay on the card with their layers where the host is too small to hold them all.
        for slots in (0, None) if has_experts else (None,):
            for tables in places or [Space.DEVICE]:
                yield Offload(expert_slots=slots, tables=tables), True


def _contexts(deployment: Deployment, options: Options, kv_share: float) -> list[int]:
    """The user's context; or those worth trying, halving from the longest whose KV cache is within its share."""
    if options.context:
        return [options.context]
    useful = max(capacity.USEFUL_CONTEXT, options.timed_tokens)
    limit = capacity.context_limit(deployment, options)
    contexts = [min(limit, max(LONGEST_CONTEXT, useful))]
    while contexts[-1] > useful:
        contexts.append(max(contexts[-1] // 2, useful))

    def is_modest(context: int) -> bool:
        estimator = deployment.estimator(_sized(options, context))
        (stage,) = estimator.plan_stages(context, options.batch)
        return stage.rank.kv_cache <= kv_share * estimator.budget

    return list(filter(is_modest, contexts)) or contexts[-1:]


def _shortest_context(deployment: Deployment, options: Options) -> int:
    return min(capacity.context_limit(deployment, options), capacity.SHORTEST_DEFAULT_CONTEXT)


def _sized(options: Options, context: int) -> Options:
    return replace(options, context=context, cache_tokens=options.cache_tokens or context)
