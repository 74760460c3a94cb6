"""The worker processes, as the driver sees them.

Ctrl-C can interrupt the caller's thread between any two statements, so that thread does nothing that could be left
half done: it puts one item on a `SimpleQueue`, and waits on another. Threads of our own do the rest. A supervisor
starts the ranks, watches their heartbeats and ends them; a sender writes each call to its ranks; and a receiver for
each rank reads what it says.
"""

import atexit
import itertools
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Listener
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from steelyard.engine.ranks.heartbeat import BEAT_S, HeartbeatMonitor
from steelyard.engine.ranks.launch import DRIVER_VARIABLE, LOOPBACK, start_rank
from steelyard.engine.ranks.rpc import Channel, encode
from steelyard.errors import BadUsage, RankLost
from steelyard.planner.distributed_env import DistributedEnv

_SHUTDOWN_S = 1.0
_EXIT_S = 30.0  # for a killed process, which may first have to free a GPU
_POLL_S = 0.005


@dataclass(eq=False)
class Call:
    """One call of a method on some ranks. Each rank begins its calls in order, and ends its steps in order."""

    id: int
    ranks: Sequence[int]
    message: bytes = b""
    when_over: Callable[[], object] = lambda: None  # called from another thread
    results: dict[int, Any] = field(default_factory=dict)  # by rank
    news: SimpleQueue[Any] = field(default_factory=SimpleQueue)  # a rank's progress, or None once the call is over

    @property
    def answered(self) -> bool:
        return len(self.results) == len(self.ranks)

    def end(self) -> None:
        self.news.put(None)
        self.when_over()


