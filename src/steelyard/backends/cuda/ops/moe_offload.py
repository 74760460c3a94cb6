"""Experts that are in host memory: the launches around the usual kernels, which see a view of the cache.

In a small step the device asks the CPU for the misses, multiplies the hits, and adds the answer. Python has no part
in that, so the step is one graph. The device also takes some misses itself, as moe_guests.py says.
A large step multiplies the hits, and then each batch that is streamed.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from steelyard.backends.abi import I32, U64, Float, Pointer, Struct
from steelyard.backends.cpu.ops import fused_moe_worker
from steelyard.backends.cpu.ops.fused_moe_worker import Forecast, Mailbox  # noqa: F401 (kernels get these structs)
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstIntPtr, FloatPtr, Operand
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import (
    AdmitGuests,
    Call,
    EachBatch,
    FetchGuests,
    Launch,
    Params,
    block_per_row,
    ceil_div,
)
from steelyard.backends.cuda.ops import moe_guests
from steelyard.backends.cuda.ops.moe_pairs import IntPtr, Routing, routing_of
from steelyard.backends.kernel import Scratch
from steelyard.backends.offload import expert_views, experts
from steelyard.backends.step_table import WORD
from steelyard.spec import ops
from steelyard.spec.program import Program

CONSTANTS = fused_moe_worker.CONSTANTS

STATE = "experts' state"  # a `Handoff`, each expert's place, and then each one's count of pairs

_THREADS = 256

ChoicePtr = Annotated[int, Pointer("Choice")]


class Handoff(Struct):
    """The device's side of the mailbox."""

    stamp: U64  # of the last request. Each step begins with one that no earlier step reached.
    awaited: U64  # that of the current op's, or 0 if it has no misses
    arrived: I32  # counts the rows that have been written, and above them those that have a miss
    link_share: Float  # of the misses, which become guests


class Placing(Struct):
    """Which of a layer's places are in a view."""

    places: ConstIntPtr
    counts: IntPtr  # null where the pairs have been counted
    first: I32
    count: I32
    slot_routes: ChoicePtr


class Request(Struct):
    mailbox: Annotated[int, Pointer("Mailbox")]
    rows: FloatPtr
    routes: ChoicePtr
    op: I32


class Guests(Struct):
    experts: ConstIntPtr
    routes: ChoicePtr
    most: I32


class MoeFindSlotsParams(Params):
    function = "moe_find_slots"
    routing: Routing
    placing: Placing


class MoeAskHostParams(Params):
    function = "moe_ask_host"
    routing: Routing
    placing: Placing
    x: Operand
    width: I32
    handoff: Annotated[int, Pointer("Handoff")]
    request: Request
    guests: Guests


class MoeAddAnswerParams(Params):
    function = "moe_add_answer"
    live_rows: ConstIntPtr
    handoff: Annotated[int, Pointer("const Handoff")]
    mailbox: Annotated[int, Pointer("const Mailbox")]
    sums: ConstFloatPtr
    width: I32
    out: FloatPtr


def scratch(program: Program, op: ops.FusedMoe) -> Iterator[Scratch]:
    yield from experts.scratch(program, op)
    yield from moe_guests.scratch(program, op)
    yield Scratch(STATE, ctypes.sizeof(Handoff) + 2 * WORD * len(experts.layers_of(program.trace)) * op.experts.size)


