"""Experts with any of their fields, as the CUDA back end takes them."""

from dataclasses import replace

from steelyard.spec.formats import Packing
from steelyard.spec.ops import Buffer, FusedMoe, Rows
from steelyard.spec.weights import Axis, Linear
from support.weights import stored


def _stack(rig, axes, format, bias, transposed):
    matrix = rig.matrix(axes, format)
    if transposed:  # the same bytes are as random either way round
        format = rig.formats.pop(matrix)
        data = rig.data.pop(matrix)
        matrix = replace(matrix, transposed=True, transposed_in_fp8=True)
        rig.formats[matrix] = format.transposed() if isinstance(format, Packing) else format
        rig.data[matrix] = data
    if not bias:
        return Linear(matrix)
    return Linear(matrix, rig.weight(axes[:2], bias, stored(rig.rng.normal(0, 0.5, matrix.shape[:2]), bias)))


def record_moe(
    rig, routes, experts, format, width, channels, fused=False, bias=None, transposed=False, activation="silu", **fields
):
    """The result starts small, so that it cannot hide the experts' errors."""
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, width))), rig.norm(width))
    outputs = [2 * channels] if fused else [channels] * (2 if fields.get("gated", True) else 1)
    inner = tuple(_stack(rig, [experts, size, width], format, bias, transposed) for size in outputs)
    down = _stack(rig, [experts, width, channels], format, bias, transposed)
    top_k = routes.axis.parts
    activated = Buffer("activated", Axis("routed", min(top_k, experts.size), channels), Rows.STEP, operand=True)
    out = rig.input(rig.rng.normal(0, 0.05, (513, width)))
    rig.record.add(FusedMoe(x, routes, inner, down, activation, top_k, activated, out, **fields))
    return out
