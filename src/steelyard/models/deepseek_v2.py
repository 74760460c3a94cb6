"""DeepSeek-V2: latent attention, and many narrow experts beside shared ones."""

from dataclasses import replace

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf.deepseek import DEEPSEEK2
from steelyard.models.parts.dense import Parts, refuse_windows
from steelyard.models.parts.latent import LatentParts
from steelyard.models.parts.sparse import expert_groups, softmax_router
from steelyard.spec.ops import Router

DEFAULTS = {
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
    "eos_token_id": 2,
}
LITE = {"num_experts_per_tok": 6, "moe_intermediate_size": 1408}  # the defaults are those of no released model


def router(parts: Parts, name: str, experts: int) -> Router:
    """A softmax router, which may first choose groups of experts by the best score in each."""
    config = parts.config
    groups = (1, 1)
    if config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "group_limited_greedy":
        groups = expert_groups(config, experts)
    scale = config.number("routed_scaling_factor", 1)
    renormalize = config.from_gguf and config.flag("norm_topk_prob")  # llama.cpp obeys the key; `transformers` does not
    return replace(softmax_router(parts, name, experts, renormalize), scale=scale, groups=groups, group_top_k=1)


def describe(config: Config) -> Decoder:
    refuse_windows(config)
    parts = LatentParts(config, expert_count_aliases=("num_experts",))
    bias = config.flag("mlp_bias")
    dense = config.count("first_k_dense_replace", 0, least=0)

    def layer(name: str, index: int) -> tuple[Block, ...]:
        feed_forward = parts.mlp(name, bias) if index < dense else parts.experts(name, router, bias)
        return parts.latent_attention(name), feed_forward

    return parts.decoder(layer)


DEEPSEEK_V2 = Family("deepseek_v2", describe, DEFAULTS, DEEPSEEK2, example=LITE)
