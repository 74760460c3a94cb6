"""From a reply's tokens to its outputs: incremental detokenizing, stop strings and end-of-text tokens."""

from collections.abc import Collection, Sequence

from steelyard.backends.step import Logprobs
from steelyard.engine.outputs import OutputToken, RequestOutput
from steelyard.text.detokenizer import Detokenizer
from steelyard.text.stops import StopStrings


class Transcript:
    """Turns one reply's tokens into outputs. The stepping thread feeds it, so a stop string costs no further step.

    It appends to `outputs`, whose reader clears each one that it has taken. If that list has outputs already, the
    transcript is replaying their tokens, and adds only those that are missing.
    """

    def __init__(
        self,
        outputs: list[RequestOutput | None],
        detokenizer: Detokenizer | None,
        stops: Sequence[str],
        end_ids: Collection[int],
        max_tokens: int,
    ) -> None:
        self._outputs = outputs
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)
        self._has_stops = bool(stops)
        self._end_ids = end_ids
        self._tokens_left = max_tokens
        self._num_outputs = 0
        self._num_characters = 0
        self._text = ""  # of the next output
        self._tokens: list[OutputToken] = []  # of the next output

    def push(self, token: int, logprobs: Logprobs | None) -> bool:
        """Take the next token. Returns whether it ends the reply, as an end-of-text token or by a stop string."""
        self._tokens_left -= 1
        self._tokens.append(OutputToken(token, logprobs, self._num_characters))
        if token in self._end_ids:
            return True
        if self._detokenizer:
            self._text = self._detokenizer.push(token)
            self._num_characters += len(self._text)
            if self._has_stops:
                self._text = self._stops.push(self._text)
                if self._stops.stopped:
                    return True
        if self._tokens_left and (self._text or not self._detokenizer):  # the last token goes with the finish reason
            if self._num_outputs == len(self._outputs):
                self._outputs.append(RequestOutput(self._text, self._tokens))
            self._num_outputs += 1
            self._text = ""
            self._tokens = []
        return False

    def last_output(self, finish_reason: str) -> RequestOutput:
        """The output that ends a reply, with any text that was held back."""
        text = self._text
        if self._detokenizer:
            text += self._stops.push(self._detokenizer.flush())
            text += self._stops.flush()
        return RequestOutput(text, self._tokens, "stop" if self._stops.stopped else finish_reason, self._stops.found)
