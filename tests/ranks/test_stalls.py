"""A stalled rank is named and the others end. A slow one, a paused job and an interrupt lose nothing."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from steelyard.engine.ranks import heartbeat, launch, worker_group
from steelyard.errors import BadUsage, RankLost
from support import light_rank

STOPPED = "rank 1 stalled: its process has been stopped"
LARGE = "x" * (1 << 20)  # more than a socket holds

DRIVER = """
import sys
from support import light_rank

workers = light_rank.impatient_workers()
try:
    print("ready", flush=True)
    for line in sys.stdin:
        print(workers.collective_rpc("echo", text=line)[1][0], flush=True)
finally:
    workers.close()
"""


@pytest.fixture
def workers(monkeypatch):
    workers = light_rank.impatient_workers(monkeypatch.setattr)
    yield workers
    workers.close()
    assert not light_ranks()


@pytest.fixture
def driver():
    """A program that holds workers, and makes a call for each line that it reads; with its ranks."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = launch.rank_environment(dict(os.environ))
    with subprocess.Popen([sys.executable, "-c", DRIVER], env=environment, text=True, bufsize=1, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process, light_ranks(process.pid)
        finally:
            process.kill()


def light_ranks(driver=None):
    ranks = [child for child in psutil.Process(driver).children() if light_rank.__file__ in child.cmdline()]
    return sorted(ranks, key=lambda rank: rank.environ()["RANK"])


def test_a_stall_is_noticed_while_nothing_is_asked(workers):
    light_ranks()[1].suspend()
    assert STOPPED in str(workers.lost.result(timeout=30))
    assert not light_ranks()
    with pytest.raises(RankLost, match=STOPPED):
        workers.collective_rpc("echo", text="")


def test_a_stall_is_noticed_in_the_middle_of_a_message(workers):
    light_ranks()[0].suspend()
    with pytest.raises(RankLost, match="rank 0 stalled"):
        workers.collective_rpc("echo", text=LARGE)


def test_a_stall_is_noticed_before_a_rank_has_said_anything(monkeypatch):
    def start_and_stop(environment):
        process, channel = launch.start_rank(environment)
        if environment["RANK"] == "1":
            process.send_signal(signal.SIGSTOP)
        return process, channel

    monkeypatch.setattr(worker_group, "start_rank", start_and_stop)
    with pytest.raises(RankLost, match=STOPPED):
        light_rank.impatient_workers(monkeypatch.setattr)
    assert not light_ranks()


def test_closing_does_not_wait_for_a_stalled_rank(workers):
    light_ranks()[1].suspend()
    workers.close()
    assert not light_ranks() and not workers.lost.done()


@pytest.mark.slow
def test_a_slow_rank_is_waited_for_and_a_deadlocked_one_is_not(workers):
    assert workers.collective_rpc("be_slow", seconds=heartbeat.SILENT_S + 2 * heartbeat.BEAT_S) == [None, None]
    with pytest.raises(RankLost, match="rank 1 stalled: it has shown no sign of life"):
        workers.collective_rpc("deadlock")


def test_a_broken_link_between_living_ranks_ends_them(workers):
    with pytest.raises(RankLost, match=r"rank 1 failed: .*NCCL: remote error; the other ranks were stopped"):
        workers.collective_rpc("break_link")


def test_a_rank_on_another_machine_is_judged_by_its_heartbeat():
    def seconds_until_stalled(own):
        return heartbeat.BEAT_S * next(checks for checks in range(1, 10_000) if own.check())

    assert seconds_until_stalled(heartbeat.HeartbeatMonitor()) == heartbeat.ARRIVAL_S
    arrived = heartbeat.HeartbeatMonitor()
    arrived.arrived = True
    for _ in range(1000):
        arrived.heard = True
        assert arrived.check() is None
    assert seconds_until_stalled(arrived) == heartbeat.SILENT_S


@pytest.mark.slow
def test_a_job_that_was_paused_as_a_whole_goes_on(driver):
    """As in a laptop's sleep. The driver wakes first."""
    process, ranks = driver
    job = [psutil.Process(process.pid), *ranks]
    for each in job:
        each.suspend()
    time.sleep(2.5 * light_rank.PATIENCE_S)
    for each in job:
        each.resume()
        time.sleep(0.05)
    assert process.communicate("a\nb\n", timeout=30) == ("1\n2\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_a_driver_whose_rank_is_stopped_and_leaves_nothing(driver, number):
    process, ranks = driver
    ranks[1].suspend()
    process.stdin.write(LARGE + "\n")
    process.send_signal(number)
    assert process.wait(30) == -number
    deadline = time.monotonic() + 10
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            while rank.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{rank} outlived its driver"
                time.sleep(0.01)


def test_an_interrupted_call_reaches_every_rank_or_none(workers):
    rng, interrupts = random.Random(0), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for turn in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.01))
                workers.collective_rpc("echo", text=LARGE)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            first, second = workers.collective_rpc("echo", text=str(turn))
            assert first == second and first[2] == str(turn)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interrupts


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_can_neither_use_nor_end_the_ranks(workers):
    child = os.fork()
    if not child:
        try:
            assert all(channel.connection.closed for channel in workers._channels.values())
            workers.close()
            workers.collective_rpc("echo", text="")
        except BadUsage:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert workers.collective_rpc("echo", text="a") == [[1, 1, "a"]] * 2
