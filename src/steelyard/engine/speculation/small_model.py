"""The drafters for a small model. `models/drafts/small_model.py` describes its pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from steelyard.backends.backend import Executor
from steelyard.backends.step import Slots, Span
from steelyard.engine.speculation.drafter import Proposal, WorthAPass
from steelyard.engine.speculation.gaps import Gaps
from steelyard.engine.speculation.model_drafter import ModelDrafter, Work
from steelyard.scheduler.batch import Batch
from steelyard.scheduler.request import Request
from steelyard.spec.program import MODEL
from steelyard.spec.state import PAGE, pages_for


class SmallModelDrafter(ModelDrafter):
    """A smaller model that drafts a token in each pass.

    It runs only when it is asked to draft, and before a page is completed, since others may then share that page.
    Pages that are completed in a crowd are skipped, until a sequence that has them runs outside one.
    """

    def __init__(self, executor: Executor, next_stamp: Callable[[], int]) -> None:
        super().__init__(executor, next_stamp)
        self._skipped_pages: set[int] = set()

    def _first_missing(self, request: Request, end: int) -> int:
        """The position that the draft must run from, for its last row to be the one before `end`."""
        whole_pages = request.num_computed_tokens // PAGE * PAGE
        return min(max(request.num_draft_computed_tokens, whole_pages), end - 1)

    def _span(self, request: Request, start: int, tokens: Sequence[int], slots: Slots) -> Span:
        """A span of the draft. It takes the target's kind of LongRoPE factors, since it is on the target's pages."""
        block_table = request.block_table[: pages_for(start + len(tokens))]
        return Span(tokens, start, block_table, slots=slots, long_rope=request.long_rope)

    def _next_pass(self, proposal: Proposal) -> Work:
        request = proposal.request
        end = len(request.tokens) + len(proposal.draft_tokens)
        if proposal.draft_tokens:
            spare = proposal.slots.own
            span = self._span(request, end - 1, [proposal.draft_tokens[-1].token], Slots(spare, spare))
        else:
            start = self._first_missing(request, end)
            span = self._span(request, start, request.tokens[start:], proposal.slots)
        return Work(span, [self._params_at(proposal, end)])

    def draft(self, proposals: Sequence[Proposal], worth_a_pass: WorthAPass) -> None:
        self._fill_skipped_pages([proposal.request for proposal in proposals])
        while proposals:
            chosen = worth_a_pass([each for each in proposals if len(each.draft_tokens) < each.max_tokens], 1)
            work = [self._next_pass(proposal) for proposal in chosen]
            proposals = []
            for proposal, (span, params), sampled in zip(chosen, work, self._run(work), strict=True):
                proposal.request.num_draft_computed_tokens = span.start + len(span.tokens)
                if self._add_token(proposal, sampled, params[0]):
                    proposals.append(proposal)

    def follow(self, batch: Batch, crowded: bool) -> str:
        completing = {
            request: entry for request, entry in batch.entries.items() if entry.end // PAGE > entry.span.start // PAGE
        }
        if not crowded:
            self._fill_skipped_pages(completing)
        work: list[Work] = []
        ends = {}
        for request, entry in completing.items():
            span = entry.span
            pages = span.block_table[span.start // PAGE : entry.end // PAGE]
            if crowded or span.carry:
                self._skipped_pages.update(pages)
                continue
            self._skipped_pages.difference_update(pages)
            if request.num_draft_computed_tokens < entry.end:
                start = self._first_missing(request, entry.end)
                tokens = [*request.tokens[start : span.start], *span.tokens[max(0, start - span.start) :]]
                work += self._chunks(request, start, tokens)
                ends[request] = entry.end
        self._run(work)
        for request, end in ends.items():
            request.num_draft_computed_tokens = end
        return MODEL

    def _fill_skipped_pages(self, requests: Iterable[Request]) -> None:
        for request in requests:
            pages = request.block_table[: request.num_computed_tokens // PAGE]
            if not self._skipped_pages.isdisjoint(pages):
                start = PAGE * next(index for index, page in enumerate(pages) if page in self._skipped_pages)
                self._run(self._chunks(request, start, request.tokens[start : PAGE * len(pages)]))
                self._skipped_pages.difference_update(pages)

    def _chunks(self, request: Request, start: int, tokens: Sequence[int]) -> list[Work]:
        rows = self._limits.rows
        firsts = range(0, len(tokens), rows)
        return [Work(self._span(request, start + first, tokens[first : first + rows], Slots())) for first in firsts]


class RecurrentModelDrafter(SmallModelDrafter):
    """A recurrent model cannot catch up late, so it runs every step beside the target, through the same slots."""

    def __init__(self, executor: Executor, next_stamp: Callable[[], int], gaps: Gaps) -> None:
        super().__init__(executor, next_stamp)
        self._gaps = gaps

    def _first_missing(self, request: Request, end: int) -> int:
        return request.num_computed_tokens

    def draft(self, proposals: Sequence[Proposal], worth_a_pass: WorthAPass) -> None:
        super().draft(self._gaps.draftable(proposals), worth_a_pass)

    def follow(self, batch: Batch, crowded: bool) -> str:
        work = []
        for request, entry in batch.entries.items():
            skipped = bool(crowded or entry.span.carry or self._gaps.of(request))
            self._gaps.record(entry, skipped)
            if not skipped:
                work.append(Work(replace(entry.span, window_table=())))
        self._run(work)
        return MODEL
