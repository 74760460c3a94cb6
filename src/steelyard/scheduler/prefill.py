"""Chunked prefill: how many rows of a step go to prompts, and to which."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from steelyard.backends.step import ImageTile
from steelyard.scheduler.request import Request

_DEPTH_ALLOWANCE = 2  # a share may cost this many times what it does at depth 0, before it has to shrink
_SCORED_ROW = 8  # what a row costs if it also goes through the head and the sampler, in plain rows


@dataclass(slots=True)
class PrefillBudget:
    """What is left of one step for prompts. Work is counted in rows at depth 0."""

    rows: int
    work: float = math.inf
    work_per_position: float = 0.0  # that a row's attention adds for each position before it

    @classmethod
    def beside_replies(cls, rows: int, shared_chunk: int, work_per_position: float) -> "PrefillBudget":
        """The budget of a step that replies wait on, in which prompts take about as long as `shared_chunk` rows."""
        return cls(min(rows, shared_chunk), _DEPTH_ALLOWANCE * shared_chunk, work_per_position)

    @property
    def spent(self) -> bool:
        return self.rows <= 0 or self.work <= 0

    def rows_for(self, request: Request, start: int) -> int:
        """Number of rows that a prompt may take: at least one, so that it advances however costly they are."""
        return math.ceil(min(self.rows, self.work / self._row_work(request, start)))

    def spend(self, request: Request, start: int, rows: int) -> None:
        self.rows -= rows
        self.work -= rows * self._row_work(request, start)

    def _row_work(self, request: Request, start: int) -> float:
        return (_SCORED_ROW if request.has_unread_rows else 1) + start * self.work_per_position


def end_among_images(images: Sequence[ImageTile], start: int, end: int, most: int) -> int:
    """Where a chunk ends that was to end at `end`, and may go on to `most`. It is `start` if the chunk must wait.

    Encoding a tile takes far longer than its rows do. So a chunk has one tile at most, and all of that.
    """
    ahead = [tile for tile in images if tile.end > start]
    if not ahead or ahead[0].start >= end:
        return end
    if ahead[0].end > most:
        return max(start, ahead[0].start)
    end = max(end, ahead[0].end)
    return min(end, ahead[1].start) if ahead[1:] else end


def in_turn(prompts: Sequence[Request], turn: int) -> Sequence[Request]:
    """Prompts in the order that they get rows: the oldest first, and on every other turn the nearest to its end.

    So a short prompt never waits for a long one, a long one gets at least half the rows once it is the oldest, and
    prompts of equal length finish one after another and not all at the end.
    """
    return sorted(prompts, key=lambda request: request.num_runnable_tokens) if turn % 2 else prompts
