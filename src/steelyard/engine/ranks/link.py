"""A rank's exchanges, on `torch.distributed`. The groups are our own, so a user's default group is left alone."""

import socket
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from steelyard.planner.topology import Topology
from steelyard.spec.ops import Buffer
from steelyard.spec.rank_ops import AllGather, AllReduce, Exchange, Receive, Send

LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(days=1)  # a step may be slow; it is the front that notices a death


class LinkBroken(Exception):
    """Most likely because another rank is gone."""


def host_store() -> tuple[Any, int]:
    """Where the ranks of one machine meet, with its port. No other machine can reach it."""
    listening = socket.create_server((LOOPBACK, 0))
    port = listening.getsockname()[1]
    options = {"timeout": _PATIENCE, "wait_for_workers": False, "master_listen_fd": listening.detach()}
    return dist.TCPStore(LOOPBACK, port, is_master=True, **options), port


def local_store(port: int) -> Any:
    return dist.TCPStore(LOOPBACK, port, timeout=_PATIENCE)


def launcher_store(prefix: str) -> Any:
    store, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    return dist.PrefixStore(prefix, store)


class TorchLink:
    """Without `nccl`, rows on a GPU go through the host."""

    def __init__(self, store: Any, name: str, topology: Topology, rank: int, nccl: bool, one_machine: bool) -> None:
        self._topology, self._rank, self._nccl = topology, rank, nccl

        def group(size: int) -> Any:
            """Of the run of `size` neighbours that this rank is in."""
            meeting = dist.PrefixStore(f"{name}/{size}/{rank // size}", store), rank % size, size
            if nccl:
                options = dist.ProcessGroupNCCL.Options()
            elif one_machine:
                options = dist.ProcessGroupGloo._Options()
                options._devices = [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
            else:
                return dist.ProcessGroupGloo(*meeting, _PATIENCE)
            options._timeout = _PATIENCE
            return (dist.ProcessGroupNCCL if nccl else dist.ProcessGroupGloo)(*meeting, options)

        sizes = {topology.tp, topology.stage_ranks} - {1} | {topology.ranks}
        self._groups = {size: group(size) for size in sorted(sizes)}
        self._everyone = self._groups[topology.ranks]

    def exchange(self, op: Exchange, live: Callable[[Buffer], Any], stream: int | None = None) -> None:
        def rows(buffer: Buffer) -> torch.Tensor:
            return torch.as_tensor(live(buffer), device="cpu" if stream is None else "cuda")

        def add_up(x: torch.Tensor, ranks: int) -> None:
            self._carry(x, lambda own: self._groups[ranks].allreduce([own]))

        stage = self._topology.stage_ranks
        with nullcontext() if stream is None else torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            match op:
                case AllReduce():
                    add_up(rows(op.x), op.ranks)
                case AllGather():  # as a sum, in place, since a gather would need a buffer besides the result
                    whole, first = rows(op.out).zero_(), self._rank % op.x.axis.ranks * op.x.width
                    own = whole[:, first : first + op.x.width]
                    own.copy_(rows(op.x)[:, : own.shape[1]])
                    add_up(whole, op.x.axis.ranks)
                case Send():
                    for buffer in op.x:
                        self._carry(rows(buffer), lambda own: self._everyone.send([own], self._rank + stage, 0))
                case Receive():
                    for buffer in op.outs:
                        self._carry(rows(buffer), lambda own: self._everyone.recv([own], self._rank - stage, 0))

    def from_last_rank(self, words: np.ndarray) -> np.ndarray:
        """The last rank's array, of the same shape as this one."""
        shared = torch.tensor(words, device="cuda" if self._nccl else "cpu")
        self._carry(shared, lambda own: self._everyone.broadcast(own, self._topology.ranks - 1))
        return shared.cpu().numpy()

    def _carry(self, x: torch.Tensor, start: Callable[[torch.Tensor], Any]) -> None:
        carried = x if self._nccl else x.cpu()
        try:
            start(carried).wait()
        except RuntimeError as error:
            raise LinkBroken(str(error).partition("\n")[0]) from error
        if carried is not x:
            x.copy_(carried)
