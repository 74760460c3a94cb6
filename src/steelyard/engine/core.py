"""The engine's boundary. The public `Engine`, the server, `bench` and the auditor use a loaded model through it."""

import ctypes
import os
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Backend, Executor
from steelyard.backends.step import ImageTile
from steelyard.engine.generation import Generation, RequestGroup, check_request, room_after
from steelyard.engine.health import Health
from steelyard.engine.outputs import EngineStats
from steelyard.engine.replicas import Replicas
from steelyard.engine.request_state import RequestState
from steelyard.engine.sampling import GenerationConfig
from steelyard.engine.speculation.tally import summed
from steelyard.engine.step_loop import StepLoop
from steelyard.engine.text_processor import TextProcessor
from steelyard.engine.turns import Turns
from steelyard.engine.vision import SeeingExecutor, TowerRunner
from steelyard.errors import BadUsage
from steelyard.planner.draft import Draft
from steelyard.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from steelyard.text.grammar import Matcher

_PROBE_NAP_S = 0.02  # the longest that one call to `step` sleeps, while the next probe is not due
_GRAMMAR_NAP_S = 0.0002  # while every request waits for its grammar


class EngineCore:
    """A loaded model that runs requests. `prepare` one, `submit` it, then `wait` for it, or `step` and poll it.

    It has no thread of its own: whichever thread is waiting for tokens runs the next step, for every request.

    Any thread may use it, and an interrupt may come at any moment. The step loop is changed only during a turn, with
    `_torn` set. A turn that finds it still set knows that the last one was cut short, and repairs the loop first. So
    nothing depends on a `finally` that gets to run.
    """

    def __init__(
        self,
        executor: Executor,
        shared_chunk: int,
        draft: Draft | None = None,
        local_backend: Backend | None = None,
        other_replicas: Sequence[Executor] = (),
    ) -> None:
        """`other_replicas` run the same program. They are made resident, lost and closed with `executor`."""
        self.program = executor.program  # the whole model, however many ranks run it
        self.limits = self.program.limits  # of each replica
        self.max_running = self.limits.sequences * (1 + len(other_replicas))
        self.closed = False
        health = Health()
        self._loops = [StepLoop(each, shared_chunk, draft, health) for each in (executor, *other_replicas)]
        self._loop = Replicas(self._loops) if other_replicas else self._loops[0]
        self._local_backend = local_backend
        self._turns = Turns()
        self._torn = False
        self._pid = os.getpid()
        self._close_executor = weakref.finalize(self, _close_unless_forked, executor, self._pid)

    # Requests

    def prepare(
        self,
        prompt_ids: Sequence[int],
        config: GenerationConfig,
        text_processor: TextProcessor | None = None,
        *,
        group: RequestGroup | None = None,
        choice: int = 0,
        matcher: "Matcher | None" = None,
        detokenizer: Detokenizer | None = None,
        branch_points: Sequence[int] = (),
        branch_tokens: Collection[int] = (),
        images: Sequence[ImageTile] = (),
    ) -> Generation:
        """Check a request and make it ready to submit. It takes no slot and no page yet.

        Without a `text_processor` the reply is bare token ids: no text, no end-of-text token and no banned tokens.
        `choice` tells apart the replies to one seed, `matcher` holds the reply to a grammar, and `detokenizer` replaces
        the default one, whose text continues the prompt.

        `branch_points` are the positions at which later prompts are likely to part from this one, and `branch_tokens`
        the ids at which they are likely to part from its reply. They change only what the prefix cache keeps.
        """
        self.check_process()
        max_tokens = check_request(prompt_ids, config, text_processor, self.limits.context)
        state = RequestState(prompt_ids, max_tokens, config, text_processor, choice, matcher, detokenizer)
        state.request.branch_points = branch_points
        state.request.branch_tokens = branch_tokens
        state.request.images = images
        return self._in_group(state, group)

    def prepare_pooled(
        self, token_ids: Sequence[int], second_type_from: int = 0, group: RequestGroup | None = None
    ) -> Generation:
        """As `prepare`, for a model that embeds or reranks. The result is the finished generation's `pooled`."""
        self.check_process()
        room_after(token_ids, self.limits.context, least=0)
        state = RequestState(token_ids, max_tokens=0)
        state.request.indivisible = self.program.trace.needs_whole_texts
        state.request.second_type_from = second_type_from
        return self._in_group(state, group)

    def _in_group(self, state: RequestState, group: RequestGroup | None) -> Generation:
        request = state.request
        if group:
            request.group = group
            request.group_size = group.size
            request.client = group.client
            request.cache_salt = group.cache_salt
        asked = group.adapter if group else None
        request.adapter = int(bool(self.program.trace.updates)) if asked is None else asked
        return Generation(state)

    def submit(self, *generations: Generation) -> None:
        """Queue requests. It never waits for a step."""
        self.check_process()
        for generation in generations:
            self._loop.submit(_state_of(generation))

    def cancel(self, *generations: Generation) -> None:
        """Release unfinished requests, now or before the next step. It never waits: a finalizer may call it."""
        if os.getpid() == self._pid:
            for generation in generations:
                self._loop.cancel(_state_of(generation))
            self._turns.take(lambda: self._change(self._loop.read_inbox), unless=lambda: True)

    @contextmanager
    def running(self, *generations: Generation) -> Iterator[None]:
        """Submit requests, and on leaving cancel those that have not finished."""
        try:
            self.submit(*generations)
            yield
        finally:
            self.cancel(*generations)

    def wait(self, generation: Generation, until: Callable[[], object] = lambda: False) -> None:
        """Run steps until a request is over, or `until` holds. Raises the request's error if it failed before that."""
        state = _state_of(generation)
        request = state.request

        def done() -> bool:
            return bool(request.finish_reason or until())

        def step_until_done() -> None:
            while not done():
                progressed = self._change(self._step)
                self._turns.wake()
                assert progressed or done(), "a request is awaited, and nothing can run"

        self.check_process()
        if not done():
            self._take_turn(step_until_done, unless=done)
        if state.error and request.finish_reason and not until():
            raise state.error

    def step(self) -> None:
        """Run one step. After a failure, with no request to run, that is a probe or a short wait for the next one."""
        self._take_turn(lambda: self._change(self._step_or_probe))
        probe_at = self._loop.health.probe_at
        if probe_at is not None and self._loop.idle:
            time.sleep(min(max(0, probe_at - time.monotonic()), _PROBE_NAP_S))

    def logits(
        self, prompt_ids: Sequence[int], group: RequestGroup | None = None, images: Sequence[ImageTile] = ()
    ) -> NDArray[np.float32]:
        """The logits after each token of a prompt."""
        room_after(prompt_ids, self.limits.context, least=0)
        state = RequestState(prompt_ids, max_tokens=0)
        state.request.images = images
        logits = state.keep_prompt_logits(self._loops[0].head.logits_buffer.width)
        generation = self._in_group(state, group)
        try:
            with self.running(generation):
                self.wait(generation)
        finally:
            self.cancel(generation)  # again, in case an interrupt came just as `running` began or ended
        return logits

    def abort_all(self, error: Exception) -> None:
        """End every request with an error."""
        self._take_turn(lambda: self._change(lambda: self._loop.fail_all(error)))

    def close(self) -> None:
        """End every request, and free the back end. From a signal handler, the step that it interrupted does that."""
        if os.getpid() == self._pid:
            self.closed = True
            if not self._turns.entered:
                self.step()

    # Health and statistics, for any thread

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        wants_probe = self._loop.health.probe_at is not None and not self.closed
        return wants_probe or not self._loop.idle

    @property
    def failure(self) -> Exception | None:
        """The error that makes the engine unhealthy, if any. It is cleared once a request or a probe gets through."""
        return self._loop.health.failure

    def when_lost(self, tell: Callable[[Exception], object]) -> None:
        """Have `tell` called, from any thread, if the engine can never run a step again."""
        self._loops[0].executor.when_lost(tell)

    def check_process(self) -> None:
        """Refuse to go on in a forked child, which has neither the back end's threads nor its device."""
        if os.getpid() != self._pid:
            raise BadUsage(
                f"this engine was loaded by process {self._pid} and cannot be used in a process forked from it; "
                "load the model in the child, or start the child with multiprocessing's spawn"
            )

    @property
    def speculates(self) -> bool:
        return self._loops[0].speculator is not None

    @property
    def generated_tokens(self) -> int:
        """As in `stats`, but cheap enough to read after every step."""
        return sum(loop.scheduler.counts.generated_tokens for loop in self._loops)

    def stats(self) -> EngineStats:
        """The engine's load and totals. They are read while it runs, so they may be a step apart."""
        schedulers = [loop.scheduler for loop in self._loops]
        depths = [request.num_computed_tokens for each in schedulers for request in each.running.copy()]
        counts = [each.counts for each in schedulers]
        pools = [each.cache.pool for each in schedulers]
        other_pools = [pool for each in schedulers for pool in each.cache.pools[1:]]
        takeable_pages = sum(pool.free for pool in pools)
        cached_pages = sum(pool.idle for pool in pools)
        return EngineStats(
            running=len(depths),
            waiting=self._loop.num_waiting,
            mean_depth=sum(depths) / len(depths) if depths else 0.0,
            held_pages=sum(pool.capacity for pool in pools) - takeable_pages,
            cached_pages=cached_pages,
            free_pages=takeable_pages - cached_pages,
            held_window_and_state_pages=sum(pool.capacity - pool.free for pool in other_pools),
            steps=sum(each.steps for each in counts),
            prompt_tokens=sum(each.prompt_tokens for each in counts),
            reused_tokens=sum(each.reused_tokens for each in counts),
            generated_tokens=self.generated_tokens,
            preemptions=sum(each.preemptions for each in counts),
            draft=summed(loop.speculator.totals for loop in self._loops if loop.speculator).stats(),
        )

    # For a server's start, a benchmark or an audit, while no other thread uses the engine

    @property
    def local_backend(self) -> Backend:
        """The back end in this process, whose ops can be timed and whose arena inspected. Ranks elsewhere have none."""
        assert self._local_backend
        return self._local_backend

    @property
    def tower(self) -> TowerRunner | None:
        """What runs the vision tower, if the plan has one."""
        executor = self._loops[0].executor
        return executor.tower if isinstance(executor, SeeingExecutor) else None

    @property
    def awaits_head(self) -> bool:
        """Whether a step's layers have been launched and its head has not, so that the workspace is in use."""
        return any(loop.awaits_head for loop in self._loops)

    def make_resident(self) -> None:
        """Take all planned memory now, before any request, and not page by page in the middle of replies."""
        self._loops[0].executor.make_resident()

    def reset_prefix_cache(self) -> None:
        for loop in self._loops:
            loop.scheduler.cache.forget_prefixes()

    def pause_at(self, generation: Generation, position: int | None) -> None:
        """Compute no position of a request from this one on. None lets it go on."""
        _state_of(generation).request.pause_at = position

    def skip_prompt(self, generation: Generation, num_tokens: int) -> None:
        """Before `submit`, treat a prompt's first tokens as computed, with whatever their pages happen to hold."""
        request = _state_of(generation).request
        (loop,) = self._loops  # pages belong to one replica
        loop.scheduler.cache.grow(request, num_tokens)
        request.num_computed_tokens = num_tokens

    def verify_every_draft_token(self) -> None:
        """Draft and verify in every step, whether or not it pays, so that the paths taken depend on no clock."""
        for loop in self._loops:
            if loop.speculator:
                loop.speculator.verifies_all = True

    # Turns

    def _take_turn(self, work: Callable[[], object], unless: Callable[[], object] = lambda: False) -> None:
        self.check_process()
        if self._turns.entered:
            raise BadUsage("the engine was called in the middle of its own step, as from a signal handler")
        self._turns.take(work, unless)

    def _change(self, change: Callable[[], bool | None]) -> bool | None:
        """Make one change to the step loop, during a turn. A bug in it ends every request, and no more."""
        loop = self._loop
        try:
            if self._torn:
                loop.repair()
            self._torn = True
            result = change()
        except Exception as error:
            self._torn = True
            loop.repair()
            loop.fail_all(error)
            loop.health.failed(error)
            result = True
        loop.drop_finished()
        self._torn = False
        return result

    def _step_or_probe(self) -> bool:
        health = self._loop.health
        if health.probe_at is not None and health.probe_at <= time.monotonic() and self._loop.idle:
            health.probing()
            max_tokens = 0 if self.program.trace.pooled else min(1, self.limits.context - 1)
            self._loop.submit(RequestState([0], max_tokens))
        return self._step()

    def _step(self) -> bool:
        """Run a step, or finish closing. False if nothing was done, and nothing will be without a new request."""
        loop = self._loop
        releases = loop.num_releases  # a draft that fails makes progress without a step
        stepped = not self.closed and loop.step()
        if self.closed:  # perhaps during that step
            loop.abandon_steps()
            loop.fail_all(BadUsage("the engine is closed"))
            self._close_executor()
        loop.report_fault()
        if not stepped and loop.has_blocked:
            time.sleep(_GRAMMAR_NAP_S)
            return True
        return stepped or loop.num_releases != releases


def _state_of(generation: Generation) -> RequestState:
    return generation._state  # noqa: SLF001 (a generation hides it from everyone but the core)


def _close_unless_forked(executor: Executor, pid: int) -> None:
    if os.getpid() == pid:
        executor.close()
    else:
        # It is the parent's. Even collecting it would join threads that the child lacks, so it is kept for good.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(executor))
