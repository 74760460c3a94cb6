"""The thread that computes the experts which a device lacks, and the mailbox through which the device asks for them.

The device writes the rows, their routes, `op` and `rows`, and then a new stamp to `asked`. The worker writes the sums,
and then that stamp to `answered`. The device reads no sum before it has seen its own stamp there.
At any time it may also write a `forecast`, whose experts the threads prefetch while they wait.
"""

from typing import Annotated

from steelyard.backends.abi import I32, U64, Length, Pointer, Struct

WORKER_CLOSED = 1  # in `answered`: no answer will come. No stamp has this value.

MOST_FORESEEN = 15  # so that a forecast is one cache line

CONSTANTS = {"WORKER_CLOSED": WORKER_CLOSED, "MOST_FORESEEN": MOST_FORESEEN}


class Forecast(Struct):
    """The experts that the device expects to ask for next. It only guides prefetching, so it may be wrong or torn."""

    experts: Annotated[tuple[I32, ...], Length(MOST_FORESEEN)]  # -1 for none
    op: I32


class Mailbox(Struct):
    asked: U64
    op: I32  # among the worker's
    rows: I32
    padding: Annotated[tuple[U64, ...], Length(14)]  # what is written apart has a pair of cache lines of its own
    forecast: Forecast
    more_padding: Annotated[tuple[U64, ...], Length(8)]
    answered: U64


class MoeWorkerArgs(Struct):
    pool: Annotated[int, Pointer("struct Pool")]
    mailbox: Annotated[int, Pointer("Mailbox")]
    routes: Annotated[int, Pointer("const void")]  # as the device wrote them. It writes an op's `x` in place.
    ops: Annotated[int, Pointer("const FusedMoeArgs")]
    num_ops: I32
    most_rows: I32
