"""A program: named passes, each a flat list of ops, with the formats and limits that fix their sizes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property
from itertools import pairwise
from types import UnionType
from typing import Any, Literal, TypeVar

from steelyard.spec.formats import Format
from steelyard.spec.ops import (
    AddLowRank,
    AllGather,
    AllReduce,
    Buffer,
    Embed,
    Exchange,
    FusedMoe,
    Handover,
    LookUpRows,
    Op,
    PagedAttention,
    PoolRows,
    Rows,
    Sample,
    image_inputs,
)
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, Limits, PagedCache
from steelyard.spec.weights import Across, Axis, Linear, LowRank, Weight
from steelyard.spec.work import Load, Work

T = TypeVar("T")
Task = Literal["generate", "embed", "rerank"]  # what a model is for


MODEL = "model"  # the pass from tokens to the head's result, which every program has
DRAFT = "draft"  # the pass that proposes tokens, where a draft has weights
DRAFT_CONTEXT = "draft context"  # the pass after the model's that fills a draft's cache from its hidden states
POOLED = "pooled"  # the output of the model's pass where that gives one row for a text, and samples nothing


class Space(Enum):
    """A kind of memory. A layout has one arena for each that it uses."""

    HOST = "host"
    DEVICE = "device"
    DISK = "disk"  # left in the checkpoint's files, so nothing is allocated for it


@dataclass(frozen=True)
class Offload:
    """What of a program is kept off its device. By default, nothing is."""

    layers: int = 0  # the first so many run on the CPU, with all that comes before them
    expert_slots: int | None = None  # the routed experts are in host memory, and the device caches so many a layer
    tables: Space = Space.DEVICE  # where the weights are that are only read by rows

    @property
    def kinds(self) -> list[str]:
        """The names of the fields that take something off the device."""
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]


@dataclass(frozen=True, eq=False)
class Pass:
    """Ops that a step runs in order. Any pass may read the step table: tokens, positions and pages.

    Passes share weights and caches by naming the same objects. A buffer goes from one to another only as an output of
    the first and an input of the second. An output stays readable until its pass runs again.
    """

    name: str
    ops: tuple[Op, ...]
    inputs: tuple[Buffer, ...] = ()
    outputs: Mapping[str, Buffer] = field(default_factory=dict)
    layer_starts: tuple[int, ...] = ()  # the first op of each layer
    follows: str | None = None  # the pass just before it, which each of its own steps runs first


@dataclass(frozen=True, eq=False)
class Trace:
    """Named passes, before formats and limits are known."""

    passes: tuple[Pass, ...]

    def __post_init__(self) -> None:
        names = [each.name for each in self.passes]
        if len(set(names)) < len(names):
            raise ValueError(f"two passes have one name, among {', '.join(names)}")
        if len(self.passes) > 1 or self.model.inputs:
            self._check_wiring()

    def _check_wiring(self) -> None:
        touched: set[Buffer] = set()
        offered: set[Buffer] = set()
        for previous, current in pairwise((None, *self.passes)):
            assert current
            buffers = {buffer for op in current.ops for buffer in op.buffers}
            if not (buffers & touched) <= set(current.inputs) <= offered:
                raise ValueError(f"the pass {current.name} shares a buffer that is not an input and an earlier output")
            if current.follows and (not previous or current.follows != previous.name):
                raise ValueError(f"the pass {current.name} does not come just after {current.follows}")
            touched |= buffers
            offered.update(current.outputs.values())

    @classmethod
    def of(cls, ops: Iterable[Op], **outputs: Buffer) -> "Trace":
        """A trace whose one pass is the model's."""
        return cls((Pass(MODEL, tuple(ops), outputs=outputs),))

    @property
    def model(self) -> Pass:
        return self.passes[0]

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """The ops of every pass, in order. Back ends know an op by its index here."""
        return tuple(op for each in self.passes for op in each.ops)

    def _distinct(self, kind: type[T]) -> tuple[T, ...]:
        return tuple(dict.fromkeys(node for op in self.ops for node in op.nodes if type(node) is kind))

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return self._distinct(Weight)

    @cached_property
    def matrices(self) -> tuple[Weight, ...]:
        """The weights that some op multiplies by or looks rows up in."""
        used: list[Weight] = []
        for op in self.ops:
            used += [op.table] if isinstance(op, Embed | LookUpRows) else op.matrices
        return tuple(dict.fromkeys(used))

    @cached_property
    def tables(self) -> tuple[Weight, ...]:
        """The matrices that are only read by rows. An embedding that is also the head is not one."""
        multiplied = {matrix for op in self.ops for matrix in op.matrices}
        return tuple(matrix for matrix in self.matrices if matrix not in multiplied)

    @cached_property
    def routed(self) -> tuple[Weight, ...]:
        """The weights of the routed experts. The first axis of each is the experts."""
        return tuple(dict.fromkeys(each for op in self.ops if isinstance(op, FusedMoe) for each in op.find(Weight)))

    @property
    def experts(self) -> int:
        """Number of routed experts in a layer, at most."""
        return max((weight.shape[0] for weight in self.routed), default=0)

    @cached_property
    def readers(self) -> dict[Buffer, tuple[Weight, ...]]:
        """The matrices that multiply each buffer."""
        readers: dict[Buffer, tuple[Weight, ...]] = {}
        for op in self.ops:
            for buffer, matrices in op.products.items():
                readers[buffer] = readers.get(buffer, ()) + matrices
        return readers

    @cached_property
    def writers(self) -> dict[Buffer, Op]:
        """The last op to write each buffer that is multiplied, unless the op that multiplies it makes it too."""
        return {op.buffers[-1]: op for op in self.ops if op.buffers[-1] in self.readers}

    @cached_property
    def updates(self) -> tuple[LowRank, ...]:
        """What adapters add to the linears."""
        return self._distinct(LowRank)

    @cached_property
    def low_rank_ops(self) -> tuple[AddLowRank, ...]:
        """The ops that apply those."""
        return tuple(op for op in self.ops if isinstance(op, AddLowRank))

    @cached_property
    def caches(self) -> tuple[PagedCache, ...]:
        return self._distinct(PagedCache)

    @cached_property
    def states(self) -> tuple[FixedState, ...]:
        return self._distinct(FixedState)

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        return self._distinct(Rope)

    @cached_property
    def samplers(self) -> dict[str, Sample]:
        """The op that samples in a step of each pass. A step of a pass that is left out returns no tokens."""
        samplers = {}
        for name, indices in self.op_ranges.items():
            for index in indices:
                if isinstance(op := self.ops[index], Sample):
                    samplers[name] = op
        return samplers

    @property
    def vocabulary(self) -> int:
        """The width of the logits from which the model's pass samples, or 0 if it does not."""
        return self.samplers[MODEL].logits.width if MODEL in self.samplers else 0

    @property
    def pooled(self) -> Buffer | None:
        """The output of a model that embeds or reranks."""
        return self.model.outputs.get(POOLED)

    @cached_property
    def image_inputs(self) -> tuple[Buffer, ...]:
        """The buffers that the host writes for the spans that have images."""
        return tuple(dict.fromkeys(buffer for op in self.ops for buffer in image_inputs(op) if buffer))

    @cached_property
    def needs_whole_texts(self) -> bool:
        """Whether all the rows of a sequence must be in one step, since some op reads them together."""
        return any(
            (isinstance(op, PagedAttention) and op.whole_span)
            or (isinstance(op, PoolRows) and op.pooling != "lasttoken")
            for op in self.model.ops
        )

    @cached_property
    def op_ranges(self) -> dict[str, range]:
        """The ops that a step of each pass runs, with those of the pass that it follows."""
        ranges: dict[str, range] = {}
        end = 0
        for each in self.passes:
            start = ranges[each.follows].start if each.follows else end
            end += len(each.ops)
            ranges[each.name] = range(start, end)
        return ranges

    @cached_property
    def segments(self) -> dict[str, list[tuple[range, Exchange | Handover | None]]]:
        """What a back end on the host does alone, between the ops that Python must run."""
        return self.cut_at(Exchange | Handover)

    def cut_at(self, kind: type[Op] | UnionType) -> dict[str, list[tuple[range, Any]]]:
        """Each of `op_ranges`, as the runs between ops of a kind, each with the op that follows it or None.

        A pass that follows another begins with the same runs, so the two share what is prepared for those.
        """
        segments: dict[str, list[tuple[range, Op | None]]] = {}
        for each in self.passes:
            name = each.name
            segments[name] = segments[each.follows].copy() if each.follows else []
            indices = self.op_ranges[name][-len(each.ops) :]
            start = indices.start
            for index in indices:
                if isinstance(op := self.ops[index], kind):
                    segments[name].append((range(start, index), op))
                    start = index + 1
            segments[name].append((range(start, indices.stop), None))
        return segments

    @cached_property
    def group_sizes(self) -> set[int]:
        """How many ranks take part in its sums and gathers."""
        sums = {op.ranks for op in self.ops if isinstance(op, AllReduce)}
        return sums | {op.x.axis.ranks for op in self.ops if isinstance(op, AllGather)}

    @cached_property
    def active_share(self) -> float:
        """The share of a step's rows that an expert gets, on average. It is 1 without experts."""
        routed = (op for op in self.ops if isinstance(op, FusedMoe))
        return min((op.top_k / (op.experts.size * op.experts.ranks) for op in routed), default=1.0)

    @cached_property
    def lifetimes(self) -> dict[Buffer, range]:
        """The ops during which each buffer holds something."""
        lifetimes: dict[Buffer, range] = {}
        for index, op in enumerate(self.ops):
            for buffer in op.buffers:
                start = lifetimes[buffer].start if buffer in lifetimes else index
                lifetimes[buffer] = range(start, index + 1)
        outputs = (buffer for each in self.passes for buffer in each.outputs.values())
        return lifetimes | dict.fromkeys(outputs, range(len(self.ops)))


