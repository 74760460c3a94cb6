"""Upper bounds on a program's activations that hold for every input, derived from its weights.

An RMS norm's result is its scale times a vector of length at most sqrt(width). By the Cauchy-Schwarz inequality, a
product with it is at most sqrt(width) * ||row * scale||. Every other bound follows from the op's equation. Some
buffers, such as the residual, are unbounded.

A rule is trusted only for the fields in `bounded_fields.py`. An op that is not listed there, or that sets another
field, leaves all that it touches unbounded, with a warning. That costs speed and some precision, but cannot overflow.
"""

import math
import warnings
from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.bounded_fields import unknown_parts
from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Linear, LowRank, RmsNorm, Weight


class Magnitude(NamedTuple):
    """How large a matrix is, over all of its experts."""

    row_norm: float  # the largest length of a row, whose columns are weighted by a norm's scale if one is given
    peak: float  # the largest absolute value


class LoadedWeights(Protocol):
    """What a back end says about the weights that it holds."""

    def vector(self, weight: Weight) -> NDArray[np.float32]: ...

    def magnitude(self, matrix: Weight, norm: RmsNorm | None) -> Magnitude: ...


class AttentionBounds(NamedTuple):
    """Bounds on what one layer's attention reads, after its norms and RoPE."""

    queries: float = math.inf
    keys: float = math.inf
    values: float = math.inf


