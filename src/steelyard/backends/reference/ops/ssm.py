"""Recurrent layers: the causal convolution, the gated delta rule, Mamba-2, and their gated norms."""

import math

import numpy as np

from steelyard.backends.kernel import kernel
from steelyard.backends.reference.context import Context
from steelyard.backends.reference.functions import (
    ACTIVATIONS,
    Floats,
    sigmoid,
    softplus,
)
from steelyard.backends.reference.supports import (
    ACTIVATION,
    FLOAT_WEIGHT,
    NORM,
    ROWS,
    STATE,
)
from steelyard.backends.supports import ANY, Each, Fields, Maybe
from steelyard.spec import ops

_CONVOLUTION = Fields(taps=FLOAT_WEIGHT, activation=ACTIVATION, history=STATE, bias=Maybe(FLOAT_WEIGHT), dilation=ANY)
_DECAY = Fields(rate=FLOAT_WEIGHT, bias=FLOAT_WEIGHT, exponentiated=ANY, least_step=ANY, floor=ANY)

_silu = ACTIVATIONS["silu"]


@kernel(ops.CausalConv1d, Fields(inputs=Each(ROWS), convolution=_CONVOLUTION, outs=Each(ROWS)))
def causal_conv1d(ctx: Context, op: ops.CausalConv1d) -> None:
    conv = op.convolution
    x = np.hstack([ctx.rows(buffer) for buffer in op.inputs])
    taps = ctx.weight(conv.taps)[:, 0]
    y = np.empty_like(x)
    for row, history in ctx.recur(conv.history):
        window = np.hstack([history, x[row, :, None]])
        y[row] = (window[:, :: conv.dilation] * taps).sum(1)
        history[:] = window[:, 1:]
    if conv.bias:
        y += ctx.weight(conv.bias)
    ctx.scatter(ACTIVATIONS[conv.activation](y), op.outs)


def _step_and_decay(ctx: Context, decay: ops.Decay, dt: ops.Buffer) -> tuple[Floats, Floats]:
    """The time step and the decay of each row and channel of dt."""
    biased = ctx.rows(dt) + ctx.weight(decay.bias)
    step = np.maximum(softplus(biased), decay.least_step)
    rate = ctx.weight(decay.rate)
    if not decay.exponentiated:
        rate = -np.exp(rate)
    rate = np.repeat(rate, dt.width // len(rate))
    return step, np.exp(rate * step if decay.floor is None else decay.floor * sigmoid(-rate * biased))


def _l2_normalize(x: Floats) -> Floats:
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + np.float32(1e-6))


@kernel(
    ops.GatedDeltaRule,
    Fields(q=ROWS, k=ROWS, v=ROWS, beta=ROWS, dt=ROWS, decay=_DECAY, state=STATE, tiled=ANY, out=ROWS),
)
def gated_delta_rule(ctx: Context, op: ops.GatedDeltaRule) -> None:
    heads, key_size, value_size = (axis.size for axis in op.state.axes)
    key_heads = op.k.width // key_size
    key_head_of = np.arange(heads) % key_heads if op.tiled else np.arange(heads) * key_heads // heads
    q = _l2_normalize(ctx.heads(op.q, key_size))[:, key_head_of]
    k = _l2_normalize(ctx.heads(op.k, key_size))[:, key_head_of]
    v = ctx.heads(op.v, value_size)
    beta = sigmoid(ctx.rows(op.beta))
    _, decay = _step_and_decay(ctx, op.decay, op.dt)
    out = ctx.heads(op.out, value_size)
    for row, state in ctx.recur(op.state):
        state *= decay[row].reshape(heads, -1, 1)
        delta = beta[row, :, None] * (v[row] - np.einsum("hk,hkv->hv", k[row], state))
        state += k[row, :, :, None] * delta[:, None]
        out[row] = np.einsum("hk,hkv->hv", q[row], state) / math.sqrt(key_size)


@kernel(
    ops.SelectiveScan, Fields(x=ROWS, b=ROWS, c=ROWS, dt=ROWS, decay=_DECAY, skip=FLOAT_WEIGHT, state=STATE, out=ROWS)
)
def selective_scan(ctx: Context, op: ops.SelectiveScan) -> None:
    heads, head_size, state_size = (axis.size for axis in op.state.axes)
    group_of = np.arange(heads) * (op.b.width // state_size) // heads
    x = ctx.heads(op.x, head_size)
    b = ctx.heads(op.b, state_size)[:, group_of]
    c = ctx.heads(op.c, state_size)[:, group_of]
    step, decay = _step_and_decay(ctx, op.decay, op.dt)
    skip = ctx.weight(op.skip)[:, None]
    out = ctx.heads(op.out, head_size)
    for row, state in ctx.recur(op.state):
        state *= decay[row, :, None, None]
        state += np.einsum("h,hx,hb->hxb", step[row], x[row], b[row])
        out[row] = np.einsum("hxb,hb->hx", state, c[row]) + skip * x[row]


@kernel(ops.NormalizeThenGate, Fields(x=ROWS, gate=ROWS, norm=NORM, out=ROWS, activation=ACTIVATION))
def normalize_then_gate(ctx: Context, op: ops.NormalizeThenGate) -> None:
    width = op.norm.scale.elements
    gate = ACTIVATIONS[op.activation](ctx.heads(op.gate, width))
    ctx.heads(op.out, width)[:] = ctx.norm(op.norm, ctx.heads(op.x, width)) * gate


@kernel(
    ops.GateThenNormalize, Fields(x=ROWS, gate=ROWS, norm=NORM, groups=ANY, squares=Maybe(ROWS), ranks=ANY, out=ROWS)
)
def gate_then_normalize(ctx: Context, op: ops.GateThenNormalize) -> None:
    width = op.x.width // op.groups
    x = ctx.heads(op.x, width) * _silu(ctx.heads(op.gate, width))
    squares = ctx.heads(op.squares, 1) if op.squares else np.square(x).sum(-1, keepdims=True)
    scale = op.norm.offset + ctx.weight(op.norm.scale).reshape(op.groups, width)
    ctx.heads(op.out, width)[:] = scale * x / np.sqrt(squares / (op.ranks * width) + op.norm.eps)


@kernel(ops.SumGatedSquares, Fields(x=ROWS, gate=ROWS, ranks=ANY, out=ROWS))
def sum_gated_squares(ctx: Context, op: ops.SumGatedSquares) -> None:
    ctx.rows(op.out)[:] = np.square(ctx.rows(op.x) * _silu(ctx.rows(op.gate))).sum(-1, keepdims=True)
