"""/v1/chat/completions"""

import secrets
from collections.abc import Sequence

from steelyard.engine.generation import Extras, Generation, Part, Token
from steelyard.server.bodies import Chat
from steelyard.server.chat_prompt import call_id, calling, chat_text
from steelyard.server.exchange import Choice, Exchange, Json, finite, token_text
from steelyard.server.resident import Resident
from steelyard.text.detokenizer import Detokenizer
from steelyard.text.lark import reply_grammar
from steelyard.text.reply import Delta, ReplyReader
from steelyard.text.thinking import thinking_after


def chat(resident: Resident, body: Chat) -> Exchange:
    tokenizer, calls = resident.dialogue.need_tokenizer("a chat"), calling(body)
    text = chat_text(resident, body, offers_tools=bool(calls.functions))
    resident.refuse_if_far_too_long(text)
    ids = resident.dialogue.encode(tokenizer.encode_exactly(text))
    thinking, style = thinking_after(text, tokenizer.template), resident.call_style if calls.functions else None
    matcher = None
    if calls.enforced or body.answer is not None:
        lark = reply_grammar(
            thinking=thinking,
            answer=body.answer,
            style=style,
            functions=calls.functions,
            must_call=calls.must_call,
            one_call=calls.one_call,
        )
        subjects = ["tools"] * bool(style) + ["response_format"] * (body.answer is not None)
        matcher = resident.matcher(lark, f"the schema of {' or '.join(subjects)}")

    sampling, scored, choices = resident.sampling(body), body.top_logprobs if body.logprobs else None, []
    for index in range(body.n):
        decoder = Detokenizer(resident.reply_tokens, ())
        extras = Extras(index, scored, False, body.ignore_eos, matcher and matcher.copy(), decoder)
        generation = Generation(resident.runner, resident.dialogue, ids, sampling, extras)
        reader = ReplyReader(thinking, style, calls.functions, calls.one_call, json_answer=body.answer is not None)
        choices.append(_Answering(index, generation, resident, reader, body.logprobs))
    return Exchange(("chatcmpl", "chat.completion", "chat.completion.chunk"), resident.name, body, choices)


class _Answering(Choice):
    def __init__(
        self, index: int, generation: Generation, resident: Resident, reader: ReplyReader, scored: bool
    ) -> None:
        super().__init__(index, generation)
        self._spelling, self._style = resident.spelling, resident.call_style
        self._reader, self._scored = reader, scored
        self._opened, self._calls, self._characters = False, 0, 0

    def read(self, part: Part) -> list[Json]:
        deltas = [self._delta(delta) for delta in self._reader.push(part.text, last=bool(part.finish_reason))]
        self._characters += len(part.text)
        # The end-of-text token, and those of a stop string, are no part of the message.
        shown = [each for each in part.tokens if part.finish_reason != "stop" or each.offset < self._characters]
        scores = [self._scores(token) for token in shown] if self._scored else []
        if scores and not deltas:
            deltas = [{}]
        if not self._opened:
            self._opened, deltas = True, [{"role": "assistant", "content": ""}, *deltas]
        chunks: list[Json] = [self._chunk(delta) for delta in deltas]
        if scores:
            chunks[-1]["logprobs"] = {"content": scores, "refusal": None}
        if part.finish_reason or self._reader.over:
            self.generation.request.cancelled = True
            called = self._calls and (self._reader.over or part.finish_reason == "stop")
            self.finish_reason = "tool_calls" if called else part.finish_reason
            chunks.append(self._chunk({}))
        return chunks

    def _chunk(self, delta: Json) -> Json:
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": self.finish_reason}

    def _delta(self, delta: Delta) -> Json:
        if delta.kind == "content":
            return {"content": delta.text}
        if delta.kind == "reasoning":
            return {"reasoning_content": delta.text}
        if delta.kind == "arguments":
            return {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": delta.text}}]}
        self._calls += 1
        named = {"id": call_id(self._style, f"call_{secrets.token_hex(12)}"), "type": "function"}
        return {"tool_calls": [{"index": self._calls - 1, **named, "function": {"name": delta.text, "arguments": ""}}]}

    def _scores(self, token: Token) -> Json:
        assert token.scores
        likeliest = [self._score(*each) for each in token.scores.likeliest]
        return self._score(token.id, token.scores.own) | {"top_logprobs": likeliest}

    def _score(self, token: int, score: float) -> Json:
        spelling = self._spelling(token)
        return {"token": token_text(spelling), "logprob": finite(score), "bytes": list(spelling)}

    def whole(self, chunks: Sequence[Json]) -> Json:
        deltas, calls = [chunk["delta"] for chunk in chunks], list[Json]()
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            if "id" in call:
                calls.append({key: value for key, value in call.items() if key != "index"})
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        content, reasoning = ("".join(each.get(key, "") for each in deltas) for key in ("content", "reasoning_content"))
        message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        message |= {key: value for key, value in {"reasoning_content": reasoning, "tool_calls": calls}.items() if value}
        scores = [score for chunk in chunks if chunk["logprobs"] for score in chunk["logprobs"]["content"]]
        logprobs = {"content": scores, "refusal": None} if self._scored else None
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": self.finish_reason}
