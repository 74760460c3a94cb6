"""A convolution and the recurrence after it, recorded over random inputs."""

import numpy as np

from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer, CausalConv1d, Convolution, Decay, GatedDeltaRule, Rows, SelectiveScan
from steelyard.spec.state import FixedState
from steelyard.spec.weights import Axis
from support.weights import stored


def record_delta_net(rig, key_heads, served, key_size, value_size, taps, tiled, by_channel=False, floor=None):
    heads = key_heads * served
    axes = [Axis("keys", key_heads, key_size)] * 2 + [Axis("values", heads, value_size)]
    channels = Axis.fused("channels", *axes)

    kernel = rig.weight([channels, 1, taps], "BF16", stored(rig.rng.normal(0, 0.6, (channels.size, taps)), "BF16"))
    convolution = Convolution(kernel, "silu", FixedState("history", (channels, Axis("earlier", taps - 1)), F32))
    convolved = tuple(Buffer("convolved", axis, Rows.STEP) for axis in axes)
    rig.record.add(CausalConv1d(tuple(map(rig.noise, [channels] if tiled else axes)), convolution, convolved))

    rates = np.linspace(-5, 3, heads)  # from remembering for hundreds of tokens to forgetting at once
    rate = rig.weight([heads], "F32", stored(-np.exp(rates) if tiled else rates, "F32"))
    state = FixedState("state", (Axis("heads", heads), Axis("key", key_size), Axis("value", value_size)), F32)
    decays = heads * key_size if by_channel else heads
    gates = rig.noise(Axis("heads", heads)), rig.noise(Axis("decays", decays))
    decay = Decay(rate, rig.vector(decays, "F16"), tiled, floor=floor)
    out = Buffer("out", axes[-1], Rows.STEP)
    rig.record.add(GatedDeltaRule(*convolved, *gates, decay, state, tiled, out))
    return [*convolved, out]


def record_mamba(rig, heads, groups, head_size, state_size, exponentiated):
    axes = [Axis("x", heads, head_size), Axis("b", groups, state_size), Axis("c", groups, state_size)]
    channels = Axis.fused("channels", *axes)
    taps = rig.weight([channels, 1, 4], "F32", stored(rig.rng.normal(0, 0.6, (channels.size, 4)), "F32"))
    history = FixedState("history", (channels, Axis("earlier", 3)), F32)
    convolution = Convolution(taps, "silu", history, rig.vector(channels.size, "BF16"))
    convolved = tuple(Buffer("convolved", axis, Rows.STEP) for axis in axes)
    rig.record.add(CausalConv1d((rig.noise(channels, tokens=50),), convolution, convolved))

    rates = np.linspace(-5, 1, heads)
    rate = rig.weight([heads], "F32", stored(-np.exp(rates) if exponentiated else rates, "F32"))
    decay = Decay(rate, rig.vector(heads, "F16"), exponentiated, least_step=0.5 * exponentiated)
    state = FixedState("state", (Axis("heads", heads), Axis("x", head_size), Axis("b", state_size)), F32)
    out = Buffer("out", axes[0], Rows.STEP)
    rig.record.add(SelectiveScan(*convolved, rig.noise(heads, tokens=50), decay, rig.vector(heads), state, out))
    return [*convolved, out]
