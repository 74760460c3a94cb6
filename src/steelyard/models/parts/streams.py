"""What families with manifold-constrained hyper-connections share."""

from steelyard.blocks.decoder import Block
from steelyard.blocks.hyper_connections import Branch, Fork, HyperConnected
from steelyard.models.parts.dense import Parts
from steelyard.spec.formats import F32
from steelyard.spec.ops import Mixer
from steelyard.spec.weights import Axis, Linear, Weight


def _streams(parts: Parts) -> Axis:
    return Axis.replicated("streams", parts.config.count("hc_mult", most=1024)).widened(parts.hidden.size)


def mixer(parts: Parts, prefix: str, writes: bool) -> Mixer:
    """The weights of one hyper-connection. One that `writes` has post and comb logits besides the pre ones."""
    streams = _streams(parts)
    kinds = (streams.parts, streams.parts, streams.parts**2) if writes else (streams.parts,)
    logits = Axis.replicated("stream logits", sum(kinds))
    return Mixer(
        linear=Linear(Weight(f"{prefix}fn", (logits, streams), usual_format=F32)),
        base=Weight(f"{prefix}base", (logits,), usual_format=F32),
        scale=Weight(f"{prefix}scale", (Axis.replicated("kinds", len(kinds)),), usual_format=F32),
        norm_eps=parts.eps,
        eps=parts.config.number("hc_eps"),
    )


def hyper_connected(parts: Parts, layer: str, index: int, attn: Branch, ffn: Branch, merge: Block) -> tuple[Block, ...]:
    """One layer's blocks. The first layer begins by making the streams, and the last ends with `merge`."""
    sinkhorn_iters = parts.config.count("hc_sinkhorn_iters")
    blocks: list[Block] = [Fork(_streams(parts))] if index == 0 else []
    for site, branch in {"attn": attn, "ffn": ffn}.items():
        blocks.append(HyperConnected(mixer(parts, f"{layer}.{site}_hc.", writes=True), sinkhorn_iters, branch))
    if index == parts.config.layers - 1:
        blocks.append(merge)
    return tuple(blocks)
