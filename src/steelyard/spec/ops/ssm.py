"""The ops of layers that keep a fixed state in place of a cache. Each takes a sequence's rows in order."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from steelyard.spec.formats import BF16, F32
from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Axis, RmsNorm, Weight
from steelyard.spec.work import Load, Work

if TYPE_CHECKING:
    from steelyard.spec.program import Program


@dataclass(frozen=True)
class Convolution:
    """y[t] = activation(bias + the sum over i of taps[-1 - i] * x[t - dilation * i]), channel by channel."""

    taps: Weight
    activation: str
    history: FixedState  # the inputs before the step's first, as far as the taps reach; unrounded, as the step's are
    bias: Weight | None = None
    dilation: int = 1

    @classmethod
    def named(
        cls, name: str, channels: Axis, taps: int, activation: str, bias: bool = False, dilation: int = 1
    ) -> "Convolution":
        return cls(
            Weight(f"{name}.weight", (channels, Axis.replicated("inputs", 1), Axis.replicated("taps", taps))),
            activation,
            FixedState(name, (channels, Axis.replicated("earlier tokens", (taps - 1) * dilation)), F32),
            Weight(f"{name}.bias", (channels,)) if bias else None,
            dilation,
        )

    @property
    def channels(self) -> Axis:
        return self.taps.axes[0]

    @property
    def kernel_size(self) -> int:
        return self.taps.shape[-1]


@dataclass(frozen=True)
class Decay:
    """For each head, step = max(softplus(dt + bias), least_step) and decay = exp(-exp(rate) * step).

    With a `floor`, which is negative, decay = exp(floor * sigmoid(exp(rate) * (dt + bias))) instead.
    """

    rate: Weight
    bias: Weight
    exponentiated: bool  # the weight holds -exp(rate), as in GGUF
    least_step: float = 0.0
    floor: float | None = None


def _count_recurrence(work: Work, load: Load, state: FixedState, products: int) -> None:
    """Count `products` products with the state for each row. Chunked kernels do them in 16 bits, whatever is kept."""
    work.operations[BF16] += 2 * products * load.rows * math.prod(axis.size for axis in state.axes)


@dataclass(frozen=True, eq=False)
class CausalConv1d(Op):
    """outs = convolution(inputs), where the buffers of each lie side by side along the channels."""

    inputs: tuple[Buffer, ...]
    convolution: Convolution
    outs: tuple[Buffer, ...]

    def count(self, work: Work, program: "Program", load: Load) -> None:
        super().count(work, program, load)
        work.operations[BF16] += 2 * load.rows * self.convolution.taps.elements


@dataclass(frozen=True, eq=False)
class GatedDeltaRule(Op):
    """The gated delta rule (arXiv 2412.06464). With x̂ = x / sqrt(sum(x²) + 1e-6), for each value head:

        S *= decay(dt)
        S += outer(k̂, sigmoid(beta) * (v - k̂ @ S))
        out = q̂ @ S / sqrt(len(q))

    A key head serves a run of neighbouring value heads, or where `tiled`, value head i has key head i % key heads.
    dt and its bias have a channel for each head, or as in Kimi delta attention (arXiv 2510.26692) for each row of S.
    """

    q: Buffer
    k: Buffer
    v: Buffer
    beta: Buffer
    dt: Buffer
    decay: Decay
    state: FixedState  # S: (value heads, a key's channels, a value's channels)
    tiled: bool
    out: Buffer

    @property
    def key_size(self) -> int:
        return self.state.axes[1].size

    @property
    def decays_per_head(self) -> int:
        return self.dt.width // self.beta.width

    def count(self, work: Work, program: "Program", load: Load) -> None:
        super().count(work, program, load)
        _count_recurrence(work, load, self.state, products=3)


@dataclass(frozen=True, eq=False)
class SelectiveScan(Op):
    """Mamba-2's recurrence (arXiv 2405.21060). For each head:

        S = decay(dt) * S + step(dt) * outer(x, b)
        out = S @ c + skip * x

    A group of neighbouring heads shares one b and one c.
    """

    x: Buffer
    b: Buffer
    c: Buffer
    dt: Buffer
    decay: Decay
    skip: Weight
    state: FixedState  # S: (heads, a head's channels, a group's channels)
    out: Buffer

    @property
    def state_size(self) -> int:
        return self.state.axes[2].size

    def count(self, work: Work, program: "Program", load: Load) -> None:
        super().count(work, program, load)
        _count_recurrence(work, load, self.state, products=2)


@dataclass(frozen=True, eq=False)
class NormalizeThenGate(Op):
    """out = norm(x) * activation(gate), head by head."""

    x: Buffer
    gate: Buffer
    norm: RmsNorm
    out: Buffer
    activation: str = "silu"


@dataclass(frozen=True, eq=False)
class GateThenNormalize(Op):
    """out = norm(x * silu(gate)), with a mean square for each of `groups` runs of channels.

    Where a group is spread over several `ranks`, `squares` holds the result of `SumGatedSquares`.
    """

    x: Buffer
    gate: Buffer
    norm: RmsNorm
    groups: int
    squares: Buffer | None
    out: Buffer
    ranks: int = 1

    @property
    def group_width(self) -> int:
        return self.x.width // self.groups


@dataclass(frozen=True, eq=False)
class SumGatedSquares(Op):
    """out = sum((x * silu(gate))²), for a group of channels that is spread over `ranks`."""

    x: Buffer
    gate: Buffer
    ranks: int
    out: Buffer

    def partial_sums(self) -> dict[Buffer, int]:
        return {self.out: self.ranks}
