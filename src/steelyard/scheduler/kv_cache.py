"""All that requests hold on the device: block tables, the prefix cache, sliding windows and recurrent state."""

from collections.abc import Container, Sequence
from itertools import dropwhile

from steelyard.backends.step import Slots, Span
from steelyard.scheduler.cache_manager import CacheManager
from steelyard.scheduler.checkpoints import Checkpoints
from steelyard.scheduler.counts import Counts
from steelyard.scheduler.pages import PagePool
from steelyard.scheduler.request import Request
from steelyard.scheduler.states import RecurrentStateManager
from steelyard.scheduler.windows import SlidingWindowManager
from steelyard.spec.state import PAGE, Limits, pages_for


class KVCache:
    """The pool of pages that block tables point into, kept in step with a manager for each other kind of state."""

    def __init__(self, limits: Limits, windows: Sequence[int], recurrent: bool, counts: Counts) -> None:
        self.pool = PagePool(limits.pages)
        self._states = RecurrentStateManager(limits) if recurrent else None
        self._windows = [SlidingWindowManager(limits, window) for window in windows]
        self.managers: list[CacheManager] = [self._states] if self._states else []
        self.managers += self._windows
        self._checkpoints = Checkpoints(self.managers, limits.sequences)
        self._counts = counts

    @property
    def pools(self) -> list[PagePool]:
        return [self.pool, *(manager.pool for manager in self.managers)]

    # The prefix cache

    def match_prefix(self, request: Request) -> list[int]:
        """The published pages that continue what a request has computed, as far as it can resume from."""
        first = request.num_computed_tokens // PAGE
        if first >= request.reusable_pages or self.pool.find(request.digest(first)) is None:
            return []
        matched = self.pool.find_leading(request.digests(first, request.reusable_pages))
        request.matched_pages = first + len(matched)
        while matched and not all(manager.can_resume(request, first + len(matched)) for manager in self.managers):
            matched.pop()
        return matched

    def reuse_prefix(self, request: Request) -> None:
        """Advance a request over the pages that the prefix cache has for it."""
        matched = self.match_prefix(request)
        if not matched:
            return
        first = request.num_computed_tokens // PAGE
        end = first + len(matched)
        replaced = request.block_table[first:end]
        request.block_table[first:end] = matched
        self.pool.share(matched)
        self.pool.give_back(replaced)
        for manager in self.managers:
            manager.resume(request, end)
        if not request.preempted:
            reused = end * PAGE - request.num_computed_tokens
            request.num_cached_tokens += reused
            self._counts.reused_tokens += reused
        request.num_computed_tokens = end * PAGE
        self._checkpoints.update(request)

    def unpublish(self, request: Request, pages: Container[int]) -> None:
        """Have later prompts compute a request's tokens again, from the first of `pages` that they could reuse."""
        digests = request.digests(0, request.num_computed_tokens // PAGE)
        for digest in dropwhile(lambda digest: self.pool.find(digest) not in pages, digests):
            for pool in self.pools:
                pool.unpublish(digest)

    def forget_prefixes(self) -> None:
        self._checkpoints.clear()
        for pool in self.pools:
            pool.forget()

    # A step

    def admit(self, request: Request) -> None:
        """Give a request what is cached of its tokens, and pages for the rest."""
        self.reuse_prefix(request)
        if self.managers:
            self._checkpoints.begin(request)
        self.grow(request, len(request.tokens))

    def grow(self, request: Request, length: int, keep_free: int = 0) -> None:
        """Extend a block table towards `length` positions, while more than `keep_free` pages are free."""
        while len(request.block_table) < pages_for(length) and self.pool.free > keep_free:
            request.block_table.append(self.pool.take())

    def is_lost(self, request: Request, start: int) -> bool:
        """Whether a step that was never committed has taken a request's state past `start`."""
        return any(manager.is_lost(request, start) for manager in self.managers)

    def reach(self, request: Request, start: int, end: int) -> int:
        """The furthest position, up to `end`, at which every manager lets a span from `start` end now."""
        reach = end
        for manager in self.managers:
            reach = min(reach, manager.reach(request, start, end))
        return reach

    def draft_slots(self, request: Request) -> Slots:
        return self._states.draft_slots(request) if self._states else Slots()

    def show_windows(self, request: Request, span: Span) -> None:
        """Write into a draft's span, which stands at the request's last computed position, the window that it sees."""
        for manager in self._windows:
            manager.show(request, span)

    def commit(self, request: Request, span: Span, end: int) -> None:
        """Advance a request over a span's rows before `end`, and publish the pages that they filled."""
        first = request.num_computed_tokens // PAGE
        filled = end // PAGE > first
        if filled:
            for index, digest in enumerate(request.digests(first, end // PAGE), first):
                self.pool.publish(request.block_table[index], digest)
        for manager in self.managers:
            manager.commit(request, span, end)
        request.num_computed_tokens = end
        if filled:
            self._checkpoints.update(request)

    # Leaving

    def release(self, request: Request) -> None:
        self._checkpoints.end(request)
        self.pool.give_back(request.block_table)
        for manager in self.managers:
            manager.release(request)

    def reclaim(self) -> None:
        """Take everything back from every request, after an interrupt. The prefix cache is kept."""
        self.pool.reclaim()
        for manager in self.managers:
            manager.reclaim()
        self._checkpoints.reclaim()
