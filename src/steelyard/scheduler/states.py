"""The slots of recurrent state, and the snapshots from which a cached prefix resumes.

All slots are one pool, so those that no sequence is using hold snapshots. Between steps a sequence holds at most its
own slot, a spare where there is a draft, and the snapshot that it resumes from. The pool has one slot more than that,
so a span that waits for a slot gets it once the steps in flight are committed.

A span needs a slot for each draft token. Beyond its spare, it borrows those that no sequence has a claim to.
"""

from dataclasses import dataclass, field

from steelyard.backends.step import Slots, Span
from steelyard.scheduler.pages import PagePool
from steelyard.scheduler.request import Request
from steelyard.spec.state import LONGEST_ROLLBACK, PAGE, Limits


@dataclass(slots=True)
class _Held:
    """The slots of one request."""

    own: list[int] = field(default_factory=list)  # from its first span on: its slot, and a spare for draft tokens
    borrowed: list[int] = field(default_factory=list)  # for the other draft tokens of a scheduled step
    source: int = -1  # that its next span reads, as in `Slots`
    position: int | None = None  # that the source stands at, once every scheduled step has run
    snapshots: list[int] = field(default_factory=list)  # that scheduled steps read or write


class RecurrentStateManager:
    """The `CacheManager` of recurrent state.

    A prompt leaves a snapshot at its last whole page, at its branch points, and where it parts from a cached prefix.
    A reply leaves one at every page, since any may be its last, unless that would cost a likelier one.
    """

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.state_slots)
        self._num_own = 2 if limits.draft else 1
        self._unclaimed = limits.sequences + limits.spare_slots  # less the own slots of each sequence that runs
        self._num_borrowed = 0
        self._held: dict[Request, _Held] = {}

    def _with_own_slots(self, request: Request) -> _Held:
        held = self._held.get(request) or self._held.setdefault(request, _Held())
        while len(held.own) < self._num_own:
            held.own.append(self.pool.take())
        return held

    def digests_at(self, request: Request, pages: int) -> list[bytes]:
        return [request.digest(pages - 1)]

    def can_resume(self, request: Request, pages: int) -> bool:
        return self.pool.find(request.digest(pages - 1)) is not None

    def resume(self, request: Request, pages: int) -> None:
        held = self._held.setdefault(request, _Held())
        snapshot = self.pool.find(request.digest(pages - 1))
        assert snapshot is not None
        earlier = held.snapshots
        held.snapshots = [snapshot]
        self.pool.share(held.snapshots)
        self.pool.give_back(earlier)
        held.source = snapshot
        held.position = pages * PAGE

    def is_lost(self, request: Request, start: int) -> bool:
        return request in self._held and self._held[request].position not in (None, start)

    def _snapshot_pages(self, request: Request, start: int, end: int) -> list[int]:
        """The numbers of pages after which a span from `start` to `end` should leave snapshots."""
        filled = range(start // PAGE + 1, end // PAGE + 1)
        if not filled:
            return []
        named = {request.matched_pages, request.prompt_pages, *request.reply_branches}
        named.update(point // PAGE for point in request.branch_points)
        length = len(request.tokens)
        wanted = (pages for pages in filled if pages in named or pages >= (length - 1) // PAGE)
        # A page that ends in a carried token or a draft token has no digest yet.
        return [pages for pages in wanted if pages * PAGE > length or not self.can_resume(request, pages)]

    def reach(self, request: Request, start: int, end: int) -> int:
        """A span waits for the slots that it needs. It can leave only one snapshot, so it ends at the first of two."""
        held = self._held.get(request)
        snapshots = self._snapshot_pages(request, start, end)
        needed = 0 if held and held.own else self._num_own
        if snapshots and snapshots[0] <= request.prompt_pages:
            needed += 1
        if needed and needed > self.pool.free:
            return start
        first_draft_token = max(len(request.tokens), start + 1)
        if end > first_draft_token:
            unclaimed = self._unclaimed - self._num_own * len(self._held) - self._num_borrowed
            to_borrow = max(0, min(unclaimed, self.pool.free - needed, LONGEST_ROLLBACK - 1))
            end = min(end, first_draft_token + 1 + to_borrow)
        return snapshots[0] * PAGE if len(snapshots) > 1 else end

    def allocate(self, request: Request, span: Span) -> None:
        held = self._with_own_slots(request)
        end = span.start + len(span.tokens)
        slots = Slots(held.source, held.own[0])
        if span.num_draft_tokens:
            assert not held.borrowed and len(span.tokens) == 1 + span.num_draft_tokens
            held.borrowed = [self.pool.take() for _ in range(span.num_draft_tokens - 1)]
            self._num_borrowed += len(held.borrowed)
            slots = Slots(held.source, held.own[1], rollback=(held.own[0], *held.borrowed))
        snapshots = self._snapshot_pages(request, span.start, end)
        if snapshots and (self.pool.free if snapshots[0] <= request.prompt_pages else self.pool.can_spare()):
            held.snapshots.append(self.pool.take())
            slots = _with_snapshot(slots, held.snapshots[-1], snapshots[0] * PAGE - span.start)
        span.slots = slots
        held.source = held.own[0]
        held.position = end

    def draft_slots(self, request: Request) -> Slots:
        """Slots in which a draft model can run on from a request's state without changing it."""
        held = self._with_own_slots(request)
        return Slots(held.source, held.own[1])

    def commit(self, request: Request, span: Span, end: int) -> None:
        held = self._held[request]
        slots = span.slots
        rows = end - span.start
        if span.num_draft_tokens:
            held.source = (*slots.rollback, slots.own)[rows - 1]
            held.position = end
            self._return_borrowed(held)
        if not held.snapshots:
            return
        if slots.snapshot in held.snapshots and slots.snapshot_rows <= rows:
            self.pool.publish(slots.snapshot, request.digest((span.start + slots.snapshot_rows) // PAGE - 1))
        for slot in (slots.source, slots.snapshot):
            if slot in held.snapshots and slot != held.source:
                held.snapshots.remove(slot)
                self.pool.give_back([slot])

    def _return_borrowed(self, held: _Held) -> None:
        """Give back as many slots as were borrowed. The source becomes the request's own, unless it is a snapshot."""
        slots = sorted(held.own + held.borrowed, key=lambda slot: slot != held.source)
        self._num_borrowed -= len(held.borrowed)
        held.own = slots[: self._num_own]
        held.borrowed = []
        self.pool.give_back(slots[self._num_own :])

    def release(self, request: Request) -> None:
        if held := self._held.pop(request, None):
            self.pool.give_back(held.own + held.borrowed + held.snapshots)
            self._num_borrowed -= len(held.borrowed)

    def reclaim(self) -> None:
        self._held.clear()
        self._num_borrowed = 0
        self.pool.reclaim()


def _with_snapshot(slots: Slots, snapshot: int, rows: int) -> Slots:
    rollback = tuple(snapshot if done == rows else slot for done, slot in enumerate(slots.rollback, 1))
    return Slots(slots.source, slots.own, snapshot, rows, rollback)
