"""A short convolution beside a skip connection, which other ops fuse."""

from dataclasses import dataclass

from steelyard.spec.ops.base import Buffer
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Weight


@dataclass(frozen=True)
class SkipConvolution:
    """y[t] = scale * (x[t] + the sum over lags of (tap + token's tap) * x[t - lag]), channel by channel."""

    taps: Weight  # [channel, tap] with the oldest token's first, or where `by_lag`, [lag, channel]
    by_lag: bool
    scale: float
    history: FixedState  # the inputs before the step's first, as [earlier token, channel], oldest first

    @property
    def kernel_size(self) -> int:
        return self.history.axes[0].size + 1


@dataclass(frozen=True)
class Convolved:
    """A buffer as it is after a convolution. A token may have taps of its own, as [head, lag]."""

    x: Buffer
    convolution: SkipConvolution
    token_taps: Buffer | None = None
