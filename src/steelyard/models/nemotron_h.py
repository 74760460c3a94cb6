"""Nemotron-H: each layer is one block, of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.config import MAX_LAYERS, Config
from steelyard.models.drafts.mtp import PredictionLayer
from steelyard.models.family import Family
from steelyard.models.gguf import nemotron as nemotron_gguf
from steelyard.models.parts.dense import OLDER_KINDS, Parts
from steelyard.models.parts.nemotron_blocks import attention, experts, mamba, mlp
from steelyard.models.parts.recurrent import ATTENTION, RECURRENT

DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "hybrid_override_pattern": "ME*-",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "mlp_hidden_act": "relu2",
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "topk_group": 1,
    "norm_topk_prob": True,
    "eos_token_id": 2,
}
NANO = {  # the widths of Nemotron 3 Nano 30B, in a few of its layers
    "hybrid_override_pattern": "MEMEM*E",
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_LETTERS = {"M": mamba, "*": attention, "-": mlp, "E": experts}
_KINDS = {RECURRENT: mamba, ATTENTION: attention, "mlp": mlp, "moe": experts}
_KINDS |= {older: _KINDS[kind] for older, kind in OLDER_KINDS.items() if kind in _KINDS}


def _parts(config: Config) -> Parts:
    renamed = {new: config.values[old] for old, new in _OLDER_KEYS.items() if config.has(old)}
    return Parts(config.with_values(**renamed, rms_norm_eps=config.number("layer_norm_epsilon", 1e-5)))


def describe(config: Config) -> Decoder:
    key = config.first("layer_types", "layers_block_type", "hybrid_override_pattern")
    kinds = config.values[key]
    known = _LETTERS if key == "hybrid_override_pattern" else _KINDS
    listed = isinstance(kinds, list | str) and 0 < len(kinds) <= MAX_LAYERS
    if not listed or any(str(kind) not in known for kind in kinds):
        raise config.refuse(key, f"one of {', '.join(known)} for each of at most {MAX_LAYERS:,} layers")
    parts = _parts(config.with_values(num_hidden_layers=len(kinds)))

    def layer(_: str, index: int) -> tuple[Block]:
        name = f"backbone.layers.{index}"
        return (known[kinds[index]](parts, f"{name}.mixer", parts.norm(f"{name}.norm")),)

    decoder = parts.decoder(layer, config.count("max_position_embeddings"))
    return replace(
        decoder.with_lm_head(norm=parts.norm("backbone.norm_f")),
        embedding=replace(decoder.embedding, name="backbone.embeddings.weight"),
        ignored=(*decoder.ignored, r"(^|\.)mtp\."),
        spellings=(((r"^backbone\.", "model."),),),
    )


def prediction_layer(config: Config) -> PredictionLayer:
    """A layer of attention and one of experts, which a GGUF stores as one."""
    parts = _parts(config)
    first, second = [parts.layer_after_last] * 2 if config.from_gguf else ("mtp.layers.0", "mtp.layers.1")
    inner_norm, last_norm = (
        ("post_attention_layernorm", "shared_head.norm") if config.from_gguf else ("norm", "final_layernorm")
    )
    blocks = (
        attention(parts, f"{first}.mixer", parts.norm(f"{first}.norm")),
        experts(parts, f"{second}.mixer", parts.norm(f"{second}.{inner_norm}")),
    )
    names = (f"{first}.{module}" for module in ("enorm", "hnorm", "eh_proj"))
    return PredictionLayer.named(parts, blocks, *names, f"{second}.{last_norm}")


NEMOTRON_H = Family(
    "nemotron_h", describe, DEFAULTS, nemotron_gguf.DIALECTS, prediction_layer=prediction_layer, example=NANO
)
