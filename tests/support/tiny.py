"""Tiny random models made and saved by `transformers`, which is also their oracle."""

import gguf
import numpy as np
import torch
import transformers

from support.described import Reference
from support.weights import random_stored, stored, values_of

SHAPE = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}  # whole K-quant blocks
SPREAD = 0.4  # of norms and biases: enough that dropping one fails the bounds

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 32}


def build(family="llama", seed=0, **options):
    config = transformers.AutoConfig.for_model(family, **SHAPE | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.normal_(0, matrix_size(name, parameter), generator=generator)
        else:
            parameter.normal_(1.0 if "norm" in name else 0.0, SPREAD, generator=generator)
    return model


def matrix_size(name, parameter):
    return (2 if "embed" in name or "lm_head" in name else 1) * parameter.shape[1] ** -0.5


def save(model, folder, dtype=torch.float32, **options):
    """The model is left holding exactly the values that were saved."""
    for parameter in model.parameters():
        parameter.copy_(parameter.to(dtype))
    state = {name: parameter.to(dtype) for name, parameter in model.named_parameters()}
    model.save_pretrained(folder, state_dict=state, **options)
    return folder


def save_gguf(model, path, format="F32", split_tensors=0):
    """Matrices are redrawn in `format`, and the model is left holding them dequantized."""
    config, rng = model.config, np.random.default_rng(0)
    arch = "llama" if config.model_type == "mistral" else config.model_type
    head_size = model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=split_tensors)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 1))
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        kind = format if parameter.ndim == 2 else "F32"
        if parameter.ndim == 2:
            data = random_stored(rng, parameter.shape, kind, matrix_size(name, parameter))
            parameter.copy_(torch.from_numpy(values_of(data, kind)))
        else:
            data = stored(parameter.numpy(), kind).reshape(len(parameter), -1)
        if arch == "llama" and ("q_proj" in name or "k_proj" in name):  # the two halves of each head, interleaved
            data = data.reshape(-1, 2, head_size // 2, data.shape[-1]).swapaxes(1, 2)
        data = np.ascontiguousarray(data).reshape(*parameter.shape[:-1], -1)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokens(count, seed=0, vocabulary=SHAPE["vocab_size"]):
    return np.random.default_rng(seed).integers(0, vocabulary, count).tolist()


def logits(model, ids):
    if isinstance(model, Reference):
        return model.logits(ids)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def mean_kl(expected, actual):
    p, q = (torch.from_numpy(x).double().log_softmax(-1) for x in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())
