"""After an interrupt, a failed step or a fork, the engine is whole or says that it is not."""

import random
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import steelyard
from steelyard.api.engine import Engine
from steelyard.engine import core, health
from steelyard.engine.loaded import LoadedModel
from steelyard.engine.sampler_state import SamplerState
from steelyard.engine.sampling import GenerationConfig
from steelyard.engine.text_processor import TextProcessor
from steelyard.errors import RankLost
from steelyard.planner.draft import Draft
from steelyard.spec.state import Limits
from support import integers
from support.inside import executor_of, loop_of, scheduler_of, schedulers_of
from support.lagging import Lagging, Remote

WATCHED = ("/steelyard/api/engine", "/steelyard/engine/", "/steelyard/scheduler/", "/contextlib.py")
PROMPTS = [[3] * 33, [4] * 31]
BYSTANDER = [5] * 30


def new_engine(kind="plain"):
    """Of integers. Its cache is too small for all three sequences, so they also pre-empt one another."""
    limits = Limits(128, 1 if kind == "replicas" else 3, 64, 8, cache_tokens=160, draft=3 * (kind == "drafting"))
    device = integers.Device(limits, *[(integers.WINDOW,), True] * (kind != "plain"))
    executor = Lagging(device) if kind == "overlapped" else device
    if kind == "pipelined":
        executor = Remote(device)
        executor.stages = 2
    others = []
    if kind == "replicas":  # with a slot each, so that a request waits on one and is taken by the other
        executor, *others = Remote(device, pace=2), Remote(integers.Device(limits, (integers.WINDOW,), True))
    engine_core = core.EngineCore(executor, 64, Draft() if limits.draft else None, other_replicas=others)
    engine_core.verify_every_draft_token()
    text_processor = TextProcessor("integers", None, 50, frozenset(), GenerationConfig())
    return Engine(LoadedModel(SimpleNamespace(adapters=()), engine_core, text_processor))


def reply_to(prompt, count):
    return integers.expected(prompt, count)[len(prompt) :]


def traced(work, on_bytecode):
    def trace(frame, event, argument):
        if event == "opcode":
            on_bytecode(frame)
        elif event == "call":
            if not any(part in frame.f_code.co_filename for part in WATCHED):
                return None
            frame.f_trace_opcodes = True
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no bytecode unless some frame has asked beforehand
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)


def moments_by_line(run):
    """The number of each bytecode that `run` executes, under its line."""
    lines = []
    run(lambda frame: lines.append((frame.f_code.co_filename, frame.f_lineno)))
    moments = defaultdict(list)
    for moment, line in enumerate(lines):
        moments[line].append(moment)
    # Bytecodes of no line only clean up, as in a generator that is being collected, where Python drops any exception.
    return [numbers for (_, line), numbers in moments.items() if line is not None]


def interrupt_at(moment):
    remaining = iter(range(moment))

    def on_bytecode(frame):
        if next(remaining, None) is None:
            on_bytecode.raised = True
            raise KeyboardInterrupt  # which also ends the tracing

    on_bytecode.raised = False
    return on_bytecode


def survive(kind, on_bytecode, other_thread):
    """Interrupt a call and a stream beside a bystander's stream. The exception, and so its frames, stay alive."""
    engine = new_engine(kind)
    bystander = engine.stream(BYSTANDER, max_tokens=8)
    heard = next(bystander).token_ids
    stream = engine.stream(PROMPTS[0], max_tokens=9)

    def work():
        engine.generate(PROMPTS, max_tokens=3)
        next(stream)
        stream.close()

    def finish():
        heard.extend(token for piece in bystander for token in piece.token_ids)
        assert not any(each.live for each in schedulers_of(engine))
        return engine.generate(PROMPTS[0], max_tokens=2).token_ids

    interrupt = None
    try:
        traced(work, on_bytecode)
    except KeyboardInterrupt as caught:
        interrupt = caught
    stream.close()
    assert other_thread.submit(finish).result(timeout=20) == reply_to(PROMPTS[0], 2)
    assert heard == reply_to(BYSTANDER, 8)
    pools = [pool for each in schedulers_of(engine) for pool in each.cache.pools]
    assert all(not pool.holders and pool.free == pool.capacity for pool in pools)
    assert engine.core.failure is None and not loop_of(engine)._states
    return interrupt


@pytest.mark.parametrize(
    ("kind", "share"), [("plain", 0.25), ("overlapped", 0.1), ("drafting", 0.1), ("replicas", 0.1), ("pipelined", 0.05)]
)
def test_an_interrupt_at_any_bytecode_harms_no_other_reply_and_loses_nothing(kind, share):
    rng = random.Random(0)
    with ThreadPoolExecutor(1) as other_thread:
        lines = moments_by_line(lambda on_bytecode: survive(kind, on_bytecode, other_thread))
        assert len(lines) > 400
        interrupts = [interrupt_at(rng.choice(moments)) for moments in rng.sample(lines, int(share * len(lines)))]
        for interrupt in interrupts:
            assert bool(survive(kind, interrupt, other_thread)) == interrupt.raised
    # Replicas wait for other threads, so a run may end before a moment that an earlier one reached.
    assert any(each.raised for each in interrupts) if kind == "replicas" else all(each.raised for each in interrupts)


def test_penalties_are_counted_once_wherever_they_are_interrupted():
    sampling, tokens = (
        GenerationConfig(repetition_penalty=1.5, frequency_penalty=1, presence_penalty=10),
        [7, 2, 2, 9, 2],
    )

    def run(on_bytecode):
        draws = SamplerState(sampling, prompt_length=2).params_at
        draws(tokens[:3], 3)
        try:
            traced(lambda: draws(tokens, 5), on_bytecode)
        finally:
            draw = draws(tokens, 5)
            assert sorted(zip(draw.penalized, draw.penalties, strict=True)) == [(2, 12), (7, 0), (9, 11)]

    for moments in moments_by_line(run):
        for moment in moments:
            with pytest.raises(KeyboardInterrupt):
                run(interrupt_at(moment))


