"""The interface of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from steelyard.backends.step import Carry, Slots
from steelyard.engine.sampler_state import SamplerState
from steelyard.scheduler.batch import Batch
from steelyard.scheduler.request import Request
from steelyard.spec.program import MODEL


class DraftToken(NamedTuple):
    token: int
    kind: int  # any small number, such as a class of confidence: the policy learns how often each kind is accepted
    held: Carry | None = None  # where the device holds it, until `Drafter.read_held` has filled in `token`


@dataclass(slots=True, eq=False)
class Proposal:
    """One reply's draft tokens for a step. The first three fields are its `DraftRoom`."""

    request: Request
    max_tokens: int
    slots: Slots
    sampler: SamplerState
    draft_tokens: list[DraftToken] = field(default_factory=list)
    num_to_verify: int = 0


# Given the proposals still being drafted, and how many tokens another pass would add to each: those worth that pass.
WorthAPass = Callable[[Sequence[Proposal], int], list[Proposal]]


class Drafter(ABC):
    """A source of draft tokens."""

    @abstractmethod
    def draft(self, proposals: Sequence[Proposal], worth_a_pass: WorthAPass) -> None:
        """Fill in the proposals' draft tokens, asking `worth_a_pass` before each pass that costs anything."""

    def read_held(self) -> None:  # noqa: B027 (most drafters leave none on the device)
        """Wait for the tokens that the last `draft` left on the device, and put them in their proposals."""

    def follow(self, batch: Batch, crowded: bool) -> str:
        """Have the drafter's own cache keep up with a batch. Returns the pass in which the target is to run it.

        A batch that is too `crowded` for drafts gives the device no more work than it would without a draft.
        """
        return MODEL
