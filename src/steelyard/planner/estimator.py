"""The memory of one placed model, at any context and batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from steelyard.backends.kernel import KernelRegistry
from steelyard.backends.layout import HOST_KERNELS, Layout, lay_out
from steelyard.backends.registry import REGISTRIES
from steelyard.checkpoint.vision import Vision
from steelyard.planner import ledger
from steelyard.planner.ledger import Rank
from steelyard.planner.placement import Stage
from steelyard.planner.topology import Topology
from steelyard.spec.formats import F32, Format
from steelyard.spec.program import Offload, Program
from steelyard.spec.state import PAGE, Limits
from steelyard.spec.work import Load, Work

VERIFIED_ROWS = 64  # of one step, unless there are more sequences; beyond it rows are no longer cheap
SPARSE_BELOW = 1 / 8  # of a chunk's rows for each expert; then reading it takes longer than multiplying by it
LOGIT_ROWS = 16  # at least; more rows' logits are made this many at a time
POOLED_TEXTS = 64  # that may share a step of a model that embeds or reranks, unless the batch is larger


@dataclass(frozen=True)
class StagePlan:
    """What each rank of one pipeline stage runs, where it lies in the arena, and the bytes that this takes."""

    program: Program
    layout: Layout
    rank: Rank
    host: Rank | None = None  # where part of it is in host memory


@dataclass(frozen=True)
class Counts:
    """What has been worked out for one layout on one back end. None of it depends on the budget or on the card."""

    plans: dict[tuple[Limits, int, int], list[StagePlan]] = field(default_factory=dict)  # by the extra bytes too
    totals: dict[Limits, tuple[int, int]] = field(default_factory=dict)  # the fullest rank's and the host's, less those
    missing: dict[Limits, list[str]] = field(default_factory=dict)  # kernels
    work: dict[tuple[Limits, Load], list[Work]] = field(default_factory=dict)  # of each stage


@dataclass(frozen=True)
class MemoryEstimator:
    """Counts each rank's bytes. A batch counts the sequences of every data-parallel replica together."""

    stages: Sequence[Stage]
    topology: Topology
    kernels: KernelRegistry
    cache_format: Format
    budget: int
    extra_runtime_bytes: int  # added to the back end's runtime line
    cache_tokens: int | None = None
    stages_with_draft: Sequence[Stage] = ()
    num_draft_tokens: int = 0
    vision: Vision | None = None  # the stages then take the rows of images
    offload: Offload = field(default_factory=Offload)
    host_memory: int = 0  # the budget of a card's host
    extra_host_bytes: int = 0  # added to the host's runtime line
    counts: Counts = field(default_factory=Counts, repr=False, compare=False)

    def unshared(self) -> "MemoryEstimator":
        """The estimator with a whole context of cache for each sequence."""
        return replace(self, cache_tokens=None)

    @property
    def drafted_stages(self) -> Sequence[Stage]:
        """The stages as they run: with the draft, if there is one."""
        return self.stages_with_draft or self.stages

    @property
    def chunk(self) -> int:
        """The rows of a full step. Each step reads every expert, which pays only if each gets enough of the rows."""
        kernels = self.kernels
        if self.offload.expert_slots is not None and not self.offload.layers:  # which would set the pace instead
            return max(kernels.chunk, kernels.streaming_chunk)
        is_sparse = any(stage.trace.active_share < SPARSE_BELOW for stage in self.stages)
        return max(kernels.chunk, kernels.sparse_chunk) if is_sparse else kernels.chunk

    def limits(self, context: int, batch: int) -> Limits:
        sequences = -(-batch // self.topology.dp)
        if self.stages[-1].trace.pooled:
            return self._pooled_limits(context, max(sequences, POOLED_TEXTS))
        rows = max(self.chunk, sequences)
        if self.vision:  # a whole tile must find room beside the replies
            sight = self.vision.sight
            rows = max(rows, sight.tile_tokens + sight.gap_tokens + sequences + VERIFIED_ROWS)
        rows = min(rows, context * sequences)
        outputs = min(rows, max(sequences, LOGIT_ROWS))
        return Limits(context, sequences, rows, outputs, self.cache_tokens)

    def _pooled_limits(self, context: int, texts: int) -> Limits:
        """A text leaves as soon as it has run, so the cache holds only one step's texts, each ending inside a page."""
        longest_step = max(self.kernels.chunk, context if self.stages[-1].trace.needs_whole_texts else 1, texts)
        rows = min(longest_step, context * texts)
        return Limits(context, texts, rows, texts, self.cache_tokens or max(context, rows + texts * PAGE))

    def programs(self, context: int, batch: int) -> list[Program]:
        """Each stage's program, without the draft."""
        limits = self.limits(context, batch)
        return [self._program(stage, limits) for stage in self.stages]

    def _program(self, stage: Stage, limits: Limits) -> Program:
        return Program(stage.trace, stage.formats, self.cache_format, limits, offload=self.offload)

    def plan_stages(self, context: int, batch: int) -> list[StagePlan]:
        """The plan of each stage. It is kept, for admission and for other cards; a search keeps only totals."""
        key = self._key(self.limits(context, batch))
        if key not in self.counts.plans:
            self.counts.plans[key] = self._count_stages(context, batch)
        return self.counts.plans[key]

    def _key(self, limits: Limits) -> tuple[Limits, int, int]:
        return limits, self.extra_runtime_bytes, self.extra_host_bytes

    def _count_stages(self, context: int, batch: int) -> list[StagePlan]:
        plans = []
        for index, program in enumerate(self.programs(context, batch)):
            plan = self._count(program, index, self.kernels.runtime_bytes(program) + self.extra_runtime_bytes)
            if self.stages_with_draft:
                plan = self._with_draft(plan, self.stages_with_draft[index])
            plans.append(self._with_tower(plan) if self.vision else plan)
        return plans

    def _count(self, program: Program, index: int, runtime: int) -> StagePlan:
        layout = lay_out(program, self.kernels)
        on_cpu = self.offload.layers
        rank = ledger.count(layout, runtime, index, len(self.stages[index].layers) - on_cpu)
        if not (self.offload.kinds and (layout.parts or not self.kernels.on_host)):
            return StagePlan(program, layout, rank)
        host_runtime = self.kernels.host_runtime_bytes(program) + self.extra_host_bytes
        return StagePlan(program, layout, rank, ledger.count_host(layout, host_runtime, on_cpu))

    @property
    def tower_kernels(self) -> KernelRegistry:
        """A card that layers or experts have left has no room to spare, so the tower then runs on the CPU."""
        is_full = self.offload.layers or self.offload.expert_slots is not None
        return HOST_KERNELS if is_full and not self.kernels.on_host else self.kernels

    @property
    def tower_layout(self) -> Layout:
        assert self.vision
        return _tower_layout(self.vision, self.tower_kernels)

    def _with_tower(self, plan: StagePlan) -> StagePlan:
        assert self.vision
        kernels = self.tower_kernels
        nbytes = self.tower_layout.nbytes
        if kernels.on_host:  # where the features of the last tile are too
            nbytes += F32.nbytes(self.vision.sight.tile_tokens * self.vision.inputs["features"].width)
        if kernels is self.kernels:
            runtime = kernels.runtime_bytes_beside(self.vision.program, plan.program)
            return replace(plan, rank=ledger.with_tower(plan.rank, nbytes, runtime))
        assert plan.host
        return replace(plan, host=ledger.with_tower(plan.host, nbytes, 0))

    def _with_draft(self, plain: StagePlan, stage: Stage) -> StagePlan:
        limits = plain.program.limits
        verified = min(VERIFIED_ROWS, limits.rows, limits.sequences * (1 + self.num_draft_tokens))
        limits = replace(limits, outputs=max(limits.outputs, verified), draft=self.num_draft_tokens)
        both = self._count(self._program(stage, limits), plain.rank.stage, plain.rank.runtime)
        rank = ledger.with_draft(plain.rank, both.rank, ledger.handed_over_bytes(both.layout))
        host = ledger.with_draft(plain.host, both.host) if plain.host and both.host else both.host
        return replace(both, rank=rank, host=host)

    def peak_bytes(self, context: int, batch: int) -> int:
        """The total of the fullest rank."""
        return self._totals(context, batch)[0] + self.extra_runtime_bytes

    def host_bytes(self, context: int, batch: int) -> int:
        """The total of the host's side; 0 where there is none."""
        total = self._totals(context, batch)[1]
        return total and total + self.extra_host_bytes

    def host_budget(self, context: int, batch: int) -> int:
        """What the host's side may take. Where the device is the CPU, that is what its own side leaves."""
        return max(0, self.budget - self.peak_bytes(context, batch)) if self.kernels.on_host else self.host_memory

    def needed_budget(self, context: int, batch: int) -> int:
        """The total of the fullest rank; or where the host is short, as much over the budget as that is."""
        short = self.host_bytes(context, batch) - self.host_budget(context, batch)
        return max(self.peak_bytes(context, batch), self.budget + short if short > 0 else 0)

    def _totals(self, context: int, batch: int) -> tuple[int, int]:
        limits = self.limits(context, batch)
        totals = self.counts.totals
        if limits not in totals:
            stages = self.counts.plans.get(self._key(limits)) or self._count_stages(context, batch)
            fullest = max(stage.rank.total for stage in stages) - self.extra_runtime_bytes
            host = stages[0].host
            totals[limits] = fullest, host.total - self.extra_host_bytes if host else 0
        return totals[limits]

    def missing_kernels(self, stages: Sequence[StagePlan]) -> list[str]:
        """A sentence for each thing that the planned stages need and the back end lacks."""
        limits = stages[0].program.limits
        if limits not in self.counts.missing:
            self.counts.missing[limits] = [each for stage in stages for each in self._missing(stage.layout)]
        return self.counts.missing[limits]

    def _missing(self, layout: Layout) -> Iterator[str]:
        for kind in self.offload.kinds:
            if kind not in self.kernels.offloads:
                yield f"the {self.kernels.name} back end cannot offload {kind.replace('_', ' ')}"
        yield from self.kernels.missing(layout.device_program)
        if self.vision:
            yield from self.tower_kernels.missing(self.vision.program)
        for part in layout.parts:
            kernels = REGISTRIES["reference"] if part is layout.tables else HOST_KERNELS  # whose decoders read them
            yield from kernels.missing(part.program)


@lru_cache(2)  # a search for a split makes many estimators
def _tower_layout(vision: Vision, kernels: KernelRegistry) -> Layout:
    return lay_out(vision.program, kernels)
