"""Collectives between GPUs, through NVIDIA's binding of NCCL. They run on the back end's stream, and in its graphs."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cuda.bindings import driver as cu
from nccl.bindings import nccl

from steelyard.backends.collective import Collective, Kind
from steelyard.backends.cuda.driver import checked, primary_context
from steelyard.engine.ranks.rpc import CommunicationError
from steelyard.planner.allowances import NCCL_CHANNELS
from steelyard.planner.topology import Topology
from steelyard.spec.formats import BF16, F32

_TYPES = {F32: nccl.DataType.Float32, BF16: nccl.DataType.Bfloat16}

# NCCL takes its addresses from the environment alone, and by default listens on a network's interface. Cards of one
# machine exchange over NVLink, PCIe or shared memory, so these settings cost them nothing.
_ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",  # it skips IPv6's loopback
    "NCCL_NET": "Socket",  # not InfiniBand
    "NCCL_NET_PLUGIN": "none",  # a cloud's plugin opens sockets of its own
    "NCCL_RAS_ENABLE": "0",  # its diagnostics would listen wherever NCCL_RAS_ADDR says
    "NCCL_OOB_NET_ENABLE": "0",
}


def _configure(one_machine: bool) -> None:
    os.environ["NCCL_RUNTIME_CONNECT"] = "0"  # or it would allocate at the first step of each size
    os.environ.setdefault("NCCL_MAX_CTAS", str(NCCL_CHANNELS))
    if one_machine:
        os.environ.update(_ON_LOOPBACK)
        os.environ.pop("NCCL_COMM_ID", None)  # an address there outranks NCCL_SOCKET_IFNAME


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except nccl.NCCLError as error:
        raise CommunicationError(f"NCCL: {error}".partition("\n")[0]) from error


class NcclCommunicator:
    """One rank's NCCL communicators: one along its pipeline, and one for each size of group that sums or gathers."""

    capturable = True

    def __init__(
        self, store: Any, topology: Topology, rank: int, group_sizes: Iterable[int], gpu: str, one_machine: bool
    ) -> None:
        """Returns once this rank's peers have called it too. `store` is where they meet, and has no earlier keys."""
        _configure(one_machine)
        self._store = store
        self._rank = rank
        self._stage = rank // topology.stage_ranks
        self._cleanup = ExitStack()
        self._lock = threading.Lock()  # keeps `check` from a communicator that is being destroyed
        self._all: list[Any] = []
        _, context = self._cleanup.enter_context(primary_context(gpu))
        checked(cu.cuCtxSetCurrent(context))  # NCCL takes the current GPU

        # Every rank joins its groups in the same order, so none waits for a peer that waits in another.
        if topology.pp > 1:
            self._pipeline = self._join(range(rank % topology.stage_ranks, topology.ranks, topology.stage_ranks))
        self._groups = {}
        for size in sorted(group_sizes):
            first = rank - rank % size
            self._groups[size] = self._join(range(first, first + size))

    def _join(self, members: range) -> Any:
        """The communicator of some ranks. The first of them makes the id by which the others find it."""
        key = f"nccl {list(members)}"
        with _reporting_errors():
            if self._rank == members[0]:
                self._store.set(key, bytes(nccl.get_unique_id()))
            communicator = nccl.comm_init_rank(len(members), bytearray(self._store.get(key)), members.index(self._rank))
        self._all.append(communicator)
        return communicator

    def enqueue(self, collective: Collective, rows: int, stream: int) -> None:
        address = collective.address
        count = rows * collective.width
        number_type = _TYPES[collective.format]
        with _reporting_errors():
            match collective.kind:
                case Kind.ALL_REDUCE:
                    group = self._groups[collective.ranks]
                    nccl.all_reduce(address, address, count, number_type, nccl.RedOp.Sum, group, stream)
                case Kind.ALL_GATHER:
                    group = self._groups[collective.ranks]
                    nccl.all_gather(address, collective.gathered, count, number_type, group, stream)
                case Kind.SEND:
                    nccl.send(address, count, number_type, self._stage + 1, self._pipeline, stream)
                case Kind.RECEIVE:
                    nccl.recv(address, count, number_type, self._stage - 1, self._pipeline, stream)

    def check(self) -> None:
        with self._lock, _reporting_errors():
            for communicator in self._all:
                if status := nccl.comm_get_async_error(communicator):
                    raise CommunicationError(f"NCCL: {nccl.get_error_string(status)}")

    def close(self) -> None:
        with self._lock:
            communicators = self._all
            self._all = []
        for communicator in communicators:
            nccl.comm_destroy(communicator)
        self._cleanup.close()
