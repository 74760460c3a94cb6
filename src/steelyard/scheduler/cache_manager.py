"""The interface of a cache that a sequence keeps beside its block table: sliding windows, or recurrent state."""

from typing import Protocol

from steelyard.backends.step import Span
from steelyard.scheduler.pages import PagePool
from steelyard.scheduler.request import Request


class CacheManager(Protocol):
    """One kind of state, for every request. A prefix is reused only up to a page at which every manager can resume."""

    pool: PagePool  # whatever is published in it is named by the digest of the page at whose end it stands

    def digests_at(self, request: Request, pages: int) -> list[bytes]:
        """The names in the pool of the state after the request's first `pages` pages."""

    def can_resume(self, request: Request, pages: int) -> bool:
        """Whether the state after the request's first `pages` pages is cached."""

    def resume(self, request: Request, pages: int) -> None:
        """Give the request that cached state."""

    def is_lost(self, request: Request, start: int) -> bool:
        """Whether a step that was never committed has taken the request's state past `start`."""

    def reach(self, request: Request, start: int, end: int) -> int:
        """The furthest position, up to `end`, at which a span from `start` may end now."""

    def allocate(self, request: Request, span: Span) -> None:
        """Take the pages or slots that a span needs, and write them into it."""

    def commit(self, request: Request, span: Span, end: int) -> None:
        """Publish what a span wrote up to `end`, and give back what it has passed."""

    def release(self, request: Request) -> None:
        """Give back all that a request holds."""

    def reclaim(self) -> None:
        """Release every request at once, whatever state an interrupt left the manager in."""
