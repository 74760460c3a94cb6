"""A tiny DFlash draft with random weights, and its pass in plain torch: no cache, no pages, nothing of the product."""

import json

import safetensors.torch
import torch
from torch.nn import functional

HEADS = 4
KV_HEADS = 2
HEAD_SIZE = 16
LAYERS = 2
THETA = 5e4
MASK = 300


def save(folder, target, block=8, taps=(2, 0), **changes):
    hidden = target.config.hidden_size
    generator = torch.Generator().manual_seed(1)
    shapes = {"fc": (hidden, len(taps) * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (HEADS * HEAD_SIZE, hidden),
        "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, hidden),
        "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, hidden),
        "self_attn.o_proj": (hidden, HEADS * HEAD_SIZE),
        "self_attn.q_norm": (HEAD_SIZE,),
        "self_attn.k_norm": (HEAD_SIZE,),
        "mlp.gate_proj": (80, hidden),
        "mlp.up_proj": (80, hidden),
        "mlp.down_proj": (hidden, 80),
    }
    shapes |= {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    weights = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            weights[name] = torch.normal(1.0, 0.3, shape, generator=generator)
        else:
            weights[name] = torch.normal(0.0, shape[1] ** -0.5, shape, generator=generator)
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": block,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": list(taps)},
        "num_target_layers": target.config.num_hidden_layers,
        "vocab_size": target.config.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": 80,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "rope_theta": THETA,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    safetensors.torch.save_file(
        {f"{name}.weight": each for name, each in weights.items()}, folder / "model.safetensors"
    )
    return weights


def block_logits(weights, target, tokens, block=8, taps=(2, 0), window=None):
    """The draft's logits for the `block - 1` positions after the tokens. A `window` makes its first layer slide."""

    def norm(name, x):
        return functional.rms_norm(x, weights[name].shape, weights[name], 1e-6)

    def heads(name, x):
        return (x @ weights[name].T).unflatten(-1, (-1, HEAD_SIZE)).transpose(0, 1)

    def rope(x):
        positions = torch.arange(len(tokens) - 1 + block)[-x.shape[1] :]
        turns = torch.polar(torch.ones(1), positions[:, None] * THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    context = norm("hidden_norm", torch.cat([states[tap + 1][0] for tap in taps], -1) @ weights["fc"].T)
    x = target.get_input_embeddings()(torch.tensor([tokens[-1]] + [MASK] * (block - 1)))
    for layer in (f"layers.{index}." for index in range(LAYERS)):
        normed = norm(layer + "input_layernorm", x)
        attention = layer + "self_attn."
        both = torch.cat([context, normed])
        q = rope(norm(attention + "q_norm", heads(attention + "q_proj", normed)))
        k = rope(norm(attention + "k_norm", heads(attention + "k_proj", both)))
        behind = torch.arange(len(context), len(both))[:, None] - torch.arange(len(both))
        mask = (behind >= 0) & (behind < window) if window and layer == "layers.0." else None
        attended = functional.scaled_dot_product_attention(
            q, k, heads(attention + "v_proj", both), mask, enable_gqa=True
        )
        x = x + attended.transpose(0, 1).flatten(1) @ weights[attention + "o_proj"].T
        normed = norm(layer + "post_attention_layernorm", x)
        gated = functional.silu(normed @ weights[layer + "mlp.gate_proj"].T) * (
            normed @ weights[layer + "mlp.up_proj"].T
        )
        x = x + gated @ weights[layer + "mlp.down_proj"].T
    return target.lm_head(norm("norm", x))[1:].numpy()
