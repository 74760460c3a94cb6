"""Every byte of a back end's arenas, one for each memory space. The ledger adds up the same regions."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.backends.kernel import KernelRegistry
from steelyard.backends.offload import experts, layers, streaming, tables
from steelyard.backends.step_table import ResultEntry, StepTable
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program, Space
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Weight

ALIGNMENT = 256
HOST_KERNELS = CpuRegistry()  # which run what is offloaded

STEP = "step"  # the step table
RESULTS = "results"  # a `ResultEntry` for each output

Key = Weight | PagedCache | FixedState | Rope | Buffer | str


class Holds(Enum):
    """What a region is for. The ledger has a line for each of the first four."""

    WEIGHTS = "weights"
    EXPERT_CACHE = "expert cache"  # copies of some of the experts that are in host memory
    CACHE = "cache"
    STATE = "state"
    CONSTANTS = "constants"
    CARRIED = "carried"  # a step's tokens, which the next may read
    SCRATCH = "scratch"  # nothing that the next step's tokens depend on


@dataclass(frozen=True)
class Region:
    """A run of bytes in one arena."""

    holds: Holds
    space: Space
    offset: int  # in that space's arena
    nbytes: int

    @property
    def slice(self) -> slice:
        return slice(self.offset, self.offset + self.nbytes)


@dataclass(frozen=True, eq=False)
class Part:
    """What the CPU runs of an offloaded program, in an arena of its own."""

    program: Program
    layout: "Layout"


@dataclass(frozen=True, eq=False)
class Layout:
    """The region of everything that a program needs, and the size of each arena."""

    regions: dict[Key, Region]  # buffers whose lifetimes are disjoint may overlap
    arenas: dict[Space, int]
    space: Space  # the back end's own, which has its weights, caches and buffers
    device_program: Program  # whose regions these are: the program, less any layers and tables that are off the device
    cpu_layers: Part | None = None
    host_experts: Part | None = None
    tables: Part | None = None  # the look-ups in those that are in host memory or on disk

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.cpu_layers, self.host_experts, self.tables) if part]

    @property
    def nbytes(self) -> int:
        """The size of the arena in the back end's own space."""
        return self.arenas[self.space]

    @property
    def weights(self) -> list[Weight]:
        """Those that are loaded whole into the back end's own arena."""
        return [weight for weight in self.device_program.trace.weights if self.regions[weight].holds is Holds.WEIGHTS]

    def held(self, holds: Holds) -> int:
        """The bytes of one kind of region in the back end's own space."""
        return sum(region.nbytes for region in self._holding(holds))

    def spans(self, holds: Holds) -> list[Region]:
        """The one stretch of the back end's own arena that has a kind of region, with its alignment; or none."""
        regions = self._holding(holds)
        if not regions:
            return []
        start = min(region.offset for region in regions)
        end = max(region.slice.stop for region in regions)
        return [Region(holds, self.space, start, _aligned(end) - start)]

    def _holding(self, holds: Holds) -> list[Region]:
        return [region for region in self.regions.values() if region.holds is holds and region.space is self.space]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _permanent(program: Program, registry: KernelRegistry) -> Iterator[tuple[Key, Holds, int]]:
    cached = experts.cache_bytes(program)
    for weight in program.trace.weights:
        if weight not in cached:
            yield weight, Holds.WEIGHTS, program.weight_bytes(weight)
    for key, nbytes in cached.items():
        if registry.moves_experts or isinstance(key, Weight):
            yield key, Holds.EXPERT_CACHE, nbytes
    for cache in program.trace.caches:
        yield cache, Holds.CACHE, cache.nbytes(program.cache_format, program.limits)
    for state in program.trace.states:
        yield state, Holds.STATE, state.nbytes(program.limits)
    for rope in program.trace.ropes:
        yield rope, Holds.CONSTANTS, F32.nbytes(len(rope.all_frequencies))
    yield RESULTS, Holds.CARRIED, ctypes.sizeof(ResultEntry) * program.limits.results
    yield STEP, Holds.SCRATCH, 4 * StepTable(program).words


def lay_out(program: Program, registry: KernelRegistry) -> Layout:
    """Place a program in memory, for one back end, and what it offloads for the CPU."""

    def part(on_cpu: Program | None) -> Part | None:
        return Part(on_cpu, _lay_out(on_cpu, HOST_KERNELS)) if on_cpu else None

    without_tables, look_ups = tables.cut(program)
    on_device, on_cpu = layers.cut(without_tables, registry.streams_layers)
    return replace(
        _lay_out(on_device, registry),
        cpu_layers=part(on_cpu),
        host_experts=part(experts.host_program(on_device)),
        tables=part(look_ups),
    )


def _lay_out(program: Program, registry: KernelRegistry) -> Layout:
    regions: dict[Key, Region] = {}
    arenas = {registry.space: 0}

    def append(key: Key, holds: Holds, nbytes: int, space: Space) -> None:
        regions[key] = Region(holds, space, arenas.setdefault(space, 0), nbytes)
        arenas[space] += _aligned(nbytes)

    elsewhere = () if program.offload.tables is Space.DEVICE else program.trace.tables
    streamed = streaming.places(program)
    for key, holds, nbytes in _permanent(program, registry):
        if key not in streamed:
            append(key, holds, nbytes, program.offload.tables if key in elsewhere else registry.space)
    for scratch in registry.scratch(program):
        append(scratch.name, Holds.SCRATCH, scratch.nbytes, scratch.space or registry.space)
    for key, (offset, nbytes) in streamed.items():
        regions[key] = Region(Holds.SCRATCH, registry.space, regions[streaming.WINDOW].offset + offset, nbytes)
    for buffer, region in _buffers(program, registry, base=arenas[registry.space]):
        regions[buffer] = region
        arenas[registry.space] = max(arenas[registry.space], region.offset + _aligned(region.nbytes))
    return Layout(regions, arenas, registry.space, program)


def _buffers(program: Program, registry: KernelRegistry, base: int) -> Iterator[tuple[Buffer, Region]]:
    """Give each buffer the lowest gap from `base` on, among the buffers that are alive when it is first written."""
    alive: list[tuple[int, int, int]] = []  # offset, end, the op at which it is dead
    for buffer, lifetime in sorted(program.trace.lifetimes.items(), key=lambda item: item[1].start):
        element_bytes = registry.operand_bytes if buffer.operand else F32.block_bytes
        nbytes = program.capacity(buffer.rows) * buffer.width * element_bytes
        alive = sorted(entry for entry in alive if entry[2] > lifetime.start)
        offset = base
        for start, end, _ in alive:
            if offset + nbytes <= start:
                break
            offset = end
        alive.append((offset, offset + _aligned(nbytes), lifetime.stop))
        yield buffer, Region(Holds.SCRATCH, registry.space, offset, nbytes)
