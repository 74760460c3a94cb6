"""Whole layers on the CPU: a program cut in two, with a `Handover` in the place of the first layers."""

from collections.abc import Container
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from steelyard.backends.offload.streaming import STREAMED, can_stream, kept_by
from steelyard.errors import Refused
from steelyard.spec.ops import Buffer, Capture, Elementwise, Handover, Op
from steelyard.spec.program import Offload, Pass, Program, Trace


def cut(program: Program, streams: bool) -> tuple[Program, Program | None]:
    """The program that the device runs, and the one that the CPU runs within it, if any.

    A device that `streams` gets the CPU's ops too, where it can run them so.
    """
    if not program.offload.layers:
        return program, None
    on_device, moved = _cut_trace(program.trace, program.offload.layers)
    on_cpu = replace(program, trace=moved, offload=Offload())
    if streams and can_stream(on_cpu):
        on_device = _with_streamed_pass(on_device, moved)
    return replace(program, trace=on_device, offload=replace(program.offload, layers=0)), on_cpu


@lru_cache(8)
def cuts(trace: Trace) -> list[int]:
    """The numbers of layers that the CPU can take, ascending. The last layer always stays on the device."""
    first_uses: dict[object, int] = {}
    reaches = list(range(len(trace.ops)))  # for each op, the last that must be on the same side as it
    for index, op in enumerate(trace.ops):
        for shared in _unshareable(op, first_uses):
            reaches[first_uses.setdefault(shared, index)] = index
    furthest = list(accumulate(reaches, max))
    valid = [layers for layers, at in enumerate(trace.model.layer_starts) if not at or furthest[at - 1] < at]
    return valid[1:] if valid[:1] == [0] else []  # what comes before the layers stays on the device


def _unshareable(op: Op, known: Container[object]) -> list[object]:
    """What of an op only one side may have: matrices are held once, and each back end has its own form of the rest."""
    if isinstance(op, Capture):  # it stays on the device
        return []
    kept = kept_by(op)
    # An op that reads a cache may write a list of its entries.
    buffers = [each for each in op.buffers if each.operand or each in known or (kept and each is op.buffers[-1])]
    return [*op.matrices, *kept, *buffers]


@lru_cache(8)  # a search weighs one cut at many contexts
def _cut_trace(trace: Trace, layers: int) -> tuple[Trace, Trace]:
    model = trace.model
    if layers not in cuts(trace):
        allowed = ", ".join(map(str, cuts(trace))) or "none"
        raise Refused(f"the CPU cannot take the first {layers} layers of this model; it can take {allowed}")
    start = model.layer_starts[0]
    end = model.layer_starts[layers]
    before = model.ops[:start]
    moved, captures = _without_captures(model.ops[start:end])
    after = (*captures, *model.ops[end:])

    on_cpu = _buffers(moved)
    given = tuple(buffer for buffer in _buffers(before) | dict.fromkeys(trace.image_inputs) if buffer in on_cpu)
    needed = {*_buffers(after), *model.outputs.values()}.difference(trace.image_inputs)
    returned = tuple(buffer for buffer in on_cpu if buffer in needed)
    rest = replace(model, ops=(*before, Handover(given, returned), *after), layer_starts=())
    crossing = {f"crossing {index}": buffer for index, buffer in enumerate(given + returned)}  # so they keep their room
    return Trace((rest, *trace.passes[1:])), Trace.of(moved, **crossing)


@lru_cache(8)
def _with_streamed_pass(on_device: Trace, moved: Trace) -> Trace:
    crossing = moved.model.outputs
    model = replace(on_device.model, outputs={**on_device.model.outputs, **crossing})
    return Trace((model, *on_device.passes[1:], Pass(STREAMED, moved.ops, inputs=tuple(crossing.values()))))


def _without_captures(ops: tuple[Op, ...]) -> tuple[tuple[Op, ...], list[Op]]:
    """Ops that set aside the hidden states that a draft reads, and the ops with which the device then captures them."""
    moved: list[Op] = []
    captures: list[Op] = []
    for op in ops:
        if isinstance(op, Capture):
            copy = replace(op.x, name="tapped")
            moved.append(Elementwise(x=op.x, out=copy))
            captures.append(replace(op, x=copy))
        else:
            moved.append(op)
    return tuple(moved), captures


def _buffers(ops: tuple[Op, ...]) -> dict[Buffer, None]:
    return dict.fromkeys(buffer for op in ops for buffer in op.buffers)
