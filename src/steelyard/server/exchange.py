"""Runs the choices of one request, and sends what its writer makes of their events, whole or streamed."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import cast

from aiohttp import web

from steelyard.chat.choice import Choice
from steelyard.chat.events import Event, Reasoning, Text
from steelyard.engine.generation import Generation
from steelyard.engine.outputs import OutputToken
from steelyard.server import limits
from steelyard.server.apis.writers import Json, Stream, Whole
from steelyard.server.errors import ApiError, while_running
from steelyard.server.quota import SLOT_BYTES, TOKEN_BYTES, Ticket
from steelyard.server.record import RECORD, Record
from steelyard.server.spool import BLOCK_BYTES, Spool, blocks, json_pieces
from steelyard.server.stepper import Stepper, Watch

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_WHOLE_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_TURN_S = 0.002  # of the event loop, after which a reply lets the others go on
_JOINED_OUTPUTS = 64  # at most, of a reply that has fallen behind


class Exchange:
    """A prepared request. It keeps nothing of the body, whose memory is given back before the reply begins.

    `choices` has a list for each prompt.
    """

    _record: Record

    def __init__(
        self,
        writer: Whole | Stream,
        ticket: Ticket,
        choices: Sequence[Sequence[Choice]],
        at_once: int,
        stepper: Stepper,
    ) -> None:
        self._writer = writer
        self._ticket = ticket
        self._at_once = at_once
        self._stepper = stepper
        self._unstarted = deque(enumerate(choice for of_prompt in choices for choice in of_prompt))
        self._choices_a_prompt = len(choices[0])
        self._prompt_tokens = sum(of_prompt[0].generation.prompt_length for of_prompt in choices)
        self._frames: list[str] = []  # of a stream, since the last flush
        self._backlog = Spool(ticket)  # what its client has not taken yet
        self._changed = asyncio.Event()
        self._turn_ends = 0.0
        self._idle_stream: web.Request | None = None  # the request, while its stream has nothing to send
        self._sent_at = 0.0

    async def respond(self, request: web.Request, response: web.StreamResponse, finished: Callable[[], None]) -> None:
        """`finished` is called when the model is needed no longer, which may be long before the client has read all."""
        record = self._record = request[RECORD]
        record.prompt_tokens = self._prompt_tokens
        record.outcome = "failed"  # unless it gets to say otherwise
        writer = self._writer
        try:
            if isinstance(writer, Whole):
                await self._run()
                finished()
                await _send_json(request, response, writer.json())
                record.outcome = "completed"
            else:
                await self._stream(request, response, writer, finished)
        except ConnectionError:
            record.outcome = "cancelled"
        record.last_token = record.elapsed

    async def _stream(
        self, request: web.Request, response: web.StreamResponse, writer: Stream, finished: Callable[[], None]
    ) -> None:
        """The choices run in a task of their own, so a slow reader holds no place and no page: only its backlog."""

        async def run() -> ApiError | None:
            try:
                await self._write(writer.start(self._prompt_tokens))
                await self._run()
                await self._write(writer.end())
                await self._flush()
            except Exception as error:
                return while_running(error)
            finally:
                finished()
                self._changed.set()
            return None

        running = asyncio.create_task(run())
        try:
            await response.prepare(request)
            while self._backlog or not running.done():
                if self._backlog:
                    await _send(response, self._backlog.take())
                elif await self._falls_silent(request):
                    await _send(response, writer.keep_alive().encode())
        finally:
            running.cancel()
        failure = self._record.error = running.result()
        self._record.outcome = "failed" if failure else "completed"
        if failure:
            # Not through the backlog: the failure may be that there is no memory for it.
            await _send(response, "".join([*self._frames, *writer.fail(failure)]).encode())

    async def _falls_silent(self, request: web.Request) -> bool:
        """Wait for a backlog or for the run's end. True if it is time for a keep-alive instead."""
        self._idle_stream = request
        self._sent_at = time.monotonic()
        try:
            while not self._changed.is_set():
                patience = self._sent_at + limits.KEEP_ALIVE_S - time.monotonic()
                if patience <= 0:
                    return True
                with suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        await self._changed.wait()
            self._changed.clear()
            return False
        finally:
            self._idle_stream = None

    async def _write(self, frames: Iterable[str | None] | None) -> None:
        """Queue the frames that a writer gives. That of a whole reply gives none."""
        for frame in frames or ():
            if frame:
                self._frames.append(frame)
            if time.monotonic() > self._turn_ends:
                await self._share_loop()

    async def _flush(self) -> None:
        """Send the queued frames. While the client keeps up, they need neither the backlog nor a switch of tasks."""
        if not self._frames:
            return
        text = "".join(self._frames)
        self._frames.clear()
        request = self._idle_stream
        if request and not self._backlog and len(text) <= BLOCK_BYTES and _has_room(request.transport):
            self._sent_at = time.monotonic()
            await request.writer.write(text.encode(), drain=False)  # type: ignore[call-arg]
        else:
            self._backlog.write(text)
            self._changed.set()

    async def _share_loop(self) -> None:
        await self._flush()
        await asyncio.sleep(0)
        self._turn_ends = time.monotonic() + _TURN_S

    async def _run(self) -> None:
        """Run every choice to its end, no more at once than the ticket has places."""
        running: dict[int, Choice] = {}
        has_started = False
        with self._stepper.watching() as watch:
            while self._unstarted or running:
                while self._unstarted and len(running) < min(self._at_once, self._ticket.places):
                    index, choice = self._unstarted.popleft()
                    running[index] = choice
                    watch.submit(choice.generation)
                await self._flush()
                if has_started:
                    await watch.ready()
                else:
                    await self._await_first_output(watch, [choice.generation for choice in running.values()])
                    has_started = True
                    self._record.first_token = self._record.elapsed
                self._turn_ends = time.monotonic() + _TURN_S
                for index, choice in list(running.items()):
                    await self._read(index, choice)
                    if choice.finish:
                        watch.release(running.pop(index).generation)
                        self._finish(index, choice)
                        self._ticket.set_sequences(len(running) + len(self._unstarted))

    async def _await_first_output(self, watch: Watch, generations: Sequence[Generation]) -> None:
        writer = self._writer
        if not (isinstance(writer, Stream) and writer.shows_progress):
            await watch.ready()
            return
        watch.wakes_every_step = True
        await self._write(writer.progress(generations[0]))
        has_output = False
        while not has_output:
            await self._flush()
            await watch.ready()
            has_output = any(generation.ready for generation in generations)
            await self._write(writer.progress(generations[0]))
        watch.wakes_every_step = False

    async def _read(self, index: int, choice: Choice) -> None:
        generation = choice.generation
        num_tokens = choice.num_tokens
        try:
            while not choice.finish and generation.ready:
                is_behind = generation.num_queued > 1 and self._stepper.is_crowded  # so fewer frames help to catch up
                tokens, events = await (_read_queued(choice) if is_behind else _read_next(choice))
                self._record.tokens.completion += len(tokens)
                await self._write(self._writer.add_tokens(index, generation, tokens))
                for event in events:
                    await self._write(self._writer.add(index, event))
                if time.monotonic() > self._turn_ends:
                    await self._share_loop()
            self._ticket.take_memory((choice.num_tokens - num_tokens) * TOKEN_BYTES)
        except Exception as error:
            raise while_running(error) from None

    def _finish(self, index: int, choice: Choice) -> None:
        generation = choice.generation
        self._ticket.give_back_memory(generation.prompt_length * SLOT_BYTES + choice.num_tokens * TOKEN_BYTES)
        if index % self._choices_a_prompt == 0:
            self._record.tokens.prompt += generation.prompt_length
            self._record.tokens.cached += generation.num_cached_tokens