@dataclass(frozen=True)
class ShardPosition:
    """Which rank of a stage runs a program, and which of each kind of share it holds."""

    rank: int = 0
    shares: Mapping[Across, int] = field(default_factory=dict)

    def first(self, axis: Axis) -> int:
        """The index at which this rank's share of the vocabulary, or of the experts, begins."""
        return self.shares.get(axis.across, 0) * axis.size if axis.ranks > 1 else 0

    def leads(self, ranks: int) -> bool:
        """Whether this is the first of a group of that many ranks."""
        return self.rank % ranks == 0

    def bias(self, linear: Linear) -> Weight | None:
        """The bias that this rank adds. Of the ranks whose products are summed, only one does."""
        return linear.bias if self.leads(linear.inputs.ranks) else None


@dataclass(frozen=True, eq=False)
class Program:
    """A trace with everything that fixes its sizes."""

    trace: Trace
    formats: Mapping[Weight, Format]
    cache_format: Format
    limits: Limits
    shard: ShardPosition = field(default_factory=ShardPosition)
    offload: Offload = field(default_factory=Offload)

    @cached_property
    def windows(self) -> list[int]:
        """The sliding windows of the caches that hold only their window."""
        return sorted({cache.window for cache in self.trace.caches if cache.window and cache.rolls(self.limits)})

    def weight_bytes(self, weight: Weight) -> int:
        return self.formats[weight].weight_bytes(weight)

    def row_bytes(self, weight: Weight) -> int:
        return self.weight_bytes(weight) * weight.shape[-1] // weight.elements

    def rotation(self, buffer: Buffer) -> int:
        """The width of the Hadamard transform that a buffer's readers need, or 0. Admission sees that they agree."""
        return max((self.formats[matrix].rotation for matrix in self.trace.readers.get(buffer, ())), default=0)

    def capacity(self, rows: Rows) -> int:
        """Number of rows that a buffer has room for."""
        return self.limits.rows if rows is Rows.STEP else self.limits.outputs

    @property
    def vocabulary(self) -> int:
        return self.trace.vocabulary

    def work(self, load: Load, pass_name: str = MODEL) -> Work:
        """What one step of a pass must read, send and compute."""
        work = Work()
        for index in self.trace.op_ranges[pass_name]:
            self.trace.ops[index].count(work, self, load)
        return work
