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
_BARE = ("base_kernel", "codebook")  # tensors whose names do not end in `weight`

SECOND = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 40, "selector_top_k": 6}


def save(folder, target, block=8, taps=(2, 0), second=False, **changes):
    """`second` makes it DFlash 2."""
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
    if second:
        lags, group, rank, _ = SECOND.values()
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = (2, lags, hidden)
            layer[f"{name}.kernel_projection"] = (2 * lags * hidden // group, hidden)
        shapes["candidate_selector.hidden_projection"] = (rank, hidden)
        for kind in ("predecessor", "successor"):
            shapes[f"candidate_selector.{kind}_codebook"] = (target.config.vocab_size, rank)
    shapes |= {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    weights = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            weights[name] = torch.normal(1.0, 0.3, shape, generator=generator)
        elif name.endswith(_BARE):
            weights[name] = torch.normal(0.0, 0.5, shape, generator=generator)
        else:
            weights[name] = torch.normal(0.0, shape[1] ** -0.5, shape, generator=generator)
    config = {
        "architectures": ["DFlash2DraftModel" if second else "DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": block,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": list(taps)} | (SECOND if second else {}),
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
        {name if name.endswith(_BARE) else f"{name}.weight": each for name, each in weights.items()},
        folder / "model.safetensors",
    )
    return weights


def block_states(weights, target, tokens, block=8, taps=(2, 0), window=None, causal=True):
    """Its last states for the `block - 1` positions after the tokens. A `window` makes its first layer slide."""

    def convolved(name, side, x, normed):
        if f"{name}.base_kernel" not in weights:
            return x
        base = weights[f"{name}.base_kernel"][side]
        own = (normed @ weights[f"{name}.kernel_projection"].T).view(len(x), 2, len(base), -1)[:, side]
        kernels = base + own.repeat_interleave(SECOND["conv_group_size"], -1)
        sums = [sum(kernels[t, lag] * x[t - lag] for lag in range(min(t + 1, len(base)))) for t in range(len(x))]
        return torch.stack(sums)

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
        inputs = convolved(layer + "attention_conv", 0, normed, normed)
        both = torch.cat([context, inputs])
        q = rope(norm(attention + "q_norm", heads(attention + "q_proj", inputs)))
        k = rope(norm(attention + "k_norm", heads(attention + "k_proj", both)))
        behind = torch.arange(len(context), len(both))[:, None] - torch.arange(len(both))
        mask = ((behind >= 0) | (not causal)) & (behind < window) if window and layer == "layers.0." else None
        attended = functional.scaled_dot_product_attention(
            q, k, heads(attention + "v_proj", both), mask, enable_gqa=True
        )
        update = attended.transpose(0, 1).flatten(1) @ weights[attention + "o_proj"].T
        x = x + convolved(layer + "attention_conv", 1, update, normed)
        normed = norm(layer + "post_attention_layernorm", x)
        inputs = convolved(layer + "mlp_conv", 0, normed, normed)
        gate, up = (inputs @ weights[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
        update = functional.silu(gate) * up @ weights[layer + "mlp.down_proj"].T
        x = x + convolved(layer + "mlp_conv", 1, update, normed)
    return norm("norm", x)[1:]


def block_logits(weights, target, tokens, **settings):
    return target.lm_head(block_states(weights, target, tokens, **settings)).numpy()


def edge_scores(weights, states, before):
    """What DFlash 2's selector adds to every token's logit at each position, given the token before each."""
    hidden = states @ weights["candidate_selector.hidden_projection"].T
    from_before = weights["candidate_selector.predecessor_codebook"][before] * hidden
    return (from_before @ weights["candidate_selector.successor_codebook"].T).numpy()
