"""From a schedule to a batch: decodes and their draft tokens first, then chunks of prompts in the rows that remain."""

from collections.abc import Mapping, Sequence

from steelyard.backends.step import Carry
from steelyard.scheduler.batch import Batch, Schedule
from steelyard.scheduler.kv_cache import KVCache
from steelyard.scheduler.prefill import PrefillBudget, end_among_images, in_turn
from steelyard.scheduler.request import Request
from steelyard.spec.state import PAGE


class BatchBuilder:
    """Gives out the rows of each step. It pre-empts nobody: a request that lacks room waits, or runs fewer rows."""

    def __init__(self, cache: KVCache, max_rows: int, shared_chunk: int, work_per_position: float) -> None:
        self._cache = cache
        self._max_rows = max_rows
        self._shared_chunk = shared_chunk
        self._work_per_position = work_per_position  # as in `PrefillBudget`
        self._prefill_turn = 0

    def add_decodes(self, batch: Batch, schedule: Schedule, draft_tokens: Mapping[Request, Sequence[int]]) -> None:
        in_flight = schedule.in_flight
        for request, start in schedule.decodes:
            earlier = in_flight.entry_of(request) if in_flight else None
            if earlier and earlier.carry:
                self._add_carried(batch, request, start, earlier.carry)
            elif request.owner:  # unless its draft failed
                self._add(batch, request, start, start + 1, draft_tokens.get(request, ()))

    def add_prefills(self, batch: Batch, schedule: Schedule, beside_replies: bool) -> None:
        """Add a chunk of each prompt in turn. With `beside_replies`, few enough rows that no reply is stalled."""
        budget = PrefillBudget(self._max_rows)
        if beside_replies:
            rows_left = self._max_rows - batch.num_rows
            budget = PrefillBudget.beside_replies(rows_left, self._shared_chunk, self._work_per_position)
        if schedule.max_prefill_rows:
            budget.rows = min(budget.rows, schedule.max_prefill_rows)
        for request in in_turn(schedule.prefills, self._prefill_turn):
            if budget.spent:
                break
            start = self._chunk_start(request, batch, schedule.in_flight)
            if start is None:
                continue
            runnable_end = request.num_computed_tokens + request.num_runnable_tokens
            end = min(runnable_end, start + budget.rows_for(request, start))
            if request.images:
                most = min(runnable_end, start + self._max_rows - batch.num_rows)
                end = end_among_images(request.images, start, end, most)
            if request.indivisible and end < runnable_end:
                continue
            rows_before = batch.num_rows
            self._add(batch, request, start, end, ())
            budget.spend(request, start, batch.num_rows - rows_before)
        self._prefill_turn += 1

    def _chunk_start(self, request: Request, batch: Batch, in_flight: Batch | None) -> int | None:
        """The position at which a prompt goes on. None while another request is about to publish its next page."""
        earlier = in_flight.entry_of(request) if in_flight else None
        if earlier:
            return earlier.end
        self._cache.reuse_prefix(request)
        next_page = request.num_computed_tokens // PAGE
        if next_page < request.reusable_pages:
            digest = request.digest(next_page)
            if digest in batch.filling or (in_flight and digest in in_flight.filling):
                return None
        return request.num_computed_tokens

    def _add_carried(self, batch: Batch, request: Request, position: int, carry: Carry) -> None:
        managers = self._cache.managers
        if managers and self._cache.reach(request, position, position + 1) <= position:
            return
        span = batch.add_carried(request, position, carry)
        for manager in managers:
            manager.allocate(request, span)

    def _add(self, batch: Batch, request: Request, start: int, end: int, draft_tokens: Sequence[int]) -> None:
        """Add as much of a span as the windows and the recurrent state have room for."""
        last = end + len(draft_tokens)
        reach = self._cache.reach(request, start, last)
        for tile in request.images:
            if tile.indivisible and tile.start < reach < tile.end:
                reach = tile.start
        if reach <= start:
            return
        if reach < last:
            # With a step in flight, what holds it back may be about to come free: wait, and spare a sliver of a step.
            if start != request.num_computed_tokens:
                return
            draft_tokens = draft_tokens[: max(0, reach - end)]
            end = min(end, reach)
        span = batch.add(request, start, end, draft_tokens)
        for manager in self._cache.managers:
            manager.allocate(request, span)
