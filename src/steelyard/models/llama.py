"""Llama 1 to 3, SmolLM 1 and 2, and any GGUF whose architecture is `llama`."""

from typing import Any

from steelyard.blocks.decoder import Block, Decoder
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf import Gguf, plain_keys
from steelyard.models.gguf.writing import attentions, divisors, plain_written
from steelyard.models.parts.dense import Parts, refuse_windows
from steelyard.models.parts.rope import rope_settings

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}


def describe(config: Config) -> Decoder:
    refuse_windows(config)
    parts = Parts(config, interleaved=config.from_gguf)  # llama.cpp's converter reorders this family's q and k rows
    bias = config.flag("attention_bias")
    mlp_bias = config.flag("mlp_bias")

    def layer(name: str, _: int) -> tuple[Block, ...]:
        return parts.attention(name, qkv_bias=bias, out_bias=bias), parts.mlp(name, mlp_bias)

    return parts.decoder(layer)


def read_gguf(keys: Config) -> dict[str, Any]:
    """The config of a `llama` GGUF. Mistral and Mixtral are written as one too, without their window."""
    if experts := keys.count("expert_count", 0, least=0):
        routing = {"num_local_experts": experts, "num_experts_per_tok": keys.count("expert_used_count")}
        return plain_keys(keys) | routing | {"model_type": "mixtral"}
    return plain_keys(keys)


def write_gguf(config: Config, decoder: Decoder) -> dict[str, Any]:
    keys = plain_written(config, decoder)
    rope = attentions(decoder)[0].rope
    if rope and rope_settings(config).values.get("rope_type") == "llama3":
        keys["rope_freqs.weight"] = divisors(keys, rope.frequencies)
    return keys


LLAMA = Family(
    "llama", describe, DEFAULTS, Gguf("llama", read_gguf, write=write_gguf), wrapped_in=("idefics3", "smolvlm")
)
