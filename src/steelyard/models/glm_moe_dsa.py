"""GLM-5: DeepSeek-V3.2, in which a layer may attend to the entries that an earlier layer's indexer chose."""

from dataclasses import replace
from functools import partial

from steelyard.blocks.decoder import Decoder
from steelyard.blocks.latent_attention import Indexer, SharedIndexer
from steelyard.models import deepseek_v32
from steelyard.models.config import Config
from steelyard.models.family import Family
from steelyard.models.gguf.deepseek import GLM_DSA
from steelyard.models.parts.dense import layer_kinds
from steelyard.models.parts.latent import LatentParts

DEFAULTS = deepseek_v32.DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}
_LETTERS = {"F": "full", "S": "shared"}


def indexer_types(config: Config, first: int = 0) -> list[str]:
    """Whether each layer's indexer is its own: by a list, a pattern of letters, or a period. `first` has the first."""
    key = config.first("indexer_types", "index_topk_pattern")
    if isinstance(letters := config.values.get(key), str):
        config = config.with_values(**{key: [_LETTERS.get(letter) for letter in letters]})
    period = config.count("index_topk_freq", 1, least=0) or 1
    offset = config.count("index_skip_topk_offset", 2, least=0)

    def by_period(index: int) -> str:
        return "shared" if max(index - offset + 1, 0) % period else "full"

    kinds = layer_kinds(config, key, ("full", "shared"), by_period)
    if kinds[first : first + 1] == ["shared"]:
        raise config.refuse("indexer_types", "full for the first indexer, which has no earlier one to share with")
    return kinds


def describe(config: Config) -> Decoder:
    kinds = indexer_types(config)

    def indexer(parts: LatentParts, name: str, index: int) -> Indexer | SharedIndexer:
        return deepseek_v32.indexer(parts, name, interleaved=True) if kinds[index] == "full" else SharedIndexer()

    whole = deepseek_v32.decoder(config, indexer)
    unread = (rf"^blk\.{index}\.indexer\." for index, kind in enumerate(kinds) if kind == "shared")
    return replace(whole, ignored=(*whole.ignored, *unread))  # a GGUF may store an indexer in every layer


GLM_MOE_DSA = Family(
    "glm_moe_dsa",
    describe,
    DEFAULTS,
    GLM_DSA,
    prediction_layer=partial(deepseek_v32.prediction_layer, interleaved=True),
)
