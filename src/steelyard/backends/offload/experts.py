"""Routed experts in host memory: what the CPU holds and runs, and the room that the device has for them.

The device has `slots` for each layer, which cache experts. The CPU computes the other experts of a small step. A large
step streams them to the device a *batch* at a time: the link fills a *stage*, and the device rearranges that into the
*transit* area, where kernels read it as they read the slots. One stage is permanent, and brings in the experts that
the cache takes. The other stages and the transit area borrow the bytes of the first layers' slots.
"""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from steelyard.backends.cpu.ops.fused_moe_worker import Mailbox
from steelyard.backends.kernel import MIB, Scratch
from steelyard.spec.formats import F32, Packing, PartRole
from steelyard.spec.ops import FusedMoe
from steelyard.spec.program import Offload, Program, Space, Trace
from steelyard.spec.weights import Axis, Weight

BATCH_BYTES = 128 * MIB  # at most, unless one expert is larger
MOST_IN_BATCH = 64
SECTION_ALIGNMENT = 16  # in a stage
_ALIGNMENT = 256

# With more rows than these for each expert, a CPU multiplies an expert more slowly than the link moves it.
_CPU_ROWS_AN_EXPERT = 8
_MOST_CPU_ROWS = 512

# Regions of the expert cache, beside those of the weights.
STAGE = "experts' stage"
UNBORROWED = "experts' transit"  # the start of the transit area, where the slots are too few to lend all of it

# Scratch.
SLOT_ROUTES = "routes to slots"
MAILBOX = "experts' mailbox"
MISSED_ROWS = "rows for the host's experts"
MISSED_ROUTES = "routes to the host's experts"
MISSED_SUMS = "sums of the host's experts"


class Section(NamedTuple):
    """A part of a routed weight, such as its codes or its scales. It is held for one expert after another."""

    weight: Weight
    role: PartRole | None  # for a packed format
    before: int  # one expert's bytes of the earlier parts
    nbytes: int  # of one expert

    def offset(self, index: int, count: int) -> int:
        """Where one of `count` experts is, in a region that holds so many."""
        return count * self.before + index * self.nbytes


def resized(weight: Weight, experts: int) -> Weight:
    return replace(weight, axes=(Axis("experts", experts), *weight.axes[1:]))


def sections(program: Program, weight: Weight) -> list[Section]:
    format = program.formats[weight]
    one = resized(weight, 1)
    if not isinstance(format, Packing):
        return [Section(weight, None, 0, format.weight_bytes(one))]
    return [Section(weight, role, at.start, len(at)) for role, at in format.byte_ranges(one).items()]


@lru_cache(8)
def layers_of(trace: Trace) -> dict[Weight, FusedMoe]:
    """An op for each set of experts, by its `down`. Ops that name the same weights share their slots."""
    return {op.down.matrix: op for op in trace.ops if isinstance(op, FusedMoe)}


def layer_of(trace: Trace, op: FusedMoe) -> int:
    return list(layers_of(trace)).index(op.down.matrix)


def slots_of(program: Program, weight: Weight) -> int:
    return min(program.offload.expert_slots or 0, weight.shape[0])


def room_in_batch(program: Program, weight: Weight) -> int:
    """The bytes that a stage, and the transit area, have for one expert's share of a weight."""
    nbytes = program.weight_bytes(weight) // weight.shape[0] + len(PartRole) * SECTION_ALIGNMENT
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Batch(NamedTuple):
    experts: int
    nbytes: int


@lru_cache(8)
def batch_of(program: Program) -> Batch:
    layers = layers_of(program.trace).values()
    room = max(sum(room_in_batch(program, weight) for weight in op.find(Weight)) for op in layers)
    experts = max(1, min(BATCH_BYTES // room, MOST_IN_BATCH, max(op.experts.size for op in layers)))
    return Batch(experts, experts * room)


def cpu_rows(program: Program) -> int:
    """The most rows of a step whose misses the CPU computes. It is a power of two, as a GPU's buckets are."""
    rows = int(_CPU_ROWS_AN_EXPERT / program.trace.active_share)
    return min(1 << rows.bit_length() - 1, _MOST_CPU_ROWS)


def most_guests(op: FusedMoe) -> int:
    """How many of an op's misses a card may fetch for itself, in a step whose other misses the CPU computes."""
    return min(op.top_k, op.experts.size) // 2


def are_offloaded(program: Program) -> bool:
    return program.offload.expert_slots is not None and bool(program.trace.routed)


def host_program(program: Program) -> Program | None:
    """The ops of the routed experts alone, as the CPU runs them. None where the device holds them."""
    if not are_offloaded(program):
        return None
    limits = replace(program.limits, rows=min(program.limits.rows, cpu_rows(program)))
    return replace(program, trace=_experts_alone(program.trace), limits=limits, offload=Offload())


@lru_cache(8)  # a search weighs one trace many times
def _experts_alone(trace: Trace) -> Trace:
    return Trace.of(layers_of(trace).values())


def cache_bytes(program: Program) -> dict[Weight | str, int]:
    """The regions of the expert cache, in their order."""
    if not are_offloaded(program):
        return {}
    slots: dict[Weight | str, int] = {
        weight: program.weight_bytes(weight) // weight.shape[0] * slots_of(program, weight)
        for weight in program.trace.routed
    }
    batch = batch_of(program).nbytes
    return {STAGE: batch, UNBORROWED: max(0, batch - sum(slots.values())), **slots}


def scratch(program: Program, op: FusedMoe) -> Iterator[Scratch]:
    """What any device needs to find its hits, and to pass its misses to the CPU."""
    rows = min(program.limits.rows, cpu_rows(program))
    yield Scratch(SLOT_ROUTES, F32.nbytes(program.limits.rows * op.routes.width))
    yield Scratch(MAILBOX, ctypes.sizeof(Mailbox), Space.HOST)
    yield Scratch(MISSED_ROWS, F32.nbytes(rows * op.x.width), Space.HOST)
    yield Scratch(MISSED_ROUTES, F32.nbytes(rows * op.routes.width), Space.HOST)
    yield Scratch(MISSED_SUMS, F32.nbytes(rows * op.out.width), Space.HOST)
