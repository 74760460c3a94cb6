"""The ops of a program: coarse, already fused, and free of any architecture.

`backends/reference` is the executable definition of each op and variant that runs. Ops of other blocks
are in the `*_ops` modules beside this one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.tree import nodes, variant, variants
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program

T = TypeVar("T")


class Rows(Enum):
    """Which run-time count gives a buffer's live rows."""

    STEP = "step"  # one for each token of the step
    OUTPUT = "output"  # one for each token that needs logits


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations, row-major and unpadded: float32, or for an `operand` whatever matrix kernels read."""

    name: str
    axis: Axis
    rows: Rows
    operand: bool = False

    @property
    def width(self) -> int:
        return self.axis.size


@dataclass(frozen=True, eq=False)
class Op:
    """Fields name everything that the op touches; the last buffer among them is one that it writes."""

    @cached_property
    def nodes(self) -> list[Any]:
        return nodes(self, leaves=(Weight, Buffer, Axis, PagedCache, FixedState))

    def find(self, kind: type[T]) -> list[T]:
        return [node for node in self.nodes if type(node) is kind]

    @cached_property
    def buffers(self) -> list[Buffer]:
        return self.find(Buffer)

    @cached_property
    def matrices(self) -> tuple[Weight, ...]:
        return tuple(linear.matrix for linear in self.find(Linear))

    @property
    def products(self) -> dict[Buffer, tuple[Weight, ...]]:
        """Its matrices, by the buffer that they multiply."""
        return {self.buffers[0]: self.matrices} if self.matrices else {}

    @property
    def rows(self) -> Rows:
        """Which count the op's work follows."""
        return self.buffers[-1].rows

    def variants(self) -> Iterator[str]:
        """What it asks for beyond the plainest op of its kind. Admission looks each up in the kernel table."""
        for node in self.nodes:
            yield from variants(node)
            if hasattr(node, "activation"):
                yield f"the activation {node.activation}"

    def partial_sums(self) -> dict[Buffer, int]:
        """The buffers that the op leaves holding one rank's share of a sum, each with how many ranks have a share."""
        return {}

    def count(self, work: Work, program: "Program", load: Load) -> None:
        """Read each weight once, multiply each live row by each matrix, and read and write each fixed state."""
        live = load.rows if self.rows is Rows.STEP else load.sequences
        work.read += sum(map(program.weight_bytes, self.find(Weight)))
        work.read += 2 * load.sequences * sum(state.sequence_bytes for state in self.find(FixedState))
        for matrix in self.matrices:
            work.operations[program.formats[matrix]] += 2 * live * matrix.elements


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """out = scale * table[tokens]. A rank writes zeros for tokens whose rows it does not hold."""

    table: Weight
    out: Buffer
    scale: float = variant(1.0, "a scaled embedding")

    def partial_sums(self) -> dict[Buffer, int]:
        return {self.out: self.table.axes[0].ranks}

    def count(self, work: Work, program: "Program", load: Load) -> None:
        work.read += load.rows / self.table.axes[0].ranks * program.row_bytes(self.table)


@dataclass(frozen=True, eq=False)
class Normalise(Op):
    """out = norm(x). Where `out` has output rows, it takes only those rows of x."""

    x: Buffer
    norm: RmsNorm
    out: Buffer


@dataclass(frozen=True, eq=False)
class NormaliseInPlace(Op):
    """x = norm(x)"""

    norm: RmsNorm
    x: Buffer


@dataclass(frozen=True, eq=False)
class Clear(Op):
    """out = 0, for ops that add to it."""

    out: Buffer


@dataclass(frozen=True, eq=False)
class Rescale(Op):
    """x *= factor, a learnt number."""

    factor: Weight
    x: Buffer


@dataclass(frozen=True, eq=False)
class SoftCap(Op):
    """x = cap * tanh(x / cap)"""

    cap: float
    x: Buffer


@dataclass(frozen=True, eq=False)
class Project(Op):
    """outs[i] = linears[i](x), for up to three projections of one input."""

    x: Buffer
    linears: tuple[Linear, ...]
    outs: tuple[Buffer, ...]

    def partial_sums(self) -> dict[Buffer, int]:
        return {out: linear.inputs.ranks for linear, out in zip(self.linears, self.outs, strict=True)}


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """out = activation(gate(x)) * up(x), with gate(x) at most `limit` and up(x) within it."""

    x: Buffer
    gate: Linear
    up: Linear
    out: Buffer
    activation: str = "silu"
    limit: float | None = variant(None, "a clamped gate")


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """out = activation(x), for an MLP without a gate. Where x is twice as wide, its halves are gate and up."""

    x: Buffer
    activation: str
    out: Buffer


@dataclass(frozen=True, eq=False)
class Weigh(Op):
    """x *= activation(gate), in place. A gate of one channel applies to the whole row."""

    gate: Buffer
    activation: str
    x: Buffer


@dataclass(frozen=True, eq=False)
class Unfuse(Op):
    """Take apart the result of a projection that is stored fused."""

    x: Buffer
    outs: tuple[Buffer, ...]
    by_head: bool = False  # the pieces alternate head by head, and do not follow one another

    @property
    def turns(self) -> int:
        """How often each piece comes in a row of x."""
        return self.x.axis.parts if self.by_head else 1


@dataclass(frozen=True, eq=False)
class Capture(Op):
    """Piece number `index` of out = x"""

    x: Buffer
    index: int
    out: Buffer


@dataclass(frozen=True, eq=False)
class Accumulate(Op):
    """residual += linear(x)"""

    x: Buffer
    linear: Linear
    residual: Buffer

    def partial_sums(self) -> dict[Buffer, int]:
        return {self.residual: self.linear.inputs.ranks}


@dataclass(frozen=True, eq=False)
class AddNormed(Op):
    """residual += norm(x)"""

    x: Buffer
    norm: RmsNorm
    residual: Buffer


@dataclass(frozen=True, eq=False)
class RotateAndStore(Op):
    """q = rope(q_norm(q)) in place; rope(k_norm(k)) and v enter the cache. Norms apply to each head."""

    q: Buffer
    k: Buffer
    v: Buffer
    q_norm: RmsNorm | None
    k_norm: RmsNorm | None
    rope: Rope
    cache: PagedCache
    v_norm_eps: float | None = variant(None, "a norm on values")  # it has no learnt scale


@dataclass(frozen=True, eq=False)
class RotateQueries(Op):
    """q = rope(q_norm(q)) in place, for a layer that reads another layer's cache."""

    q_norm: RmsNorm | None
    rope: Rope | None
    q: Buffer


@dataclass(frozen=True, eq=False)
class Store(Op):
    """The entries enter the cache as they are, one for each of its planes."""

    cache: PagedCache
    entries: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Attend(Op):
    """out = softmax(scale * q @ K.T) @ V, over the row's own sequence up to its own position, within the window.

    Scores pass through `soft_cap` as in `SoftCap`. A head's sink is one more score, whose value is zero.
    """

    q: Buffer
    cache: PagedCache
    scale: float
    out: Buffer
    soft_cap: float | None = variant(None, "a soft cap on attention scores")
    sinks: Weight | None = variant(None, "attention sinks")
    whole_span: bool = variant(False, "attention to a whole block")  # each row sees as far as its span's last

    def count(self, work: Work, program: "Program", load: Load) -> None:
        super().count(work, program, load)
        work.read += load.touched(self.cache.window) * self.cache.entry_bytes(program.cache_format)
        work.operations[program.cache_format] += 4 * load.rows * load.seen(self.cache.window) * self.q.width


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Draw one stamped token from each row of logits. It may spoil the logits."""

    logits: Buffer
