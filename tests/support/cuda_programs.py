"""Small recorded programs that reach every CUDA kernel, and their launches. Nothing here needs a GPU."""

from dataclasses import replace
from itertools import chain

import numpy as np

from steelyard.backends.cpu import native
from steelyard.backends.cuda import bandwidth, kept, transpose, weights
from steelyard.backends.cuda.common import act_order
from steelyard.backends.cuda.common.structs import OperandForm
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.formats import is_repacked
from steelyard.backends.cuda.launch import Launch
from steelyard.backends.cuda.ops import (
    draft_head,
    last_layer,
    moe_act_order,
    moe_guests,
    moe_offload,
    moe_pairs,
    moe_product,
)
from steelyard.backends.cuda.precision import Operand
from steelyard.backends.cuda.restore import Restorer
from steelyard.backends.layout import lay_out
from steelyard.backends.matrices import Piece, Stack
from steelyard.backends.offload.experts import layers_of
from steelyard.backends.registry import REGISTRIES
from steelyard.spec import ops
from steelyard.spec.formats import BF16, DTYPES, F16, F32
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Offload, Program, ShardPosition
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import FixedState, Limits, PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear
from support import entries, streams
from support.recurrences import record_delta_net, record_mamba
from support.rig import Rig
from support.twins import random_scores, record_attention, record_experts, with_updates

LIMITS = Limits(context=128, sequences=2, rows=128, outputs=2)


def finished(rig, *results, cache_format=F16, shard=None):
    program = Program(rig.finish(*results), rig.formats, cache_format, LIMITS, shard or ShardPosition())
    assert REGISTRIES["cuda"].missing(program) == []
    return program


def _record_delta_net(rig):
    heads = Axis("heads", 2, 32)
    channels = Axis.fused("channels", heads, heads, heads)
    taps = rig.weight([channels, 1, 4], "F32", np.zeros(0))
    convolution = ops.Convolution(taps, "silu", FixedState("history", (channels, Axis("earlier", 3)), F32))
    qkv = tuple(Buffer(name, heads, Rows.STEP) for name in "qkv")
    rig.record.add(ops.CausalConv1d((rig.noise(channels),), convolution, qkv))

    state = FixedState("state", (Axis("heads", 2), Axis("key", 32), Axis("value", 32)), F32)
    decay = ops.Decay(rig.vector(2), rig.vector(2), False)
    mixed = Buffer("mixed", heads, Rows.STEP)
    rig.record.add(ops.GatedDeltaRule(*qkv, rig.noise(2), rig.noise(2), decay, state, False, mixed))
    gated = Buffer("gated", heads, Rows.STEP, operand=True)
    rig.record.add(ops.NormalizeThenGate(mixed, rig.noise(heads), rig.norm(32), gated))
    return gated


def _record_small_ops(rig):
    """Those that only some families have."""
    rec = rig.record
    x = record_mamba(rig, 2, 1, 16, 8, False)[-1]
    squares = Buffer("squares", Axis("sum", 1), Rows.STEP)
    rec.add(ops.SumSquares(x, squares))
    rec.add(ops.NormalizeInPlace(rig.norm(32), squares, x))
    rec.add(ops.SumGatedSquares(x, x, 1, squares))
    rec.add(ops.GateThenNormalize(x, x, rig.norm(32), 1, squares, rec.as_operand(x)))
    record_delta_net(rig, 1, 1, 16, 16, 4, False, by_channel=True)
    rec.add(ops.RopeQueries(None, None, x))
    rec.add(ops.ScaleQueries(ops.QueryScale(0.1, 8), x))
    rec.add(ops.CacheStore(PagedCache("plain", x.axis), (x, x)))
    recent = ops.recent_states("recent", x.axis)
    rec.add(ops.KeepRecent(recent, x))
    rec.add(ops.RecallPrevious(recent, None, x))
    rec.add(ops.AddPositions(rig.matrix([128, 32], "F32"), rig.matrix([2, 32], "F32"), None, x))
    rec.add(ops.AddTableRows(x, rig.matrix([4, 32], "F32"), x))
    rec.add(ops.Calibrate(x=x, out=x))
    rec.add(ops.PlaceImageRows(squares, x, 0, x))
    rec.add(ops.LayerNormalize(x, LayerNorm(None, None, 1e-5), x))
    pooled = Buffer("pooled", x.axis, Rows.OUTPUT)
    rec.add(ops.PoolRows(x, "mean", pooled))
    offsets = rig.vector(32)
    rig.formats[offsets] = DTYPES["I64"]
    rec.add(ops.ScatterLogits(pooled, offsets, Buffer("all", x.axis, Rows.OUTPUT)))
    rec.add(ops.MaskClusters(pooled, offsets, 2, pooled))
    rec.add(ops.SelectPath(pooled, rig.vector(32), rig.vector(32), 2, pooled))
    rec.add(ops.ConvolveBlock(x, rig.weight([2, 2, 32], "F32", np.zeros(512, np.uint8)), x, 0, False, x))


