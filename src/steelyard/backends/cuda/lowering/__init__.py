"""From ops to calls. The argument lists in this package mirror the kernels' signatures."""

from collections.abc import Callable, Iterator
from typing import Any

from steelyard.backends.cuda.calls import Call
from steelyard.backends.cuda.lowering import attention, experts, products, recurrent, rotation, rowwise
from steelyard.backends.cuda.lowering.arguments import Arguments
from steelyard.backends.cuda.table import BUCKETS, MANY, bucket_of
from steelyard.spec import expert_ops, ops, rank_ops, recurrent_ops

_LOWER: dict[type[ops.Op], Callable[[Arguments, Any, int], Iterator[Call]]] = {
    ops.Embed: rowwise.embed,
    ops.Normalise: rowwise.normalise,
    ops.AddNormed: rowwise.add_normed,
    ops.Activate: rowwise.activate,
    ops.Weigh: rowwise.weigh,
    ops.SoftCap: rowwise.soft_cap,
    ops.Unfuse: rowwise.unfuse,
    ops.Capture: rowwise.capture,
    ops.Sample: rowwise.sample,
    rank_ops.KeepOnce: rowwise.keep_once,
    ops.Project: products.project,
    ops.Gate: products.gate,
    ops.Accumulate: products.accumulate,
    ops.RotateAndStore: attention.rotate_and_store,
    ops.Attend: attention.attend,
    expert_ops.Route: experts.route,
    expert_ops.ApplyExperts: experts.apply_experts,
    recurrent_ops.Convolve: recurrent.convolve,
    recurrent_ops.DeltaRule: recurrent.delta_rule,
    recurrent_ops.NormaliseThenGate: recurrent.normalise_then_gate,
}


def lower(own: Arguments, op: ops.Op) -> dict[int, list[Call]]:
    """Its calls for every bucket that the limits allow. An exchange has none."""
    largest = bucket_of(own.program.capacity(op.rows))
    steps = () if isinstance(op, rank_ops.Exchange) else (_LOWER[type(op)], rotation.remaining)
    return {
        bucket: [call for step in steps for call in step(own, op, bucket)]
        for bucket in (*BUCKETS, MANY)
        if bucket <= largest
    }