class ActivationBounds:
    """The largest absolute value that each buffer, cache and state can hold. Damaged weights give NaN."""

    def __init__(self, program: Program, weights: LoadedWeights) -> None:
        self.buffers = defaultdict[Buffer, float](lambda: math.inf)  # after the last op that writes each
        self.caches: dict[PagedCache, AttentionBounds] = {}
        self.states: dict[FixedState, float] = {}
        self._program = program
        self._weights = weights
        self._norms: dict[Buffer, RmsNorm] = {}  # of the buffers that hold a norm's result
        self._lengths: dict[Buffer, float] = {}  # bounds on a row's length, where the bound on its values is loose
        for op in program.trace.ops:
            if unknown := ", ".join(unknown_parts(op)):
                warnings.warn(f"backends/bounds.py has no rule for {unknown}, so it assumes no bound", stacklevel=2)
                self._unbound(op)
            else:
                self._follow(op)

    def magnitude(self, x: Buffer, matrix: Weight) -> Magnitude:
        """The magnitude of a matrix as it multiplies x."""
        return self._weights.magnitude(matrix, self._norms.get(x))

    def product(self, x: Buffer, linear: Linear) -> float:
        """A bound on linear(x)."""
        return self._length(x) * self.magnitude(x, linear.matrix).row_norm + self._peak(linear.bias)

    def _length(self, x: Buffer) -> float:
        """A bound on the length of a row of x, without any norm's scale."""
        return self._lengths.get(x, math.sqrt(x.width) * (1 if x in self._norms else self.buffers[x]))

    def _low_rank(self, x: Buffer, update: LowRank) -> float:
        """A bound on update(x), from the longest row of its two factors' product."""
        a = self._weights.vector(update.a).reshape(update.a.shape).astype(np.float64)
        b = self._weights.vector(update.b).reshape(update.b.shape)
        if norm := self._norms.get(x):
            a *= self._weights.vector(norm.scale) + norm.offset
        squared_lengths = (b @ (a @ a.T) * b).sum(1)
        return abs(update.scale) * self._length(x) * float(np.sqrt(np.abs(squared_lengths).max()))

    def _peak(self, vector: Weight | None, offset: float = 0) -> float:
        return float(np.abs(self._weights.vector(vector) + offset).max()) if vector else 0

    def _normed(self, norm: RmsNorm, width: int | None = None) -> float:
        """A bound on a norm's result. Its mean is over `width` channels, where that is not its scale's size."""
        return math.sqrt(width or norm.scale.elements) * self._peak(norm.scale, norm.offset)

    def _unbound(self, op: ops.Op) -> None:
        """Assume that an op may write anything to whatever it touches."""
        for buffer in op.buffers:
            self.buffers[buffer] = math.inf
            self._norms.pop(buffer, None)
            self._lengths.pop(buffer, None)
        self.caches |= dict.fromkeys(op.find(PagedCache), AttentionBounds())
        self.states |= dict.fromkeys(op.find(FixedState), math.inf)

    def _follow(self, op: ops.Op) -> None:
        bound = self.buffers
        self._norms.pop(op.buffers[-1], None)
        self._lengths.pop(op.buffers[-1], None)
        match op:
            case ops.Embed():
                bound[op.out] = op.scale * self._weights.magnitude(op.table, None).peak
            case ops.Handover():
                bound |= dict.fromkeys(op.outs, math.inf)
            case ops.Normalize():
                bound[op.out] = self._normed(op.norm)
                self._norms[op.out] = op.norm
            case ops.LayerNormalize():
                scale = self._peak(op.norm.scale) if op.norm.scale else 1
                bound[op.out] = math.sqrt(op.x.width) * scale + self._peak(op.norm.bias)
            case ops.NormalizeInPlace():
                bound[op.x] = self._normed(op.norm, op.x.width * op.x.axis.ranks)
            case ops.NormalizeAdd():
                bound[op.residual] += self._normed(op.norm)
            case ops.GateThenNormalize():
                bound[op.out] = self._normed(op.norm, op.group_width * op.ranks)
            case ops.Elementwise():
                self._follow_elementwise(op)
            case ops.Calibrate():
                bound[op.out] = float(np.max([self._peak(limit) for limit in op.limits] or math.inf))
            case ops.SoftCap():
                bound[op.x] = op.cap
            case ops.Project():
                for linear, out in zip(op.linears, op.outs, strict=True):
                    bound[out] = self.product(op.x, linear)
            case ops.AddLowRank():
                for updates, out in zip(op.updates, op.outs, strict=True):
                    bound[out] += float(np.max([self._low_rank(op.x, update) for update in updates]))
            case ops.Split():
                bound |= dict.fromkeys(op.outs, bound[op.x])
            case ops.GatedLinear():
                bound[op.out] = _activated(op.activation, self.product(op.x, op.gate)) * self.product(op.x, op.up)
            case ops.Activate():
                up = bound[op.up or op.x] if op.gated else None
                bound[op.out] = _gated(op.activation, bound[op.x], up, op.limit)
            case ops.MulGate():
                bound[op.x] *= max(_activated(op.activation, bound[op.gate]), 1)  # it must hold x before, too
            case ops.Route():
                bound[op.routes] = self._largest_weight(op.router)
            case ops.FusedMoe():
                bound[op.activated] = self._experts_activated(op)
                bound[op.out] = math.inf
            case ops.RopeAndCache():
                self._follow_rope(op)
            case ops.ClipAndCache():
                log = op.heads.log_scale
                growth = abs(log.alpha) * math.log1p(self._program.limits.context / log.floor) if log else 0
                bound[op.q] = (1 + growth) * op.heads.q_clip.length
                self._widen(op.cache, AttentionBounds(0, op.heads.k_clip.length, math.sqrt(op.cache.head_size)))
            case ops.RopeQueries():
                bound[op.q] = self._turned(op.q, op.q_norm, op.rope)
            case ops.ScaleQueries():
                periods = (self._program.limits.context + op.scale.offset) // op.scale.period
                bound[op.q] *= 1 + abs(op.scale.beta) * math.log1p(periods)
            case ops.CacheStore():
                self._widen(op.cache, AttentionBounds(0, bound[op.entries[0]], bound[op.entries[-1]]))
            case ops.PagedAttention() | ops.PagedSparseAttention():  # a weighted mean of values, and of a sink's zero
                written = self.caches.get(op.cache, AttentionBounds())
                self._widen(op.cache, written._replace(queries=bound[op.q]))
                bound[op.out] = written.values
            case ops.CausalConv1d():
                taps = op.convolution.kernel_size * self._peak(op.convolution.taps)
                summed = taps * sum(bound[x] for x in op.inputs) + self._peak(op.convolution.bias)
                bound |= dict.fromkeys(op.outs, _activated(op.convolution.activation, summed))
            case ops.ConvolveBlock():
                summed = op.kernel_size * (self._peak(op.taps) + bound[op.token_taps]) * bound[op.x]
                bound[op.out] = summed + (bound[op.out] if op.add else 0)
            case ops.GatedDeltaRule():
                # A token adds at most v^2 to the squared length of a value channel's state, and an update is v
                # less that state's product with a unit key.
                self.states[op.state] = (1 + math.sqrt(self._program.limits.context)) * bound[op.v]
                bound[op.out] = self.states[op.state]
            case ops.NormalizeThenGate():
                bound[op.out] = self._normed(op.norm) * _activated(op.activation, bound[op.gate])
            case ops.PoolRows():
                longest = self._program.limits.context
                bound[op.out] = bound[op.x] * (math.sqrt(longest) if op.pooling == "mean_sqrt_len_tokens" else 1)
            case _:
                self._follow_entries(op)

    def _follow_entries(self, op: ops.Op) -> None:
        """The ops around attention to entries that all heads share."""
        bound = self.buffers
        match op:
            case ops.RopeAndCacheLatent():
                latent = self._normed(op.norm)
                self._widen(op.cache, AttentionBounds(0, max(latent, self._turned(op.kv, None, op.rope)), latent))
                bound[op.q] = self._turned(op.q, None, op.rope)
            case ops.PagedLatentAttention():
                written = self.caches.get(op.cache, AttentionBounds())
                absorbed = op.key_size * self.magnitude(op.q, op.matrices[0]).peak * bound[op.q]
                self._widen(op.cache, written._replace(queries=max(absorbed, bound[op.q])))
                # The bound on a normed latent's channels holds for its length too, and for that of a mean of them.
                bound[op.out] = written.values * self.magnitude(op.absorbed, op.matrices[-1]).row_norm
            case ops.RopeAndCacheIndexKey():
                normed = bound[op.k]
                if op.norm:
                    normed = math.sqrt(op.k.width) * self._peak(op.norm.scale) + self._peak(op.norm.bias)
                self._widen(op.cache, AttentionBounds(0, _turning(op.rope) * normed, 0))
                bound[op.q] = self._turned(op.q, None, op.rope)
            case ops.PoolIndexKeys():
                self._widen(op.cache, AttentionBounds(0, self._turned(op.q, op.k_norm, op.rope), 0))
                bound[op.q] = self._turned(op.q, op.q_norm, op.rope)
            case ops.RopeIndexQueries():
                bound[op.q] = self._turned(op.q, None, op.rope)
            case ops.IndexerTopK() | ops.IndexerTopBlocks():
                self._widen(op.cache, self.caches.get(op.cache, AttentionBounds())._replace(queries=bound[op.q]))
            case ops.RopeAndCacheWindow():
                self._widen(op.window, AttentionBounds(0, self._turned(op.kv, op.norm, op.rope), 0))
                bound[op.q] = _turning(op.rope) * math.sqrt(op.window.head_size)
            case ops.Compress():
                self._widen(op.cache, AttentionBounds(0, self._turned(op.kv, op.norm, op.rope), 0))
            case ops.PagedCompressedAttention():  # one copy of the queries multiplies both caches, so they share bounds
                entries = max(self.caches.get(cache, AttentionBounds()).keys for cache in op.find(PagedCache))
                self.caches |= dict.fromkeys(op.find(PagedCache), AttentionBounds(bound[op.q], entries, entries))
                bound[op.out] = _turning(op.rope) * entries
            case ops.ProjectGroups():
                length = math.sqrt(op.linear.inputs.size) * bound[op.x]
                bound[op.out] = length * self.magnitude(op.x, op.linear.matrix).row_norm
            case _:
                self._follow_streams(op)

    def _follow_streams(self, op: ops.Op) -> None:
        """The ops of residuals that are more than one sum."""
        bound = self.buffers
        match op:
            case ops.NormalizeStreams():
                bound[op.streams] = math.inf
                bound[op.normed] = self._normed(op.norm, op.streams.axis.width) / op.streams.axis.parts
                if op.out:  # which is no longer than a norm's result over all the streams
                    bound[op.out] = bound[op.normed]
                    self._norms[op.out] = op.norm
            case ops.MixStreams():
                bound[op.out] = op.normed.axis.parts * bound[op.normed]
                # Each normed stream is at most its channels' bound in length, and so is the mean of them.
                self._lengths[op.out] = bound[op.out]
            case ops.AttendResiduals():  # what it writes is new, and so unbounded without a norm
                for read in op.reads:
                    if read.norm:
                        bound[read.out] = self._normed(read.norm)
                        self._norms[read.out] = read.norm
            case ops.TakeOutputRows():
                bound[op.out] = bound[op.x]
            case _:  # the other known ops change no bound but that of their last buffer
                bound[op.buffers[-1]] = math.inf

    def _largest_weight(self, router: ops.Router) -> float:
        if not router.renormalize and router.scoring not in ("softmax", "sigmoid"):
            return math.inf
        return abs(router.scale) * (self._peak(router.gains) if router.gains else 1)

    def _experts_activated(self, op: ops.FusedMoe) -> float:
        weight = max(self.buffers[op.routes], 1) if op.weighs_input else 1
        gate = weight * self.product(op.x, op.inner[0])
        up = weight * self.product(op.x, op.inner[-1])
        if op.gated and op.soft_caps:
            return min(gate, op.soft_caps[0]) * min(up, op.soft_caps[1])
        return _gated(op.activation, gate, up if op.gated else None, op.limit)

    def _follow_elementwise(self, op: ops.Elementwise) -> None:
        x = self.buffers[op.x] if op.x else 1
        factor = self._peak(op.factor) if op.factor else 1
        other = self.buffers[op.other] if op.other else 1
        self.buffers[op.out] = abs(op.scale) * factor * _activated(op.activation or "identity", x) * other

    def _turned(self, x: Buffer, norm: RmsNorm | None, rope: Rope | None) -> float:
        """A bound on rope(norm(x))."""
        return _turning(rope) * (self._normed(norm) if norm else self.buffers[x])

    def _follow_rope(self, op: ops.RopeAndCache) -> None:
        unit = math.sqrt(op.cache.head_size)  # after a norm that has no scale
        queries = self._turned(op.q, op.q_norm, op.rope) if op.late_norm_eps is None else unit
        keys = self._turned(op.k, op.k_norm, op.rope) if op.late_norm_eps is None else unit
        values = self.buffers[op.v] if op.v_norm_eps is None else unit
        self._widen(op.cache, AttentionBounds(queries, keys, values))
        self.buffers[op.q] = queries

    def _widen(self, cache: PagedCache, found: AttentionBounds) -> None:
        """A draft writes its cache from two inputs, and several layers may read one cache."""
        self.caches[cache] = AttentionBounds(*map(max, found, self.caches.get(cache, found)))


def _turning(rope: Rope | None) -> float:
    """The most by which RoPE raises a bound: a pair may turn wholly onto one of its channels."""
    return math.sqrt(2) * max(rope.magnitude, 1) if rope else 1


def _gated(activation: str, gate: float, up: float | None, limit: float | None) -> float:
    """A bound on activation(gate) * up, or without `up` on the activation alone."""
    if up is None:
        return _activated(activation, gate)
    if limit is not None:  # a gate is not limited from below, but no activation makes that side large
        gate = min(gate, max(limit, 1))
        up = min(up, limit)
    if activation == "offset_swiglu":
        return gate * (up + 1)
    return _activated(activation, gate) * up


def _activated(activation: str, bound: float) -> float:
    """A bound on an activation function's result, given one on its input."""
    match activation:
        case "sigmoid":
            return 1
        case "softplus":
            return bound + 1
        case "relu2":
            return bound * bound
        case "silu" | "gelu" | "gelu_new" | "gelu_pytorch_tanh" | "relu" | "identity":
            return bound
    return math.inf
