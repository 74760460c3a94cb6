"""Holds Steelyard against every causal model type in the installed `transformers`.

    python benchmarks/model_types.py [--device cpu] [MODEL_TYPE ...]

Each type's default config is shrunk, given random weights and saved. Steelyard must then give the logits of
`transformers`, or refuse the checkpoint and name a key of its config. Anything else is wrong, and the exit status is 1.
A type that is refused for its `model_type` needs no weights, so none are made.
"""

import argparse
import collections
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import steelyard
from steelyard.models import families

MATCHING, REFUSED, WRONG = "matching", "refused by name", "wrong"
BOUNDS = {"reference": 0.0001, "cpu": 0.005}  # on the mean KL divergence
KV_DTYPES = {"reference": "f32", "cpu": "f16"}
TOKENS = np.random.default_rng(0).integers(0, 100, 48).tolist()  # several windows long

# A config takes those that it has a key for. Four layers hold one period of most patterns.
SHAPE = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 16,
    "attention_chunk_size": 16,
    "floor_scale": 8,
    "attention_multiplier": 0.3,  # Granite's default of 1 makes attention so sharp that a 16-bit cache shows
    "is_decoder": True,  # which makes BERT causal
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Experts
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "shared_intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "shared_expert_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    # Recurrences
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    # Indexers
    "index_n_heads": 8,
    "index_head_dim": 16,
    "index_topk": 64,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
GEMMA4 = {"global_head_dim": 32, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16}
QWEN4_INDEXER = {
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
# What a type needs beyond those, by the `model_type` of its text model.
PARTICULAR = {
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": {"global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "inkling2_loop_text": {
        "unpadded_vocab_size": 120,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "sliding_window_size": 16,
        "n_layers_per_attn_res_block": 1,
        "loop_config": {"core_start": 1, "core_end": 3},
    },
    "qwen4_exp_text": QWEN4_INDEXER | {"ple_layer_ids": [2], "ngram_vocab_size_base": 100, "split_ngram_parts": 4},
    "lfm2": {"full_attn_idxs": [2]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"head_dim": 24, "v_head_dim": 16},
}
TOWER = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def shrunk(default):
    """The keys that make a default config a tiny one."""
    if default.get_text_config() is not default:
        parts = {name: getattr(default, name) for name in default.sub_configs}
        towers = {name: only_known(TOWER, part) for name, part in parts.items() if part is not None}
        return towers | {"text_config": shrunk(default.text_config)}
    shape = SHAPE | LATENT if hasattr(default, "kv_lora_rank") else SHAPE
    return only_known(shape, default) | PARTICULAR.get(default.model_type, {})


def only_known(shape, config):
    known = config.to_dict()
    return {key: value for key, value in shape.items() if key in known}


def randomise(model):
    """Give every saved tensor values that show in the logits. As initialised, norms are 1 and biases are 0."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "tid2eid" in name:  # a table of each token's experts
            tensor.random_(SHAPE["n_routed_experts"], generator=generator)
        elif not tensor.is_floating_point():  # the constants of a hash
            continue
        elif tensor.ndim > 1:
            tensor.normal_(0, 1.5 * tensor.shape[-1] ** -0.5, generator=generator)
        else:
            tensor.normal_(1.0 if "norm" in name or "scal" in name else 0.0, 0.3, generator=generator)


def save_tiny(model_type, folder):
    """Save a tiny model of this type, and return its logits."""
    config = transformers.AutoConfig.for_model(model_type, **shrunk(transformers.AutoConfig.for_model(model_type)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    randomise(model.eval().requires_grad_(False))
    model.save_pretrained(folder)
    return model(torch.tensor([TOKENS])).logits[0]


def divergence(expected, actual):
    """The mean KL divergence, with both scaled so that `expected` has a spread of 1. Flat logits would hide a fault."""
    p, q = ((logits.double() / expected.std()).log_softmax(-1) for logits in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


def judge(model_type, folder, device):
    """The verdict on one type, and what it rests on."""
    known = any(model_type in (each.model_type, *each.also, *each.wrapped_in) for each in families())
    config = folder / "config.json"
    config.write_text(json.dumps({"model_type": model_type}))
    expected = save_tiny(model_type, folder) if known else None
    try:
        with steelyard.load(folder, device=device, context=len(TOKENS), kv_dtype=KV_DTYPES[device]) as engine:
            if expected is None:
                return WRONG, "no family has this type, and it was loaded"
            found = divergence(expected, torch.from_numpy(engine.logits(TOKENS)))
    except steelyard.Refused as refusal:
        named = re.search(r"(\w+) is [^;]*", str(refusal))
        if named and f'"{named[1]}"' in config.read_text():
            return REFUSED, named[0]
        return WRONG, f"refused without naming a key: {refusal}"
    return MATCHING if found <= BOUNDS[device] else WRONG, f"KL {found:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", default=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    parser.add_argument("--device", choices=BOUNDS, default="reference")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    counts = collections.Counter()
    for model_type in arguments.model_types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, detail = judge(model_type, Path(folder), arguments.device)
            except Exception as error:  # one type's failure must not hide the others' verdicts
                verdict, detail = WRONG, repr(error)
        counts[verdict] += 1
        print(f"{model_type:28}{verdict:17}{detail}", flush=True)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (MATCHING, REFUSED, WRONG))
    print(f"\ntransformers {transformers.__version__} on {arguments.device}: {summary}")
    return 1 if counts[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
