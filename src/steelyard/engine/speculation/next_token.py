"""The drafter for a prediction layer or EAGLE-3. `models/drafts/next_token.py` describes their passes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from steelyard.backends.step import Carry, Output, SampledToken, Span, Step
from steelyard.engine.speculation.drafter import Proposal, WorthAPass
from steelyard.engine.speculation.model_drafter import HiddenStateDrafter
from steelyard.scheduler.stamps import check_stamps
from steelyard.spec.program import DRAFT
from steelyard.spec.state import pages_for


class _Launched(NamedTuple):
    depth: int  # the number of passes before it
    step: Step
    proposals: Sequence[Proposal]
    wait: Callable[[], list[SampledToken]]

    def carry_of(self, proposal: Proposal) -> Carry:
        output = self.proposals.index(proposal)
        return Carry(output, self.step.number, self.step.outputs[output].owner)


class NextTokenDrafter(HiddenStateDrafter):
    """Drafts a token in each pass. The target's step overwrites what those passes cache.

    Where steps overlap, a pass takes its token from the one before on the device, which so never waits for the host.
    """

    def draft(self, proposals: Sequence[Proposal], worth_a_pass: WorthAPass) -> None:
        chosen = self._gaps.draftable(proposals)
        unread = None
        for depth in range(self._limits.draft):
            known = depth - bool(unread)
            going_on = [each for each in chosen if len(each.draft_tokens) == known and depth < each.max_tokens]
            chosen = worth_a_pass(going_on, 1)
            if not chosen:
                break
            launched = self._launch(chosen, depth, unread)
            if self._executor.overlaps:
                self._read(unread)
                unread = launched
            else:
                self._read(launched)
        self._read(unread)

    def _launch(self, proposals: Sequence[Proposal], depth: int, unread: _Launched | None) -> _Launched:
        spans = []
        outputs = []
        for row, proposal in enumerate(proposals):
            request = proposal.request
            end = len(request.tokens) + depth
            token = proposal.draft_tokens[-1].token if proposal.draft_tokens else request.tokens[-1]
            carry = unread.carry_of(proposal) if unread else None
            spans.append(Span([token], end - 1, request.block_table[: pages_for(end)], carry))
            outputs.append(Output(row, self._next_stamp(), self._params_at(proposal, end)))
        step = Step(self._next_stamp(), spans, outputs, DRAFT)
        return _Launched(depth, step, proposals, self._executor.launch(step))

    def _read(self, launched: _Launched | None) -> None:
        if not launched:
            return
        step = launched.step
        for proposal, output, sampled in zip(launched.proposals, step.outputs, launched.wait(), strict=True):
            check_stamps(sampled, step.number, output.owner)
            if len(proposal.draft_tokens) == launched.depth:  # unless an earlier pass gave it no token
                self._add_token(proposal, sampled, output.params)
