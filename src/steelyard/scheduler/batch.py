"""What passes between the scheduler and the engine in a step: a schedule, then a batch, then what was verified."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from steelyard.backends.step import Carry, Slots, Span
from steelyard.scheduler.request import Request
from steelyard.spec.state import PAGE, pages_for

NOBODY = -1  # the owner of rows that have been dropped

_CARRIED = (0,)  # the tokens of a span whose one token is still on the device


class DraftRoom(NamedTuple):
    """Room for draft tokens after a reply's last token: there are pages and context for `max_tokens` of them."""

    request: Request
    max_tokens: int
    slots: Slots  # from the request's recurrent state into a spare slot, for a draft that has such state too


@dataclass(slots=True)
class Schedule:
    """The requests that run in the next step, before draft tokens and prompts have been given their rows."""

    in_flight: "Batch | None"  # the steps before it that are launched and not yet committed, `merged`
    decodes: list[tuple[Request, int]] = field(default_factory=list)  # each with the position of its row
    prefills: list[Request] = field(default_factory=list)
    draft_rooms: list[DraftRoom] = field(default_factory=list)
    max_draft_tokens: int = 0  # for all requests together
    max_prefill_rows: int | None = None  # in a micro-batch
    replies_sit_out: bool = False  # their last tokens are in the pipeline, and their next steps will queue behind it


@dataclass(slots=True)
class Entry:
    """One request's part of a batch."""

    owner: int  # the request's stamp when the batch was made
    span: Span
    first_row: int
    draft_start: int  # the position after its known tokens, where its draft tokens begin
    end: int  # the position after its last row
    carry: Carry | None = None  # its first output, if it samples
    num_outputs: int = 0

    def row_at(self, position: int) -> int:
        return self.first_row + position - self.span.start


@dataclass(slots=True)
class Batch:
    """The rows of one step, and whose each is."""

    number: int
    entries: dict[Request, Entry] = field(default_factory=dict)
    filling: set[bytes] = field(default_factory=set)  # digests of the prompt pages that it completes
    num_rows: int = 0
    num_outputs: int = 0

    def entry_of(self, request: Request) -> Entry | None:
        """A request's entry. None also if it has lost its slot since, even if it has another by now."""
        entry = self.entries.get(request)
        return entry if entry and entry.owner == request.owner else None

    def add_carried(self, request: Request, position: int, carry: Carry) -> Span:
        """Add a reply's next row, whose token is an output of the step before."""
        end = position + 1
        span = Span(_CARRIED, position, request.block_table[: position // PAGE + 1], carry)
        span.long_rope = request.long_rope
        span.adapter = request.adapter
        span.images = request.images
        owner = request.owner
        output = Carry(self.num_outputs, self.number, owner)
        self.entries[request] = Entry(owner, span, self.num_rows, end, end, output, 1)
        self.num_rows += 1
        self.num_outputs += 1
        return span

    def add(self, request: Request, start: int, end: int, draft_tokens: Sequence[int]) -> Span:
        """Add a request's tokens from `start` to `end`, and then its draft tokens."""
        tokens = [*request.tokens[start:end], *draft_tokens]
        num_draft_tokens = len(draft_tokens)
        last = end + num_draft_tokens
        block_table = request.block_table[: pages_for(last)]
        span = Span(tokens, start, block_table, num_draft_tokens=num_draft_tokens, long_rope=request.long_rope)
        span.second_type_from = request.second_type_from
        span.adapter = request.adapter
        span.images = request.images
        entry = Entry(request.owner, span, self.num_rows, end, last)
        if end >= len(request.tokens) and request.max_tokens:
            entry.carry = Carry(self.num_outputs, self.number, request.owner)
            entry.num_outputs = 1 if request.samples_singly else 1 + num_draft_tokens
        if end - start > 1:
            self.filling.update(map(request.digest, range(start // PAGE, end // PAGE)))
        self.entries[request] = entry
        self.num_rows += len(tokens)
        self.num_outputs += entry.num_outputs
        return span


class Verified(NamedTuple):
    """What the engine made of one request's rows. The new tokens are already in `Request.tokens`."""

    num_accepted: int = 0  # draft tokens whose rows stay in the cache
    stopped: bool = False  # the last token ended the reply
    blocked: bool = False  # the last token may not run until `Scheduler.unblock`


def merged(batches: Sequence[Batch]) -> Batch | None:
    """Steps in flight, the oldest first, as the next schedule sees them: with each request's latest entry."""
    if len(batches) < 2:
        return batches[0] if batches else None
    together = Batch(batches[-1].number)
    for batch in batches:
        together.entries |= batch.entries
        together.filling |= batch.filling
        together.num_rows += batch.num_rows
        together.num_outputs += batch.num_outputs
    return together


def next_position(request: Request, in_flight: Batch | None) -> int:
    """The first position of a request that is neither committed nor in flight."""
    entry = in_flight.entry_of(request) if in_flight else None
    return entry.end if entry else request.num_computed_tokens
