"""A stand-in for NCCL between ranks that share a GPU: gloo's collectives, as copies and host nodes of a CUDA graph."""

import ctypes
import os
import time
import traceback
from itertools import cycle

import torch
from cuda.bindings import driver as cu

from steelyard.backends.cuda.driver import checked, primary_context
from steelyard.engine.ranks.through_host import ThroughHost

_HALF_BYTES = 32 << 20
_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class CapturedGloo(ThroughHost):
    """A graph fixes each collective's rows, as with NCCL, and gloo fails if two ranks have chosen different ones."""

    capturable = True

    def __init__(self, gloo, gpu):
        super().__init__(gloo)
        self._context = primary_context(gpu)
        checked(cu.cuCtxSetCurrent(self._context.__enter__()[1]))
        self._pinned = checked(cu.cuMemAllocHost(2 * _HALF_BYTES))
        memory = (ctypes.c_uint8 * (2 * _HALF_BYTES)).from_address(self._pinned)
        self._halves = cycle(torch.frombuffer(memory, dtype=torch.uint8).chunk(2))  # the stream orders their uses
        self._functions = []
        self._launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc  # the binding's frees its argument after one call

    def _on_host(self, count, dtype):
        assert count * dtype.itemsize <= _HALF_BYTES
        return next(self._halves).view(dtype)[:count]

    def _exchange_in_order(self, collective, own, result, stream):
        def exchange(_):
            try:
                self._exchange(collective, own, result)
            except BaseException:
                traceback.print_exc()
                time.sleep(10)  # NCCL would wait for a lost peer until the driver ends this rank
                os._exit(1)

        self._functions.append(_HostFunction(exchange))
        assert self._launch(ctypes.c_void_p(stream), self._functions[-1], None) == 0

    def close(self):
        cu.cuMemFreeHost(self._pinned)
        self._context.__exit__(None, None, None)
