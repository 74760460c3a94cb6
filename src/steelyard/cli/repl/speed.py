"""The line under a reply: its rate beside the ceiling, and how full the context is."""

from time import perf_counter

from steelyard.api.reply import Piece
from steelyard.cli.terminal import show_rate
from steelyard.engine.load import Prepared
from steelyard.planner.ceiling import Roofline


def roofline_of(prepared: Prepared) -> Roofline | None:
    """None where the device's bandwidth is unknown. Ask before the load, which may leave a probe no room."""
    peaks = prepared.admission.peaks()
    return prepared.admission.roofline(peaks) if peaks.bandwidth else None


class Stopwatch:
    """Times one reply. The first piece waits for the prompt to be read, so the rate counts only those after it."""

    def __init__(self) -> None:
        self._start = perf_counter()
        self._first_s = 0.0
        self._last_s = 0.0
        self._first_tokens = 0
        self._tokens = 0

    def count(self, piece: Piece) -> None:
        self._last_s = perf_counter() - self._start
        self._tokens += len(piece.token_ids)
        if not self._first_tokens:
            self._first_s = self._last_s
            self._first_tokens = self._tokens

    def summary(self, prompt_tokens: int, context: int, roofline: Roofline | None, speculates: bool) -> str:
        parts = []
        if decoded := self._tokens - self._first_tokens:
            rate = show_rate(decoded / (self._last_s - self._first_s))
            mean_depth = prompt_tokens + self._tokens / 2
            ceiling = show_rate(1 / roofline.decode(1, mean_depth)[0] if roofline else None)
            parts.append(f"{rate}, ceiling {ceiling.removesuffix(' tokens/s')}{' without the draft' * speculates}")
        parts.append(f"first token {self._first_s:.2f} s")
        parts.append(f"context {prompt_tokens + self._tokens:,} of {context:,}")
        return " · ".join(parts)
