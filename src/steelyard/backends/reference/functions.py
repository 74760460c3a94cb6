"""The equations of ops, on plain arrays."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Floats) -> Floats:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "gelu_pytorch_tanh": _gelu_tanh,
    "gelu_new": _gelu_tanh,
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def soft_cap(x: Floats, cap: float | None) -> Floats:
    return cap * np.tanh(x / cap) if cap else x


def unit_length(x: Floats) -> Floats:
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + np.float32(1e-6))


def rotate(x: Floats, angles: Floats, magnitude: float, interleaved: bool) -> Floats:
    cos, sin, pairs = np.cos(angles) * magnitude, np.sin(angles) * magnitude, angles.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def delta_step(state: Floats, q: Floats, k: Floats, v: Floats, beta: Floats, decay: Floats) -> Floats:
    """One token of every head. It changes `state`, which is [head, key, value]."""
    state *= decay[:, None, None]
    state += k[:, :, None] * (beta[:, None] * (v - np.einsum("hk,hkv->hv", k, state)))[:, None]
    return np.einsum("hk,hkv->hv", q, state) / math.sqrt(q.shape[-1])
