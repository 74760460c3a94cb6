"""Which waiting request starts next, given the slots and pages that are free or can fairly be freed."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from itertools import islice
from typing import NamedTuple

from steelyard.scheduler import fairness
from steelyard.scheduler.fairness import Branch, FairQueue
from steelyard.scheduler.kv_cache import KVCache
from steelyard.scheduler.request import Request
from steelyard.spec.state import pages_for

# What admission may cost in one step, however long the queue is.
_CANDIDATES = 8  # requests that are considered for one slot
_VICTIMS = 8  # that are pre-empted for one request
_LOOKUP_PAGES = 4096  # of admitted prompts, which were looked up in the prefix cache
_RETRY_STEPS = 16  # between attempts that find nothing to admit, unless a request arrives or leaves


class Start(NamedTuple):
    """A request to admit."""

    request: Request
    victims: list[Request]  # to pre-empt first


class Admission:
    """The queue of waiting requests, and the choice of which of them to start."""

    def __init__(self, slots: int, cache: KVCache) -> None:
        self.queue = FairQueue()
        self._slots = slots
        self._cache = cache
        self._pool = cache.pool
        self._admitted = 0  # requests so far
        self._retry_in = 0  # steps

    def retry(self) -> None:
        """Look again at the next step, because a request has arrived or left."""
        self._retry_in = 0

    def starts(self, running: Sequence[Request]) -> Iterator[Start]:
        """This step's starts, taken out of the queue. The caller carries each out before it asks for the next."""
        self._retry_in -= 1
        if self._retry_in > 0 or not self.queue:
            return
        held = fairness.slots_held(running)
        lookups = _LOOKUP_PAGES
        while lookups > 0 and self.queue:
            start = self._choose(running, held)
            if not start:
                self._retry_in = _RETRY_STEPS
                return
            request = start.request
            self.queue.remove(request, served=True)
            request.admission = self._admitted
            request.admitted_length = len(request.tokens)
            request.passed_over = None
            self._admitted += 1
            lookups -= pages_for(len(request.tokens))
            yield start
            held.update(request.branches)
            for victim in start.victims:
                held.subtract(victim.branches)

    def has_pages_for(self, request: Request, cached: Set[int], running: Sequence[Request]) -> bool:
        """Whether a request could start without pre-empting anyone for pages. It would share the `cached` ones."""
        return self._pages_lacking(request, cached, running) <= 0

    def _choose(self, running: Sequence[Request], held: Counter[Branch]) -> Start | None:
        """The most deserving request for which there is room, or for which room can fairly be made.

        One that lacks pages is overtaken only while that costs it nothing: until it would fit but for those that
        overtook it.
        """
        needs_slot = len(running) == self._slots
        for request in islice(self.queue.candidates(held), _CANDIDATES):
            giving_way = islice(fairness.giving_way(request, running, held), _VICTIMS)
            victims = list(islice(giving_way, 1)) if needs_slot else []
            if needs_slot and not victims:
                continue
            cached = set(self._cache.match_prefix(request))
            lacking = self._pages_lacking(request, cached, running)
            lacking -= sum(self._pages_freed(victim, cached) for victim in victims)
            while lacking > 0 and (victim := next(giving_way, None)):
                victims.append(victim)
                lacking -= self._pages_freed(victim, cached)
            if lacking <= 0:
                return Start(request, victims)
            if request.passed_over is None:
                request.passed_over = self._admitted
            overtakers = (each for each in running if each.admission >= request.passed_over)
            if lacking <= sum(len(each.block_table) + each.may_grow for each in overtakers):
                break
        return None

    def _pages_lacking(self, request: Request, cached: Set[int], running: Sequence[Request]) -> int:
        """Number of pages that a request lacks: it needs them for all its tokens, and a spare for each reply."""
        shared = sum(page in self._pool.holders for page in cached)
        needed = pages_for(len(request.tokens)) - len(request.block_table) - shared
        return needed + sum(other.may_grow for other in running) - self._pool.free

    def _pages_freed(self, victim: Request, wanted: Set[int]) -> int:
        """Number of pages that pre-empting a victim gains for a request which will share the `wanted` ones."""
        return victim.may_grow + sum(
            self._pool.holders[page] == 1 and page not in wanted for page in victim.block_table
        )
