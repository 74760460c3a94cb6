"""Grouped-query attention over a paged cache."""

from dataclasses import dataclass
from typing import Protocol

from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, Linear, RmsNorm, Weight


@dataclass(frozen=True)
class OutputGate:
    """A factor on the attention's result, activation(linear(x)), for each head or for each channel."""

    linear: Linear
    activation: str = "sigmoid"


class RunIndexer(Protocol):
    """A frozen dataclass that chooses the runs of tokens which each row attends to. See `PagedSparseAttention`."""

    @property
    def run(self) -> int: ...

    @property
    def tail(self) -> bool: ...

    def select(self, rec: Recorder, x: Buffer) -> Buffer: ...


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention: residual += post_norm(o(attention(norm(residual)))).

    `qkv` is (q, k, v), one matrix that fuses them, (q, k) where k serves as v, or q alone in a layer that reads an
    earlier layer's KV cache.
    """

    norm: RmsNorm | None
    qkv: tuple[Linear, ...]
    o: Linear
    q_norm: RmsNorm | None
    k_norm: RmsNorm | None
    rope: Rope | None
    cache: PagedCache
    scale: float
    gated: bool = False  # each head of q is followed by a gate for that head's result
    norms_span_heads: bool = False  # q_norm and k_norm take all the heads as one row
    v_norm_eps: float | None = None
    soft_cap: float | None = None
    sinks: Weight | None = None
    post_norm: RmsNorm | None = None
    whole_span: bool = False  # see PagedAttention
    query_scale: ops.QueryScale | None = None
    late_norm_eps: float | None = None  # see RopeAndCache
    chunked: bool = False  # see PagedAttention
    output_gate: OutputGate | None = None
    value_scale: float = 1.0
    indexer: RunIndexer | None = None
    query_offset: int = 0  # see RopeQueries

    @classmethod
    def named(
        cls,
        name: str,
        norm: RmsNorm,
        heads: Axis,
        kv_heads: Axis,
        rope: Rope | None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norms: bool = False,
        gated: bool = False,
        window: int | None = None,
    ) -> "Attention":
        """The block with the tensor names of Llama's `self_attn`."""
        hidden = norm.scale.axes[0]
        head = Axis.replicated("head", heads.width)
        outputs = {"q": heads.widened(2 * heads.width) if gated else heads, "k": kv_heads, "v": kv_heads}
        return cls(
            norm=norm,
            qkv=tuple(Linear.named(f"{name}.{x}_proj", axis, hidden, bias=qkv_bias) for x, axis in outputs.items()),
            o=Linear.named(f"{name}.o_proj", hidden, heads, bias=out_bias),
            q_norm=RmsNorm.named(f"{name}.q_norm", head, norm.eps, norm.offset) if head_norms else None,
            k_norm=RmsNorm.named(f"{name}.k_norm", head, norm.eps, norm.offset) if head_norms else None,
            rope=rope,
            cache=PagedCache(name, kv_heads, window),
            scale=heads.width**-0.5,
            gated=gated,
        )

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        self.mix(rec, rec.branch_input(residual, self.norm), residual)
        return residual

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None:
        """out += post_norm(o(attention(x))), for an x that is already normed."""
        q, *kv = rec.project(x, *self.qkv)
        if q.axis.pieces:
            q, *kv = rec.split(q)
        if self.gated:
            q, gate = rec.split(q, self.o.inputs, self.o.inputs, by_head=True)
        if kv:
            self._rope_and_cache(rec, q, kv[0], kv[-1])
        else:
            rec.add(ops.RopeQueries(self.q_norm, self.rope, q, offset=self.query_offset))
        if self.query_scale:
            rec.add(ops.ScaleQueries(self.query_scale, q))
        attended = self._attend(rec, x, q)
        if self.gated:
            rec.add(ops.MulGate(gate, "sigmoid", attended))
        if self.output_gate:
            (gate,) = rec.project(x, self.output_gate.linear)
            rec.add(ops.MulGate(gate, self.output_gate.activation, attended))
        rec.linear_add(out, attended, self.o, self.post_norm)

    def _attend(self, rec: Recorder, x: Buffer, q: Buffer) -> Buffer:
        if not self.indexer:
            options = (self.soft_cap, self.sinks, self.whole_span, self.chunked)
            return rec.paged_attention(q, self.cache, self.scale, *options)
        assert not (self.soft_cap or self.sinks or self.whole_span or self.chunked)
        chosen = self.indexer.select(rec, x)
        out = Buffer("attended", q.axis, q.rows, operand=True)
        rec.add(ops.PagedSparseAttention(q, self.cache, chosen, self.indexer.run, self.indexer.tail, self.scale, out))
        return out

    def _rope_and_cache(self, rec: Recorder, q: Buffer, k: Buffer, v: Buffer) -> None:
        if self.value_scale != 1:
            rec.add(ops.Elementwise(scale=self.value_scale, x=v, out=v))
        q_norm = self.q_norm
        k_norm = self.k_norm
        if self.norms_span_heads and q_norm and k_norm:
            rec.normalize_in_place(q, q_norm)
            rec.normalize_in_place(k, k_norm)
            q_norm = None
            k_norm = None
        rec.rope_and_cache((q, k, v), self.rope, self.cache, q_norm, k_norm, self.v_norm_eps, self.late_norm_eps)
