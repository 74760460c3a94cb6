"""Tiny models of Qwen4."""

import copy
import functools

from models.attention_cases import randomised
from models.hybrid_cases import DELTA_NET, EXPERTS

from support.families import build

# With so many heads, no two runs have a score of exactly zero, between which `transformers` would choose at random.
INDEXER = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
STREAMS = {"hc_lowrank": 16, "partial_rotary_factor": 0.25, "indexer_budget": 48, "indexer_compress_ratio": 4}
QWEN4 = DELTA_NET | INDEXER | STREAMS
NGRAMS = {"ngram_vocab_size_base": 100, "heads_per_ngram": 2, "split_ngram_parts": 4, "eos_token_id": 7}
ODD = {
    "layer_types": ["full_attention", "linear_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "norm_topk_prob": False,
    "hc_count": 3,
    "indexer_budget": 45,
    "indexer_compress_ratio": 5,
    "partial_rotary_factor": 0.5,
    "ple_layer_ids": [3, 2],
    "ple_embed_dim": 48,
    "ple_conv_kernel_size": 2,
    "ngram_size": 4,
    "make_ngram_vocab_size_divisible_by": 12,
    "seed": 5,
}

CASES = {
    "flash-next": ("qwen4_exp_text", QWEN4 | EXPERTS | NGRAMS | {"ple_layer_ids": [2], "output_gate_type": "sigmoid"}),
    "flash-next-odd": ("qwen4_exp_text", QWEN4 | EXPERTS | NGRAMS | ODD),
    "qwen4-moe": ("qwen4_moe_text", QWEN4 | EXPERTS | {"num_hidden_layers": 2, "full_attention_interval": 2}),
    "qwen4": ("qwen4_text", QWEN4 | {"num_hidden_layers": 2, "full_attention_interval": 2, "hc_count": 2}),
}


@functools.cache
def tiny_model(case):
    """Shared between tests: leave it as it is."""
    model_type, options = CASES[case]
    model = randomised(build(model_type, **copy.deepcopy(options), attn_implementation="eager"))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter -= 3  # a slow decay, so that the state of an earlier chunk still shows in the logits
        elif name.endswith("gate_up_proj"):  # or the experts would drown what attention adds
            parameter /= 6
        elif name.endswith("o_proj.weight"):
            parameter *= 2
    return model
