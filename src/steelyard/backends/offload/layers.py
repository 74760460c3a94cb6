"""Whole layers on the CPU: a program cut in two, as a pipeline is."""

from dataclasses import replace
from functools import lru_cache

from steelyard.spec.ops import Receive, Send
from steelyard.spec.program import Offload, Program, Trace


def cut(program: Program) -> tuple[Program, Program | None]:
    """The program that the device runs, and the one that the CPU runs before it, if any."""
    if not program.offload.layers:
        return program, None
    on_device, on_cpu = _cut_trace(program.trace, program.offload.layers)
    return (
        replace(program, trace=on_device, offload=replace(program.offload, layers=0)),
        replace(program, trace=on_cpu, offload=Offload()),
    )


@lru_cache(8)  # a search weighs one cut at many contexts
def _cut_trace(trace: Trace, layers: int) -> tuple[Trace, Trace]:
    model = trace.model
    at = model.layer_starts[layers]
    lifetimes = Trace.of(model.ops).lifetimes
    crossing = tuple(buffer for buffer, life in lifetimes.items() if life.start < at < life.stop)
    rest = replace(model, ops=(Receive(crossing), *model.ops[at:]), layer_starts=())
    return Trace((rest, *trace.passes[1:])), Trace.of((*model.ops[:at], Send(crossing)))
