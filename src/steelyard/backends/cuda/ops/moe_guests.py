"""Inviting some of a layer's misses to the device as *guests*, and foreseeing them in a step of one token.

A layer's row is much like the one before it, so its router, given that earlier row, names most of its experts. While
the earlier layer runs, the link then fetches the guests into a stage, and the CPU's idle threads prefetch the other
misses. A wrong forecast wastes only that: the CPU computes whichever misses are not guests. With more rows the CPU
takes long enough for the guests to be fetched meanwhile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Annotated

from steelyard.backends.abi import I32, U64, Length, Pointer, Struct
from steelyard.backends.cpu.ops.fused_moe_worker import MOST_FORESEEN, Forecast, Mailbox  # noqa: F401 (for kernels)
from steelyard.backends.cuda.common.structs import BytePtr, ConstBytePtr, ConstFloatPtr, ConstIntPtr
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.launch import WARP_SIZE, Call, Launch, Params
from steelyard.backends.cuda.ops.moe_pairs import IntPtr, Routing, routing_of
from steelyard.backends.cuda.ops.route import route
from steelyard.backends.kernel import Scratch
from steelyard.backends.offload import expert_views, experts
from steelyard.backends.offload.experts import most_guests
from steelyard.backends.step_table import WORD
from steelyard.spec.formats import PartRole
from steelyard.spec.ops import FusedMoe, Op, Route
from steelyard.spec.program import Program, Trace
from steelyard.spec.weights import Weight

CONSTANTS = {"MOST_FORESEEN": MOST_FORESEEN}

GUESTS = "experts' guests"
GUEST_ROUTES = "routes to guests"

# Layers take these in turn, since one's guests arrive while those of the one before wait.
_STAGES = ("even guests' stage", "odd guests' stage")  # laid out as `GUESTS` is, but in the CPU's layout
_LISTS = ("even guests", "odd guests")  # each guest's index in its layer, or -1

_FORESEEN_SCORES = "foreseen scores"
_FORESEEN_ROUTES = "foreseen routes"

_MOST_SECTIONS = 3 * (len(PartRole) + 1)  # of three matrices, with their biases
_FETCH_THREADS = 256
_FETCH_BLOCKS = 16  # enough to fill the link. More would only delay the mailbox's reads, which queue behind theirs.


class Crossing(Struct):
    """One section of a layer's experts, and of its guests."""

    host: ConstBytePtr
    stage: BytePtr
    nbytes: U64  # of one expert


class Crossings(Struct):
    at: Annotated[tuple[Crossing, ...], Length(_MOST_SECTIONS)]


class MoeInviteGuestsParams(Params):
    function = "moe_invite_guests"
    routing: Routing
    places: ConstIntPtr
    slots: I32
    link_share: ConstFloatPtr
    guests: IntPtr
    most: I32
    op: I32
    forecast: Annotated[int, Pointer("Forecast")]


class MoeFetchGuestsParams(Params):
    function = "moe_fetch_guests"
    guests: ConstIntPtr
    most: I32
    sections: I32
    crossings: Crossings


def turn_of(trace: Trace, op: FusedMoe) -> int:
    return experts.layer_of(trace, op) % len(_STAGES)


def guests_of(ctx: Context, op: FusedMoe) -> expert_views.View:
    return expert_views.in_area(ctx.program, ctx.layout, op, GUESTS, most_guests(op), GUEST_ROUTES)


def stage_of(ctx: Context, op: FusedMoe) -> int:
    return ctx.address(_STAGES[turn_of(ctx.program.trace, op)])


def list_of(ctx: Context, op: FusedMoe) -> int:
    return ctx.address(_LISTS[turn_of(ctx.program.trace, op)])


def scratch(program: Program, op: FusedMoe) -> Iterator[Scratch]:
    guests = most_guests(op)
    nbytes = guests * sum(experts.room_in_batch(program, weight) for weight in op.find(Weight))
    yield from (Scratch(name, nbytes) for name in (GUESTS, *_STAGES))
    yield from (Scratch(name, WORD * guests) for name in _LISTS)
    yield Scratch(GUEST_ROUTES, WORD * experts.cpu_rows(program) * op.routes.width)
    yield Scratch(_FORESEEN_ROUTES, WORD * op.routes.width)
    yield Scratch(_FORESEEN_SCORES, WORD * op.experts.size * op.experts.ranks)


@lru_cache(maxsize=1)  # it reads the whole trace, and is asked for each op
def foreseen_by(trace: Trace) -> dict[Op, tuple[Route, FusedMoe]]:
    """For an op of experts, the next in its pass and that one's router, where the router can take this op's rows."""
    routers = {op.routes: op for op in trace.ops if isinstance(op, Route)}
    return {
        first: (routers[second.routes], second)
        for each in trace.passes
        for first, second in pairwise(op for op in each.ops if isinstance(op, FusedMoe))
        if routers[second.routes].x.width == first.x.width and turn_of(trace, first) != turn_of(trace, second)
    }


def foresee(ctx: Context, router: Route, op: FusedMoe) -> tuple[Iterator[Call], Context]:
    """The calls that run a later router on an op's row, and the context in which its routes are their result."""
    regions = ctx.layout.regions
    moved = {router.scores: regions[_FORESEEN_SCORES], router.routes: regions[_FORESEEN_ROUTES]}
    foreseen = ctx.within(replace(ctx.layout, regions=regions | moved), {})
    return route.lower(foreseen, replace(router, x=op.x), 1), foreseen


def invite(ctx: Context, op: FusedMoe, places: int, link_share: int) -> Launch:
    """The launch that shares out an op's misses. `places` and `link_share` are addresses."""
    params = MoeInviteGuestsParams(
        routing=routing_of(ctx, op),
        places=places,
        slots=experts.slots_of(ctx.program, op.down.matrix),
        link_share=link_share,
        guests=list_of(ctx, op),
        most=most_guests(op),
        op=experts.layer_of(ctx.program.trace, op),
        forecast=ctx.address(experts.MAILBOX) + Mailbox.forecast.offset,
    )
    return Launch(params, lambda _: (1,), WARP_SIZE)


def fetch(ctx: Context, op: FusedMoe, crossings: Sequence[Crossing]) -> Launch:
    params = MoeFetchGuestsParams(
        guests=list_of(ctx, op), most=most_guests(op), sections=len(crossings), crossings=Crossings(at=tuple(crossings))
    )
    return Launch(params, lambda _: (_FETCH_BLOCKS,), _FETCH_THREADS)
