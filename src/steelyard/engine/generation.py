"""A request as its caller holds it: what it may ask for, and the handle from which its reply is read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.step import Logprobs
from steelyard.engine.outputs import DraftStats, RequestOutput
from steelyard.engine.request_state import RequestState
from steelyard.engine.sampling import GenerationConfig
from steelyard.engine.text_processor import TextProcessor
from steelyard.errors import BadUsage, TooLong


@dataclass(frozen=True, eq=False)
class RequestGroup:
    """The sequences of one call or API request. They share a prefix cache, and one place in the fair queue."""

    size: int = 1  # the number of sequences, submitted yet or not
    client: Hashable = None  # equal among the requests of one API key
    cache_salt: bytes = b""  # requests share cached prefixes only where it is equal
    adapter: int | None = None  # the number of the one to apply, or 0 for none; by default the first, if there is one


class Generation:
    """One request and its reply, made by `EngineCore.prepare`. Any one thread may read it, while another steps."""

    def __init__(self, state: RequestState) -> None:
        self._state = state
        self._request = state.request
        self._num_taken = 0
        self._took_last = False

    @property
    def ready(self) -> bool:
        """Whether `take` has an output to give, or an error to raise."""
        return self._num_taken < len(self._state.outputs) or (self.finished and not self._took_last)

    @property
    def is_scored(self) -> bool:
        """Whether its tokens come with log-probabilities."""
        return self._state.config.logprobs is not None

    @property
    def num_queued(self) -> int:
        """Number of outputs that `take` can give at once, but for the last of the reply."""
        return len(self._state.outputs) - self._num_taken

    def take(self) -> RequestOutput | None:
        """The next output, if there is one yet. A request that failed raises its error after its other outputs."""
        finish_reason = self._request.finish_reason  # first: by the time that it is set, every output is queued
        outputs = self._state.outputs
        if self._num_taken < len(outputs):
            output = outputs[self._num_taken]
            outputs[self._num_taken] = None
            self._num_taken += 1
            return output
        if not finish_reason or self._took_last:
            return None
        self._took_last = True
        if self._state.error:
            raise self._state.error
        return self._state.transcript.last_output(finish_reason)

    def take_joined(self, most: int) -> RequestOutput:
        """Up to `most` of the queued outputs, as one."""
        outputs = self._state.outputs
        taken = slice(self._num_taken, min(self._num_taken + most, len(outputs)))
        queued = cast(list[RequestOutput], outputs[taken])
        outputs[taken] = [None] * len(queued)
        self._num_taken = taken.stop
        text = "".join([output.text for output in queued])
        return RequestOutput(text, [token for output in queued for token in output.tokens])

    @property
    def finished(self) -> bool:
        return self._request.finish_reason is not None

    @property
    def paused(self) -> bool:
        """Whether it has reached the position that `EngineCore.pause_at` set."""
        return self._request.pause_at is not None and not self._request.num_runnable_tokens

    @property
    def prompt_length(self) -> int:
        return self._request.prompt_length

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._request.tokens[: self.prompt_length]

    @property
    def token_ids(self) -> list[int]:
        """The tokens of the reply so far."""
        return self._request.tokens[self.prompt_length :]

    @property
    def num_cached_tokens(self) -> int:
        """Number of prompt tokens that came from the prefix cache."""
        return self._request.num_cached_tokens

    @property
    def num_computed_prompt_tokens(self) -> int:
        """Number of prompt tokens that have been run or found in the prefix cache. Pre-emption can lower it."""
        request = self._request
        has_reply = len(request.tokens) > request.prompt_length
        return request.prompt_length if has_reply else request.num_computed_tokens

    @property
    def prompt_logprobs(self) -> dict[int, Logprobs | None]:
        """The prompt's log-probabilities by position, if they were asked for. All are there by the first output."""
        return self._state.prompt_logprobs

    @property
    def pooled(self) -> NDArray[np.float32]:
        """The result of a finished request that `prepare_pooled` made. Raises its error, if it failed."""
        if self._state.error:
            raise self._state.error
        assert self._state.pooled is not None
        return self._state.pooled

    @property
    def draft_stats(self) -> DraftStats:
        return self._state.draft_tally.stats()


def room_after(prompt_ids: Sequence[int], context: int, least: int) -> int:
    """Number of tokens that may follow a prompt. It is refused if that is fewer than `least`."""
    room = context - len(prompt_ids)
    if room < least:
        raise TooLong(
            f"the prompt has {len(prompt_ids):,} tokens and the context holds {context:,}; "
            f"shorten it, or use a --context of at least {len(prompt_ids) + least}",
            len(prompt_ids),
            context,
        )
    return room


def check_request(
    prompt_ids: Sequence[int], config: GenerationConfig, text_processor: TextProcessor | None, context: int
) -> int:
    """Refuse a request that this model cannot run. Returns the most tokens that its reply may have."""
    if text_processor:
        if config.stops:
            text_processor.need_tokenizer("a stop string")
        last = text_processor.vocabulary - 1
        if (highest := max(prompt_ids, default=0)) > last:  # a tokenizer may have more tokens than its model
            raise BadUsage(f"the prompt has the token {highest}, and this model's token ids end at {last}")
        for name, tokens in (("logit_bias", config.logit_bias), ("stop_token_ids", config.stop_token_ids)):
            if (highest := max(tokens, default=0)) > last:
                raise BadUsage(f"{name} names {highest}, and this model's token ids end at {last}", field=name)
    only_scores_prompt = config.prompt_logprobs and config.max_tokens == 0
    room = room_after(prompt_ids, context, least=0 if only_scores_prompt else 1)
    return room if config.max_tokens is None else min(config.max_tokens, room)
