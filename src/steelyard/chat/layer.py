"""The chat layer itself: from a request to its choices, ready for the engine."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from steelyard.backends.step import ImageTile
from steelyard.chat.choice import Choice
from steelyard.chat.constraints import Enforcement, Enforcer, callable_tools
from steelyard.chat.images import MAX_IMAGES, ImageProcessor
from steelyard.chat.prompt.builder import Prompt, PromptBuilder
from steelyard.chat.prompt.infill import has_infill, infill_ids
from steelyard.chat.request import IMAGE_MARK, ChatRequest, CompletionRequest, Grammar, Message, OneOf, Regex
from steelyard.chat.styles import ReplyParser, Style
from steelyard.chat.styles.style import first_mark
from steelyard.engine.core import EngineCore
from steelyard.engine.generation import RequestGroup, check_request
from steelyard.engine.sampling import GenerationConfig
from steelyard.engine.text_processor import TextProcessor
from steelyard.errors import BadUsage
from steelyard.text.detokenizer import Detokenizer, TokenBytes


class Meter:
    """What a caller is told while its request is prepared. Any method may raise, which abandons the request.

    The server pays for memory here, and gives up on a client that has left. This one does nothing.
    """

    def rendering(self) -> AbstractContextManager[None]:
        """Entered while the prompt is made, which holds the text of the chat and its calls' parsed arguments."""
        return nullcontext()

    def hold_prompt(self, num_tokens: int, num_choices: int) -> None:
        """Called before the choices are made, each with a copy of the prompt."""

    def hold_image(self, nbytes: int) -> None:
        """Called before an image is decoded, with the size of its tiles."""

    def hold_config(self, config: GenerationConfig) -> None:
        """Called with the settings that the choices keep: their biases and stop strings."""

    def check_wanted(self) -> None:
        """Called before each stage that may take long."""


@dataclass(frozen=True)
class Capabilities:
    chat: bool
    tools: bool
    thinking: bool
    fill_in_the_middle: bool
    vision: bool


_ALONE = Meter()
_UNSEEN = "[The tool's image is left out, because you can read only text.]"


