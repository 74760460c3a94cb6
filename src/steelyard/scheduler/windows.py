"""The pages of sliding-window caches. They are shared and evicted like any others."""

from dataclasses import dataclass, field

from steelyard.backends.step import Span
from steelyard.scheduler.pages import PagePool
from steelyard.scheduler.request import Request
from steelyard.spec.state import PAGE, Limits, pages_for, pages_of_window


@dataclass(slots=True)
class _Held:
    """The pages of one request's window."""

    first: int  # the index in the sequence of the first of them
    pages: list[int] = field(default_factory=list)


class SlidingWindowManager:
    """The `CacheManager` of one window size.

    Each sequence is guaranteed the pages of a window, and prompts share one step's worth more.
    """

    def __init__(self, limits: Limits, window: int) -> None:
        self.pool = PagePool(limits.window_pages(window))
        self._window = window
        self._lag = int(limits.draft > 0)  # a draft may look out from the last position that was computed
        self._guaranteed = pages_of_window(window)
        self._shared = self.pool.capacity - limits.sequences * self._guaranteed
        self._held: dict[Request, _Held] = {}

    def _first_seen(self, position: int) -> int:
        """The first page that the row at this position attends to."""
        return max(0, position - self._window + 1) // PAGE

    def digests_at(self, request: Request, pages: int) -> list[bytes]:
        return request.digests(self._first_seen(pages * PAGE), pages)

    def can_resume(self, request: Request, pages: int) -> bool:
        seen = range(self._first_seen(pages * PAGE), pages)
        return all(self.pool.find(request.digest(index)) is not None for index in reversed(seen))

    def resume(self, request: Request, pages: int) -> None:
        first = self._first_seen(pages * PAGE)
        held = _Held(first, self.pool.find_leading(request.digests(first, pages)))
        self.pool.share(held.pages)
        self.release(request)
        self._held[request] = held

    def is_lost(self, request: Request, start: int) -> bool:
        return False

    def reach(self, request: Request, start: int, end: int) -> int:
        first = self._held[request].first if request in self._held else self._first_seen(start)
        if pages_for(end) - first <= self._guaranteed:
            return end
        others = (held for each, held in self._held.items() if each is not request)
        borrowed = sum(max(0, len(held.pages) - self._guaranteed) for held in others)
        return min(end, (first + self._guaranteed + self._shared - borrowed) * PAGE)

    def allocate(self, request: Request, span: Span) -> None:
        held = self._held.setdefault(request, _Held(self._first_seen(span.start)))
        needed = pages_for(span.start + len(span.tokens)) - held.first
        held.pages += [self.pool.take() for _ in range(needed - len(held.pages))]
        self.show(request, span)

    def show(self, request: Request, span: Span) -> None:
        """Write into a span the pages that its rows see."""
        held = self._held[request]
        needed = pages_for(span.start + len(span.tokens)) - held.first
        span.first_window_page = self._first_seen(span.start)
        span.window_table = held.pages[span.first_window_page - held.first : needed]

    def commit(self, request: Request, span: Span, end: int) -> None:
        held = self._held[request]
        for index in range(span.start // PAGE, end // PAGE):
            self.pool.publish(held.pages[index - held.first], request.digest(index))
        passed = self._first_seen(end - self._lag) - held.first
        self.pool.give_back(held.pages[:passed][::-1])  # the furthest behind is the first to be evicted
        held.first += passed
        held.pages = held.pages[passed:]

    def release(self, request: Request) -> None:
        if held := self._held.pop(request, None):
            self.pool.give_back(held.pages)

    def reclaim(self) -> None:
        self._held.clear()
        self.pool.reclaim()
