"""The engine's step: schedule, draft, launch, verify, commit. Start reading at `StepLoop.step`."""

import time
from collections.abc import Callable
from typing import NamedTuple

from steelyard.backends.backend import Executor
from steelyard.backends.step import Output, SampledToken, SamplingParams, Step
from steelyard.engine.head import Head
from steelyard.engine.health import Health
from steelyard.engine.pooling import pooled_outputs, read_pooled
from steelyard.engine.request_state import RequestState
from steelyard.engine.speculation.speculator import Speculator
from steelyard.engine.verify import verify
from steelyard.errors import RankLost, Refused
from steelyard.planner.draft import Draft
from steelyard.scheduler.batch import Batch, Schedule, Verified, merged
from steelyard.scheduler.request import Request
from steelyard.scheduler.scheduler import Scheduler
from steelyard.spec.program import MODEL, Program
from steelyard.spec.rope import Rope
from steelyard.spec.work import Load

_UNWANTED = SamplingParams()  # for an output whose token nobody will take


class _Launched(NamedTuple):
    """A step that the device has been given, and that is not yet committed."""

    batch: Batch
    states: list[RequestState]  # of the batch's entries, in order
    wait: Callable[[], list[SampledToken]] | None  # None until its head has been launched too


class StepLoop:
    """Runs the scheduler's batches on an executor. One thread at a time may use it, except for `submit` and `cancel`.

    An error in a stage ends the requests that it concerns, and the others go on.
    """

    def __init__(self, executor: Executor, shared_chunk: int, draft: Draft | None, health: Health) -> None:
        program = executor.program
        self.executor = executor
        # Drafting needs every stage, and verifying may run the head again over the rows of the last step.
        self._micro_batches = 1 if draft else executor.stages
        self.scheduler = Scheduler(
            program.limits,
            shared_chunk,
            program.windows,
            recurrent=bool(program.trace.states),
            trained_context=_trained_context(program),
            work_per_position=_work_per_position(program),
            speculates=draft is not None,
            micro_batches=self._micro_batches,
        )
        self.head = Head(executor, self.scheduler.stamps)
        self.speculator = Speculator(draft, executor, self.scheduler.stamps, self.scheduler.cache) if draft else None
        self.health = health
        self._pools = program.trace.pooled is not None
        self._states: dict[Request, RequestState] = {}  # of every live request
        self._in_flight: list[_Launched] = []  # the oldest first
        self._fault: Exception | None = None  # this step's last error that was not its request's own doing
        self._step_began: float | None = None  # if exactly one step has been launched since the last commit

    def step(self) -> bool:
        """Commit one step, having first launched those that can run ahead of it. False if none could run."""
        self.launch_steps()
        if not self._in_flight:
            return False
        self.commit_step()
        return True

    def launch_steps(self) -> None:
        """Schedule, draft and launch as many steps as may be in flight."""
        started = time.perf_counter()
        launches = 0
        while len(self._in_flight) < self._max_in_flight():
            self._poll_grammars()
            if self.awaits_head:
                self._in_flight[0] = self._launch_head(self._in_flight[0])
            schedule = self.scheduler.schedule(merged([launched.batch for launched in self._in_flight]))
            draft_tokens = self._draft(schedule)
            batch = self.scheduler.make_batch(schedule, draft_tokens)
            if not batch.num_rows:
                break
            self._in_flight.append(self._launch(batch))
            launches += 1
        if launches:
            self._step_began = started if launches == 1 else None

    def commit_step(self) -> None:
        """Wait for the oldest step in flight, verify it and commit it."""
        launched = self._in_flight[0]
        verified = self._verify(launched)
        self.scheduler.commit(launched.batch, verified)
        del self._in_flight[0]

        self._note_success(launched)
        if self.speculator and self.scheduler.may_draft:
            # The time is one whole step's only if one was launched as well as committed.
            seconds = time.perf_counter() - self._step_began if self._step_began is not None else None
            self.speculator.observe(launched.batch, launched.states, seconds)
        self._step_began = None

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight)

    @property
    def awaits_head(self) -> bool:
        """Whether only the layers of the oldest step in flight have been launched."""
        return bool(self._in_flight) and not self._in_flight[0].wait

    @property
    def can_commit(self) -> bool:
        """Whether the oldest step in flight has ended, so that `commit_step` would not wait for it."""
        return self.executor.num_running_steps < len(self._in_flight)

    # The stages

    def _max_in_flight(self) -> int:
        draft_needs_tokens = self.speculator and self.speculator.needs_every_token and self.scheduler.may_draft
        return 2 if self.executor.overlaps and not draft_needs_tokens else self._micro_batches

    def _poll_grammars(self) -> None:
        """End, or let go on, each blocked request whose grammar has answered for its last token."""
        for request in self.scheduler.blocked.copy():
            state = self._states[request]
            assert state.matcher
            try:
                complete = state.matcher.poll()
            except Exception as error:
                self._fail(state, error)
                continue
            if complete:
                self.scheduler.release(request, "stop")
            elif complete is not None:
                self.scheduler.unblock(request)

    def _draft(self, schedule: Schedule) -> dict[Request, list[int]]:
        """The draft tokens that are worth verifying. If drafting fails, the replies that it was for end."""
        if not self.speculator or not schedule.draft_rooms:
            return {}
        states = [self._states[room.request] for room in schedule.draft_rooms]
        try:
            return self.speculator.propose(schedule, states)
        except Exception as error:
            for state in states:
                self._fail(state, error)
            return {}

    def _launch(self, batch: Batch) -> _Launched:
        """Start a batch on the device.

        Penalties and masks depend on every earlier token. While one of those is still on the device, only the layers
        are launched, and the device runs them while the host reads that token. `_launch_head` then does the rest.
        """
        states = [self._states[request] for request in batch.entries]
        spans = [entry.span for entry in batch.entries.values()]
        try:
            pass_name = MODEL
            if self.speculator:
                self.speculator.mark_held(batch)
                pass_name = self.speculator.drafter.follow(batch, crowded=not self.scheduler.may_draft)
            if any(entry.span.carry for request, entry in batch.entries.items() if request.needs_history):
                self.executor.launch(Step(batch.number, spans, [], pass_name))
                return _Launched(batch, states, None)
            step = Step(batch.number, spans, self._outputs(batch, states), pass_name)
            reads_rows = self.scheduler.may_draft or any(request.has_unread_rows for request in batch.entries)
            step.outputs_only = not reads_rows
            return _Launched(batch, states, self.executor.launch(step))
        except Exception as error:
            return self._failed_launch(batch, error)

    def _launch_head(self, launched: _Launched) -> _Launched:
        """Sample from the rows of a step that was launched ahead, now that the step before it is committed."""
        batch = launched.batch
        for request in self.scheduler.blocked:
            entry = batch.entry_of(request)
            if entry and entry.num_outputs:  # its grammar is late
                self.scheduler.drop_rows(batch, request)
        try:
            step = Step(batch.number, [], self._outputs(batch, launched.states))
            return launched._replace(wait=self.executor.launch(step))
        except Exception as error:
            return self._failed_launch(batch, error)

    def _outputs(self, batch: Batch, states: list[RequestState]) -> list[Output]:
        """The rows of a batch that get logits, with their sampling parameters."""
        outputs = []
        for state, entry in zip(states, batch.entries.values(), strict=True):
            request = state.request
            if self._pools:
                outputs += pooled_outputs(state, entry)
            for position in range(entry.draft_start, entry.draft_start + entry.num_outputs):
                is_wanted = entry.owner == request.owner
                params = state.sampler.params_at(request.tokens, position) if is_wanted else _UNWANTED
                outputs.append(Output(entry.row_at(position - 1), entry.owner, params))
        return outputs

    def _failed_launch(self, batch: Batch, error: Exception) -> _Launched:
        self._fail_batch(batch, error)
        return _Launched(Batch(batch.number), [], list)

    def _verify(self, launched: _Launched) -> dict[Request, Verified]:
        """Wait for a step's tokens, and hand each request those that stand."""
        batch = launched.batch
        assert launched.wait
        try:
            if self.speculator:
                self.speculator.read_held(batch)
            results = launched.wait()
            if self._pools:
                read_pooled(self.executor, launched.states, list(batch.entries.values()))
        except Exception as error:
            self._fail_batch(batch, error)
            return {}
        verified = {}
        for state, entry in zip(launched.states, batch.entries.values(), strict=True):
            request = state.request
            if entry.owner != request.owner:  # it has lost its slot since the launch, so its rows are dropped
                continue
            try:
                outcome = verify(state, entry, results, self.head)
            except Exception as error:
                self._fail(state, error)
                continue
            verified[request] = outcome
            if self.speculator and entry.span.num_draft_tokens:
                self.speculator.count(state, entry.span.num_draft_tokens, outcome.num_accepted)
        return verified

    # Requests

    @property
    def idle(self) -> bool:
        return not (self.scheduler.live or self._in_flight)

    @property
    def num_waiting(self) -> int:
        return self.scheduler.num_waiting

    @property
    def num_releases(self) -> int:
        return self.scheduler.num_releases

    @property
    def has_blocked(self) -> bool:
        return bool(self.scheduler.blocked)

    def read_inbox(self) -> None:
        self.scheduler.read_inbox()

    def submit(self, state: RequestState) -> None:
        self._states[state.request] = state
        self.scheduler.submit(state.request)

    def cancel(self, state: RequestState) -> None:
        self.scheduler.cancel(state.request)
        if state.request not in self.scheduler.live:  # finished, or an interrupt cut `submit` short
            self._states.pop(state.request, None)

    def withdraw(self, request: Request) -> None:
        """Give up a request that has never run, for another replica to take."""
        self.scheduler.withdraw(request)
        del self._states[request]

    def drop_finished(self) -> None:
        """Let go of the requests that the scheduler has finished."""
        finished = self.scheduler.finished
        while finished:
            self._states.pop(finished[-1], None)
            finished.pop()

    # Failures

    def _fail(self, state: RequestState, error: Exception) -> None:
        """End one request with an error. Unless that is a refusal of the request itself, the engine is at fault."""
        if isinstance(error, RankLost) or not isinstance(error, Refused):
            self._fault = error
        self._release_with(state, error)

    def _fail_batch(self, batch: Batch, error: Exception) -> None:
        self._fault = error
        for request in batch.entries:
            if batch.entry_of(request):
                self._release_with(self._states[request], error)

    def fail_all(self, error: Exception) -> None:
        for request in self.scheduler.live.copy():
            self._release_with(self._states[request], error)

    def _release_with(self, state: RequestState, error: Exception) -> None:
        state.error = error
        self.scheduler.release(state.request, "error")

    def _note_success(self, launched: _Launched) -> None:
        """Clear the engine's failure if a step went well for all of its requests."""
        if not self.health.failure or self._fault or not launched.states:
            return
        # Even a refusal, such as of logits that are not finite, shows no recovery.
        self._fault = next((state.error for state in launched.states if state.error), None)
        if not self._fault:
            self.health.succeeded()

    def report_fault(self) -> None:
        """Pass the last step's fault, if it had one, to `health`."""
        if self._fault:
            self.health.failed(self._fault)
            self._fault = None

    def abandon_steps(self) -> None:
        """Drop the steps in flight. They were never committed, so their results are not missed."""
        self._in_flight.clear()

    def repair(self) -> None:
        """Become whole after any method was cut short anywhere, this one included."""
        self.abandon_steps()
        finish_reasons = {}
        for request in self.scheduler.live.copy():
            if request.finish_reason or request.cancelled:
                continue
            state = self._states[request]
            finish_reasons[request] = state.recover()
            if state.matcher and len(request.tokens) > request.prompt_length:
                self.scheduler.block(request)  # the mask after its last token may not have come
        self.scheduler.repair(finish_reasons)


def _trained_context(program: Program) -> int | None:
    """The length up to which the model takes LongRoPE's short factors. A draft model's has no say."""
    ropes = (rope for op in program.trace.model.ops for rope in op.find(Rope))
    return next((rope.long.trained_context for rope in ropes if rope.long), None)


def _work_per_position(program: Program) -> float:
    """The arithmetic that each earlier position adds to a row, as a share of that of a row at depth 0."""
    limits = program.limits

    def operations(depth: int) -> float:
        return sum(program.work(Load(1, limits.rows, depth)).operations.values())

    return (operations(limits.context) / operations(0) - 1) / limits.context