class WorkerGroup:
    """One worker process for each rank. The first to die, fail or stall ends them all, and `lost` gets the cause."""

    def __init__(self, env: DistributedEnv) -> None:
        self.env = env
        self.lost: Future[RankLost] = Future()
        self._driver_pid = os.getpid()
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._channels: dict[int, Channel] = {}
        self._monitors = [HeartbeatMonitor() for _ in range(env.ranks)]
        self._call_ids = itertools.count(1)
        ready = Call(0, range(env.ranks))  # a rank answers this one unasked
        self._calls = {ready.id: ready}  # that have been sent and not answered
        self._outbox: SimpleQueue[Call | None] = SimpleQueue()
        self._causes: SimpleQueue[str] = SimpleQueue()  # for ending the ranks; the first counts, and "" is no fault
        self._end: str | None = None  # set once no process of ours is left
        self._supervisor = threading.Thread(target=self._supervise, name="steelyard ranks", daemon=True)
        try:
            self._supervisor.start()
            self.gather(ready)
        except BaseException:
            self.close()
            raise

    def collective_rpc(
        self, method: str, on_progress: Callable[[Any], None] = lambda progress: None, /, **arguments: Any
    ) -> list[Any]:
        """Call a method of every `Worker`, and wait for their results."""
        return self.gather(self.start_call(range(self.env.ranks), method, arguments), on_progress)

    def start_call(
        self,
        ranks: Sequence[int],
        method: str,
        arguments: dict[str, Any],
        when_over: Callable[[], object] = lambda: None,
    ) -> Call:
        """Call a method of some `Worker`s. An interrupted call reaches all of them or none, and they finish it."""
        if os.getpid() != self._driver_pid:
            raise BadUsage("the ranks belong to the process that this one was forked from; load the model again here")
        call_id = next(self._call_ids)
        call = Call(call_id, ranks, encode(call_id=call_id, method=method, arguments=arguments), when_over)
        self._outbox.put(call)
        return call

    def is_over(self, call: Call) -> bool:
        """Whether `gather` would return or raise at once."""
        return call.answered or self._end is not None

    def gather(self, call: Call, on_progress: Callable[[Any], None] = lambda progress: None) -> list[Any]:
        """Wait for a call's results, and return them as JSON's types, in the order of their ranks."""
        while self._end is None:
            try:
                progress = call.news.get(timeout=BEAT_S)  # a signal that another thread took does not wake this one
            except Empty:
                continue
            if progress is not None:
                on_progress(progress)
            elif call.answered:
                return [call.results[rank] for rank in call.ranks]
        raise RankLost(self._end or "the ranks have ended")

    def release(self) -> None:
        """Free what was loaded. Ranks that `torchrun` started cannot be started again, so they stay for the next."""
        if self.env.launched and os.getpid() == self._driver_pid:
            with suppress(RankLost):
                self.collective_rpc("unload")
        else:
            self.close()

    def close(self) -> None:
        """End the ranks. No process of ours is left when this returns."""
        if os.getpid() != self._driver_pid:
            return
        self._causes.put("")
        if self._supervisor.ident not in (None, threading.get_ident()):  # the collector may close from any thread
            while self._end is None:  # an interrupted `Thread.join` takes the thread for finished
                time.sleep(_POLL_S)

    def _supervise(self) -> None:
        """Start, watch and end the ranks. It must outlive them: Linux kills a rank when its starting thread ends."""
        try:
            self._start_ranks()
            cause = self._await_cause()
        except Exception as error:
            cause = f"the ranks could not be started: {error}"
        try:
            self._end_ranks(cause)
        finally:
            self._end = cause and f"{cause}; the other ranks were stopped"
            for call in self._calls.copy().values():
                call.end()
            self._outbox.put(None)
        if cause:
            self.lost.set_result(RankLost(self._end))

    def _start_ranks(self) -> None:
        extra = {DRIVER_VARIABLE: self._listen()} if self.env.launched else {}
        for rank in range(1 if self.env.launched else self.env.ranks):
            child, channel = start_rank(self.env.environment_of(rank) | extra)
            self._children[rank] = child
            self._adopt(rank, channel, psutil.Process(child.pid))
        _in_background("sender", self._send)

    def _await_cause(self) -> str:
        while True:
            with suppress(Empty):
                return self._causes.get(timeout=BEAT_S)
            for rank, monitor in enumerate(self._monitors):
                if stall := monitor.check():
                    if monitor.process and rank not in self._children:  # it would never read the message to shut down
                        with suppress(psutil.Error):
                            monitor.process.kill()
                    return f"rank {rank} {stall}"

    def _end_ranks(self, cause: str) -> None:
        senders = []  # a thread for each, since a send to a stalled rank may never return
        for rank, channel in list(self._channels.items()):
            if rank not in self._children:
                senders.append(_in_background("shutdown", channel.send_if_open, encode(shutdown=cause)))
        deadline = time.monotonic() + _SHUTDOWN_S
        for sender in senders:
            sender.join(max(0, deadline - time.monotonic()))
        for child in self._children.values():
            child.kill()
        for channel in list(self._channels.values()):
            channel.hang_up()
        for child in self._children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_S)

    def _listen(self) -> str:
        """Accept the ranks that `torchrun` started. Returns the port, and the key that they must prove they have."""
        key = secrets.token_hex()
        address = LOOPBACK if self.env.one_machine else ""
        listener = Listener((address, 0), backlog=self.env.ranks, authkey=key.encode())

        def accept() -> None:
            with listener:
                awaited = self.env.ranks - 1
                while awaited:
                    with suppress(AuthenticationError, EOFError, OSError):
                        channel = Channel(listener.accept())
                        hello = channel.receive()
                        process = _sibling(hello["pid"]) if hello["rank"] < self.env.local_ranks else None
                        self._adopt(hello["rank"], channel, process)
                        awaited -= 1

        announcement = f"{listener.address[1]} {key}"
        _in_background("listener", accept)
        return announcement

    def _adopt(self, rank: int, channel: Channel, process: psutil.Process | None) -> None:
        monitor = self._monitors[rank]
        monitor.process = process
        monitor.heard = True
        monitor.arrived = True
        self._channels[rank] = channel
        _in_background(f"rank {rank}", self._receive, rank, channel)

    def _send(self) -> None:
        while call := self._outbox.get():
            self._calls[call.id] = call
            for rank in call.ranks:
                self._channels[rank].send_if_open(call.message)

    def _receive(self, rank: int, channel: Channel) -> None:
        try:
            while "failure" not in (message := channel.receive()):
                self._monitors[rank].heard = True
                if call := self._calls.get(message.get("call_id", -1)):
                    self._note_reply(call, rank, message)
            self._causes.put(f"rank {rank} failed: {message['failure']}")
        except (EOFError, OSError):
            self._causes.put(f"rank {rank} {self._cause_of_death(rank)}")

    def _note_reply(self, call: Call, rank: int, message: dict[str, Any]) -> None:
        if "progress" in message:
            call.news.put(message["progress"])
            return
        call.results[rank] = message["result"]
        if call.answered and self._calls.pop(call.id, None) is not None:  # two receivers may find it answered
            call.end()

    def _cause_of_death(self, rank: int) -> str:
        if rank not in self._children:
            return "died, or its machine cannot be reached"
        status = self._children[rank].wait()
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def _in_background(name: str, work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"steelyard {name}", daemon=True)
    thread.start()
    return thread


def _sibling(pid: int) -> psutil.Process | None:
    """The process with this id, if the launcher that started this one started it too."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.ppid() == os.getppid() and pid != os.getpid():
            return process
    return None


@cache
def _launched_group(env: DistributedEnv) -> WorkerGroup:
    workers = WorkerGroup(env)
    atexit.register(workers.close)
    return workers


def get_worker_group(ranks: int) -> WorkerGroup:
    """Start workers, or under `torchrun` return the only ones that there will be."""
    env = DistributedEnv.among(ranks)
    return _launched_group(env) if env.launched else WorkerGroup(env)
