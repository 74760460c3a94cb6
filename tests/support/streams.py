"""Small recorded programs of Qwen4's and Inkling's ops, for any back end. Each function returns its results."""

from typing import NamedTuple

import numpy as np

from steelyard.blocks.delta_net import Projections
from steelyard.blocks.gated_streams import GatedResidual, StreamGates
from steelyard.spec import ops
from steelyard.spec.formats import DTYPES, F32
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, Linear, Weight
from support.entries import TOKENS, operand
from support.twins import buffer
from support.weights import stored


def _floats(rig, shape, format="BF16", spread=0.5, mean=0):
    return rig.weight(shape, format, stored(rig.rng.normal(mean, spread, shape), format))


def record_gated_streams(rig, count, width):
    streams = rig.noise(Axis("streams", count, width), TOKENS)
    size = count * width
    normed, gated, renormed = (buffer(streams.axis) for _ in range(3))
    copy = operand(streams.axis)
    update = rig.noise(width, TOKENS)
    rig.record.add(
        ops.NormalizeStreams(update, rig.noise(count, TOKENS), streams, rig.norm(size, "BF16"), normed, copy)
    )
    mixed = operand(update.axis)
    rig.record.add(ops.MixStreams(normed, rig.noise(size, TOKENS, spread=2), update, mixed))
    rig.record.add(ops.NormalizeAdd(rig.noise(width, TOKENS), rig.norm(width), update))  # which shows it cleared
    keys = rig.noise(size, TOKENS)
    rig.record.add(ops.GateByStreams(normed, keys, update, rig.norm(size), rig.norm(size, "F16"), streams, gated))
    rig.record.add(ops.NormalizeStreams(gated, None, streams, rig.norm(size), renormed, None))
    return [streams, normed, copy, mixed, update, gated, renormed]


def record_stream_gates(rig, count, width, rank, formats, fused):
    """Two in a row, as a step of one token fuses them. `formats` are those of down, the gains and up."""
    streams = rig.noise(Axis("streams", count, width), TOKENS)
    pieces = (Axis("rank", rank), Axis("gains", count))
    results = [streams]
    for _ in range(2):
        shapes = [rank + count] if fused else [rank, count]
        down = tuple(rig.linear(rows, streams.width, format) for rows, format in zip(shapes, formats, strict=False))
        up = Linear(rig.matrix([streams.width, rank], formats[-1], row_norm=8))
        gates = StreamGates(rig.norm(streams.width, "BF16"), Projections(down, pieces if fused else ()), up)
        GatedResidual(gates, _Adding(rig.linear(width, width, "F16"), results)).forward(rig.record, streams)
    return results


class _Adding(NamedTuple):
    linear: Linear
    results: list

    def mix(self, rec, x, out):
        rec.linear_add(out, x, self.linear)
        self.results.append(out)


