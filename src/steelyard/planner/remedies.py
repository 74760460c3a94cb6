"""The search for what can run in place of a refused plan. Every candidate here has a context, and none is worded."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from steelyard.errors import Refused
from steelyard.planner import capacity
from steelyard.planner.capacity import USEFUL_CONTEXT
from steelyard.planner.devices import find_device
from steelyard.planner.draft import OFF
from steelyard.planner.options import CACHE_FORMATS, Options
from steelyard.planner.reasons import Shortfall
from steelyard.planner.search import Candidate, admitted_layouts
from steelyard.planner.topology import Topology
from steelyard.spec.state import PAGE

_ROUND_TOKENS = 1024
_ROUND_BYTES = 1 << 20
_STEADY_SHARE = 0.97  # of the memory that is free now, which will have changed by the time that a command is run
_SMALLER_CACHES = ("f16", "int8")


@dataclass(frozen=True)
class Remedies:
    """The three ways to make a candidate fit: less context, fewer bits and more room."""

    start: Candidate  # nothing but its size is against it
    formats: tuple[str, ...]  # smaller ones that the model could be had in, the largest first
    must_run: bool  # false where another engine would run `start` too

    def ranked(self, most: int) -> list[Candidate]:
        """The remedies that there are. A change of cards comes after every change of settings."""
        shorter = self._squeezed(self.start)
        smaller_cache = next(filter(self._is_good, _with_smaller_caches(self.start)), None)
        roomier = self._roomier()
        found = _distinct([shorter, smaller_cache, roomier])
        if len(found) < most:
            fewer_bits = self._in_smaller_format() or smaller_cache or self._cut_down_with_smaller_cache()
            found = _distinct([shorter, smaller_cache, fewer_bits, roomier])
        return sorted(found, key=lambda candidate: candidate.cards)

    def _is_good(self, candidate: Candidate) -> bool:
        if not candidate.fits():
            return False
        verdict = candidate.verdict()
        return verdict.admitted and not (self.must_run and verdict.unsupported)

    def _in_smaller_format(self) -> Candidate | None:
        """The widest format that keeps the context and the batch, or failing that the narrowest, squeezed."""
        for name in self.formats:
            smaller = self.start.in_format(name)
            for candidate in (smaller, *_with_smaller_caches(smaller)):
                if self._is_good(candidate):
                    return candidate
        squeezed = (self._squeezed(self.start.in_format(name)) for name in reversed(self.formats))
        return next(filter(None, squeezed), None)

    def _cut_down_with_smaller_cache(self) -> Candidate | None:
        """Where a smaller cache is not enough alone, it still leaves more of the context."""
        return next(filter(None, map(self._cut_down, _with_smaller_caches(self.start))), None)

    def _squeezed(self, candidate: Candidate) -> Candidate | None:
        """The candidate cut down to its cards, or else to the fewest that hold one sequence of a useful context."""
        return self._cut_down(candidate) or self._cut_down_on_more_cards(candidate, batch=1)

    def _roomier(self) -> Candidate | None:
        """The candidate with more of its card, more cards or the CPU. If none will do, the batch at least is kept."""
        start = self.start
        whole_card = start.but(memory=None, reserve=None)
        if whole_card != start and self._is_good(whole_card):
            return _with_least_memory(whole_card)
        found = self._on_more_cards(start) or self._on_more_cards(whole_card)
        if not found and (on_cpu := _on_cpu(start)) and self._is_good(on_cpu):
            return on_cpu
        return found or self._cut_down_on_more_cards(start, start.options.batch) or self._squeezed(whole_card)

    def _on_more_cards(self, candidate: Candidate) -> Candidate | None:
        kept = {"dp": 1} if self.must_run else {}
        layouts = admitted_layouts(candidate, kept, fewest=candidate.cards + 1)
        return next(filter(self._is_good, map(_steady, layouts)), None)

    def _cut_down_on_more_cards(self, candidate: Candidate, batch: int) -> Candidate | None:
        """The candidate cut down to the fewest cards that hold `batch` sequences of a useful context."""
        least = self._on_more_cards(_resized(candidate, min(_context(candidate), USEFUL_CONTEXT), batch))
        if least is None:
            return None
        return self._cut_down(replace(least, options=candidate.options).but(**asdict(least.options.topology))) or least

    def _cut_down(self, candidate: Candidate) -> Candidate | None:
        if self._is_good(candidate):
            return candidate
        with suppress(Refused):  # this format cannot be placed in this layout
            return next(filter(self._is_good, _smaller_loads(candidate)), None)
        return None


def mended(asked: Candidate) -> Candidate | None:
    """The nearest candidate that nothing but its size is against. None where no setting mends what is wrong."""
    candidates = [_steady(asked)]
    for mend in (_with_usual_cache, _on_one_rank, _without_draft, _on_cpu):
        candidates += [changed for each in candidates if (changed := mend(each))]
    for candidate in candidates:
        if all(isinstance(reason, Shortfall) for reason in candidate.verdict().reasons):
            return candidate
    return None


def _with_usual_cache(candidate: Candidate) -> Candidate | None:
    return None if candidate.options.kv_dtype == Options.kv_dtype else candidate.but(kv_dtype=Options.kv_dtype)


def _on_one_rank(candidate: Candidate) -> Candidate | None:
    if candidate.cards == 1:
        return None
    return _found_again(candidate.but(**asdict(Topology())))


def _without_draft(candidate: Candidate) -> Candidate | None:
    if candidate.options.draft in (None, OFF):
        return None
    return Candidate(
        replace(candidate.deployment, draft=None, draft_refused=None), replace(candidate.options, draft=None)
    )


def _on_cpu(candidate: Candidate) -> Candidate | None:
    """The candidate on this machine's CPU, if it was for this machine's GPU."""
    device = candidate.deployment.device
    if not device.present or device.kernels.on_host:
        return None
    of_the_card = dict.fromkeys(("memory", "reserve", "host_memory", "host_bandwidth", "link_bandwidth"))
    return _found_again(candidate.but(device="cpu", **of_the_card, **asdict(Topology())))


def _found_again(candidate: Candidate) -> Candidate:
    """The candidate with the device that its options now find: a rank's share depends on how many there are."""
    if not candidate.deployment.device.present:
        return candidate
    device = find_device(candidate.options, only_planning=True)
    return _steady(replace(candidate, deployment=replace(candidate.deployment, device=device)))


