"""/v1/completions"""

from collections.abc import Sequence
from itertools import accumulate

from steelyard.engine.generation import Extras, Generation, Part, Token
from steelyard.server import limits
from steelyard.server.bodies import Completion
from steelyard.server.errors import ApiError
from steelyard.server.exchange import Choice, Exchange, Json, finite, token_text
from steelyard.server.resident import Resident
from steelyard.text.detokenizer import Detokenizer
from steelyard.text.lark import reply_grammar


def completion(resident: Resident, body: Completion) -> Exchange:
    for prompt in body.prompt:
        if isinstance(prompt, str):
            resident.refuse_if_far_too_long(prompt)
    prompts = [resident.dialogue.encode(prompt) for prompt in body.prompt]
    scores_prompt = body.echo and body.logprobs is not None
    if scores_prompt and (count := body.n * (1 + (body.logprobs or 0)) * sum(map(len, prompts))) > limits.PROMPT_SCORES:
        message = f"echo would give {count:,} log-probabilities, and the limit is {limits.PROMPT_SCORES:,}"
        raise ApiError(400, message, "logprobs")
    matcher = None if body.answer is None else resident.matcher(reply_grammar(answer=body.answer), "response_format")
    sampling, choices = resident.sampling(body), list[Choice]()
    for given, ids in zip(body.prompt, prompts, strict=True):
        for index in range(body.n):
            decoder = Detokenizer(resident.reply_tokens, ids) if matcher else None
            extras = Extras(index, body.logprobs, scores_prompt, body.ignore_eos, matcher and matcher.copy(), decoder)
            generation = Generation(resident.runner, resident.dialogue, ids, sampling, extras)
            echo = _echo(resident, given, ids) if body.echo else None
            choices.append(_Completing(len(choices), generation, resident, body.logprobs is not None, echo))
    return Exchange(("cmpl", "text_completion", "text_completion"), resident.name, body, choices)


def _echo(resident: Resident, given: str | list[int], ids: list[int]) -> Part:
    """The prompt as it was given, and where each token starts in it. A BOS that was added is no part of it."""
    decoder = Detokenizer(resident.every_token, ()) if resident.dialogue.tokenizer else None
    pieces = [decoder.push(token) if decoder else "" for token in ids]
    text = given if isinstance(given, str) else "".join(pieces)
    added = max("".join(pieces).rfind(text), 0)
    offsets = accumulate(map(len, pieces), initial=-added)
    return Part(text, [Token(token, None, min(max(at, 0), len(text))) for token, at in zip(ids, offsets, strict=False)])


class _Completing(Choice):
    def __init__(self, index: int, generation: Generation, resident: Resident, scored: bool, echo: Part | None) -> None:
        super().__init__(index, generation)
        self._spelling, self._as_ids = resident.spelling, resident.dialogue.tokenizer is None
        self._scored, self._echo, self._start = scored, echo, len(echo.text) if echo else 0

    def read(self, part: Part) -> list[Json]:
        self.finish_reason, chunks = part.finish_reason, []
        if self._echo:
            scores = self.generation.prompt_scores
            tokens = [token._replace(scores=scores.get(at)) for at, token in enumerate(self._echo.tokens)]
            chunks, self._echo = [self._chunk(self._echo._replace(tokens=tokens), 0)], None
        return [*chunks, self._chunk(part, self._start)]

    def _chunk(self, part: Part, start: int) -> Json:
        logprobs = self._logprobs(part.tokens, start) if self._scored else None
        chunk = {"index": self.index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}
        return chunk | {"token_ids": [token.id for token in part.tokens]} if self._as_ids else chunk

    def _logprobs(self, tokens: Sequence[Token], start: int) -> Json:
        return {
            "tokens": [token_text(self._spelling(token.id)) for token in tokens],
            "token_logprobs": [token.scores and finite(token.scores.own) for token in tokens],
            "top_logprobs": [self._likeliest(token) for token in tokens],
            "text_offset": [start + token.offset for token in tokens],
        }

    def _likeliest(self, token: Token) -> dict[str, float] | None:
        if token.scores is None:
            return None
        likeliest: dict[str, float] = {}
        for other, score in (*token.scores.likeliest, (token.id, token.scores.own)):
            likeliest.setdefault(token_text(self._spelling(other)), finite(score))
        return likeliest

    def whole(self, chunks: Sequence[Json]) -> Json:
        whole = chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks)}
        if self._as_ids:
            whole["token_ids"] = [token for chunk in chunks for token in chunk["token_ids"]]
        if self._scored:
            scored = [chunk["logprobs"] for chunk in chunks]
            whole["logprobs"] = {key: [entry for each in scored for entry in each[key]] for key in scored[0]}
        return whole
