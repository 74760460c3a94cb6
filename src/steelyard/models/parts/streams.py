"""What families with manifold-constrained hyper-connections share."""

from steelyard.blocks.decoder import Block
from steelyard.blocks.hyper_connections import Branch, Fork, HyperConnected
from steelyard.models.parts.dense import Parts
from steelyard.spec.formats import F32
from steelyard.spec.ops import Mixer
from steelyard.spec.weights import Axis, Linear, Weight


def stream_axis(parts: Parts) -> Axis:
    return Axis.replicated("streams", parts.config.count("hc_mult", most=1024)).widened(parts.hidden.size)


def mixer(parts: Parts, prefix: str, writes: bool) -> Mixer:
    """The weights of one hyper-connection. One that `writes` has post and comb logits besides the pre ones."""
    streams = stream_axis(parts)
    kinds = (streams.parts, streams.parts, streams.parts**2) if writes else (streams.parts,)
    logits = Axis.replicated("stream logits", sum(kinds))
    return Mixer(
        linear=Linear(Weight(f"{prefix}fn", (logits, streams), usual_format=F32)),
        base=Weight(f"{prefix}base", (logits,), usual_format=F32),
        scale=Weight(f"{prefix}scale", (Axis.replicated("kinds", len(kinds)),), usual_format=F32),
        norm_eps=parts.eps,
        eps=parts.config.number("hc_eps"),
    )


def connected(parts: Parts, layer: str, attn: Branch, ffn: Branch) -> tuple[Block, ...]:
    iterations = parts.config.count("hc_sinkhorn_iters")
    sites = {"attn": attn, "ffn": ffn}
    return tuple(HyperConnected(mixer(parts, f"{layer}.{site}_hc.", True), iterations, sites[site]) for site in sites)


def hyper_connected(parts: Parts, layer: str, index: int, attn: Branch, ffn: Branch, merge: Block) -> tuple[Block, ...]:
    """One layer's blocks. The first layer begins by making the streams, and the last ends with `merge`."""
    blocks: list[Block] = [Fork(stream_axis(parts))] if index == 0 else []
    blocks += connected(parts, layer, attn, ffn)
    if index == parts.config.layers - 1:
        blocks.append(merge)
    return tuple(blocks)
