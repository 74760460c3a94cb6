"""The drafter for a prediction layer or EAGLE-3. `models/drafts/next_token.py` describes their passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from steelyard.backends.step import Carry, Output, SampledToken, Slots, Span, Step
from steelyard.engine.speculation.drafter import DraftToken, Proposal, WorthAPass
from steelyard.engine.speculation.model_drafter import HiddenStateDrafter, Work
from steelyard.scheduler.stamps import check_stamps
from steelyard.spec.program import DRAFT
from steelyard.spec.state import pages_for


class _Unread(NamedTuple):
    """A pass whose tokens the device holds."""

    proposals: Sequence[Proposal]
    wait: Callable[[], list[SampledToken]]


class NextTokenDrafter(HiddenStateDrafter):
    """Drafts a token in each pass. The target's step overwrites what those passes cache.

    On a device that holds tokens, the passes and the step that verifies them run back to back. The host then learns no
    token, nor its confidence, until that step is launched. So a token's kind is its depth.
    """

    _unread: Sequence[_Unread] = ()  # by depth

    def draft(self, proposals: Sequence[Proposal], worth_a_pass: WorthAPass) -> None:
        self._unread = ()
        stamp = self._next_stamp()  # of all the passes, since a span's held tokens bear one
        chosen = self._gaps.draftable(proposals)
        while chosen := worth_a_pass([each for each in chosen if len(each.draft_tokens) < each.max_tokens], 1):
            chosen = self._launch_pass(chosen, stamp) if self._executor.holds_tokens else self._run_pass(chosen)

    def _span(self, proposal: Proposal, last: DraftToken) -> Span:
        """The row of a proposal's `last` token, which is its request's until it has one of its own."""
        request = proposal.request
        end = len(request.tokens) + len(proposal.draft_tokens)
        spare = proposal.slots.own
        slots = Slots(spare, spare) if proposal.draft_tokens else proposal.slots
        return Span([last.token], end - 1, request.block_table[: pages_for(end)], last.held, slots=slots)

    def _next_pass(self, proposal: Proposal) -> Work:
        request = proposal.request
        depth = len(proposal.draft_tokens)
        last = proposal.draft_tokens[-1] if depth else DraftToken(request.tokens[-1], 0)
        return Work(self._span(proposal, last), [self._params_at(proposal, len(request.tokens) + depth)])

    def _run_pass(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        """Returns the proposals that gained a token."""
        work = list(map(self._next_pass, proposals))
        passes = zip(proposals, work, self._run(work), strict=True)
        return [proposal for proposal, each, sampled in passes if self._add_token(proposal, sampled, each.params[0])]

    def _launch_pass(self, proposals: Sequence[Proposal], stamp: int) -> list[Proposal]:
        """The same without waiting, for as many as the device has room to hold tokens for."""
        depth = len(self._unread)
        held_from = self._limits.outputs + sum(len(unread.proposals) for unread in self._unread)
        proposals = list(proposals[: self._limits.results - held_from])
        spans = []
        outputs = []
        for row, proposal in enumerate(proposals):
            span, (params,) = self._next_pass(proposal)
            owner = proposal.request.owner
            spans.append(span)
            outputs.append(Output(row, owner, replace(params, logprobs=None)))
            proposal.draft_tokens.append(DraftToken(0, depth, Carry(held_from + row, stamp, owner)))
        if proposals:
            wait = self._executor.launch(Step(stamp, spans, outputs, DRAFT, held_from=held_from))
            self._unread = (*self._unread, _Unread(proposals, wait))
        return proposals

    def read_held(self) -> None:
        passes = self._unread
        self._unread = ()
        for depth, (proposals, wait) in enumerate(passes):
            for proposal, sampled in zip(proposals, wait(), strict=True):
                held = proposal.draft_tokens[depth].held
                assert held
                check_stamps(sampled, held.step, held.owner)
                # Where the draft's logits were not finite, the device verifies token 0.
                proposal.draft_tokens[depth] = DraftToken(max(sampled.token, 0), depth)
