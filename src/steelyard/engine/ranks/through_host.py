"""Collectives of ranks that share a GPU, or have a MIG instance. NCCL takes neither, so their rows go over gloo."""

import torch
from cuda.bindings import driver as cu

from steelyard.backends.collective import Collective, Kind
from steelyard.backends.cuda.driver import checked
from steelyard.engine.ranks.communicator import GlooCommunicator
from steelyard.spec.formats import BF16, F32

_TYPES = {F32: torch.float32, BF16: torch.bfloat16}


class ThroughHost:
    """Copies rows to the host, exchanges them there, and copies the result back."""

    capturable = False

    def __init__(self, gloo: GlooCommunicator) -> None:
        self._gloo = gloo

    def enqueue(self, collective: Collective, rows: int, stream: int) -> None:
        kind = collective.kind
        count = rows * collective.width
        own = self._on_host(count, _TYPES[collective.format])
        result = self._on_host(collective.ranks * count, own.dtype) if kind is Kind.ALL_GATHER else own
        if kind is not Kind.RECEIVE:
            checked(cu.cuMemcpyDtoHAsync(own.data_ptr(), collective.address, own.nbytes, stream))
        self._exchange_in_order(collective, own, result, stream)
        if kind is not Kind.SEND:  # from memory that is not pinned, the copy has read it when the call returns
            target = collective.gathered or collective.address
            checked(cu.cuMemcpyHtoDAsync(target, result.data_ptr(), result.nbytes, stream))

    def _on_host(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype)

    def _exchange_in_order(self, collective: Collective, own: torch.Tensor, result: torch.Tensor, stream: int) -> None:
        checked(cu.cuStreamSynchronize(stream))
        self._exchange(collective, own, result)

    def _exchange(self, collective: Collective, own: torch.Tensor, result: torch.Tensor) -> None:
        match collective.kind:
            case Kind.ALL_REDUCE:
                self._gloo.all_reduce(own, collective.ranks)
            case Kind.ALL_GATHER:
                self._gloo.all_gather(own, result, collective.ranks)
            case Kind.SEND:
                self._gloo.send(own)
            case Kind.RECEIVE:
                self._gloo.receive(result)

    def check(self) -> None:
        """Nothing breaks unseen: `enqueue` raises."""

    def close(self) -> None:
        """It holds nothing on the GPU."""