def test_a_signal_handler_may_close_the_engine_in_a_step_and_is_told_not_to_generate(monkeypatch):
    engine, closed = new_engine(), []
    device, run = executor_of(engine), executor_of(engine).run

    def handler(number, frame):
        with pytest.raises(steelyard.Refused, match="signal handler"):
            engine.generate([1])
        engine.close()
        closed.append(engine.core._close_executor.alive)

    monkeypatch.setattr(device, "run", lambda step: (signal.raise_signal(signal.SIGUSR1), run(step))[1])
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(steelyard.Refused, match="closed"):
            engine.generate([1])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert closed == [True] and not engine.core._close_executor.alive  # freed, but not under the running step


class Failing:
    """An engine whose next steps go wrong, on a clock that only its naps advance."""

    def __init__(self, monkeypatch, steps, spoil):
        self.engine, self.now, self.steps = new_engine(), 0.0, 0
        self.core = self.engine.core
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=lambda: self.now, sleep=self._sleep)
        monkeypatch.setattr(health, "time", clock)
        monkeypatch.setattr(core, "time", clock)
        run = executor_of(self.engine).run

        def failing(step):
            self.steps += 1
            return spoil(run(step)) if self.steps <= steps else run(step)

        monkeypatch.setattr(executor_of(self.engine), "run", failing)

    def _sleep(self, seconds):
        self.now += seconds

    def fail_and_settle(self, error=Exception):
        with pytest.raises(error):
            self.engine.generate([1])
        assert self.core.failure
        for _ in range(1000):
            if not self.core.busy:
                return
            self.core.step()
        raise AssertionError("busy for ever")


def raising(error):
    def spoil(results):
        raise error

    return spoil


SPOILS = {
    "an error": raising(OSError("the device fell off the bus")),
    "stale stamps": lambda results: [sampled._replace(step=0) for sampled in results],
    "no results": lambda results: None,
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("steps", [1, 4])
def test_after_failed_steps_it_becomes_whole_without_a_request(monkeypatch, spoil, steps):
    failing = Failing(monkeypatch, steps, SPOILS[spoil])
    failing.fail_and_settle()
    assert (failing.core.failure, failing.steps) == (None, steps + 1)
    assert failing.engine.generate([1], max_tokens=5).token_ids == reply_to([1], 5)


def test_a_lasting_failure_is_named_and_the_probes_end(monkeypatch):
    failing = Failing(monkeypatch, 8, SPOILS["an error"])
    failing.fail_and_settle(OSError)
    assert "every step fails (the device fell off the bus); restart" in str(failing.core.failure)
    assert failing.steps == 8 and 5 < failing.now < 10
    failing.engine.generate([1], max_tokens=1)  # a request is still tried
    assert failing.core.failure is None


def test_lost_ranks_are_not_probed(monkeypatch):
    failing = Failing(monkeypatch, 99, raising(RankLost("rank 1 died")))
    failing.fail_and_settle(RankLost)
    assert (str(failing.core.failure), failing.steps) == ("rank 1 died", 1)


def test_a_fault_in_the_scheduler_ends_the_requests_and_no_more(monkeypatch):
    engine = new_engine()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scheduler_of(engine).cache.pool, "publish", lambda page, digest: 1 / 0)
        engine.generate(PROMPTS, max_tokens=5)
    engine.core.step()
    assert not engine.core.failure and not engine.core.busy and not scheduler_of(engine).cache.pool.holders


FORKS = """
import os, sys, threading, steelyard

engine = steelyard.load(sys.argv[1], device="cpu", context=64, batch=2, threads=2)
expected = engine.generate([1], max_tokens=20).token_ids
stream = engine.stream([2])
next(stream)
backend, stepping, forked = engine.core.local_backend, threading.Event(), threading.Event()
backend.launch = lambda step, launch=backend.launch: (stepping.set(), forked.wait(), launch(step))[2]
del backend
replies = []
thread = threading.Thread(target=lambda: replies.append(engine.generate([1], max_tokens=20).token_ids))
thread.start()
stepping.wait()
for closes in (True, False):
    if not os.fork():
        for use in (lambda: engine.generate([1]), lambda: engine.logits([1]), lambda: next(stream)):
            try:
                use()
            except steelyard.Refused as error:
                print(error, flush=True)
        if closes:
            engine.close()
            del engine, stream
        sys.exit()
    assert os.wait()[1] == 0
forked.set()
thread.join()
assert replies == [expected] and next(stream).token_ids
"""


def test_a_forked_child_is_refused_and_its_exit_leaves_the_parent_whole(tiny_folder):
    done = subprocess.run([sys.executable, "-c", FORKS, tiny_folder], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("cannot be used in a process forked from it") == 6


def test_a_thread_that_waits_takes_over_from_one_that_is_interrupted(monkeypatch):
    engine, submitted = new_engine(), threading.Event()
    device, run = executor_of(engine), executor_of(engine).run
    with ThreadPoolExecutor(1) as pool:

        def interrupted(step):
            monkeypatch.setattr(device, "run", run)
            futures.append(pool.submit(engine.generate, BYSTANDER, max_tokens=8))
            while len(engine.core._turns._line) < 2:
                submitted.wait(0.001)
            monkeypatch.setattr(engine.core._turns, "wake", lambda: None)  # as if that were interrupted too
            raise KeyboardInterrupt

        futures = []
        monkeypatch.setattr(device, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.generate([1])
        assert futures[0].result(timeout=20).token_ids == reply_to(BYSTANDER, 8)
