"""A vision tower: a transformer over the patches of one tile of an image, and projectors from those to tokens.

Patches come in the order of their tokens: each square of `merge` by `merge` of them, row by row, is consecutive.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from steelyard.blocks.mlp import FeedForward
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear, Norm, RmsNorm, Weight

PROJECT = "project"  # the pass from merged patches to tokens; each is an output row


class Clip(NamedTuple):
    """The least and the greatest value that a linear takes, and likewise that it gives."""

    inputs: tuple[Weight, Weight]
    outputs: tuple[Weight, Weight]


@dataclass(frozen=True, eq=False)
class TowerLayer:
    heads: Axis
    attention_norm: Norm
    qkv: tuple[Linear, ...]  # three, or one that fuses them
    o: Linear
    mlp_norm: Norm
    feed_forward: FeedForward
    head_norms: tuple[RmsNorm, RmsNorm] | None = None  # of q and k; v is then normed too, and scores are not scaled
    post_norms: tuple[RmsNorm | None, RmsNorm | None] = (None, None)  # of attention's result, and the MLP's
    clips: Mapping[Linear, Clip] = field(default_factory=dict)  # of every linear, or of none

    def attend(
        self, rec: Recorder, residual: Buffer, cache: PagedCache, rope: Rope | None, shifts: Buffer | None
    ) -> None:
        qkv = self._project(rec, rec.normalize(residual, self.attention_norm), *self.qkv)
        q, k, v = qkv if len(qkv) > 1 else rec.split(qkv[0])
        if rope:
            q_norm, k_norm = self.head_norms or (None, None)
            v_norm_eps = k_norm.eps if k_norm else None
            rec.add(ops.RopeAndCache(q, k, v, q_norm, k_norm, rope, cache, v_norm_eps, shifts=shifts))
        else:
            rec.add(ops.CacheStore(cache, (k, v)))
        attended = rec.paged_attention(q, cache, 1.0 if self.head_norms else self.heads.width**-0.5, whole_span=True)
        self._add(rec, residual, attended, self.o, self.post_norms[0])

    def mix(self, rec: Recorder, residual: Buffer) -> None:
        x = rec.normalize(residual, self.mlp_norm)
        down = self.feed_forward.down
        if self.clips:
            gate, up = self._project(rec, x, *self.feed_forward.inner)
            activated = rec.activate(gate, self.feed_forward.activation, down.inputs, up=up)
        else:
            activated = self.feed_forward.activate(rec, x)
        self._add(rec, residual, activated, down, self.post_norms[1])

    def _project(self, rec: Recorder, x: Buffer, *linears: Linear) -> tuple[Buffer, ...]:
        if not self.clips:
            return rec.project(x, *linears)
        return tuple(self._project_clipped(rec, x, linear) for linear in linears)

    def _project_clipped(self, rec: Recorder, x: Buffer, linear: Linear) -> Buffer:
        clip = self.clips[linear]
        clipped = Buffer("clipped", x.axis, x.rows, operand=True)
        rec.add(ops.Calibrate(x=x, limits=clip.inputs, out=clipped))
        (out,) = rec.project(clipped, linear)
        rec.add(ops.Calibrate(x=out, limits=clip.outputs, out=out))
        return out

    def _add(self, rec: Recorder, residual: Buffer, x: Buffer, linear: Linear, norm: RmsNorm | None) -> None:
        if norm:
            rec.add(ops.NormalizeAdd(self._project(rec, x, linear)[0], norm, residual))
        else:
            assert not self.clips
            rec.linear_add(residual, x, linear)


@dataclass(frozen=True)
class Projector:
    """features = linears(token_norm(merge(patch_norm(the result of a layer)))), with `activation` before the last.

    A token's patches are merged side by side, channel by channel, or into their mean.
    """

    layer: int  # or -1, for the embeddings
    linears: tuple[Linear, ...]
    patch_norm: Norm | None = None
    merging: Literal["patches", "channels", "mean"] = "patches"
    token_norm: Norm | None = None
    activation: str = "identity"
    gain: float = 1.0  # these three come before `token_norm`, as in `Calibrate`
    bias: Weight | None = None
    scale: Weight | None = None

    def forward(self, rec: Recorder, merged: Buffer) -> Buffer:
        if self.gain != 1 or self.bias or self.scale:
            rec.add(ops.Calibrate(x=merged, gain=self.gain, bias=self.bias, scale=self.scale, out=merged))
        x = rec.normalize(merged, self.token_norm, Rows.OUTPUT) if self.token_norm else rec.as_operand(merged)
        (out,) = rec.project(x, self.linears[0])
        for linear in self.linears[1:]:
            activation = self.activation if linear is self.linears[-1] else "identity"
            (out,) = rec.project(rec.activate(out, activation, out.axis), linear)
        return out


@dataclass(frozen=True)
class Tower:
    """Its passes declare as outputs the buffers that the host writes too, which keeps them apart from the rest."""

    patch: int  # pixels a side
    merge: int  # patches a side of a token
    embedding: Linear  # a convolution, whose inputs are [colour][frame][y][x] and then any padding
    layers: tuple[TowerLayer, ...]
    projectors: tuple[Projector, ...]  # the first gives embeddings, and the nth is added after the text's layer n - 1
    positions: Weight | None = None  # a square of learnt ones, stretched bilinearly over the tile
    rope: Rope | None = None  # the first half of its pairs turn by a patch's row, and the rest by its column
    # Otherwise `positions` is a table by column and then one by row, of which a patch takes the sum. RoPE's halves
    # are in that order too.
    by_axis: bool = False
    pixel_norm: LayerNorm | None = None
    first_norm: Norm | None = None  # of the embeddings, before they get positions
    frames: int = 1  # of a video in one patch; an image is repeated

    @cached_property
    def trace(self) -> Trace:
        project = replace(self._project().model, name=PROJECT)
        return Trace((self._encode().model, project))

    def _encode(self) -> Trace:
        rec = Recorder()
        shared = {"pixels": Buffer("pixels", self.embedding.inputs, Rows.STEP)}
        residual = self._embed(rec, shared["pixels"])
        if self.positions:
            shared["taps"] = Buffer("taps", Axis("taps", 2 if self.by_axis else 4, 2), Rows.STEP)
            rec.add(ops.AddTableRows(shared["taps"], self.positions, residual))
        if self.rope:
            shared["shifts"] = Buffer("shifts", Axis("pairs", len(self.rope.frequencies)), Rows.STEP)
        shared |= self._results(rec, residual, -1)
        if self.layers:
            cache = PagedCache("tower", self.layers[0].heads)  # a tile passes through in one step, so layers share it
        for index, layer in enumerate(self.layers):
            layer.attend(rec, residual, cache, self.rope, shared.get("shifts"))
            layer.mix(rec, residual)
            shared |= self._results(rec, residual, index)
        return rec.finish(**shared)

    def _embed(self, rec: Recorder, pixels: Buffer) -> Buffer:
        x = rec.normalize(pixels, self.pixel_norm) if self.pixel_norm else rec.as_operand(pixels)
        (residual,) = rec.project(x, self.embedding)
        if isinstance(self.first_norm, LayerNorm):
            rec.add(ops.LayerNormalize(residual, self.first_norm, residual))
        elif self.first_norm:
            rec.normalize_in_place(residual, self.first_norm)
        return residual

    def _results(self, rec: Recorder, residual: Buffer, layer: int) -> dict[str, Buffer]:
        """The patches of the projectors that follow a layer."""

        def patches(norm: Norm | None) -> Buffer:
            if norm:
                return rec.normalize(residual, norm)
            return residual if layer == len(self.layers) - 1 else rec.as_operand(residual)

        following = ((number, each) for number, each in enumerate(self.projectors) if each.layer == layer)
        return {f"patches {number}": patches(each.patch_norm) for number, each in following}

    def _project(self) -> Trace:
        rec = Recorder()
        shared: dict[str, Buffer] = {}
        for number, projector in enumerate(self.projectors):
            merged = Buffer("merged", projector.linears[0].inputs, Rows.OUTPUT)
            shared |= {f"merged {number}": merged, f"features {number}": projector.forward(rec, merged)}
        return rec.finish(**shared)