def record_ngrams(rig, length, heads_each, format, shards, stored_multipliers):
    """Token 3 is the boundary. Products overflow, so that some hashes are negative."""
    sizes = tuple(range(11, 11 + heads_each * (length - 1)))
    multipliers = rig.rng.integers(0, 2**63, length)
    weight = None
    if stored_multipliers:
        weight = Weight("multipliers", (Axis("tokens", length),))
        rig.formats[weight] = DTYPES["I64"]
        rig.data[weight] = multipliers.view(np.uint8)
    history = FixedState("tokens", (Axis("earlier", length - 1),), F32)
    rule = ops.NgramHash(weight, () if weight else tuple(multipliers.tolist()), sizes, 3, history)
    ids = buffer(len(sizes))
    rig.record.add(ops.HashNgrams(rule, ids))
    table = rig.matrix([shards, -(-sum(sizes) // shards), 160], format)
    out = buffer(len(sizes) * 160)
    rig.record.add(ops.LookUpRows(ids, table, out))
    return [out]


def record_pooled_keys(rig, heads, size, run, fused):
    """Returns the cache too."""
    queries = Axis("heads", heads, size)
    axes = [Axis("both", heads + 1, size)] if fused else [queries, size]
    projected = tuple(rig.noise(axis, TOKENS) for axis in axes)
    cache = PagedCache("keys", Axis("key", 1, size), planes=1, ratio=run)
    rope = Rope(plain_frequencies(8, 1e3), magnitude=1.1, unturned=size - 8)
    q = buffer(queries)
    weights = buffer(heads)
    pending = FixedState("pending", (cache.heads,), F32)
    rig.record.add(
        ops.PoolIndexKeys(projected, rig.norm(size), rig.norm(size, "BF16"), rope, pending, cache, weights, q)
    )
    return [q, weights], cache


def record_sparse_attention(rig, heads, kv_heads, size, run, chosen, tail):
    """`chosen` has each token's lists, as [token, list, place]."""
    queries = Axis("heads", heads, size)
    cache = PagedCache("cache", Axis("kv", kv_heads, size))
    rig.record.add(ops.CacheStore(cache, tuple(rig.noise(cache.heads, len(chosen)) for _ in "kv")))
    lists = Axis("lists", *chosen.shape[1:])
    padding = Axis("padding", 8 - lists.size % 8)
    table = np.pad(chosen.reshape(len(chosen), -1), ((0, 0), (0, padding.size))).astype(np.int32)
    indices, _ = rig.record.split(rig.input(table.view(np.float32)), lists, padding)
    out = operand(queries)
    q = rig.noise(queries, len(chosen), spread=2)
    rig.record.add(ops.PagedSparseAttention(q, cache, indices, run, tail, size**-0.5, out))
    return [out]


def _convolved(rig, channels, taps, by_lag=False):
    weight = _floats(rig, (taps, channels.size) if by_lag else (channels.size, 1, taps))
    history = FixedState("history", (Axis("earlier", taps - 1), channels), F32)
    token_taps = rig.noise(channels.widened(taps), TOKENS) if by_lag else None
    return ops.Convolved(rig.noise(channels, TOKENS), ops.SkipConvolution(weight, by_lag, 0.4, history), token_taps)


def record_attention_residuals(rig, width, sources, taps, rank):
    hidden = Axis("hidden", width)
    earlier = tuple(rig.noise(width, TOKENS, spread=2**index) for index in range(sources - 1))
    total, message, gated, also_gated = (buffer(hidden) for _ in range(4))
    normed, renormed = operand(hidden), operand(hidden)
    queries = _floats(rig, (3, width), "F32", spread=1)
    cleared = rig.noise(width, TOKENS)
    reads = (
        ops.ResidualRead(earlier, ops.Query(queries, 2), None, message),
        ops.ResidualRead((*earlier, total), ops.Query(queries, 1), rig.norm(width, "BF16"), normed),
    )
    rig.record.add(ops.AttendResiduals(_convolved(rig, hidden, taps), earlier[0], total, cleared, reads))
    rig.record.add(ops.NormalizeAdd(total, rig.norm(width), cleared))

    def gate(x, out, format):
        down = _floats(rig, (rank, 2 * width), format, width**-0.5)
        forget, gain = (_floats(rig, (width, rank), format, rank**-0.5) for _ in range(2))
        return ops.GatedMessage(x, message, ops.MessageGate(down, forget, gain, 1e-3), buffer(rank), out)

    rig.record.add(ops.GateMessages((gate(total, gated, "F32"), gate(earlier[0], also_gated, "BF16"))))
    rig.record.add(
        ops.AttendResiduals(None, None, None, None, (ops.ResidualRead((gated,), None, rig.norm(width), renormed),))
    )
    return [total, cleared, message, normed, gated, also_gated, renormed]


def record_projections(rig, formats):
    """Each of its own input. The inputs are read again afterwards, so that they keep their room."""
    inputs = [rig.record.as_operand(rig.noise(256, TOKENS)) for _ in formats]
    linears = [rig.linear(40 * (index + 1), 256, format, bias="F32") for index, format in enumerate(formats)]
    results = [rig.record.project(x, linear)[0] for x, linear in zip(inputs, linears, strict=True)]
    for x, linear, result in zip(inputs, linears, results, strict=True):
        rig.record.linear_add(result, x, linear)
    return results


def record_relative_attention(rig, heads, kv_heads, size, window, extent, like_gguf):
    queries = Axis("heads", heads, size)
    cache = PagedCache("cache", Axis("kv", kv_heads, size), window)
    k, v = (_convolved(rig, cache.heads, 4, by_lag=not like_gguf) for _ in "kv")
    rule = ops.RelativeHeads(
        q_clip=ops.Clip(size**0.5, _floats(rig, (heads, size), mean=1)),
        k_clip=ops.Clip(0.9 * size**0.5),
        v_norm_eps=1e-2,
        relative_clip=ops.Clip(3.0, _floats(rig, (heads, 12), "F32", mean=1)),
        log_scale=None if like_gguf else ops.LogScale(0.3, 20),
        profiles=_floats(rig, (extent, 12) if like_gguf else (12, extent)),
        by_distance=like_gguf,
    )
    q = rig.noise(queries, TOKENS)
    bias = buffer(queries.widened(extent))
    rig.record.add(ops.ClipAndCache((), k, v, rig.noise(queries.widened(12), TOKENS), rule, cache, bias, q))
    out = operand(queries)
    scores = ops.RowScores(bias, rig.noise(heads, TOKENS, spread=3))
    rig.record.add(ops.PagedAttention(q, cache, size**-0.5, out, row_scores=scores))
    return [q, bias, out]
