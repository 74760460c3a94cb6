"""What a GPU can do at best. `python -m steelyard.backends.cuda.probe UUID` prints it as JSON.

With "UUID link" as its argument, it measures the link from the host instead.
"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from steelyard.backends.cuda.bandwidth import READ_BYTES, launches
from steelyard.backends.cuda.common.workspace import WORKSPACE
from steelyard.backends.cuda.cublas import Cublas
from steelyard.backends.cuda.driver import Session
from steelyard.backends.cuda.launch import Gemm, Shape
from steelyard.spec.formats import BF16

_SIDE = 8192  # of the square matrices that are multiplied
_TRIES = 5
_COPIED_BYTES = 128 << 20


def measure(uuid: str) -> dict[str, float]:
    """Bytes a second read from memory, and operations a second of a large BF16 matmul through cuBLAS."""
    with ExitStack() as cleanup:
        session = Session(cleanup, uuid)
        base = session.allocate_zeroed(READ_BYTES + WORKSPACE.nbytes)
        fill, read = launches(base)
        session.load([fill.kernel, read.kernel])
        session.bind(fill)(Shape(0))

        matrix_bytes = BF16.nbytes(_SIDE**2)
        gemm = Gemm(
            x=base,
            weights=base + matrix_bytes,
            out=base + 2 * matrix_bytes,
            outputs=_SIDE,
            width=_SIDE,
            pitch=_SIDE,
            capacity=_SIDE,
            operand=BF16,
            scale=1.0,
            result=BF16,
            accumulate=False,
        )
        matmul = Cublas(cleanup, int(session.stream), base + READ_BYTES, WORKSPACE.nbytes).bind(gemm)
        matmul(Shape(_SIDE))  # loads its kernel, which a capture may not

        def best_seconds(call: Callable[[Shape], None]) -> float:
            return min(session.time(partial(call, Shape(_SIDE))) for _ in range(_TRIES))

        return {"bandwidth": READ_BYTES / best_seconds(session.bind(read)), "bf16": 2 * _SIDE**3 / best_seconds(matmul)}


def measure_link(uuid: str) -> dict[str, float]:
    """Bytes a second that are copied to the GPU from pinned memory."""
    with ExitStack() as cleanup:
        session = Session(cleanup, uuid)
        source = cleanup.enter_context(session.pinned(_COPIED_BYTES))
        copy = partial(session.upload, session.allocate_zeroed(_COPIED_BYTES), source.ctypes.data, _COPIED_BYTES)
        return {"bandwidth": _COPIED_BYTES / min(session.time(copy) for _ in range(_TRIES))}


if __name__ == "__main__":
    uuid, _, link = sys.argv[1].partition(" ")
    print(json.dumps(measure_link(uuid) if link else measure(uuid)))
