"""Activations and other small functions that several reference kernels use, on plain arrays."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def softplus(x: Floats) -> Floats:
    return np.logaddexp(0, x)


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
    "softplus": softplus,
    "identity": lambda x: x,
}
GATED_ACTIVATIONS = (*ACTIVATIONS, "offset_swiglu")


def gated(gate: Floats, up: Floats, activation: str, limit: float | None) -> Floats:
    """activation(gate) * up, with the gate at most `limit` and up within it."""
    if limit is not None:
        gate = np.minimum(gate, limit)
        up = np.clip(up, -limit, limit)
    if activation == "offset_swiglu":
        return gate * sigmoid(1.702 * gate) * (up + 1)
    return ACTIVATIONS[activation](gate) * up


def softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def soft_cap(x: Floats, cap: float | None) -> Floats:
    return cap * np.tanh(x / cap) if cap else x


def unit_rms(x: Floats, eps: float) -> Floats:
    """RMS norm without a learnt scale."""
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def rope(x: Floats, angles: Floats, magnitude: float, interleaved: bool) -> Floats:
    """Turn the first pairs of x's channels, one for each angle."""
    cos = np.cos(angles) * magnitude
    sin = np.sin(angles) * magnitude
    pairs = angles.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
