"""A vision tower: a transformer over the patches of one tile of an image, and projectors from those to tokens.

Patches come in the order of their tokens: each square of `merge` by `merge` of them, row by row, is consecutive.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from steelyard.blocks.mlp import FeedForward
from steelyard.spec import ops
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.rope import Rope
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis, Linear, Norm, RmsNorm, Weight

PROJECT = "project"  # the pass from merged patches to tokens; each is an output row


@dataclass(frozen=True)
class TowerLayer:
    attention_norm: Norm
    qkv: tuple[Linear, ...]  # three, or one that fuses them
    o: Linear
    mlp_norm: Norm
    feed_forward: FeedForward


@dataclass(frozen=True)
class Projector:
    """features = linears(token_norm(merge(patch_norm(the result of a layer)))), with `activation` before the last.

    A token's patches are merged side by side, channel by channel, or into their mean.
    """

    layer: int
    linears: tuple[Linear, ...]
    patch_norm: Norm | None = None
    merging: Literal["patches", "channels", "mean"] = "patches"
    token_norm: Norm | None = None
    activation: str = "identity"

    def forward(self, rec: Recorder, merged: Buffer) -> Buffer:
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
    embedding: Linear  # a convolution, whose inputs are [colour][frame][y][x]
    heads: Axis
    layers: tuple[TowerLayer, ...]
    projectors: tuple[Projector, ...]  # the first gives embeddings, and the nth is added after the text's layer n - 1
    positions: Weight | None = None  # a square of learnt ones, stretched bilinearly over the tile
    rope: Rope | None = None  # the first half of its pairs turn by a patch's row, and the rest by its column
    first_norm: RmsNorm | None = None
    frames: int = 1  # of a video in one patch; an image is repeated

    @cached_property
    def trace(self) -> Trace:
        project = replace(self._project().model, name=PROJECT)
        return Trace((self._encode().model, project))

    def _encode(self) -> Trace:
        rec = Recorder()
        shared = {"pixels": Buffer("pixels", self.embedding.inputs, Rows.STEP)}
        (residual,) = rec.project(rec.as_operand(shared["pixels"]), self.embedding)
        if self.positions:
            shared["taps"] = Buffer("taps", Axis("corners", 4, 2), Rows.STEP)
            rec.add(ops.AddTableRows(shared["taps"], self.positions, residual))
        if self.first_norm:
            rec.normalize_in_place(residual, self.first_norm)
        if self.rope:
            shared["shifts"] = Buffer("shifts", Axis("pairs", len(self.rope.frequencies)), Rows.STEP)
        cache = PagedCache("tower", self.heads)  # a tile passes through in one step, so all layers share it
        for index, layer in enumerate(self.layers):
            self._attend(rec, layer, residual, cache, shared.get("shifts"))
            activated = layer.feed_forward.activate(rec, rec.normalize(residual, layer.mlp_norm))
            rec.linear_add(residual, activated, layer.feed_forward.down)
            for number, each in enumerate(self.projectors):
                if each.layer == index:
                    result = rec.normalize(residual, each.patch_norm) if each.patch_norm else rec.as_operand(residual)
                    shared[f"patches {number}"] = result
        return rec.finish(**shared)

    def _attend(
        self, rec: Recorder, layer: TowerLayer, residual: Buffer, cache: PagedCache, shifts: Buffer | None
    ) -> None:
        qkv = rec.project(rec.normalize(residual, layer.attention_norm), *layer.qkv)
        q, k, v = qkv if len(qkv) > 1 else rec.split(qkv[0])
        if self.rope:
            rec.add(ops.RopeAndCache(q, k, v, None, None, self.rope, cache, shifts=shifts))
        else:
            rec.add(ops.CacheStore(cache, (k, v)))
        attended = rec.paged_attention(q, cache, self.heads.width**-0.5, whole_span=True)
        rec.linear_add(residual, attended, layer.o)

    def _project(self) -> Trace:
        rec = Recorder()
        shared: dict[str, Buffer] = {}
        for number, projector in enumerate(self.projectors):
            merged = Buffer("merged", projector.linears[0].inputs, Rows.OUTPUT)
            shared |= {f"merged {number}": merged, f"features {number}": projector.forward(rec, merged)}
        return rec.finish(**shared)
