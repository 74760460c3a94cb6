"""The ops of attention residuals, where a block's input is a weighted mean of several partial sums of the residual."""

from dataclasses import dataclass

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.ops.skip_convolution import Convolved
from steelyard.spec.weights import RmsNorm, Weight

SOURCE_EPS = 1e-6


@dataclass(frozen=True)
class Query:
    """One row of a weight, whose leading axes count as one."""

    weight: Weight
    row: int = 0


@dataclass(frozen=True)
class ResidualRead:
    """out = norm(softmax(query @ S.T / sqrt(len(query))) @ S), where S is the sources, each divided by its RMS.

    That RMS takes `SOURCE_EPS`. Without a query there is one source, and out = norm(source). The norm may be absent.
    """

    sources: tuple[Buffer, ...]
    query: Query | None
    norm: RmsNorm | None
    out: Buffer


@dataclass(frozen=True, eq=False)
class AttendResiduals(Op):
    """total = base + update, and cleared = 0. Then come the reads, which may have `total` as a source.

    The update is the result of the block before, if there was one. Without a base it is the whole total.
    """

    update: Convolved | None
    base: Buffer | None
    total: Buffer | None
    cleared: Buffer | None
    reads: tuple[ResidualRead, ...]


@dataclass(frozen=True)
class MessageGate:
    """The weights with which a looped layer mixes a message from the pass before into its input."""

    down: Weight  # [rank, x's channels and then the message's]
    forget: Weight  # [channel, rank]
    gain: Weight  # likewise
    eps: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


@dataclass(frozen=True)
class GatedMessage:
    """low_rank = down @ (x / rms(x), message / rms(message)), and with that:

    out = (1 - tanh(forget @ low_rank)) * x + tanh(gain @ low_rank) * message
    """

    x: Buffer
    message: Buffer
    gate: MessageGate
    low_rank: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class GateMessages(Op):
    """Several messages of one shape, at once."""

    messages: tuple[GatedMessage, ...]
