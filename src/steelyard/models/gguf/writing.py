"""A model's settings as GGUF's keys, without their prefix. A key that ends in .weight is a small tensor."""

from collections.abc import Sequence
from operator import truediv
from typing import Any

from steelyard.blocks.attention import Attention
from steelyard.blocks.decoder import Decoder
from steelyard.blocks.experts import Experts
from steelyard.models.config import Config
from steelyard.models.gguf.rope import rope_written
from steelyard.models.parts.rope import rope_settings
from steelyard.spec.rope import plain_frequencies
from steelyard.spec.tree import nodes


def attentions(decoder: Decoder) -> list[Attention]:
    return [block for layer in decoder.layers for block in layer if isinstance(block, Attention)]


def plain_written(config: Config, decoder: Decoder) -> dict[str, Any]:
    """The keys that most families have. No window is recorded, so the context is cut to what a window reaches."""
    first = attentions(decoder)[0]
    windows = [each.cache.window for each in attentions(decoder)]
    head_norm = decoder.lm_head.norm
    assert first.rope and head_norm
    size = first.cache.heads.width
    settings = rope_settings(config)
    keys = {
        "block_count": len(decoder.layers),
        "context_length": min(filter(None, [decoder.context, *windows])),
        "vocab_size": decoder.embedding.shape[0],
        "embedding_length": decoder.embedding.shape[1],
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": first.o.inputs.parts,
        "attention.head_count_kv": first.cache.heads.parts,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": float(head_norm.eps),
        "rope.dimension_count": size - first.rope.unturned,
    }
    blocks = nodes(decoder.layers, (Experts, Attention))
    experts = next((block for block in blocks if isinstance(block, Experts)), None)
    if experts:
        count, _, width = experts.routed.down.matrix.shape
        keys |= {"expert_count": count, "expert_used_count": experts.router.top_k, "expert_feed_forward_length": width}
    return keys | rope_written(config, settings, first.rope.magnitude)


def divisors(keys: dict[str, Any], frequencies: Sequence[float]) -> list[float]:
    """The divisors that turn the plain frequencies into these."""
    return list(map(truediv, plain_frequencies(keys["rope.dimension_count"], keys["rope.freq_base"]), frequencies))


def window_written(decoder: Decoder) -> dict[str, Any]:
    """The window and the whole context, for a family whose GGUF records its window."""
    window = max(each.cache.window or 0 for each in attentions(decoder))
    return {"context_length": decoder.context, "attention.sliding_window": window}
