"""The main loop of a worker's process. It answers the driver's calls, and exits as soon as the driver is gone.

`communicator` is imported late. It brings in torch, which takes seconds, and the process must be able to end meanwhile.
"""

import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Client, Connection
from typing import Any, NoReturn

from steelyard.engine.ranks.heartbeat import BEAT_S
from steelyard.engine.ranks.launch import DRIVER_VARIABLE, LOOPBACK, die_with_the_driver
from steelyard.engine.ranks.rpc import Channel, CommunicationError, with_decoded_arguments
from steelyard.engine.ranks.worker import Worker
from steelyard.errors import Refused
from steelyard.planner.distributed_env import DistributedEnv

_ROOT_CAUSE_WAIT_S = 3  # after a failed collective, so that the driver hears first from the rank that broke it
_Calls = queue.SimpleQueue[dict[str, Any]]


def run_worker(worker_class: type[Worker], descriptor: int | None) -> NoReturn:
    """Serve the driver for ever. `descriptor` is the channel to a driver that started this process itself."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the libraries chatter there
    env = DistributedEnv.among(int(os.environ["WORLD_SIZE"]))
    if descriptor is None:
        channel, store = _connect_to_driver(env)
    else:
        die_with_the_driver()
        channel = Channel(Connection(descriptor))
        store = None
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a terminal may stop a background process that writes to it
    if env.launched:  # torchrun signals every process, while the driver may still be finishing its replies
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    calls = _Calls()
    threading.Thread(target=_receive_calls, args=(channel, env, calls), daemon=True).start()
    threading.Thread(target=_send_heartbeats, args=(channel,), daemon=True).start()
    with _reporting_failure(channel):
        _answer_calls(worker_class, env, store, channel, calls)
    while True:
        signal.pause()


@contextmanager
def _reporting_failure(channel: Channel) -> Iterator[None]:
    """Tell the driver of an error, for it to end every rank."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CommunicationError):
            time.sleep(_ROOT_CAUSE_WAIT_S)
        channel.send(failure=str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}")


def _connect_to_driver(env: DistributedEnv) -> tuple[Channel, Any]:
    """Connect a rank that `torchrun` started. Returns its channel, and the store that held the driver's address."""
    from steelyard.engine.ranks import communicator

    try:
        store = communicator.launcher_store(env)
        port, key = store.get("driver").decode().split()
        address = LOOPBACK if env.one_machine else os.environ["MASTER_ADDR"]
        channel = Channel(Client((address, int(port)), authkey=key.encode()))
    except (RuntimeError, OSError, EOFError):
        _exit(env, "the driver ended, or cannot be reached; its own message says which", from_driver=False)
    channel.send(rank=env.rank, pid=os.getpid())
    return channel, store


def _answer_calls(
    worker_class: type[Worker], env: DistributedEnv, store: Any, channel: Channel, calls: _Calls
) -> NoReturn:
    if env.rank == 0 and env.launched:
        from steelyard.engine.ranks import communicator

        store = communicator.launcher_store(env)
        store.set("driver", os.environ[DRIVER_VARIABLE])

    call_id = 0  # of the call in hand; the result of call 0 says that this worker is ready
    worker = worker_class(env, store, lambda progress: channel.send(call_id=call_id, progress=progress))
    method_named = cache(lambda name: with_decoded_arguments(getattr(worker, name)))
    threading.Thread(target=_watch_links, args=(worker, channel), daemon=True).start()
    channel.send(call_id=call_id, result=None)
    while True:
        call = calls.get()
        call_id = call["call_id"]
        result = method_named(call["method"])(**call["arguments"])
        if isinstance(result, Future):
            result.add_done_callback(partial(_send_result, channel, call_id))
        else:
            channel.send(call_id=call_id, result=result)


def _send_result(channel: Channel, call_id: int, result: Future[Any]) -> None:
    with _reporting_failure(channel):
        channel.send(call_id=call_id, result=result.result())


def _watch_links(worker: Worker, channel: Channel) -> None:
    with _reporting_failure(channel):
        while True:
            time.sleep(BEAT_S)
            worker.check_links()


def _receive_calls(channel: Channel, env: DistributedEnv, calls: _Calls) -> None:
    with suppress(EOFError, OSError):
        while "shutdown" not in (message := channel.receive()):
            calls.put(message)
        _exit(env, message["shutdown"], from_driver=True)
    _exit(env, "the driver is gone" if env.launched and env.rank else "", from_driver=False)


def _send_heartbeats(channel: Channel) -> None:
    while True:
        channel.send()
        time.sleep(BEAT_S)


def _exit(env: DistributedEnv, cause: str, from_driver: bool) -> NoReturn:
    """Exit at once, whatever the main thread is waiting for. The driver prints a cause for its own machine."""
    already_printed = from_driver and env.rank < env.local_ranks
    if cause and not already_printed:
        print(f"steelyard: rank {env.rank} is ending: {cause}", file=sys.stderr, flush=True)
    os._exit(1 if cause else 0)
