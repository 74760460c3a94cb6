"""Which tokens run next, and on which pages. Integers only."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from steelyard.backends.step import Carry, Drawn, Slots
from steelyard.errors import Refused
from steelyard.scheduler import drafting
from steelyard.scheduler.batch import Batch, Share
from steelyard.scheduler.drafting import Drafting, Offer, Redraw
from steelyard.scheduler.keeper import Keeper
from steelyard.scheduler.pages import PagePool
from steelyard.scheduler.request import Request, Speculated
from steelyard.scheduler.states import States
from steelyard.scheduler.windows import Windows
from steelyard.spec.state import PAGE, Limits, pages_for

_LAST_STAMP = 0x7FFFFFFF  # stamps travel as 32-bit words


@dataclass(slots=True)
class Counts:
    steps: int = 0
    prompt_tokens: int = 0  # that were run, again after a pre-emption too
    reused_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Only `commit` advances a request, so a step that was scheduled and never committed leaves no trace;
    or where it changed recurrent state, the request starts again from what is cached.

    `running` is in order of arrival, and only a younger request is pre-empted for an older. The cache holds at
    least one whole context, so the oldest always finishes.
    """

    def __init__(self, limits: Limits, shared_chunk: int, windows: Sequence[int] = (), recurs: bool = False) -> None:
        self.limits = limits
        self.shared_chunk = shared_chunk
        self.pool = PagePool(limits.pages)
        self.drafting: Drafting | None = None
        self._states = States(limits) if recurs else None
        self.keepers: list[Keeper] = [self._states] if self._states else []
        self.keepers += (Windows(limits, window) for window in windows)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.counts, self.speculated = Counts(), Speculated()
        self.departures = 0  # releases so far: a failed draft makes progress without a step
        self._stamp = 0

    def submit(self, request: Request) -> None:
        """Safe from any thread."""
        assert 0 < len(request.tokens) <= self.limits.context - request.max_tokens
        self.waiting.append(request)

    def next_stamp(self) -> int:
        self._stamp = self._stamp % _LAST_STAMP + 1  # never 0, which is what a fresh buffer holds
        return self._stamp

    @property
    def pools(self) -> list[PagePool]:
        return [self.pool, *(keeper.pool for keeper in self.keepers)]

    def forget(self) -> None:
        """Drop every prefix, for those who measure or spoil the cache."""
        for pool in self.pools:
            pool.forget()

    # Scheduling

    def schedule(self, flying: Batch | None = None) -> Batch | None:
        """The next step; or the one after `flying`, which is launched and not yet committed.

        Replies come first, and prompts share the rows that are left. None when nothing can run, or not before
        `flying` is committed.
        """
        self.release_cancelled()
        if flying and any(_needs_its_results(request, flying) for request in flying.shares):
            return None
        if flying and self.drafting and (self.waiting or not all(_rests(request, flying) for request in self.running)):
            return None
        for request in self.running[::-1] if self.keepers else ():
            if any(keeper.is_lost(request, _next_position(request, flying)) for keeper in self.keepers):
                self._preempt(request)
        batch, spare, replies, prompts = Batch(self.next_stamp()), self.limits.rows - len(self.running), [], []
        for request in self.running:  # which pre-empting shortens, from the end
            start = _next_position(request, flying)
            end = max(len(request.tokens), start + 1)  # more than one token where recurrent state was rolled back
            if start < request.prompt_length or end - start - 1 > min(spare, self.limits.draft):
                prompts.append(request)
            elif request.room_from(end - 1) and self._grow(request, end):
                replies.append((request, start, end))
                spare -= end - start - 1
        proposed = {} if flying else self._proposed(batch, [request for request, _, _ in replies], spare)
        for request, start, end in replies:
            share = flying.share_of(request) if flying else None
            if request.owner:
                self._add(request, batch, start, end, share.carry if share else None, proposed.get(request, ()))
        most = min(self.limits.rows, batch.rows + self.shared_chunk) if batch.rows else self.limits.rows
        for request in prompts:
            if request.owner:
                self._add_prompt(request, batch, flying, most)
        while batch.rows < most and self._may_admit(batch, flying) and (admitted := self._admit()):
            self._add_prompt(admitted, batch, flying, most)
        return batch if batch.rows else None

    def _proposed(self, batch: Batch, replies: Sequence[Request], spare_rows: int) -> dict[Request, list[int]]:
        """Nobody is pre-empted for a guess: a block shrinks to what is free. If drafting fails, those replies end."""
        spare = min(spare_rows, self.limits.outputs - len(self.running) - bool(self.waiting))
        if not self.drafting or spare <= 0:
            return {}
        for request in replies:
            if (known := len(request.tokens)) >= request.drafts_from:
                end = known + min(self.limits.draft, request.room_from(known))
                while len(request.pages) < pages_for(end) and self.pool.free >= len(self.running):
                    request.pages.append(self.pool.take())
                reaches = (keeper.reach(request, request.cached, end) for keeper in self.keepers)
                if (most := min(end, len(request.pages) * PAGE, *reaches) - known) > 0:
                    batch.offers.append(Offer(request, most, self._states.trial(request) if self._states else Slots()))
        try:
            self.drafting.propose(batch.offers, len(replies), spare)
        except Exception as error:
            for offer in batch.offers:
                self.release(offer.request, "error", error)
        return {offer.request: [token for token, _ in offer.guesses[: offer.proposed]] for offer in batch.offers}

    def _grow(self, request: Request, length: int) -> bool:
        """False if it had to give up its own slot."""
        if len(request.pages) < pages_for(length):
            while not self.pool.free and request.owner:
                self._preempt(self.running[-1])
            if request.owner:
                request.pages.append(self.pool.take())
        return bool(request.owner)

    def _may_admit(self, batch: Batch, flying: Batch | None) -> bool:
        return not self.drafting or (not flying and len(batch.outputs) < self.limits.outputs)

    def _admit(self) -> Request | None:
        """The next in line, if there are pages for all its tokens and a spare one for each reply that may grow."""
        if not self.waiting or len(self.running) == self.limits.sequences:
            return None
        request, pool = self.waiting[0], self.pool
        known = self._known_pages(request)
        needed = pages_for(len(request.tokens)) - len(request.pages) - sum(page in pool.holders for page in known)
        if needed + sum(other.may_grow for other in self.running) > pool.free:
            return None
        self.running.append(self.waiting.popleft())
        request.owner, request.opening_pages = self.next_stamp(), request.reusable_pages
        self._reuse(request, known)
        request.pages += [pool.take() for _ in range(pages_for(len(request.tokens)) - len(request.pages))]
        return request

    def _add_prompt(self, request: Request, batch: Batch, flying: Batch | None, most: int) -> None:
        if share := flying and flying.share_of(request):
            start = share.end
        else:
            self._reuse(request, self._known_pages(request))
            start = request.cached
            if start // PAGE < request.reusable_pages:  # wait for a page that another request is about to publish
                digest = request.digest(start // PAGE)
                if digest in batch.filling or (flying and digest in flying.filling):
                    return
        self._add(request, batch, start, min(request.cached + request.pending, start + most - batch.rows))

    def _add(
        self,
        request: Request,
        batch: Batch,
        start: int,
        end: int,
        carry: Carry | None = None,
        proposed: Sequence[int] = (),
    ) -> None:
        last = end + len(proposed)
        reach = min((keeper.reach(request, start, last) for keeper in self.keepers), default=last)
        # With a step in flight, what holds it back may be about to come free: wait, and spare a sliver of a step.
        if reach > start and (reach == last or start == request.cached):
            span = batch.add(request, start, min(reach, end), carry, proposed[: max(0, reach - end)])
            for keeper in self.keepers:
                keeper.fill(request, span)

    def _known_pages(self, request: Request) -> list[int]:
        """The published pages that continue what it has cached, as far as it can resume from."""
        known, first = [], request.cached // PAGE
        for index in range(first, request.reusable_pages):
            if (page := self.pool.find(request.digest(index))) is None:
                break
            known.append(page)
            request.known_pages = index + 1
        while known and not all(keeper.can_resume(request, first + len(known)) for keeper in self.keepers):
            known.pop()
        return known

    def _reuse(self, request: Request, known: Sequence[int]) -> None:
        if known:
            replaced = slice(request.cached // PAGE, request.cached // PAGE + len(known))
            own, request.pages[replaced] = request.pages[replaced], map(self.pool.share, known)
            self.pool.give_back(own)
            for keeper in self.keepers:
                keeper.resume(request, replaced.stop)
            if not request.preempted:
                request.reused += replaced.stop * PAGE - request.cached
                self.counts.reused_tokens += replaced.stop * PAGE - request.cached
            request.cached = replaced.stop * PAGE

    # Results

    def commit(self, batch: Batch, results: Sequence[Drawn], redraw: Redraw | None = None) -> None:
        """A request that fails here ends alone. Rows of one that has lost its slot are dropped."""
        self.counts.steps += 1
        for request in batch.shares:
            if share := batch.share_of(request):
                try:
                    self._advance(request, share, results, redraw)
                except Exception as error:
                    self.release(request, "error", error)

    def _advance(self, request: Request, share: Share, results: Sequence[Drawn], redraw: Redraw | None) -> None:
        span, known, stopped = share.span, share.end - share.span.proposed, False
        end = known  # of the rows that turn out to have had the right tokens
        for index in range(span.proposed + 1 if share.carry else 0):
            assert share.carry
            if index and request.looks_back:
                assert redraw
                drawn = redraw(share.rows[end - 1 - span.start], request.draw(request.tokens, end))
            else:
                check_stamps(drawn := results[share.carry.output + index], share.carry.step, share.owner)
            guess = span.tokens[end - span.start] if end < share.end else None
            accepted = guess is not None and drafting.accepts(drawn, guess)
            request.tokens.append(guess if accepted and guess is not None else drawn.token)
            self.counts.generated_tokens += 1
            end += accepted
            if (stopped := request.on_token(drawn)) or not accepted:
                break
        for tally in (request.speculated, self.speculated):
            tally.proposed, tally.accepted = tally.proposed + span.proposed, tally.accepted + end - known

        kept = min((keeper.can_keep(span, end) for keeper in self.keepers), default=end)
        for index in range(request.cached // PAGE, kept // PAGE):
            self.pool.publish(request.pages[index], request.digest(index))
        for keeper in self.keepers:
            keeper.commit(request, span, kept)
        self.counts.prompt_tokens += max(0, min(end, request.prompt_length) - request.cached)
        request.cached, request.drafted = kept, min(request.drafted, end)
        if stopped or end > request.last_position:
            self.release(request, "stop" if stopped else "length")

    # Leaving

    def release_cancelled(self) -> None:
        for request in (*self.running, *self.waiting.copy()):
            if request.cancelled:
                self.release(request, "cancelled")

    def release_all(self, error: Exception) -> None:
        for request in (*self.running, *self.waiting.copy()):
            self.release(request, "error", error)

    def _preempt(self, request: Request) -> None:
        """Its full pages stay in the prefix cache, so resuming runs only what was evicted meanwhile."""
        self.release(request, None)
        request.preempted = True
        self.counts.preemptions += 1
        self.waiting.appendleft(request)

    def release(self, request: Request, reason: str | None, error: Exception | None = None) -> None:
        """The one way out, for a request that finished, was cancelled, failed or is pre-empted."""
        (self.running if request.owner else self.waiting).remove(request)
        self.departures += 1
        self.pool.give_back(request.pages)
        for keeper in self.keepers:
            keeper.release(request)
        request.pages, request.cached, request.drafted, request.owner, request.error = [], 0, 0, 0, error
        request.finish_reason = reason  # last: other threads read it without the lock


def check_stamps(drawn: Drawn, step: int, owner: int) -> None:
    if (drawn.step, drawn.owner) != (step, owner):
        raise RuntimeError(f"step {step} returned a token stamped for step {drawn.step} and owner {drawn.owner}")
    if drawn.token < 0:
        raise Refused("the model's logits are not finite; its weights may be damaged")


def _next_position(request: Request, flying: Batch | None) -> int:
    share = flying.share_of(request) if flying else None
    return share.end if share else request.cached


def _needs_its_results(request: Request, flying: Batch) -> bool:
    share = flying.share_of(request)
    return share is not None and (request.watches_rows or (request.looks_back and share.carry is not None))


def _rests(request: Request, flying: Batch) -> bool:
    """Whether its next step needs nothing of a draft: no guess, and no catching up at a page's end."""
    share = flying.share_of(request)
    return bool(
        share
        and share.carry
        and not share.span.proposed
        and share.end + 1 < request.drafts_from
        and (share.end + 1) % PAGE
    )
