"""A loaded model, as the users of the Python API hold it."""

from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from steelyard.api.options import AdapterChoice, ChatOptions, Prompt, adapter_number, read_request
from steelyard.api.reply import Piece, Reply, ReplyBuilder
from steelyard.api.tokenizer import Tokenizer
from steelyard.chat.events import Event
from steelyard.chat.layer import ChatLayer
from steelyard.chat.request import ChatRequest, Message
from steelyard.engine.generation import Generation, RequestGroup
from steelyard.engine.loaded import LoadedModel
from steelyard.engine.outputs import RequestOutput
from steelyard.engine.retrieval import Encoded, Retriever
from steelyard.errors import BadUsage
from steelyard.spec.program import Task

if TYPE_CHECKING:
    from steelyard.api.async_steps import AsyncSteps

_QUEUED_STEPS = 16  # of texts, that one call has in the engine at a time


class Engine:
    """A loaded model, made by `steelyard.load`. Calls from several threads share steps, up to the planned batch."""

    def __init__(self, loaded: LoadedModel, layer: ChatLayer | None = None) -> None:
        """`layer` is one that was made for the same plan before the load, with what it has compiled."""
        self.plan = loaded.plan
        self.core = loaded.core  # for Steelyard's own tools; not part of the public API
        self._loaded = loaded
        self._layer = layer or ChatLayer(loaded.text_processor, self.core.limits.context)
        self.tokenizer = Tokenizer(self._layer) if loaded.text_processor.tokenizer else None

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[ChatOptions]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[ChatOptions]) -> list[Reply]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], *, n: None = None, **options: Unpack[ChatOptions]) -> list[Reply]: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], *, n: int, **options: Unpack[ChatOptions]) -> list[list[Reply]]: ...

    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[ChatOptions]) -> Any:
        """Continue text or token ids, or answer chat messages.

        With `n`, a prompt gives a list of so many replies. A list of prompts is batched, and gives a list of results.
        """
        several = _is_list_of_prompts(prompt)
        builders = self._prepare(prompt if several else [prompt], options, n)
        pieces = self._pieces(builders, streams=False)
        try:
            deque(pieces, maxlen=0)
        finally:
            pieces.close()
        replies = [builder.reply for builder in builders]
        results = replies if n is None else [replies[first : first + n] for first in range(0, len(replies), n)]
        return results if several else results[0]

    def stream(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[Piece, None, None]:
        """Generate a reply to one prompt piece by piece. Closing or dropping the iterator cancels the request."""
        return self._pieces(self._prepare([prompt], options, n))

    async def astream(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Piece, None]:
        """As `stream`, for `async for`. Closing it, or cancelling the task that awaits it, cancels the request."""
        import asyncio

        run = _Run(await asyncio.to_thread(self._prepare, [prompt], options, n), self.core.max_running)
        with self.core.running(*run.generations):
            while awaited := run.awaited():
                await self._async_steps.until_ready(awaited)
                for builder, output in run.outputs():
                    events = await builder.choice.read_async(output)
                    self._add(builder, events)
                    yield builder.piece(output, events)

    def logits(self, prompt: Prompt, *, adapter: AdapterChoice = None) -> NDArray[np.float32]:
        """The logits after each token of a prompt, a row for each."""
        self._check_ready("generate")
        group = RequestGroup(adapter=adapter_number(adapter, self.plan.adapters))
        ids, tiles = self._layer.model_inputs(read_request(prompt, {}))
        return self.core.logits(ids, group, tiles)

    def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        prompt_name: str | None = None,
        adapter: AdapterChoice = None,
    ) -> NDArray[np.float32]:
        """A row for each text or list of token ids; or, for a single string, its vector.

        A text longer than the context is refused, unless `truncate` cuts it. `prompt_name` is one of the checkpoint's.
        """
        self._check_ready("embed")
        retriever = self._retriever
        width = retriever.dimensions(dimensions)
        encoded = list(retriever.texts([texts] if isinstance(texts, str) else texts, truncate, prompt_name))
        vectors = np.empty((len(encoded), width), np.float32)
        for index, pooled in enumerate(self._pooled(encoded, adapter)):
            vectors[index] = retriever.vector(pooled, width)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, adapter: AdapterChoice = None
    ) -> NDArray[np.float32]:
        """A score for each document, in the order given. The higher it is, the better it answers the query."""
        self._check_ready("rerank")
        if isinstance(documents, str):
            raise BadUsage("documents must be a list of texts, not one text")
        encoded = list(self._retriever.pairs(query, documents, truncate))
        return np.array([self._retriever.score(pooled) for pooled in self._pooled(encoded, adapter)], np.float32)

    def close(self) -> None:
        self.core.close()
        if self.core.closed:  # not in a forked child, to which the grammars' processes do not belong
            self._layer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _async_steps(self) -> "AsyncSteps":
        from steelyard.api.async_steps import AsyncSteps  # only a program that uses asyncio pays for importing it

        return AsyncSteps(self.core)

    @cached_property
    def _retriever(self) -> Retriever:
        return Retriever(self._loaded.text_processor, self.core.program)

    def _check_ready(self, task: Task) -> None:
        self.core.check_process()
        if self.core.closed:
            raise BadUsage("the engine is closed")
        self._loaded.text_processor.require(task)

    def _pooled(self, encoded: Sequence[Encoded], adapter: AdapterChoice) -> Iterator[NDArray[np.float32]]:
        group = RequestGroup(len(encoded), adapter=adapter_number(adapter, self.plan.adapters))
        at_once = _QUEUED_STEPS * self.core.limits.sequences
        for first in range(0, len(encoded), at_once):
            some = encoded[first : first + at_once]
            generations = [self.core.prepare_pooled(each.token_ids, each.second_type_from, group) for each in some]
            try:
                with self.core.running(*generations):
                    for generation in generations:
                        self.core.wait(generation)
            finally:
                self.core.cancel(*generations)  # again, in case an interrupt came just as `running` began or ended
            yield from (generation.pooled for generation in generations)

    def _prepare(self, prompts: Sequence[Prompt], options: ChatOptions, n: int | None) -> list[ReplyBuilder]:
        self._check_ready("generate")
        requests = [read_request(prompt, options, n) for prompt in prompts]
        adapter = adapter_number(options.get("adapter"), self.plan.adapters)
        group = RequestGroup(sum(request.n for request in requests), adapter=adapter)
        builders = []
        for request in requests:
            start = Message("assistant")
            if isinstance(request, ChatRequest):
                choices = self._layer.chat(self.core, request, group)
                start = self._layer.start_of_reply(request)
            else:
                choices = self._layer.complete(self.core, request, group)
            for index, choice in enumerate(choices):
                builders.append(ReplyBuilder(self._loaded, choice, index, start, request.top_logprobs is not None))
        return builders

    def _pieces(self, builders: list[ReplyBuilder], streams: bool = True) -> Generator[Piece, None, None]:
        """Run some replies to their ends. Unless it `streams`, no piece is made."""
        run = _Run(builders, self.core.max_running)
        try:
            with self.core.running(*run.generations):
                while awaited := run.awaited():
                    self.core.wait(awaited[0], until=lambda: any(generation.ready for generation in awaited))
                    for builder, output in run.outputs():
                        events = builder.choice.read(output)
                        self._add(builder, events)
                        if streams:
                            yield builder.piece(output, events)
        finally:
            self.core.cancel(*run.generations)  # again, in case an interrupt came just as `running` began or ended

    def _add(self, builder: ReplyBuilder, events: list[Event]) -> None:
        builder.add(events)
        if builder.reply:
            self.core.cancel(builder.generation)  # a stop string may have ended the reply before the engine did


class _Run:
    """The replies of one call that are still to be read.

    They start in order, so only the first `batch` of them are looked at after a step, however many are queued.
    """

    def __init__(self, builders: list[ReplyBuilder], batch: int) -> None:
        self.generations = [builder.generation for builder in builders]
        self._batch = batch
        self._queued = iter(builders)
        self._watched: list[ReplyBuilder] = []

    def awaited(self) -> list[Generation]:
        """The generations that may have the next output. There are none once every reply is whole."""
        self._watched = [builder for builder in self._watched if not builder.reply]
        self._watched += islice(self._queued, self._batch - len(self._watched))
        return [builder.generation for builder in self._watched]

    def outputs(self) -> Iterator[tuple[ReplyBuilder, RequestOutput]]:
        """The outputs that are ready. Each must be read before the next is asked for."""
        for builder in self._watched:
            while not builder.reply and (output := builder.generation.take()):
                yield builder, output


def _is_list_of_prompts(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], str | Sequence | np.ndarray)
