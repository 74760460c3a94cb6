"""What drafters with weights share. They run the draft's pass of the target's own program, on the target's pages."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from steelyard.backends.backend import Executor
from steelyard.backends.step import Output, SampledToken, SamplingParams, Span, Step
from steelyard.engine.speculation.drafter import Drafter, DraftToken, Proposal
from steelyard.engine.speculation.gaps import Gaps
from steelyard.scheduler.batch import Batch, Entry
from steelyard.scheduler.stamps import check_stamps
from steelyard.spec.program import DRAFT, DRAFT_CONTEXT, MODEL
from steelyard.spec.state import PAGE

_CONFIDENCE_CLASSES = 8


class Work(NamedTuple):
    """One span for the draft to run."""

    span: Span
    params: Sequence[SamplingParams] = ()  # one for each of its last rows that samples


class ModelDrafter(Drafter):
    """A drafter that runs steps of the pass named `DRAFT`."""

    def __init__(self, executor: Executor, next_stamp: Callable[[], int]) -> None:
        self._executor = executor
        self._next_stamp = next_stamp
        self._limits = executor.program.limits

    def _run(self, work: Sequence[Work]) -> list[SampledToken]:
        """Run the draft's pass over some spans, in as few steps as the limits allow."""
        results: list[SampledToken] = []
        spans: list[Span] = []
        outputs: list[Output] = []
        rows = 0
        for span, all_params in work:
            if rows + len(span.tokens) > self._limits.rows or len(outputs) + len(all_params) > self._limits.outputs:
                results += self._step(spans, outputs)
                spans = []
                outputs = []
                rows = 0
            spans.append(span)
            rows += len(span.tokens)
            for row, params in enumerate(all_params, rows - len(all_params)):
                outputs.append(Output(row, self._next_stamp(), params))
        if spans:
            results += self._step(spans, outputs)
        return results

    def _step(self, spans: list[Span], outputs: list[Output]) -> list[SampledToken]:
        step = Step(self._next_stamp(), spans, outputs, pass_name=DRAFT)
        results = self._executor.run(step)
        for output, sampled in zip(outputs, results, strict=True):
            check_stamps(sampled, step.number, output.owner)
        return results

    @staticmethod
    def _params_at(proposal: Proposal, position: int) -> SamplingParams:
        """The noise and filters that the target will use at a position. The rest depends on tokens not yet known."""
        target = proposal.sampler.params_at(proposal.request.tokens, position)
        return SamplingParams(target.temperature, target.top_k, target.top_p, target.min_p, key=target.key, logprobs=0)

    def _add_token(self, proposal: Proposal, sampled: SampledToken, params: SamplingParams) -> bool:
        """Add a draft token. False, which only ends the draft, for a row of padding or logits that are not finite."""
        if not 0 <= sampled.token < self._executor.program.vocabulary or sampled.logprobs is None:
            return False
        confidence = min(int(math.exp(sampled.logprobs.logprob) * _CONFIDENCE_CLASSES), _CONFIDENCE_CLASSES - 1)
        kind = confidence + _CONFIDENCE_CLASSES if params.temperature else confidence
        proposal.draft_tokens.append(DraftToken(sampled.token, kind))
        return True


class HiddenStateDrafter(ModelDrafter):
    """A drafter whose cache is made of the target's hidden states, in the target's own steps."""

    def __init__(self, executor: Executor, next_stamp: Callable[[], int], gaps: Gaps) -> None:
        super().__init__(executor, next_stamp)
        self._gaps = gaps
        self._was_crowded = False

    def follow(self, batch: Batch, crowded: bool) -> str:
        entries: Iterable[Entry] = batch.entries.values()
        if crowded and self._was_crowded:  # a row that follows a skipped one in its page changes nothing
            entries = [entry for entry in entries if not (entry.span.carry and entry.span.start % PAGE)]
        for entry in entries:
            self._gaps.record(entry, skipped=crowded)
        self._was_crowded = crowded
        return MODEL if crowded else DRAFT_CONTEXT