def _steady(candidate: Candidate) -> Candidate:
    """The candidate with no more memory than its device has, and will still have in a moment."""
    device = candidate.deployment.device
    if (candidate.options.memory or 0) > device.memory:
        candidate = candidate.but(memory=None, reserve=None)
    if not device.present:
        return candidate
    steady = replace(device, memory=int(device.memory * _STEADY_SHARE))
    return replace(candidate, deployment=replace(candidate.deployment, device=steady))


def _with_least_memory(candidate: Candidate) -> Candidate:
    """The candidate with a budget that is just enough. The user set one, so it is raised and not dropped."""
    estimator = candidate.deployment.estimator(candidate.options)
    spare = estimator.budget - estimator.peak_bytes(_context(candidate), candidate.options.batch)
    available = candidate.deployment.device.memory
    rounded_up = -(-(available - spare) // _ROUND_BYTES) * _ROUND_BYTES
    return candidate.but(memory=min(rounded_up, available))


def _with_smaller_caches(candidate: Candidate) -> Iterator[Candidate]:
    for name in _SMALLER_CACHES:
        if CACHE_FORMATS[name].nbytes(PAGE) < candidate.options.cache_format.nbytes(PAGE):
            yield candidate.but(kv_dtype=name)


def _smaller_loads(candidate: Candidate) -> Iterator[Candidate]:
    """The candidate with less to hold, the least sacrifice first."""
    options = candidate.options
    context = _context(candidate)
    useful = min(context, USEFUL_CONTEXT)
    estimator = candidate.deployment.estimator(options)
    if options.cache_tokens:
        if options.cache_tokens > context:
            tokens = capacity.max_cache_tokens(estimator, options.cache_tokens, context, options.batch)
            yield candidate.but(cache_tokens=max(context, _rounded(tokens)))
        estimator = replace(estimator, cache_tokens=1)  # it is rounded up to one whole context

    longest = capacity.max_context(estimator, context, options.batch)
    if longest >= useful:
        yield _resized(candidate, max(useful, _rounded(longest)), options.batch)
    if sequences := capacity.max_batch(estimator, useful, options.batch):
        yield _resized(candidate, useful, sequences)
    alone = capacity.max_context(estimator, context, batch=1)
    if alone >= min(context, capacity.SHORTEST_DEFAULT_CONTEXT):
        yield _resized(candidate, _rounded(alone), 1)


def _resized(candidate: Candidate, context: int, batch: int) -> Candidate:
    """The candidate with a smaller load. A shared cache then holds one context."""
    options = candidate.options
    if options.timed_tokens > context:
        candidate = candidate.but(depth=0, prompt=None)
    return candidate.but(context=context, batch=batch, cache_tokens=options.cache_tokens and context)


def _rounded(tokens: int) -> int:
    unit = _ROUND_TOKENS if tokens >= _ROUND_TOKENS else PAGE
    return tokens // unit * unit or tokens


def _context(candidate: Candidate) -> int:
    assert candidate.options.context
    return candidate.options.context


def _distinct(candidates: list[Candidate | None]) -> list[Candidate]:
    return list({candidate.options: candidate for candidate in candidates if candidate}.values())
