"""DFlash drafts: Qwen3's layers, for a target of any family."""

from dataclasses import replace

from steelyard.blocks.block_draft import BlockDraft
from steelyard.blocks.decoder import Block, Decoder
from steelyard.errors import Refused
from steelyard.models import qwen3
from steelyard.models.config import Config
from steelyard.models.parts.dense import Parts, layer_kinds
from steelyard.spec.weights import Axis, Linear

MAX_BLOCK = 64


def is_block_draft(config: Config) -> bool:
    named = config.values.get("architectures")
    return config.has("dflash_config") or (isinstance(named, list) and "DFlashDraftModel" in named)


def _taps(config: Config, own: Config, layers: int) -> list[int]:
    """Unless they are listed, they are spread evenly from the second layer to the third from last."""
    count = config.layers
    spread = [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)] if count > 1 else [layers // 2]
    taps = own.counts("target_layer_ids") or spread
    if not 0 <= min(taps) <= max(taps) < layers - 1:
        raise own.refuse("target_layer_ids", f"layers before the last of the target's {layers}")
    return taps


def describe(config: Config, target: Decoder) -> BlockDraft:
    own = config.section("dflash_config")
    own = own.with_defaults(**{key: config.values.get(key) for key in ("block_size", "mask_token_id")})
    (vocabulary, hidden), layers = target.embedding.shape, len(target.layers)
    for key, size in {"hidden_size": hidden, "vocab_size": vocabulary, "num_target_layers": layers}.items():
        if (made_for := config.count(key, size)) != size:
            raise Refused(
                f"{config.origin} is for another target: its {key} is {made_for:,}, and the target has {size:,}"
            )
    parts, taps = Parts(config := config.with_defaults(**qwen3.DEFAULTS)), _taps(config, own, layers)
    layer_kinds(config, "layer_types", ("full_attention",), lambda _: "full_attention")

    def layer(name: str) -> tuple[Block, ...]:
        return replace(qwen3.attention(parts, name, None), whole_span=True), parts.mlp(name)

    blocks = tuple(layer(f"layers.{index}") for index in range(config.layers))
    return BlockDraft(
        replace(target, layers=blocks, norm=parts.norm("norm"), logit_cap=None),
        tuple(taps),
        Linear.named("fc", parts.hidden, Axis("hidden states", len(taps), hidden)),
        parts.norm("hidden_norm"),
        own.count("block_size", least=2, most=MAX_BLOCK),
        own.count("mask_token_id", least=0, most=vocabulary - 1),
    )
