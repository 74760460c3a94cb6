"""What a checkpoint says about text: its tokenizer, its end-of-text ids and its sampling defaults."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from steelyard.checkpoint.generation_config import read_generation_config
from steelyard.checkpoint.join import Model
from steelyard.checkpoint.retrieval import Recipe, require_task
from steelyard.checkpoint.vision import Vision
from steelyard.engine.sampling import GenerationConfig
from steelyard.errors import BadUsage, TooLong, Unreadable
from steelyard.spec.program import Task
from steelyard.text.load import load_tokenizer
from steelyard.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextProcessor:
    """Turns prompts into token ids for one model, and knows how its replies end."""

    model: str
    tokenizer: Tokenizer | None
    vocabulary: int
    end_ids: frozenset[int]
    defaults: GenerationConfig
    task: Task = "generate"
    recipe: Recipe | None = None
    vision: Vision | None = None
    images_refused: str = "this model reads text only"  # why there is none

    @classmethod
    def read(cls, model: Model, chat_template: str | None = None) -> "TextProcessor":
        checkpoint = model.checkpoint
        end_ids = _end_ids(model.config.values, model.config.origin)
        tokenizer = load_tokenizer(checkpoint, chat_template)
        generation, origin = read_generation_config(model)
        end_ids |= _end_ids(generation, origin) | (tokenizer.end_ids if tokenizer else frozenset())
        defaults = GenerationConfig.from_generation_config(generation, origin)
        decoder = model.decoder
        vocabulary = decoder.trace.vocabulary or decoder.embedding.shape[0]  # an embedding may have more rows
        return cls(checkpoint.name, tokenizer, vocabulary, end_ids, defaults, decoder.task, model.recipe)

    def require(self, task: Task, advice: str = "") -> None:
        require_task(self.model, self.task, task, advice)

    def need_tokenizer(self, purpose: str, advice: str = "give token ids (--prompt-ids)") -> Tokenizer:
        if self.tokenizer is None:
            raise BadUsage(f"{self.model} has no tokenizer, which {purpose} needs; {advice}")
        return self.tokenizer

    def end_ids_with(self, stops: Sequence[str]) -> frozenset[int]:
        """The ids that end a reply which has these stop strings.

        A reply's text leaves special tokens out, so a stop string of the checkpoint's that is one must stop it by id.
        """
        end_ids = self.end_ids
        for stop in self.defaults.stops:
            if self.tokenizer and stop in stops:
                token = self.tokenizer.backend.token_to_id(stop)
                if token is not None and not self.tokenizer.decoder().push(token):
                    end_ids |= {token}
        return end_ids

    def encode(self, prompt: str | Sequence[int], context: int | None = None) -> list[int]:
        """The ids of a raw prompt. One far longer than `context` is refused before most of the work is done."""
        items: list[Any]
        if isinstance(prompt, str):
            items = self.need_tokenizer("a text prompt").encode(prompt, context)
        elif isinstance(prompt, Iterable) and not isinstance(prompt, Mapping | bytes):
            items = list(prompt)
        else:
            raise BadUsage("a prompt is text, a list of token ids or a list of chat messages")
        if not items:
            raise BadUsage("the prompt is empty")
        if context is not None and len(items) > context:
            raise TooLong(
                f"the prompt has {len(items):,} tokens and the context holds {context:,}; "
                f"shorten it, or use a --context of at least {len(items) + 1}",
                len(items),
                context,
            )
        return self.checked_ids(items)

    def checked_ids(self, tokens: Iterable[Any]) -> list[int]:
        items = list(tokens)
        if set(map(type, items)) == {int} and min(items) >= 0 and max(items) < self.vocabulary:
            return items  # the usual case, without a loop in Python
        for token in items:
            if not (type(token) is int or isinstance(token, Integral)) or not 0 <= int(token) < self.vocabulary:
                raise BadUsage(f"{token!r:.40} is not a token id of this model (0 to {self.vocabulary - 1})")
        return [int(token) for token in items]


def _end_ids(values: Mapping[str, Any], origin: str) -> frozenset[int]:
    stored = values.get("eos_token_id")
    if stored is None:
        return frozenset()
    ids = stored if isinstance(stored, list) else [stored]
    if not all(type(token) is int for token in ids):
        raise Unreadable(f"{origin}: eos_token_id is {stored!r:.80}; it must be a token id or a list of them")
    return frozenset(ids)
