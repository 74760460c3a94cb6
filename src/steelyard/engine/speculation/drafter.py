"""What a drafter does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from steelyard.scheduler.batch import Batch
from steelyard.scheduler.drafting import Offer

# Given the offers still being drafted for, and how many guesses another pass would add to each: those worth it.
Worth = Callable[[Sequence[Offer], int], list[Offer]]


class Drafter(ABC):
    """A guess's kind is any small number. The pace learns how often each kind is right."""

    @abstractmethod
    def guess(self, offers: Sequence[Offer], worth: Worth) -> None:
        """Fill in the guesses, asking `worth` before each pass that costs anything."""

    def follow(self, batch: Batch) -> None:  # noqa: B027 (most keep nothing)
        """Before the target runs a step."""