async def _read_next(choice: Choice) -> tuple[list[OutputToken], list[Event]]:
    output = choice.generation.take()
    assert output
    return output.tokens, await choice.read_async(output)


async def _read_queued(choice: Choice) -> tuple[list[OutputToken], list[Event]]:
    """The tokens and events of the outputs that are queued, with neighbouring texts joined."""
    if choice.is_plain:
        output = choice.generation.take_joined(_JOINED_OUTPUTS)
        return output.tokens, await choice.read_async(output)
    tokens: list[OutputToken] = []
    events: list[Event] = []
    for _ in range(min(choice.generation.num_queued, _JOINED_OUTPUTS)):
        more_tokens, more_events = await _read_next(choice)
        tokens += more_tokens
        events += more_events
        if choice.finish:
            break
    joined: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is Text or kind is Reasoning:
            joined.append(kind("".join([cast(Text, event).text for event in run])))
        else:
            joined += run
    return tokens, joined


def _has_room(transport: asyncio.Transport | None) -> bool:
    return transport is not None and not transport.is_closing() and not transport.get_write_buffer_size()


def response_for(writer: Whole | Stream) -> web.StreamResponse:
    if isinstance(writer, Whole):
        return web.StreamResponse(headers=_WHOLE_HEADERS)
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    response.content_type = writer.content_type
    return response


async def send_frames(request: web.Request, response: web.StreamResponse, frames: Iterable[str]) -> None:
    """Write to a stream that has no exchange, after its headers if those have not gone yet."""
    with suppress(ConnectionError):
        await response.prepare(request)
        await _send(response, "".join(frames).encode())


async def answer(request: web.Request, value: Json) -> web.StreamResponse:
    """Send an answer that nothing was generated for."""
    response = web.StreamResponse(headers=_WHOLE_HEADERS)
    with suppress(ConnectionError):
        await _send_json(request, response, value)
    return response


async def _send_json(request: web.Request, response: web.StreamResponse, value: Json) -> None:
    pieces = list(json_pieces(value))
    response.content_length = sum(map(len, pieces))
    await response.prepare(request)
    if request.method != "HEAD":
        for block in blocks(pieces):
            await _send(response, block)


async def _send(response: web.StreamResponse, data: bytes) -> None:
    await response.write(data)
    await asyncio.sleep(0)  # a write to a quick reader never waits, and would keep the event loop