def lower(
    ctx: Context, op: ops.FusedMoe, rows: int, multiply: Callable[[Context, ops.FusedMoe, int], Iterable[Launch]]
) -> Iterator[Call]:
    """`multiply` lowers the op for experts that are on the device."""
    slots = expert_views.of_slots(ctx.program, ctx.layout, op)
    hits = multiply(ctx.within(slots.layout, slots.stacks), op, rows) if slots.capacity else ()
    placing = _placing(ctx, op, 0, slots.capacity)
    if rows <= experts.cpu_rows(ctx.program):
        foreseen_by = moe_guests.foreseen_by(ctx.program.trace) if rows == 1 else {}
        if all(op is not coming for _, coming in foreseen_by.values()):
            yield from _invite(ctx, op)
        yield _ask_host(ctx, op, placing)
        yield from hits
        if op in foreseen_by:
            router, coming = foreseen_by[op]
            calls, foreseen = moe_guests.foresee(ctx, router, op)
            yield from calls
            yield from _invite(foreseen, coming)
        if experts.most_guests(op):
            guests = moe_guests.guests_of(ctx, op)
            yield AdmitGuests(op)
            yield from multiply(ctx.within(guests.layout, guests.stacks), op, rows)
        yield _add_answer(ctx, op)
    else:
        transit = expert_views.of_transit(ctx.program, ctx.layout, op)
        yield _find_slots(ctx, op, placing)
        yield from hits
        yield EachBatch(op, tuple(multiply(ctx.within(transit.layout, transit.stacks), op, rows)))


def find_batch(ctx: Context, op: ops.FusedMoe, first_place: int) -> Launch:
    """The launch that routes a step's pairs to the batch in the transit area."""
    placing = _placing(ctx, op, first_place, experts.batch_of(ctx.program).experts)
    placing.counts = 0
    return _find_slots(ctx, op, placing)


def _placing(ctx: Context, op: ops.FusedMoe, first: int, count: int) -> Placing:
    layers = experts.layers_of(ctx.program.trace)
    row_bytes = WORD * max(matrix.shape[0] for matrix in layers)
    places = ctx.address(STATE) + ctypes.sizeof(Handoff) + row_bytes * experts.layer_of(ctx.program.trace, op)
    counts = places + row_bytes * len(layers)
    return Placing(places=places, counts=counts, first=first, count=count, slot_routes=ctx.address(experts.SLOT_ROUTES))


def _invite(ctx: Context, op: ops.FusedMoe) -> Iterator[Call]:
    link_share = ctx.address(STATE) + Handoff.link_share.offset  # type: ignore[attr-defined]
    yield moe_guests.invite(ctx, op, _placing(ctx, op, 0, 0).places, link_share)
    if experts.most_guests(op):
        yield FetchGuests(op)


def _find_slots(ctx: Context, op: ops.FusedMoe, placing: Placing) -> Launch:
    params = MoeFindSlotsParams(routing=routing_of(ctx, op), placing=placing)
    return Launch(params, lambda shape: (ceil_div(shape.rows * op.top_k, _THREADS),), _THREADS)


def _ask_host(ctx: Context, op: ops.FusedMoe, placing: Placing) -> Launch:
    request = Request(
        mailbox=ctx.address(experts.MAILBOX),
        rows=ctx.address(experts.MISSED_ROWS),
        routes=ctx.address(experts.MISSED_ROUTES),
        op=experts.layer_of(ctx.program.trace, op),
    )
    params = MoeAskHostParams(
        routing=routing_of(ctx, op),
        placing=placing,
        x=ctx.operand(op.x),
        width=op.x.width,
        handoff=ctx.address(STATE),
        request=request,
        guests=Guests(
            experts=moe_guests.list_of(ctx, op),
            routes=ctx.address(moe_guests.GUEST_ROUTES),
            most=experts.most_guests(op),
        ),
    )
    return Launch(params, block_per_row, _THREADS, template=(ctx.operand_type(op.x),))


def _add_answer(ctx: Context, op: ops.FusedMoe) -> Launch:
    params = MoeAddAnswerParams(
        live_rows=ctx.live_rows(op.x),
        handoff=ctx.address(STATE),
        mailbox=ctx.address(experts.MAILBOX),
        sums=ctx.address(experts.MISSED_SUMS),
        width=op.out.width,
        out=ctx.address(op.out),
    )
    blocks = ceil_div(op.out.width, 4 * _THREADS)
    return Launch(params, lambda shape: (shape.rows, blocks), _THREADS)