class ChatLayer:
    """One model's chats and completions. Any thread may use it, and it needs no weights until a request is prepared.

    `defaults` replaces the checkpoint's sampling defaults.
    """

    def __init__(self, text_processor: TextProcessor, context: int, defaults: GenerationConfig | None = None) -> None:
        self.text_processor = text_processor
        self.context = context
        self._defaults = defaults or text_processor.defaults
        self._enforcer: Enforcer | None = None  # made for the first grammar
        self._lock = threading.Lock()
        self.spelling: Callable[[int], bytes] = _spelt_as_id  # of a token, in log-probabilities
        if text_processor.tokenizer:
            self.spelling = lru_cache(4096)(text_processor.tokenizer.token_bytes(shown=None).spelling)

    @property
    def capabilities(self) -> Capabilities:
        tokenizer = self.text_processor.tokenizer
        return Capabilities(
            chat=bool(tokenizer and tokenizer.has_chat_template),
            tools=self._style.calls is not None,
            thinking=self._style.thinking is not None,
            fill_in_the_middle=bool(tokenizer and has_infill(tokenizer)),
            vision=self.text_processor.vision is not None,
        )

    def prompt_ids(
        self, request: ChatRequest | CompletionRequest, cache_salt: bytes = b"", *, most_tokens: int | None = None
    ) -> list[int]:
        """The ids of a request's prompt. One that has more than `most_tokens`, or else the context, is refused."""
        context = most_tokens or self.context
        if isinstance(request, CompletionRequest):
            return self._raw_prompt(request, context)[0]
        return self._prompt(request, context, cache_salt).ids

    def model_inputs(self, request: ChatRequest | CompletionRequest) -> tuple[list[int], list[ImageTile]]:
        """The ids of a request's prompt, and the tiles of its images."""
        if isinstance(request, CompletionRequest):
            return self.prompt_ids(request), []
        prompt = self._prompt(request, self.context, b"")
        return prompt.ids, self._tiles(prompt, _ALONE)

    def check(self, request: ChatRequest | CompletionRequest) -> None:
        """Raise what preparing a request would, before there are weights to run it on."""
        if isinstance(request, ChatRequest):
            self._admit_chat(request, self._config(request), b"", _ALONE)
        else:
            self._admit_completion(request, self._config(request), b"", _ALONE)

    def chat(self, core: EngineCore, request: ChatRequest, group: RequestGroup, meter: Meter = _ALONE) -> list[Choice]:
        """The `n` replies to a chat, ready to submit. It may take seconds, so keep it off an event loop."""
        config = self._config(request)
        prompt, tiles, enforcement = self._admit_chat(request, config, group.cache_salt, meter)
        tools = list(callable_tools(request).values())

        # The checkpoint's own stop strings end a turn wherever they come. The caller's apply to the answer alone.
        ends_turn = [stop for stop in config.stops if stop in self.text_processor.defaults.stops]
        engine_config = replace(config, stop=ends_turn)
        # SentencePiece drops the space that opens a text, and a pattern or a grammar has counted that space.
        is_verbatim = isinstance(request.constraint, Regex | OneOf | Grammar)
        choices = []
        for index in range(request.n):
            meter.check_wanted()
            generation = core.prepare(
                prompt.ids,
                engine_config,
                self._turn_processor,
                group=group,
                choice=index,
                matcher=enforcement.matcher.copy() if enforcement else None,
                detokenizer=Detokenizer(self._reply_tokens, prompt.ids if is_verbatim else ()),
                branch_points=prompt.branch_points,
                branch_tokens=self._branch_tokens,
                images=tiles,
            )
            parser = ReplyParser(
                self._style,
                prompt.tail,
                tools,
                parallel=request.tool_choice.parallel,
                continued=request.continue_last,
                enforced=enforcement is not None,
                structured=request.constraint is not None,
                json_answer=request.constraint is not None and not is_verbatim,
            )
            choices.append(Choice(generation, config.max_tokens, self.spelling, enforcement, parser, config.stops))
        return choices

    def complete(
        self, core: EngineCore, request: CompletionRequest, group: RequestGroup, meter: Meter = _ALONE
    ) -> list[Choice]:
        """The `n` continuations of a raw prompt, ready to submit. All that they write is `Text`."""
        config = self._config(request)
        ids, text_processor, enforcement = self._admit_completion(request, config, group.cache_salt, meter)
        choices = []
        for index in range(request.n):
            meter.check_wanted()
            generation = core.prepare(
                ids,
                config,
                text_processor,
                group=group,
                choice=index,
                matcher=enforcement.matcher.copy() if enforcement else None,
            )
            choices.append(Choice(generation, config.max_tokens, self.spelling, enforcement))
        return choices

    def start_of_reply(self, request: ChatRequest) -> Message:
        """What a request has written of its own reply, with any reasoning that it wrote in the content set apart."""
        if not request.continue_last:
            return Message("assistant")
        start = request.messages[-1]
        thinking = self._style.thinking
        content = start.content.lstrip()
        if not (thinking and content.startswith(thinking.opening.strip())):
            return start
        reasoning, closed, answer = content.removeprefix(thinking.opening.strip()).partition(thinking.closing.strip())
        return replace(start, reasoning=reasoning.strip() if closed else reasoning.lstrip(), content=answer.lstrip())

    def close(self) -> None:
        """End the processes that enforce grammars."""
        if self._enforcer:
            self._enforcer.close()

    # The stages of a request

    def _config(self, request: ChatRequest | CompletionRequest) -> GenerationConfig:
        return replace(
            self._defaults.with_options(request.sampling),
            ignore_eos=request.ignore_eos,
            logprobs=request.top_logprobs,
            prompt_logprobs=isinstance(request, CompletionRequest) and request.prompt_logprobs,
        )

    def _admit_chat(
        self, request: ChatRequest, config: GenerationConfig, cache_salt: bytes, meter: Meter
    ) -> tuple[Prompt, list[ImageTile], Enforcement | None]:
        meter.hold_config(config)
        with meter.rendering():
            prompt = self._prompt(request, self.context, cache_salt)
        self._admit_prompt(prompt.ids, request.n, config, meter)
        tiles = self._tiles(prompt, meter)
        return prompt, tiles, self._need_enforcer().compile(request, self._style, prompt.tail, cache_salt)

    def _tiles(self, prompt: Prompt, meter: Meter) -> list[ImageTile]:
        return self._images.tiles(prompt.images, prompt.ids, meter.hold_image) if prompt.images else []

    def _prompt(self, request: ChatRequest, context: int, cache_salt: bytes) -> Prompt:
        shown = [(message, image) for message in request.messages for image in message.images]
        if not shown:
            return self._prompts.build(request, context, cache_salt)
        for message, image in shown:
            if message.role in ("system", "assistant"):
                raise image.refusal("only a user or a tool can show one")
            if message.role == "user" and not image.from_tool and not self.text_processor.vision:
                raise image.refusal(self.text_processor.images_refused)
        if not self.text_processor.vision:  # a refusal would end an agent's session, which resends its history
            told = (replace(each, content=each.content.replace(IMAGE_MARK, _UNSEEN)) for each in request.messages)
            return self._prompts.build(replace(request, messages=tuple(told)), context, cache_salt)
        if len(shown) > MAX_IMAGES:
            raise BadUsage(f"the chat has {len(shown):,} images, and the limit is {MAX_IMAGES}")
        return self._prompts.build(request, context, cache_salt, self._images)

    def _admit_completion(
        self, request: CompletionRequest, config: GenerationConfig, cache_salt: bytes, meter: Meter
    ) -> tuple[list[int], TextProcessor, Enforcement | None]:
        """A raw prompt's ids, the text processor that knows how its reply ends, and what holds that reply."""
        meter.hold_config(config)
        ids, end_ids = self._raw_prompt(request, self.context)
        self._admit_prompt(ids, request.n, config, meter)
        enforcement = None
        if request.constraint is not None:
            self.text_processor.need_tokenizer("structured output")
            enforcement = self._need_enforcer().compile_answer(request.constraint, cache_salt)
            end_ids |= self._turn_processor.end_ids  # any of which the grammar may end with
        return ids, replace(self.text_processor, end_ids=self.text_processor.end_ids | end_ids), enforcement

    def _raw_prompt(self, request: CompletionRequest, context: int) -> tuple[list[int], frozenset[int]]:
        """A raw prompt's ids, and the ids that end its reply beside the model's usual ones."""
        if not request.suffix:
            return self.text_processor.encode(request.prompt, context), frozenset()
        if not isinstance(request.prompt, str):
            raise BadUsage("suffix needs a text prompt, and not token ids", field="suffix")
        return infill_ids(self.text_processor.need_tokenizer("suffix"), request.prompt, request.suffix, context)

    def _admit_prompt(self, ids: list[int], num_choices: int, config: GenerationConfig, meter: Meter) -> None:
        check_request(ids, config, self.text_processor, self.context)
        meter.hold_prompt(len(ids), num_choices)
        meter.check_wanted()

    # What is found out once for a model

    @cached_property
    def _prompts(self) -> PromptBuilder:
        return PromptBuilder(self.text_processor.need_tokenizer("a chat"))

    @cached_property
    def _images(self) -> ImageProcessor:
        assert self.text_processor.vision
        return ImageProcessor(self.text_processor.vision, self.text_processor.need_tokenizer("an image"))

    @cached_property
    def _style(self) -> Style:
        tokenizer = self.text_processor.tokenizer
        return self._prompts.style if tokenizer and tokenizer.has_chat_template else Style("plain")

    @cached_property
    def _turn_processor(self) -> TextProcessor:
        """The text processor, with the end-of-text ids of a turn in the model's style."""
        end_ids = self.text_processor.end_ids | self._ids_of(self._style.stops)
        return replace(self.text_processor, end_ids=end_ids - self._ids_of(self._style.passes))

    @cached_property
    def _reply_tokens(self) -> TokenBytes:
        """The text of each token in a reply. Of the special tokens, only those that the parser reads have any."""
        tokenizer = self.text_processor.need_tokenizer("a chat")
        added = tokenizer.backend.get_added_tokens_decoder().values()
        return tokenizer.token_bytes(shown={token.content for token in added if self._style.shows(token.content)})

    @cached_property
    def _branch_tokens(self) -> frozenset[int]:
        """The tokens that end reasoning and that open a call. From there on, a client's copy of a reply may differ."""
        thinking = self._style.thinking
        calls = self._style.calls
        return self._ids_of([first_mark(thinking.closing) if thinking else "", calls.marker if calls else ""])

    def _ids_of(self, tokens: Iterable[str]) -> frozenset[int]:
        """The ids of those tokens that the vocabulary has."""
        backend = self.text_processor.need_tokenizer("a chat").backend
        return frozenset(token_id for token in tokens if (token_id := backend.token_to_id(token)) is not None)

    def _need_enforcer(self) -> Enforcer:
        with self._lock:
            self._enforcer = self._enforcer or Enforcer(self._turn_processor)
            return self._enforcer


def _spelt_as_id(token: int) -> bytes:
    return f"token_id:{token}".encode()