def _record_entries(rig):
    """Latent, sparse and compressed attention, and hyper-connections."""
    chosen = entries.record_indexer(rig, 2, 16, 4)
    entries.record_latent_attention(rig, 32, np.zeros((1, 520)), chosen)
    attended = entries.record_compressed_attention(rig, 2, 32, entries.record_compressor(rig, 32, 4, True))
    entries.record_groups(rig, attended, 2, 8, "F16")
    rig.record.add(ops.RopeIndexQueries(entries.ROPE, rig.noise(Axis("heads", 2, 16))))
    entries.record_block_indexer(rig, 2, 16, 4, 2, 1)
    expanded, read, _ = entries.record_streams(rig, 2, 128, 2)
    rig.record.add(ops.AverageStreams(expanded, read))


def _record_streams(rig):
    """The ops of Qwen4 and Inkling."""
    streams.record_gated_streams(rig, 2, 32)
    streams.record_stream_gates(rig, 2, 256, 32, ("F16",) * 3, False)
    streams.record_projections(rig, ("F16", "F16"))
    streams.record_ngrams(rig, 2, 1, "F16", 2, False)
    (q, _), _ = streams.record_pooled_keys(rig, 1, 8, 2, True)
    rig.record.output_rows(q, None)
    streams.record_sparse_attention(rig, 2, 1, 16, 4, np.zeros((1, 1, 8)), True)
    streams.record_attention_residuals(rig, 32, 2, 2, 8)
    streams.record_relative_attention(rig, 1, 1, 16, None, 8, False)


def _record_wide_mlp(rig):
    """Wide enough for the kernels that multiply a few tokens on Hopper. Lowering reads no weights."""
    width = 4608
    gate, up, down = (Linear(rig.weight([width, width], "Q4_K", np.zeros(0))) for _ in range(3))
    residual = rig.input(np.zeros((1, width)))
    gated = rig.record.gated_linear(rig.record.normalize(residual, rig.norm(width)), gate, up)
    rig.record.linear_add(residual, gated, down)
    rig.record.linear_add(residual, rig.record.as_operand(residual), with_updates(rig, down, {1: (8, "F16")}))


def _record_fusions(rig):
    """Ops that share a launch in a step of one token."""
    record = rig.record
    heads = Axis("heads", 1, 32)
    residual = rig.noise(32)
    record.add(ops.NormalizeAdd(rig.noise(32), rig.norm(32), residual))
    x = record.normalize(residual, rig.norm(32))
    qkv = record.project(x, *(Linear(rig.matrix([heads, 32], "F16")) for _ in range(3)))
    record.rope_and_cache(qkv, Rope(plain_frequencies(32, 1e4)), PagedCache("fused", heads))


