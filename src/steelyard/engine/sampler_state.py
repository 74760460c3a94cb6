"""From a request's `GenerationConfig` to the `SamplingParams` of each of its positions."""

import hashlib
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

from steelyard.backends.step import SamplingParams
from steelyard.engine.bans import Bans
from steelyard.engine.sampling import GenerationConfig

if TYPE_CHECKING:
    from steelyard.text.grammar import Matcher


class SamplerState:
    """One request's seed, penalties and masks. The noise depends only on the seed, the choice and the position."""

    def __init__(
        self,
        config: GenerationConfig,
        prompt_length: int,
        choice: int = 0,
        matcher: "Matcher | None" = None,
        bans: Bans | None = None,
    ) -> None:
        self._config = config
        self._prompt_length = prompt_length
        self._matcher = matcher
        self._bans = bans
        seed = secrets.randbits(64) if config.seed is None else int(config.seed)
        self._seed = f"{seed}/{choice}" if choice else str(seed)
        self._has_penalties = bool(
            config.repetition_penalty != 1 or config.frequency_penalty or config.presence_penalty
        )
        self._penalties: _Penalties | None = None  # made at the first token, so that a waiting request holds none
        self.needs_history = self._has_penalties or matcher is not None or bool(bans and bans.needs_history)
        params = config.sampling_params()
        varies = params.temperature or self.needs_history or bans
        self._fixed = None if varies else params  # those of every position

    def params_at(self, tokens: Sequence[int], position: int) -> SamplingParams:
        """The parameters for the token at `position`. With `needs_history`, `tokens` must be all those before it."""
        if self._fixed:
            return self._fixed
        params = self._config.sampling_params()
        if params.temperature:
            key = hashlib.blake2b(f"{self._seed} {position}".encode(), digest_size=8).digest()
            params.key = int.from_bytes(key, "little")
        if self._has_penalties:
            penalties = self._penalties_after(tokens)
            params.penalized = penalties.tokens
            params.penalties = penalties.amounts
        if self._matcher:
            params.mask = self._matcher.mask
        if self._bans:
            params.mask = self._bans.mask(tokens, position, params.mask)
        return params

    def _penalties_after(self, tokens: Sequence[int]) -> "_Penalties":
        penalties = self._penalties or _Penalties(self._config, tokens[: self._prompt_length])
        self._penalties = None  # if an interrupt leaves them half counted, they are counted afresh
        penalties.catch_up(tokens)
        self._penalties = penalties
        return penalties


class _Penalties:
    """The tokens that one sequence is penalized for, in arrays that the step table copies whole.

    The repetition penalty counts the prompt, as in `transformers`; frequency and presence count only
    the reply, as in OpenAI's API.
    """

    def __init__(self, config: GenerationConfig, prompt: Sequence[int]) -> None:
        self._config = config
        self.tokens = array("i", sorted(set(prompt)) if config.repetition_penalty != 1 else ())
        self.amounts = array("f", [0.0]) * len(self.tokens)
        self._from_prompt = len(self.tokens)  # how many are the prompt's, which come first and in order
        self._reply_indices: dict[int, int] = {}  # in the arrays, of each token of the reply
        self._num_counted = len(prompt)

    def catch_up(self, sequence: Sequence[int]) -> None:
        """Count the tokens that a sequence has gained since the last call."""
        for token in sequence[self._num_counted :]:
            amount = self._config.frequency_penalty
            if token not in self._reply_indices:
                self._reply_indices[token] = self._find_or_add(token)
                amount += self._config.presence_penalty
            self.amounts[self._reply_indices[token]] += amount
        self._num_counted = len(sequence)

    def _find_or_add(self, token: int) -> int:
        index = bisect_left(self.tokens, token, hi=self._from_prompt)
        if index < self._from_prompt and self.tokens[index] == token:
            return index
        self.tokens.append(token)
        self.amounts.append(0.0)
        return len(self.tokens) - 1
