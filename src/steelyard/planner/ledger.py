"""The memory of a rank, or of its host, line by line. Every line but `runtime` is a sum over the arenas' regions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from steelyard.backends.layout import Holds, Layout
from steelyard.backends.offload.streaming import STREAMED
from steelyard.spec.program import Program, Space

LINES = ("weights", "expert_cache", "kv_cache", "state", "workspace", "draft", "vision", "runtime")


@dataclass(frozen=True)
class Rank:
    """The bytes that one rank holds, on its device or on its host. `total` is the sum of the lines before it."""

    weights: int
    expert_cache: int  # copies of experts that are in host memory
    kv_cache: int  # windows included
    state: int  # fixed for each sequence, whatever its length
    workspace: int
    draft: int
    vision: int  # the tower's arena, and on a host the features of the last tile
    runtime: int
    total: int
    kv_bytes_per_token: int  # once every window is full
    stage: int
    layers: int
    draft_lines: dict[str, int] = field(default_factory=dict, hash=False)  # what `draft` is the sum of
    adapters: int = 0  # their part of `weights`


def count(layout: Layout, runtime: int, stage: int, layers: int) -> Rank:
    """The device's side."""
    return _sum([layout], layout.nbytes, runtime, stage, layers)


def count_host(layout: Layout, runtime: int, layers: int) -> Rank:
    """The host's side of an offloaded program: the arena of each part, and what the device's kernels keep there."""
    parts = [part.layout for part in layout.parts]
    pinned = 0 if layout.space is Space.HOST else layout.arenas.get(Space.HOST, 0)
    return _sum(parts, pinned + sum(part.nbytes for part in parts), runtime, 0, layers)


def _sum(layouts: Sequence[Layout], nbytes: int, runtime: int, stage: int, layers: int) -> Rank:
    kinds = (Holds.WEIGHTS, Holds.EXPERT_CACHE, Holds.CACHE, Holds.STATE)
    held = {holds: sum(layout.held(holds) for layout in layouts) for holds in kinds}
    growth = sum(
        cache.growth(layout.device_program.cache_format)
        for layout in layouts
        for cache in layout.device_program.trace.caches
        if layout.regions[cache].holds is Holds.CACHE  # and not the CPU's, which only passes through
    )
    return Rank(
        weights=held[Holds.WEIGHTS],
        expert_cache=held[Holds.EXPERT_CACHE],
        kv_cache=held[Holds.CACHE],
        state=held[Holds.STATE],
        workspace=nbytes - sum(held.values()),  # alignment included
        draft=0,
        vision=0,
        runtime=runtime,
        total=nbytes + runtime,
        kv_bytes_per_token=round(growth),
        stage=stage,
        layers=layers,
        adapters=sum(_adapter_bytes(layout.device_program) for layout in layouts),
    )


def _adapter_bytes(program: Program) -> int:
    return sum(program.weight_bytes(update.a) + program.weight_bytes(update.b) for update in program.trace.updates)


def handed_over_bytes(layout: Layout) -> int:
    """The size of the buffers that a draft's passes take from the model's."""
    passes = layout.device_program.trace.passes
    buffers = {buffer for each in passes if each.name != STREAMED for buffer in each.inputs}
    return sum(layout.regions[buffer].nbytes for buffer in buffers)


def with_tower(plain: Rank, nbytes: int, runtime: int) -> Rank:
    """Add the `vision` line, and what the tower adds to `runtime`."""
    return replace(plain, vision=nbytes, runtime=plain.runtime + runtime, total=plain.total + nbytes + runtime)


def with_draft(plain: Rank, both: Rank, handed_over: int = 0) -> Rank:
    """Add the `draft` line: all that the arenas with a draft hold beyond those without."""
    scratch = both.workspace - plain.workspace
    hidden_states = min(scratch, handed_over)
    lines = {
        "weights": both.weights - plain.weights,
        "kv_cache": both.kv_cache - plain.kv_cache,
        "hidden_states": hidden_states,
        "rollback_state": both.state - plain.state,
        "workspace": scratch - hidden_states,
    }
    return replace(
        plain, expert_cache=both.expert_cache, draft=sum(lines.values()), total=both.total, draft_lines=lines
    )
