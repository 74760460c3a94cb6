"""The recorder, which a block's `forward` calls. Each method appends an op and returns the buffer that it writes."""

from typing import Any

from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Op, Rows
from steelyard.spec.program import MODEL, Pass, Trace
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear, Norm, RmsNorm, Weight


class Recorder:
    def __init__(self, sharing_experts: int = 1) -> None:
        self.sharing_experts = sharing_experts  # data-parallel replicas
        self.kept: dict[str, Any] = {}  # what a block leaves for later layers, besides the residual
        self._ops: list[Op] = []
        self._layer_starts: list[int] = []
        self._partial: dict[Buffer, int] = {}
        self._written: set[Buffer] = set()

    def add(self, op: Op) -> None:
        """Append an op. A sum that is spread over ranks is all-reduced only when it is read, so once for a block."""
        for each in ops.with_adapters_apart(op):
            self._append(each)

    def _append(self, op: Op) -> None:
        shares = op.partial_sums()
        for buffer in op.buffers:
            if self._partial.get(buffer) != shares.get(buffer):
                self.complete(buffer)
        for buffer, ranks in shares.items():
            if ranks > 1 and buffer not in self._partial:
                self._partial[buffer] = ranks
                if buffer in self._written:
                    self._ops.append(ops.ClearUnlessLeader(buffer, ranks))
        self._written.update(op.buffers)
        self._ops.append(op)

    def complete(self, buffer: Buffer) -> None:
        """Record the all-reduce of a buffer, if it holds only this rank's share of a sum."""
        if buffer in self._partial:
            self._ops.append(ops.AllReduce(buffer, self._partial.pop(buffer)))

    def start_layer(self) -> None:
        """Mark the start of a layer, where a pipeline may be cut."""
        for buffer in list(self._partial):
            self.complete(buffer)
        self._layer_starts.append(len(self._ops))

    def embed(self, table: Weight, scale: float = 1.0) -> Buffer:
        out = Buffer("residual", table.axes[1], Rows.STEP)
        self.add(ops.Embed(table, out, scale))
        return out

    def normalize(self, x: Buffer, norm: Norm, rows: Rows = Rows.STEP) -> Buffer:
        out = Buffer("normed", x.axis, rows, operand=True)
        self.add(ops.LayerNormalize(x, norm, out) if isinstance(norm, LayerNorm) else ops.Normalize(x, norm, out))
        return out

    def branch_input(self, residual: Buffer, norm: RmsNorm | None) -> Buffer:
        """What a block's first matrices multiply: the residual after `norm`, or a copy of it where there is none."""
        return self.normalize(residual, norm) if norm else self.as_operand(residual)

    def as_operand(self, x: Buffer) -> Buffer:
        """A copy of float32 rows that matrices can multiply."""
        out = Buffer("copied", x.axis, x.rows, operand=True)
        self.add(ops.Elementwise(x=x, out=out))
        return out

    def output_rows(self, x: Buffer, norm: Norm | None) -> Buffer:
        """What a head multiplies: the rows that need logits, after `norm` if there is one."""
        if norm:
            return self.normalize(x, norm, Rows.OUTPUT)
        out = Buffer("copied", x.axis, Rows.OUTPUT, operand=True)
        self.add(ops.TakeOutputRows(x, out))
        return out

    def normalize_in_place(self, x: Buffer, norm: RmsNorm) -> None:
        """A norm over channels that ranks share out needs one number a row from each of them."""
        squares = None
        if x.axis.ranks > 1:
            squares = Buffer("squares", Axis.replicated("sum", 1), x.rows)
            self.add(ops.SumSquares(x, squares))
        self.add(ops.NormalizeInPlace(norm, squares, x))

    def zeros(self, name: str, like: Buffer) -> Buffer:
        out = Buffer(name, like.axis, like.rows)
        self.add(ops.Elementwise(scale=0.0, out=out))
        return out

    def project(self, x: Buffer, *linears: Linear) -> tuple[Buffer, ...]:
        outs = tuple(Buffer(linear.outputs.name, linear.outputs, x.rows) for linear in linears)
        self.add(ops.Project(x, linears, outs))
        return outs

    def split(self, x: Buffer, *axes: Axis, by_head: bool = False) -> tuple[Buffer, ...]:
        outs = tuple(Buffer(axis.name, axis, x.rows) for axis in axes or x.axis.pieces)
        self.add(ops.Split(x, outs, by_head))
        return outs

    def gated_linear(
        self, x: Buffer, gate: Linear, up: Linear, activation: str = "silu", limit: float | None = None
    ) -> Buffer:
        out = Buffer("gated", gate.outputs, x.rows, operand=True)
        self.add(ops.GatedLinear(x, gate, up, out, activation, limit))
        return out

    def activate(
        self, x: Buffer, activation: str, axis: Axis, limit: float | None = None, up: Buffer | None = None
    ) -> Buffer:
        out = Buffer("activated", axis, x.rows, operand=True)
        self.add(ops.Activate(x, activation, out, limit, up=up))
        return out

    def linear_add(self, residual: Buffer, x: Buffer, linear: Linear, norm: RmsNorm | None = None) -> None:
        """residual += norm(linear(x))"""
        if norm:
            self.add(ops.NormalizeAdd(self.project(x, linear)[0], norm, residual))
        else:
            self.add(ops.LinearAdd(x, linear, residual))

    def rope_and_cache(
        self,
        qkv: tuple[Buffer, ...],
        rope: Rope | None,
        cache: PagedCache,
        q_norm: RmsNorm | None = None,
        k_norm: RmsNorm | None = None,
        v_norm_eps: float | None = None,
        late_norm_eps: float | None = None,
    ) -> Buffer:
        q, k, v = qkv
        if rope:
            self.add(ops.RopeAndCache(q, k, v, q_norm, k_norm, rope, cache, v_norm_eps, late_norm_eps))
        else:
            assert not (q_norm or k_norm or v_norm_eps or late_norm_eps)
            self.add(ops.CacheStore(cache, (k, v)))
        return q

    def paged_attention(
        self,
        q: Buffer,
        cache: PagedCache,
        scale: float,
        soft_cap: float | None = None,
        sinks: Weight | None = None,
        whole_span: bool = False,
        chunked: bool = False,
    ) -> Buffer:
        values = q.axis.widened(cache.narrow_values) if cache.narrow_values else q.axis
        out = Buffer("attended", values, q.rows, operand=True)
        self.add(ops.PagedAttention(q, cache, scale, out, soft_cap, sinks, whole_span, chunked))
        return out

    def gathered(self, x: Buffer) -> Buffer:
        """All the channels of a buffer that ranks share out."""
        if x.axis.whole is None:
            return x
        out = Buffer(x.name, x.axis.whole, x.rows)
        self.add(ops.AllGather(x, out))
        return out

    def sample(self, logits: Buffer) -> None:
        self.add(ops.Sample(logits))

    def finish(self, **outputs: Buffer) -> Trace:
        """A trace whose one pass, the model's, is what was recorded."""
        return Trace((Pass(MODEL, tuple(self._ops), (), outputs, tuple(self._layer_starts)),))
