"""What comes before attention that knows positions by a bias for each distance, and not by RoPE, as in Inkling."""

from dataclasses import dataclass

from steelyard.spec.ops.base import Buffer, Op
from steelyard.spec.ops.skip_convolution import Convolved
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Weight

CLIP_EPS = 1e-6


@dataclass(frozen=True)
class Clip:
    """For each head, y = scale * x, and the result is y * min(1, length / (|y| + CLIP_EPS))."""

    length: float
    scale: Weight | None = None  # [head, channel]


@dataclass(frozen=True)
class LogScale:
    """A factor that keeps attention sharp: 1 + alpha * ln(max((position + 1) / floor, 1))."""

    alpha: float
    floor: int


@dataclass(frozen=True)
class RelativeHeads:
    """How a layer treats its heads. `profiles` has a bias for each channel of a relative state and each distance."""

    q_clip: Clip
    k_clip: Clip
    v_norm_eps: float  # of a norm that has no learnt scale
    relative_clip: Clip
    log_scale: LogScale | None
    profiles: Weight
    by_distance: bool  # the distance is the first axis of `profiles`, as in GGUF


@dataclass(frozen=True, eq=False)
class ClipAndCache(Op):
    """k_clip(k) and v / rms(v) enter the cache, head by head. With s as the row's log scale, or 1:

    distance_bias = s * relative_clip(relative) @ profiles
    q = s * q_clip(q), in place

    It does not read `projected_from`. Naming them keeps their room, so that all their projections can run at once.
    """

    projected_from: tuple[Buffer, ...]
    k: Convolved
    v: Convolved
    relative: Buffer
    heads: RelativeHeads
    cache: PagedCache
    distance_bias: Buffer
    q: Buffer

    @property
    def relative_size(self) -> int:
        return self.relative.axis.width
