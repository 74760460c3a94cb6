"""The feed-forward block."""

from dataclasses import dataclass

from steelyard.spec.ops import Buffer
from steelyard.spec.recorder import Recorder
from steelyard.spec.weights import Axis, Linear, RmsNorm

GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class FeedForward:
    """The matrices of an MLP or of stacked experts: down(activation(gate(x)) * up(x)).

    `inner` is (gate, up), one matrix that fuses them, or up alone. `limit` is as in `GatedLinear`.
    """

    inner: tuple[Linear, ...]
    down: Linear
    activation: str = "silu"
    limit: float | None = None
    interleaved: bool = False  # a fused matrix's rows alternate between gate and up; for experts only
    weighs_input: bool = False  # see FusedMoe
    soft_caps: tuple[float, float] | None = None  # likewise

    @property
    def gated(self) -> bool:
        return sum(linear.outputs.size for linear in self.inner) == 2 * self.down.inputs.size

    @classmethod
    def named(
        cls,
        name: str,
        *axes: Axis,
        modules: tuple[str, ...] = GATE_UP_DOWN,
        bias: bool = False,
        activation: str = "silu",
        limit: float | None = None,
    ) -> "FeedForward":
        """The matrices `{name}.{module}`, the last being down. `axes` are (hidden, inner), after any experts."""
        *experts, hidden, inner = axes
        first = tuple(Linear.named(f"{name}.{module}", *experts, inner, hidden, bias=bias) for module in modules[:-1])
        down = Linear.named(f"{name}.{modules[-1]}", *experts, hidden, inner, bias=bias)
        return cls(first, down, activation, limit)

    def activate(self, rec: Recorder, x: Buffer) -> Buffer:
        """Record everything up to the input of `down`."""
        if len(self.inner) == 2 and self.activation != "offset_swiglu":  # which no fast back end fuses into a matmul
            return rec.gated_linear(x, self.inner[0], self.inner[1], self.activation, self.limit)
        assert not self.interleaved
        projected, *up = rec.project(x, *self.inner)
        return rec.activate(projected, self.activation, self.down.inputs, self.limit, *up)


@dataclass(frozen=True)
class Mlp:
    """An MLP block, with a norm before it, after it or both."""

    norm: RmsNorm | None
    feed_forward: FeedForward
    post_norm: RmsNorm | None = None

    def forward(self, rec: Recorder, residual: Buffer) -> Buffer:
        self.add(rec, residual, residual)
        return residual

    def add(self, rec: Recorder, x: Buffer, out: Buffer) -> None:
        """out += post_norm(feed_forward(norm(x)))"""
        self.mix(rec, rec.branch_input(x, self.norm), out)

    def mix(self, rec: Recorder, x: Buffer, out: Buffer) -> None:
        """The same, for an x that is already normed."""
        activated = self.feed_forward.activate(rec, x)
        rec.linear_add(out, activated, self.feed_forward.down, self.post_norm)