def every_op(format="Q4_0", cache_format=F16, with_entries=True):
    """A program, for the second of two ranks, with each op that launches something."""
    rig = Rig()
    rec = rig.record
    q = np.zeros((1, 256))
    _, attended = record_attention(rig, q, q, q, 64, Rope(plain_frequencies(64, 1e4)))
    rec.add(ops.MulGate(rig.noise(256), "sigmoid", attended))
    residual = record_experts(rig, format, Axis("experts", 4), random_scores(rig, 4), top_k=2)
    rec.add(ops.ClearUnlessLeader(residual, 2))
    rec.linear_add(residual, attended, rig.linear(256, 256, "R4", bias="F32"))
    rec.add(ops.AllReduce(residual, 2))
    rec.add(ops.AllGather(residual, rig.noise(256)))
    rec.linear_add(residual, _record_delta_net(rig), rig.linear(256, 64, "GPTQ-reordered"), rig.norm(256))
    normed = rec.normalize(residual, rig.norm(256))
    gated = rec.gated_linear(normed, rig.linear(256, 256, format), rig.linear(256, 256, format))
    rec.linear_add(residual, gated, rig.linear(256, 256, format))
    adapted = with_updates(rig, rig.linear(256, 256, format), {1: (8, "F32")})
    rec.linear_add(residual, rec.gated_linear(gated, adapted, rig.linear(256, 256, format)), adapted)
    _record_wide_mlp(rig)
    _record_fusions(rig)
    _record_small_ops(rig)
    if with_entries:
        _record_entries(rig)
        _record_streams(rig)
    rec.add(ops.Capture(residual, 1, Buffer("captured", Axis("layers", 2, 256), Rows.STEP, operand=True)))
    (logits,) = rec.project(rec.normalize(residual, rig.norm(256), Rows.OUTPUT), rig.linear(64, 256, format))
    rec.add(ops.SoftCap(30.0, logits))
    rec.sample(logits)
    return finished(rig, logits, cache_format=cache_format, shard=ShardPosition(rank=1))


def context_of(program, wide=(), hopper=False):
    """The buffers in `wide` are BF16, as if their bounds did not fit F16."""
    ctx = Context(program, lay_out(program, REGISTRIES["cuda"]), base=0, num_sms=132, hopper=hopper)
    ctx.precision.operands.update(dict.fromkeys(wide, Operand(BF16)))
    return ctx


def _for_host_experts(program):
    for op in layers_of(program.trace).values():
        ctx = context_of(program)
        yield from REGISTRIES["cuda"].lower(ctx, op)[1]
        yield moe_offload.find_batch(ctx, op, 1)
        yield moe_guests.fetch(ctx, op, [])
    yield from Restorer(native.library(native.chosen_level()), program).one_of_each()


def launches_of(program, wide=(), hopper=False):
    """Every launch that running or loading a program makes, and those of the probe."""
    ctx = context_of(program, wide, hopper)
    calls = [*bandwidth.launches(0), last_layer.keep_output_rows(ctx, program.trace.ops[0].buffers[-1])]
    for op in program.trace.ops:
        for bucket_calls in REGISTRIES["cuda"].lower(ctx, op).values():
            calls += bucket_calls
        if isinstance(op, ops.FusedMoe):  # a sort by several blocks takes more rows than these programs have
            calls += moe_pairs.sort(ctx, op, 8192, 32, 8)
    for matrix in ctx.stacks:
        calls.append(weights.measure_magnitude(ctx, matrix))
        if ctx.is_unsorted(matrix):
            ctx.sorted_matrices.add(matrix)
            calls.append(act_order.sort_columns(ctx, matrix))
        if is_repacked(program.formats[matrix]):
            calls.append(weights.repack(ctx, matrix, Piece(0, 1, 0, 1)))
    calls.append(transpose.transpose(Stack(1, 8, 8, "F16", 128, transposed=True), Piece(0, 1, 0, 8), 0, 0))
    for op in program.trace.ops:
        calls += chain(*act_order.around(ctx, op, 1))
        if isinstance(op, ops.Project) and op.rows is Rows.OUTPUT:
            calls += draft_head.launches(ctx, op, op.matrices[0])
        if isinstance(op, ops.FusedMoe):
            as_if_sorted = moe_product.inner_product(ctx, op)._replace(permuted=True)
            calls += moe_act_order.permute(ctx, op, as_if_sorted, 64, 128, OperandForm.FRAGMENT_ORDER)
    for cache in program.trace.caches[:1]:
        calls.append(next(kept.tilings(None, cache, F16, 64)).launch(0, 0, 0, to_host=True))
    calls += _for_host_experts(replace(program, offload=Offload(expert_slots=1)))
    return [call for call in calls if isinstance(call, Launch)]
