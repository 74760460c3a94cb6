"""How ranks meet, and their collectives on the host. Both are `torch.distributed`'s.

Only a worker process imports this, so the default process group is never a user's.
"""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from steelyard.engine.ranks.launch import LOOPBACK
from steelyard.engine.ranks.rpc import CommunicationError
from steelyard.planner.distributed_env import DistributedEnv
from steelyard.planner.topology import Topology
from steelyard.spec.ops import AllGather, AllReduce, Buffer, Exchange, Receive, Send

_TIMEOUT = timedelta(days=1)  # a step may be slow; it is the driver that notices a death or a stall


def start_store(port: int = 0) -> tuple[Any, int]:
    """Start the rendezvous store of one machine's ranks, and return it with its port. It listens on loopback only."""
    listening = socket.create_server((LOOPBACK, port))
    port = listening.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listening.detach()
    )
    return store, port


def connect_to_store(port: int) -> Any:
    return dist.TCPStore(LOOPBACK, port, timeout=_TIMEOUT)


def launcher_store(env: DistributedEnv) -> Any:
    """The rendezvous store of ranks that a launcher started: the launcher's if it shares one, or else rank 0's."""
    if env.one_machine and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        port = int(os.environ["MASTER_PORT"])  # where torch would listen on every interface
        store = connect_to_store(port) if env.rank else start_store(port)[0]
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    return dist.PrefixStore(f"steelyard/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def within(store: Any, name: str) -> Any:
    """A part of a store, whose keys are apart from those of earlier rendezvous."""
    return dist.PrefixStore(name, store)


def _listen_on_loopback_only() -> None:
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == LOOPBACK for address in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return
    raise CommunicationError(f"no network interface has the address {LOOPBACK}")


@contextmanager
def _starting_threads_that_never_preempt() -> Iterator[None]:
    """Give the threads that start meanwhile Linux's batch policy, under which one that wakes pre-empts no other.

    Gloo's socket thread spins while another thread holds a connection's lock. If it took that very thread's core, it
    would spin for a whole time slice, which is milliseconds for one exchange.
    """
    with ExitStack() as restore:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CommunicationError(str(error).partition("\n")[0]) from error


class GlooCommunicator:
    """Exchanges rows that are in the host's memory."""

    def __init__(self, store: Any, topology: Topology, rank: int, one_machine: bool) -> None:
        self._stage_ranks = topology.stage_ranks
        self._rank = rank
        if one_machine:
            _listen_on_loopback_only()
        with _starting_threads_that_never_preempt():
            dist.init_process_group("gloo", store=store, rank=rank, world_size=topology.ranks, timeout=_TIMEOUT)
            # By size: the group of that many consecutive ranks that this rank is in.
            self._groups = {topology.ranks: dist.group.WORLD}
            # The ranks that co-own one Mamba group sum among themselves, and their count is any divisor of TP.
            divisors = {size for size in range(1, topology.tp + 1) if topology.tp % size == 0}
            for size in sorted({*divisors, topology.stage_ranks} - {1, topology.ranks}):
                self._groups[size], _ = dist.new_subgroups(size, timeout=_TIMEOUT)

    def close(self) -> None:
        self._groups.clear()
        dist.destroy_process_group()

    def exchange(self, op: Exchange, live: Callable[[Buffer], Any]) -> None:
        def rows(buffer: Buffer) -> torch.Tensor:
            return torch.as_tensor(live(buffer))

        match op:
            case AllReduce():
                self.all_reduce(rows(op.x), op.ranks)
            case AllGather():
                self._gather_columns(rows(op.x), rows(op.out), op.x.axis.ranks)
            case Send():
                for buffer in op.x:
                    self.send(rows(buffer))
            case Receive():
                for buffer in op.outs:
                    self.receive(rows(buffer))

    def _gather_columns(self, shard: torch.Tensor, out: torch.Tensor, group_size: int) -> None:
        """Gather as an all_reduce in place, since a true gather would need a buffer besides the result."""
        width = shard.shape[1]
        first = self._rank % group_size * width
        out.zero_()
        columns = out[:, first : first + width]  # fewer than `width` where the last shard is padded
        columns.copy_(shard[:, : columns.shape[1]])
        self.all_reduce(out, group_size)

    @_reporting_errors()
    def all_reduce(self, x: torch.Tensor, group_size: int) -> None:
        dist.all_reduce(x, group=self._groups[group_size])

    @_reporting_errors()
    def all_gather(self, x: torch.Tensor, out: torch.Tensor, group_size: int) -> None:
        dist.all_gather(list(out.chunk(group_size)), x, group=self._groups[group_size])

    @_reporting_errors()
    def send(self, x: torch.Tensor) -> None:
        dist.send(x, self._rank + self._stage_ranks)

    @_reporting_errors()
    def receive(self, x: torch.Tensor) -> None:
        dist.recv(x, self._rank - self._stage_ranks)
