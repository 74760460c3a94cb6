"""One reply to a request: the engine's outputs in, typed events out."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from steelyard.chat.constraints import Enforcement
from steelyard.chat.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    FinishReason,
    Logprob,
    Text,
    TokenLogprobs,
    Usage,
)
from steelyard.chat.styles import ReplyParser
from steelyard.engine.generation import Generation
from steelyard.engine.outputs import OutputToken, RequestOutput
from steelyard.text.stops import StopStrings


class Choice:
    """One reply. Submit its `generation`, and `read` that one's outputs until `finish` is set; then cancel it.

    Without a `parser` all of it is `Text`. `stops` apply to `Text` alone. One of them, or the one call that was
    allowed, can end the reply while the engine is still generating. What it wrote after that is not read or counted.
    """

    def __init__(
        self,
        generation: Generation,
        max_tokens: int | None,
        spelling: Callable[[int], bytes],
        enforcement: Enforcement | None = None,
        parser: ReplyParser | None = None,
        stops: Sequence[str] = (),
    ) -> None:
        self.generation = generation
        self.finish: Finish | None = None
        self.num_tokens = 0  # that have been read
        self._max_tokens = max_tokens
        self._scores = _Scores(spelling)
        self._checker = _Checker(enforcement) if enforcement else None
        self._parser = parser
        self._stops = StopStrings(stops)
        self._has_stops = bool(stops)
        self._stops_at_space = any(stop[-1].isspace() for stop in stops)
        self._num_reasoning_tokens = 0
        self._num_calls = 0
        self._num_whole_calls = 0
        # Its text passes straight through, so several outputs may be read as one.
        self.is_plain = not (parser or stops or generation.is_scored)

    def read(self, output: RequestOutput) -> list[Event]:
        """The events of the generation's next output. The last event of all is `finish`.

        A finished call or answer is checked against its schema, which may block and may raise `InvalidReply`.
        """
        events = self._events(output)
        if self._checker and self._checker.add(events):
            self._checker.check()
        return events

    async def read_async(self, output: RequestOutput) -> list[Event]:
        """As `read`, for an event loop."""
        events = self._events(output)
        if self._checker and self._checker.add(events):
            import asyncio  # which a caller without an event loop need not wait for

            await asyncio.to_thread(self._checker.check)
        return events

    def _events(self, output: RequestOutput) -> list[Event]:
        self.num_tokens += len(output.tokens)
        if self.is_plain and not output.finish_reason:
            return _text(output.text)
        self._scores.add(output)
        events: list[Event] = []
        for event in self._parse(output):
            events += self._admit(event)
            if self._stops.stopped:
                break
        if output.finish_reason or self._is_over:
            events += _text(self._stops.flush())
            self.finish = self._finish(output)
            return [*events, *self._scores.take_last(self._stops.found, output.finish_reason == "stop"), self.finish]
        if not self._has_stops or (events and not self._stops.is_holding):
            events += self._scores.take()
        return events

    def _parse(self, output: RequestOutput) -> list[Event]:
        parser = self._parser
        if parser is None:
            return _text(output.text)
        was_reasoning = parser.in_reasoning
        events = parser.push(output.text)
        if parser.in_reasoning or was_reasoning:
            self._num_reasoning_tokens += len(output.tokens)
        if output.finish_reason:
            events += parser.finish(cut_off=output.finish_reason != "stop")
        elif self._stops_at_space:
            events += parser.release_space()
        return events

    def _admit(self, event: Event) -> list[Event]:
        """What a parsed event lets out. Text that may begin a stop string waits for the next event."""
        if isinstance(event, Text):
            return _text(self._stops.push(event.text))
        self._num_calls += isinstance(event, CallStart)
        self._num_whole_calls += isinstance(event, CallEnd)
        return [*_text(self._stops.flush()), event]

    @property
    def _is_over(self) -> bool:
        """Whether nothing more is wanted of the engine."""
        return self._stops.stopped or bool(self._parser and self._parser.done)

    def _finish(self, output: RequestOutput) -> Finish:
        ran_out = output.finish_reason != "stop" and not self._is_over
        reason: FinishReason = "stop"
        if ran_out or self._num_whole_calls < self._num_calls:
            reason = "length"  # also where the model itself broke off a call: no other reason tells a client so
        elif self._num_calls:
            reason = "tool_calls"
        usage = Usage(
            prompt_tokens=self.generation.prompt_length,
            cached_tokens=self.generation.num_cached_tokens,
            completion_tokens=self.num_tokens,
            reasoning_tokens=self._num_reasoning_tokens,
        )
        context_full = ran_out and self.num_tokens != self._max_tokens
        return Finish(reason, usage, self._stops.found or output.stop, context_full)


class _Scores:
    """The log-probabilities of a reply's tokens, held until it is known that they are no part of what ends it."""

    def __init__(self, spelling: Callable[[int], bytes]) -> None:
        self._spelling = spelling
        self._tokens: list[OutputToken] = []
        self._texts: list[str] = []  # of the outputs that those tokens came in
        self._num_characters = 0  # of all outputs so far

    def add(self, output: RequestOutput) -> None:
        self._num_characters += len(output.text)
        if scored := [token for token in output.tokens if token.logprobs]:
            self._tokens += scored
            self._texts.append(output.text)

    def take(self) -> list[Event]:
        events: list[Event] = [self._event(token) for token in self._tokens]
        self._tokens.clear()
        self._texts.clear()
        return events

    def take_last(self, stop: str | None, model_ended: bool) -> list[Event]:
        """The rest, without the end-of-text token or the tokens of a stop string."""
        end = self._num_characters
        if stop:
            held = "".join(self._texts)
            end -= len(held) - max(held.rfind(stop), 0)
        if stop or model_ended:
            self._tokens = [token for token in self._tokens if token.offset < end]
        return self.take()

    def _event(self, token: OutputToken) -> TokenLogprobs:
        assert token.logprobs
        chosen = Logprob(token.id, self._spelling(token.id), token.logprobs.logprob)
        top = (Logprob(other, self._spelling(other), logprob) for other, logprob in token.logprobs.top_logprobs)
        return TokenLogprobs(chosen, tuple(top))


class _Checker:
    """Checks each finished call, and a finished answer, for what a grammar could not enforce."""

    def __init__(self, enforcement: Enforcement) -> None:
        self._enforcement = enforcement
        self._answer: list[str] = []
        self._name = ""
        self._arguments: list[str] = []
        self._due: list[Callable[[], None]] = []

    def add(self, events: Iterable[Event]) -> bool:
        """Take a reply's next events. Returns whether there is something to check before they are shown."""
        for event in events:
            match event:
                case Text(text):
                    self._answer.append(text)
                case CallStart(name=name):
                    self._name = name
                    self._arguments = []
                case CallArguments(text=text):
                    self._arguments.append(text)
                case CallEnd():
                    self._due.append(partial(self._enforcement.check_call, self._name, "".join(self._arguments)))
                case Finish(reason="stop", stop=None):
                    self._due.append(partial(self._enforcement.check_answer, "".join(self._answer)))
        return bool(self._due)

    def check(self) -> None:
        while self._due:
            self._due.pop(0)()


def _text(text: str) -> list[Event]:
    return [Text(text)] if text else []
