"""The drafter for DFlash. `models/drafts/dflash.py` describes its passes."""

from collections.abc import Callable, Sequence

from steelyard.backends.backend import Executor
from steelyard.backends.step import Span
from steelyard.engine.speculation.drafter import Proposal, WorthAPass
from steelyard.engine.speculation.gaps import Gaps
from steelyard.engine.speculation.model_drafter import HiddenStateDrafter, Work
from steelyard.spec.state import pages_for


class DFlashDrafter(HiddenStateDrafter):
    """A DFlash draft, which drafts a whole block in one pass. The target's step overwrites what that pass caches."""

    def __init__(self, executor: Executor, next_stamp: Callable[[], int], gaps: Gaps, mask: int) -> None:
        super().__init__(executor, next_stamp, gaps)
        self._mask = mask

    def _block(self, proposal: Proposal) -> Work:
        request = proposal.request
        length = len(request.tokens)
        end = length + proposal.max_tokens
        tokens = [request.tokens[-1]] + [self._mask] * proposal.max_tokens
        span = Span(tokens, length - 1, request.block_table[: pages_for(end)])
        return Work(span, [self._params_at(proposal, position) for position in range(length, end)])

    def draft(self, proposals: Sequence[Proposal], worth_a_pass: WorthAPass) -> None:
        chosen = worth_a_pass(self._gaps.draftable(proposals), self._limits.draft)
        work = [self._block(proposal) for proposal in chosen]
        results = self._run(work)
        first = 0
        for proposal, (_, all_params) in zip(chosen, work, strict=True):
            for index, params in enumerate(all_params):
                if not self._add_token(proposal, results[first + index], params):
                    break
            first += len(all_params)
