"""The scheduler: a request's way from the queue, through steps, to its release."""

from collections import deque
from collections.abc import Mapping, Sequence

from steelyard.scheduler import fairness
from steelyard.scheduler.admission import Admission
from steelyard.scheduler.batch import NOBODY, Batch, DraftRoom, Entry, Schedule, Verified, next_position
from steelyard.scheduler.batch_builder import BatchBuilder
from steelyard.scheduler.counts import Counts
from steelyard.scheduler.fairness import FairQueue
from steelyard.scheduler.kv_cache import KVCache
from steelyard.scheduler.micro_batches import cut_to_micro_batch
from steelyard.scheduler.request import Request
from steelyard.scheduler.routing import POPULAR, Prospect
from steelyard.scheduler.stamps import Stamps
from steelyard.spec.state import PAGE, Limits

CROWD = 64  # running sequences. From so many on, a row costs about what its token is worth, so nothing is drafted
CALM_STEPS = (
    128  # after a crowd, before drafting resumes. It would not pay in a short lull, or for replies' last tokens
)


class Scheduler:
    """Continuous batching with chunked prefill. One thread at a time may use it, except for `submit` and `cancel`.

    A step is `schedule`, `make_batch` and `commit`. Only `commit` advances a request over a step's rows, so a batch
    that is never committed leaves no trace; or, if it changed recurrent state, the request starts again from what is
    cached. Only the live requests, their tokens and the pools' digests must be right at every instant: `repair`
    derives the rest from those.

    `running` is in order of admission. Its first is never pre-empted for a reply that grows, and the cache holds at
    least one whole context, so some request always finishes.
    """

    def __init__(
        self,
        limits: Limits,
        shared_chunk: int,
        windows: Sequence[int] = (),
        recurrent: bool = False,
        trained_context: int | None = None,
        work_per_position: float = 0.0,
        speculates: bool = False,
        micro_batches: int = 1,
    ) -> None:
        """`micro_batches` is the number of steps that a pipeline is to have in flight."""
        self.limits = limits
        self.counts = Counts()
        self.stamps = Stamps()
        self.cache = KVCache(limits, windows, recurrent, self.counts)

        self.live: dict[Request, None] = {}  # submitted and not finished, in order of arrival
        self.running: list[Request] = []
        self.blocked: dict[Request, None] = {}  # running or pre-empted
        self.finished: list[Request] = []  # until the engine takes them out
        self.num_releases = 0

        self._trained_context = trained_context  # of LongRoPE's short factors
        self._speculates = speculates
        self._crowded_until = 0  # a count of steps
        self._micro_batches = micro_batches
        self._shared_chunk = shared_chunk
        self._admission = Admission(limits.sequences, self.cache)
        self._builder = BatchBuilder(self.cache, limits.rows, shared_chunk, work_per_position)
        self._inbox: deque[Request] = deque()  # that any thread has submitted or cancelled since the last step

    @property
    def num_waiting(self) -> int:
        """The length of the queue. Any thread may read it."""
        return max(0, len(self.live) - len(self.running))

    @property
    def may_draft(self) -> bool:
        """Whether there is a draft, and so few sequences have been running lately that it can pay."""
        return self._speculates and self.counts.steps >= self._crowded_until

    # A step

    def schedule(self, in_flight: Batch | None = None) -> Schedule:
        """Choose the requests of the next step, admitting and pre-empting as needed, and give their replies pages.

        `in_flight` has the steps before it that are launched and not yet committed. The schedule is empty if the
        next step has to wait for their results.
        """
        self.read_inbox()
        schedule = Schedule(in_flight)
        if in_flight and not self._can_run_ahead(in_flight):
            return schedule
        if self.cache.managers:
            self._preempt_lost(in_flight)
        self._admit()
        spare_rows = self._schedule_running(schedule)
        if self.may_draft and not in_flight:
            self._make_room_for_drafts(schedule, spare_rows)
        if self._micro_batches > 1:
            cut_to_micro_batch(schedule, self._micro_batches, self._shared_chunk)
        return schedule

    def make_batch(self, schedule: Schedule, draft_tokens: Mapping[Request, Sequence[int]]) -> Batch:
        """Lay out a step's rows, with the draft tokens that the engine wants verified. It has none if nothing runs."""
        batch = Batch(self.stamps.take())
        self._builder.add_decodes(batch, schedule, draft_tokens)
        if schedule.prefills:
            beside_replies = bool(batch.num_rows or self.blocked or schedule.replies_sit_out)
            self._builder.add_prefills(batch, schedule, beside_replies)
        return batch

    def commit(self, batch: Batch, verified: Mapping[Request, Verified]) -> None:
        """Advance each verified request over its rows, and release those that are finished."""
        self.counts.steps += 1
        for request, outcome in verified.items():
            entry = batch.entry_of(request)
            if entry:
                self._advance(request, entry, outcome)

    # Scheduling

    def _can_run_ahead(self, in_flight: Batch) -> bool:
        """Whether the next step can be scheduled before the results of `in_flight` are on the host."""
        for request, entry in in_flight.entries.items():
            needs_results = request.stops_overlap or request.has_unread_rows
            if needs_results and entry.owner == request.owner:
                return False
        if self.may_draft:
            return not self._admission.queue and all(_needs_no_draft(each, in_flight) for each in self.running)
        return True

    def _preempt_lost(self, in_flight: Batch | None) -> None:
        """Pre-empt the requests whose recurrent state was changed by a step that was never committed."""
        for request in self.running[::-1]:
            if self.cache.is_lost(request, next_position(request, in_flight)):
                self._preempt(request)

    def _admit(self) -> None:
        if not self.running:
            self._crowded_until = 0
        for request, victims in self._admission.starts(self.running):
            for victim in victims:
                self._preempt(victim)
            self.running.append(request)
            request.owner = self.stamps.take()
            self.cache.admit(request)
        if len(self.running) >= CROWD:
            self._crowded_until = self.counts.steps + CALM_STEPS

    def _schedule_running(self, schedule: Schedule) -> int:
        """Sort the running requests into decodes and prefills. Returns the rows left once each has had one."""
        spare_rows = self.limits.rows - len(self.running)
        preemptions = self.counts.preemptions
        for request in self.running.copy():
            start = next_position(request, schedule.in_flight)
            if start < request.prompt_length or start < len(request.tokens) - 1:
                schedule.prefills.append(request)
            elif request.room_from(start):
                if len(request.block_table) * PAGE <= start:
                    self._grow(request, start + 1)
                if request.owner:
                    schedule.decodes.append((request, start))
        if self.counts.preemptions != preemptions:  # a reply that grows may pre-empt any other request
            schedule.decodes = [decode for decode in schedule.decodes if decode[0].owner]
            schedule.prefills = [request for request in schedule.prefills if request.owner]
        return spare_rows

    def _grow(self, request: Request, length: int) -> None:
        """Give a reply its next page, pre-empting until one is free. It may have to give up its own slot."""
        while not self.cache.pool.free and request.owner:
            victim = fairness.most_expendable(self.running[1:], fairness.slots_held(self.running))
            self._preempt(victim)
            victim.passed_over = 0  # whoever overtook it now would only take the pages that it waits for
        if request.owner:
            self.cache.grow(request, length)

    def _make_room_for_drafts(self, schedule: Schedule, spare_rows: int) -> None:
        """Offer replies the rows and pages that are left. Nobody is pre-empted for a draft token."""
        schedule.max_draft_tokens = min(spare_rows, self.limits.outputs - len(self.running))
        if schedule.max_draft_tokens <= 0:
            return
        for request, _ in schedule.decodes:
            length = len(request.tokens)
            if length < request.drafts_from:
                continue
            end = length + min(self.limits.draft, request.room_from(length))
            self.cache.grow(request, end, keep_free=len(self.running) - 1)
            end = min(self.cache.reach(request, request.num_computed_tokens, end), len(request.block_table) * PAGE)
            if end > length:
                schedule.draft_rooms.append(DraftRoom(request, end - length, self.cache.draft_slots(request)))

    # Committing

    def _advance(self, request: Request, entry: Entry, outcome: Verified) -> None:
        end = entry.draft_start + outcome.num_accepted
        if entry.carry:
            self.counts.generated_tokens += len(request.tokens) - entry.draft_start
        if request.num_computed_tokens < request.prompt_length:
            self.counts.prompt_tokens += min(end, request.prompt_length) - request.num_computed_tokens
        self.cache.commit(request, entry.span, end)
        if request.num_draft_computed_tokens > end:
            request.num_draft_computed_tokens = end

        if outcome.blocked:
            self.block(request)
        if outcome.stopped:
            self.release(request, "stop")
        elif end > request.last_position and not request.blocked:
            self.release(request, "length")
        elif request.short_until is not None and len(request.tokens) > request.short_until:
            self._preempt(request)  # to be computed again, with LongRoPE's long factors

    def block(self, request: Request) -> None:
        """Have a request sit out steps, keeping its slot, until the engine knows whether its last token ended it."""
        self.blocked[request] = None
        request.blocked = True

    def drop_rows(self, batch: Batch, request: Request) -> None:
        """Give up the row of a blocked request in a step that was launched ahead. It runs again once it may."""
        batch.entries[request].owner = NOBODY
        # Recurrent state has moved on and must be computed again, which is too dear to risk twice.
        request.stops_overlap |= self.cache.is_lost(request, request.num_computed_tokens)

    def unblock(self, request: Request) -> None:
        """Let a blocked request go on, or finish if it has all its tokens."""
        if request.is_at_max_tokens:
            self.release(request, "length")
        else:
            request.blocked = False
            del self.blocked[request]

    # Arriving and leaving

    def submit(self, request: Request) -> None:
        """Have a request queued before the next step."""
        assert 0 < len(request.tokens) <= self.limits.context - request.max_tokens
        fairness.place(request, self.limits.rows)
        self.live[request] = None
        self._inbox.append(request)

    def cancel(self, request: Request) -> None:
        """Have a request released before the next step, unless it has finished."""
        if request in self.live:
            request.cancelled = True
            self._inbox.append(request)

    def read_inbox(self) -> None:
        """Queue what has been submitted, and release what has been cancelled."""
        while self._inbox:
            self._admission.retry()
            request = self._inbox.popleft()
            if request not in self.live:
                continue
            if request.cancelled:
                self.release(request, "cancelled")
            elif not request.owner and request not in self._admission.queue:
                self._enqueue(request)
        for request in [each for each in self.running if each.cancelled]:  # if `cancel` itself was interrupted
            self.release(request, "cancelled")

    def _enqueue(self, request: Request, first: bool = False) -> None:
        request.choose_rope(self._trained_context)
        self._admission.queue.add(request, first)

    def _preempt(self, request: Request) -> None:
        """Put a request back in the queue. Its full pages stay in the prefix cache until they are evicted."""
        self.release(request, None)
        request.preempted = True
        self.counts.preemptions += 1
        self._enqueue(request, first=True)

    def release(self, request: Request, finish_reason: str | None) -> None:
        """The one way out, for a request that finished, was cancelled or failed; or, with no reason, is pre-empted."""
        if request.owner:
            self.running.remove(request)
        elif request in self._admission.queue:
            self._admission.queue.remove(request)
        self.num_releases += 1
        self._admission.retry()
        self.cache.release(request)
        request.vacate()
        if finish_reason:
            self.blocked.pop(request, None)
            self.finished.append(request)
            request.finish_reason = finish_reason  # after the rest: other threads read it at any time
            del self.live[request]

    # Among replicas

    @property
    def wants_requests(self) -> bool:
        """Whether it has a free slot, and no request of its own in the queue."""
        return len(self.live) < self.limits.sequences and not self._admission.queue

    def prospect(self, request: Request) -> Prospect:
        """What a request that has not started would find here."""
        request.choose_rope(self._trained_context)
        cached = self.cache.match_prefix(request)
        request.matched_pages = 0  # it may start elsewhere
        load = len(self.live) - (request in self.live)
        has_room = load < self.limits.sequences and self._admission.has_pages_for(request, set(cached), self.running)
        popular_pages = sum(self.cache.pool.holders[page] >= POPULAR for page in cached)
        return Prospect(load, has_room, len(cached), popular_pages)

    def next_newcomer(self) -> Request | None:
        """The most deserving request that waits and has never run. Nothing here refers to it but the queue."""
        if not self._admission.queue:
            return None
        candidates = self._admission.queue.candidates(fairness.slots_held(self.running))
        return next((request for request in candidates if not request.preempted), None)

    def withdraw(self, request: Request) -> None:
        """Give up a newcomer, for another replica to take."""
        del self.live[request]
        self._admission.queue.remove(request)
        self._admission.retry()
        request.passed_over = None

    # Recovery

    def repair(self, finish_reasons: Mapping[Request, str | None]) -> None:
        """Become whole after any method was cut short anywhere, this one included.

        `finish_reasons` names the requests that the engine knows to have stopped or failed. Every unfinished request
        goes back to the queue, as if pre-empted, and resumes from the prefix cache.
        """
        self.running.clear()
        self._admission.queue = FairQueue()
        self._admission.retry()
        self.cache.reclaim()
        for request in self.live.copy():
            request.preempted |= bool(request.owner)
            request.vacate()
            if request.finish_reason or request.cancelled:
                self.release(request, request.finish_reason or "cancelled")
            elif finish_reasons.get(request):
                self.release(request, finish_reasons[request])
            elif request.is_at_max_tokens and not request.blocked:
                self.release(request, "length")
            else:
                self._enqueue(request)


def _needs_no_draft(request: Request, in_flight: Batch) -> bool:
    """Whether a request's next step needs no pass of the draft: neither to propose, nor to finish a page."""
    entry = in_flight.entry_of(request)
    if not entry or not entry.carry or entry.span.num_draft_tokens:
        return False
    length = entry.end + 1
    return length < request.drafts_from and length % PAGE != 0
