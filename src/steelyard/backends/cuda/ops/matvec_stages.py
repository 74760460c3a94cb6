"""The stages of a `matvec` launch: which of a step's ops each does, and whether the kernel takes them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steelyard.backends.cuda.common import adapters
from steelyard.backends.cuda.common.structs import ROW_GROUP
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import FLOAT_TYPES
from steelyard.backends.cuda.ops.project_rope import projected_for_rope
from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer
from steelyard.spec.weights import Linear

MOST_STAGES = 4
MOST_PRODUCTS = 4

_QUANTIZED = ("Q4_K", "Q5_K", "Q6_K")
_WIDTHS = range(4096, 32 * 1024 + 1, 256)
_MOST_FLOAT_ROWS = 256
_WIDEST_NORMED = 8 * 1024  # token that fits in a block's spare registers
_HEAD_SIZES = (32, 64, 128, 256)  # that neighbouring lanes of one warp hold
_TAPS = 4

_Norm = ops.Normalize | ops.NormalizeThenGate
_Matmul = ops.Project | ops.LinearAdd | ops.GatedLinear


class Work(NamedTuple):
    """One stage: matmuls of one input, with the norm just before them and what takes their results as they come."""

    matmuls: Sequence[_Matmul]
    linears: Sequence[Linear]
    outs: Sequence[Buffer]  # a gate and its up have one between them
    normalize: _Norm | None = None
    after: ops.CausalConv1d | ops.RopeAndCache | ops.Activate | None = None  # the last is an adapted gate's
    update: ops.AddLowRank | None = None  # of its one matmul

    @property
    def x(self) -> Buffer:
        return self.matmuls[0].x

    @property
    def results(self) -> int:
        return sum(out.width for out in self.outs)

    @property
    def readers(self) -> list[ops.Op]:
        """Its ops that read x."""
        return [op for op in (*self.matmuls, self.update) if op]

    @property
    def gate(self) -> ops.GatedLinear | ops.Activate | None:
        last = self.after or self.matmuls[0]
        return last if isinstance(last, ops.GatedLinear | ops.Activate) else None

    @property
    def taken(self) -> list[ops.Op]:
        return [op for op in (self.normalize, *self.readers, self.after) if op]


def leading_stages(ctx: Context, following: Sequence[ops.Op]) -> Iterator[Work]:
    """Those that one launch can take from the start of some ops. It has room for one convolution or RoPE."""
    rows = following[0].rows
    for _ in range(MOST_STAGES):
        work = _stage(ctx, following) if following else None
        if not work or any(op.rows is not rows for op in work.taken):
            return
        yield work
        if work.after and not work.gate:
            return
        following = following[len(work.taken) :]


def _stage(ctx: Context, following: Sequence[ops.Op]) -> Work | None:
    normalize = following[0] if isinstance(following[0], _Norm) else None
    later = following[1:] if normalize else following
    work = leading_matmuls(ctx, later)
    if not work or not can_multiply(ctx, work) or (normalize and not _can_normalize(normalize, work)):
        return None
    # Some blocks write while others still read, and a buffer's place is given away after its last op.
    touched = [*work.outs, *(normalize.buffers[:-1] if normalize else [])]
    if not (normalize and ctx.ends_in(work.x, work.readers)):
        touched.append(work.x)
    if not ctx.are_apart(touched):
        return None
    work = work._replace(normalize=normalize)
    rest = later[len(work.readers) :]
    if pair := projected_for_rope(ctx, [*work.matmuls, *rest]):
        return work._replace(after=pair[1])
    convolve = _convolution_after(ctx, work, rest)
    return work._replace(after=convolve) if convolve and ctx.are_apart([*touched, *convolve.outs]) else work


def leading_matmuls(ctx: Context, following: Sequence[ops.Op]) -> Work | None:
    match following:
        case [ops.Project() | ops.LinearAdd() as base, ops.AddLowRank() as update, *later]:
            activate = adapters.gate_after(ctx, base, later)
            outs = [activate.out] if activate else adapters.results_of(base)
            return Work([base], base.find(Linear), outs, after=activate, update=update)
        case [ops.Project() as first, ops.Project(), ops.AddLowRank(), *_]:
            return Work([first], first.linears, first.outs)
        case [ops.Project() as first, ops.Project() as second, *_] if (
            second.x is first.x and len(first.outs + second.outs) <= MOST_PRODUCTS
        ):
            return Work([first, second], first.linears + second.linears, first.outs + second.outs)
        case [ops.Project() as project, *_]:
            return Work([project], project.linears, project.outs)
        case [ops.LinearAdd() as add, *_]:
            return Work([add], [add.linear], [add.residual])
        case [ops.GatedLinear() as gated, *_]:
            return Work([gated], [gated.gate, gated.up], [gated.out])
    return None


def can_multiply(ctx: Context, work: Work) -> bool:
    """The kernel takes K-quants, and a few rows of floats beside them. Whole matrices of floats gain nothing by it."""
    if work.update and adapters.factor_type(ctx, work.update) == adapters.MIXED:
        return False  # code for every type would outgrow the instruction cache
    formats = {linear.matrix: ctx.program.formats[linear.matrix].name for linear in work.linears}
    quantized = [matrix for matrix, format in formats.items() if format not in FLOAT_TYPES]
    known = all(formats[matrix] in _QUANTIZED and matrix.shape[0] % ROW_GROUP == 0 for matrix in quantized)
    float_rows = sum(matrix.shape[0] for matrix in formats if matrix not in quantized)
    alike = len(set(formats.values())) == 1 or not work.gate
    return bool(quantized) and known and float_rows <= _MOST_FLOAT_ROWS and alike and work.x.width in _WIDTHS


def _can_normalize(op: _Norm, work: Work) -> bool:
    if isinstance(op, ops.NormalizeThenGate) and (op.norm.scale.elements not in _HEAD_SIZES or op.activation != "silu"):
        return False
    return op.x.width <= _WIDEST_NORMED and work.x is op.out and op.out.rows is op.x.rows


def _convolution_after(ctx: Context, work: Work, later: Sequence[ops.Op]) -> ops.CausalConv1d | None:
    """The convolution that alone reads the first result, if it is of the delta net's kind."""
    match later:
        case [
            ops.CausalConv1d(convolution=ops.Convolution(activation="silu", bias=None, dilation=1) as rule) as op,
            *_,
        ]:
            feeds = isinstance(work.matmuls[0], ops.Project) and op.inputs == (work.outs[0],)
            plain = rule.kernel_size == _TAPS and ctx.program.formats[rule.taps] == F32
            return op if feeds and plain and ctx.ends_in(work.outs[0], [op]) else None
    return None
