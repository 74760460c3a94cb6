"""Stop strings over streamed text."""

from collections.abc import Sequence

from steelyard.errors import BadUsage


class StopStrings:
    """Cuts a stream before its first stop string, holding back only text that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        is_list = isinstance(stops, Sequence) and not isinstance(stops, str)
        if not is_list or not all(isinstance(stop, str) and stop for stop in stops):
            raise BadUsage(f"stop strings must be a list of non-empty strings, not {stops!r:.80}")
        self._stops = tuple(stops)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Take the next piece and return the text that is now safe to show."""
        if self.stopped:
            return ""
        text = self._held + text
        matches = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The stream has ended, so what was held back was no stop string after all."""
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` that `stop` begins with starts."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
