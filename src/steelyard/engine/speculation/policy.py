"""How much to speculate, from what has been measured. It has no clock and no device of its own.

A draft token is worth verifying if its chance, times what a token now costs, exceeds what one more row costs; and worth
making if that also pays for the draft's pass. Stopping there is what maximises tokens a second.
"""

from collections.abc import Iterable
from typing import NamedTuple

from steelyard.spec.program import DRAFT, Program
from steelyard.spec.work import Load

_LONGEST_INTERVAL = 32  # speculative steps between plain ones
_PRIOR_CHANCE = 0.7  # of a kind of draft token that has not been seen
_LEAST_ROW_COST = 0.15  # as modelled; on a few cores a row costs more
_LEAST_GPU_ROW_COST = 0.06  # about that of 4-bit weights, which take the most unpacking


class ModelledCosts(NamedTuple):
    """Shares of a lone reply's plain step, by the bytes that are read. They stand in for a clock."""

    extra_row: float
    draft_pass: float

    @classmethod
    def of(cls, program: Program, on_gpu: bool) -> "ModelledCosts":
        plain = program.work(Load(1, 1, 0)).read
        second_row = program.work(Load(1, 2, 0)).read / plain - 1  # which reads more experts
        least = _LEAST_GPU_ROW_COST if on_gpu else _LEAST_ROW_COST
        return cls(max(second_row, least), program.work(Load(1, 1, 0), DRAFT).read / plain)


class Average:
    """A moving average of about `memory` samples, starting from a prior that counts as one."""

    def __init__(self, prior: float, memory: int) -> None:
        self.value = prior
        self._memory = memory
        self._samples = 1.0

    def add(self, sample: float, weight: float = 1) -> None:
        self._samples = min(self._samples + weight, self._memory)
        self.value += (sample - self.value) * weight / self._samples


class DraftPolicy:
    """The measured costs and acceptance rates of speculation, and what they make worthwhile.

    Costs are shares of a plain step of the same number of replies, so they hold as the machine's speed drifts.
    """

    def __init__(self) -> None:
        self._plain_seconds: dict[int, Average] = {}  # by the number of replies
        self._row_cost = Average(0.05, 16)
        self._pass_cost = Average(0.1, 8)
        self._step_cost = Average(1, 32)  # drafting included
        self._tokens_a_step = Average(1, 32)  # for each reply
        self._chances: dict[int, Average] = {}  # by kind
        self._interval = 4
        self._steps_until_plain = self._interval

    def plain_seconds(self, replies: int) -> float | None:
        return self._plain_seconds[replies].value if replies in self._plain_seconds else None

    def wants_plain_step(self, replies: int) -> bool:
        """Whether the next step should have no draft, so that the others can be measured against it."""
        return replies not in self._plain_seconds or self._steps_until_plain <= 0

    def chance(self, kind: int) -> float:
        """The chance that a draft token of this kind is accepted, if those before it were."""
        return self._chances[kind].value if kind in self._chances else _PRIOR_CHANCE

    def _token_cost(self, replies: int) -> float:
        return min(1, self._step_cost.value / self._tokens_a_step.value) / replies

    def worth_verifying(self, chance: float, replies: int) -> bool:
        return chance * self._token_cost(replies) > self._row_cost.value

    def worth_a_pass(self, chances: Iterable[float], replies: int, sharing: int) -> bool:
        """Whether draft tokens with these chances pay for their share of a pass that serves `sharing` replies."""
        gain = sum(max(0, chance * self._token_cost(replies) - self._row_cost.value) for chance in chances)
        return gain > self._pass_cost.value / sharing

    def saw_draft_token(self, kind: int, right: bool, weight: float) -> None:
        self._chances.setdefault(kind, Average(_PRIOR_CHANCE, 48)).add(right, weight)

    def saw_step(
        self, replies: int, extra_rows: int, tokens: int, seconds: float, passes: int, drafting_s: float
    ) -> None:
        """Learn from a decode step. A sample counts for at most twice the estimate, so one stall decides nothing."""
        if not extra_rows:
            self._saw_plain_step(replies, seconds)
        plain = self.plain_seconds(replies)
        if not plain:
            return
        if extra_rows:
            self._steps_until_plain -= 1
            row_cost = (seconds / plain - 1) / extra_rows
            self._row_cost.add(max(0.002, min(row_cost, 2 * self._row_cost.value + 0.02)))
        if passes:
            self._pass_cost.add(min(drafting_s / passes / plain, 2 * self._pass_cost.value))
        self._step_cost.add((seconds + drafting_s) / plain)
        self._tokens_a_step.add(tokens / replies)

    def _saw_plain_step(self, replies: int, seconds: float) -> None:
        average = self._plain_seconds.setdefault(replies, Average(seconds, 8))
        if seconds < average.value / 2:  # the first was slow, as a cold one is
            average.value = seconds
        average.add(min(seconds, 2 * average.value))
        if self._steps_until_plain <= 0:
            self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
            self._steps_until_plain = self._interval
        self._row_cost.value *= 0.998  # or a cost that was once too high would never be measured again
