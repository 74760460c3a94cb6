"""Experts that are in host memory: the launches around the usual kernels, which see a view of the cache.

In a small step the device asks the CPU for the misses, multiplies the hits, and adds the answer. Python has no part
in that, so the step is one graph. For one token the device also takes some misses itself, as expert_guests.py says.
A large step multiplies the hits, and then each batch that is streamed.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from steelyard.backends.abi import I32, U64, Float, Pointer, Struct
from steelyard.backends.cpu.ops import fused_moe_worker
from steelyard.backends.cpu.ops.fused_moe_worker import Mailbox  # noqa: F401 (kernels get the structs of their module)
from steelyard.backends.cuda.common.structs import ConstFloatPtr, ConstIntPtr, FloatPtr, Operand
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import Call, EachBatch, FetchGuests, Launch, Params, block_per_row, ceil_div
from steelyard.backends.cuda.ops.moe_pairs import IntPtr, Routing, routing_of
from steelyard.backends.kernel import Scratch
from steelyard.backends.offload import expert_views, experts
from steelyard.backends.step_table import WORD
from steelyard.spec import ops
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

CONSTANTS = fused_moe_worker.CONSTANTS

STATE = "experts' state"  # a `Handoff`, each expert's place, and then each one's count of pairs
GUESTS = "experts' guests"
GUEST_EXPERTS = "guests' experts"  # each guest's index in its layer, or -1
GUEST_ROUTES = "routes to guests"

_THREADS = 256

ChoicePtr = Annotated[int, Pointer("Choice")]


class Handoff(Struct):
    """The device's side of the mailbox."""

    stamp: U64  # of the last request. Each step begins with one that no earlier step reached.
    awaited: U64  # that of the current op's, or 0 if it has no misses
    arrived: I32  # counts the rows that have been written, and above them those that have a miss
    link_share: Float  # of one row's misses, which become guests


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
    experts: IntPtr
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


def most_guests(op: ops.FusedMoe) -> int:
    return min(op.top_k, op.experts.size) // 2


def guests_of(ctx: Context, op: ops.FusedMoe) -> expert_views.View:
    return expert_views.in_area(ctx.program, ctx.layout, op, GUESTS, most_guests(op), GUEST_ROUTES)


def scratch(program: Program, op: ops.FusedMoe) -> Iterator[Scratch]:
    yield from experts.scratch(program, op)
    guests = most_guests(op)
    yield Scratch(GUESTS, guests * sum(experts.room_in_batch(program, weight) for weight in op.find(Weight)))
    yield Scratch(GUEST_EXPERTS, WORD * guests)
    yield Scratch(GUEST_ROUTES, WORD * op.routes.width)
    yield Scratch(STATE, ctypes.sizeof(Handoff) + 2 * WORD * len(experts.layers_of(program.trace)) * op.experts.size)


def lower(
    ctx: Context, op: ops.FusedMoe, rows: int, multiply: Callable[[Context, ops.FusedMoe, int], Iterable[Launch]]
) -> Iterator[Call]:
    """`multiply` lowers the op for experts that are on the device."""
    slots = expert_views.of_slots(ctx.program, ctx.layout, op)
    hits = multiply(ctx.within(slots.layout, slots.stacks), op, rows) if slots.capacity else ()
    placing = _placing(ctx, op, 0, slots.capacity)
    if rows <= experts.cpu_rows(ctx.program):
        has_guests = rows == 1 and most_guests(op) > 0
        yield _ask_host(ctx, op, placing, most_guests(op) if has_guests else 0)
        if has_guests:
            guests = guests_of(ctx, op)
            yield FetchGuests(op)
            yield from multiply(ctx.within(guests.layout, guests.stacks), op, rows)
        yield from hits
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
    places = ctx.address(STATE) + ctypes.sizeof(Handoff) + row_bytes * _layer(ctx, op)
    counts = places + row_bytes * len(layers)
    return Placing(places=places, counts=counts, first=first, count=count, slot_routes=ctx.address(experts.SLOT_ROUTES))


def _layer(ctx: Context, op: ops.FusedMoe) -> int:
    return list(experts.layers_of(ctx.program.trace)).index(op.down.matrix)


def _find_slots(ctx: Context, op: ops.FusedMoe, placing: Placing) -> Launch:
    params = MoeFindSlotsParams(routing=routing_of(ctx, op), placing=placing)
    return Launch(params, lambda shape: (ceil_div(shape.rows * op.top_k, _THREADS),), _THREADS)


def _ask_host(ctx: Context, op: ops.FusedMoe, placing: Placing, guests: int) -> Launch:
    request = Request(
        mailbox=ctx.address(experts.MAILBOX),
        rows=ctx.address(experts.MISSED_ROWS),
        routes=ctx.address(experts.MISSED_ROUTES),
        op=_layer(ctx, op),
    )
    params = MoeAskHostParams(
        routing=routing_of(ctx, op),
        placing=placing,
        x=ctx.operand(op.x),
        width=op.x.width,
        handoff=ctx.address(STATE),
        request=request,
        guests=Guests(experts=ctx.address(GUEST_EXPERTS), routes=ctx.address(GUEST_ROUTES), most=guests),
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
