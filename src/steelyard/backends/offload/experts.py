"""Routed experts in host memory: what the CPU holds and runs, and the room that the device has to cache them."""

from dataclasses import replace

from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Offload, Program, Trace
from steelyard.spec.weights import Axis, Weight

CPU_ROWS = 64  # the most of a step whose misses the CPU computes; a larger one streams the experts to the device


def host_program(program: Program) -> Program | None:
    """The ops of the routed experts alone, as the CPU runs them. None where the device holds them."""
    if program.offload.expert_slots is None:
        return None
    trace = Trace.of(op for op in program.trace.ops if isinstance(op, FusedMoe))
    limits = replace(program.limits, rows=min(program.limits.rows, CPU_ROWS))
    return replace(program, trace=trace, limits=limits, offload=Offload())


def cache_bytes(program: Program) -> dict[Weight, int]:
    """The bytes that the expert cache has for each weight of the routed experts."""
    slots = program.offload.expert_slots
    if slots is None:
        return {}
    sizes = {}
    for weight in program.trace.routed:
        cached = replace(weight, axes=(Axis("slots", slots), *weight.axes[1:]))
        sizes[weight] = program.formats[weight].weight_bytes(cached)
    return sizes
