"""Small recorded programs of latent, sparse and compressed attention and of hyper-connections, for any back end."""

from steelyard.spec import ops
from steelyard.spec.formats import F32
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear
from support.twins import buffer
from support.weights import stored

TOKENS = 40
ROPE = Rope(plain_frequencies(8, 1e3), magnitude=1.1, interleaved=True)


def operand(axis):
    return Buffer("operand", axis, Rows.STEP, operand=True)


def _exact_queries(rig, heads, size):
    """Queries that are exact in 16 bits, so that no tie tips."""
    queries = Axis("heads", heads, size)
    padding = Axis("padding", 8 - queries.size % 8)
    values = rig.rng.normal(0, 32, (TOKENS, queries.size + padding.size)).round() / 32
    return rig.record.split(rig.input(values), queries, padding)[0]


def record_indexer(rig, heads, size, top_k):
    """Its RoPE does not turn, so equal tokens have equal scores."""
    q = _exact_queries(rig, heads, size)
    cache = PagedCache("index", Axis("key", 1, size), planes=1)
    norm = LayerNorm(rig.vector(size, "BF16", mean=1.0), rig.vector(size, "F16"), 1e-6)
    rope = Rope([0.0] * 2, unturned=size - 4)
    rig.record.add(ops.RopeAndCacheIndexKey(rig.noise(cache.heads, TOKENS), norm, rope, cache, q))
    chosen = buffer(top_k)
    rig.record.add(ops.IndexerTopK(q, rig.noise(heads, TOKENS), cache, chosen))
    return chosen


def record_run_indexer(rig, run, top_k):
    """It pools without a norm or RoPE. Its gates are so far apart that it takes one key's channel as it is."""
    q = _exact_queries(rig, 8, 16)
    cache = PagedCache("index", Axis("key", 1, 16), planes=1, ratio=run, sensitive=True)
    pending = FixedState("pending", (Axis("both", 2), Axis("run", run), cache.heads), F32)
    bias = rig.weight([run, 16], "F32", stored(500.0 * rig.rng.random((run, 16)).argsort(0), "F32"))
    rig.record.add(
        ops.Compress(_exact_queries(rig, 1, 16), rig.noise(16, TOKENS), bias, None, None, pending, None, cache)
    )
    chosen = buffer(top_k)
    rig.record.add(ops.IndexerTopK(q, rig.noise(8, TOKENS), cache, chosen))
    return chosen


def record_block_indexer(rig, heads, size, block, top_k, local_blocks):
    """Keys are exact too, and so are their products."""
    q = _exact_queries(rig, heads, size)
    cache = PagedCache("index", Axis("key", 1, size), planes=1)
    rope = Rope([0.0] * 2, unturned=size - 4)
    rig.record.add(ops.RopeAndCacheIndexKey(_exact_queries(rig, 1, size), None, rope, cache, q))
    chosen = buffer(Axis("lists", heads, top_k))
    rig.record.add(ops.IndexerTopBlocks(q, cache, block, local_blocks, chosen))
    return chosen


def record_latent_attention(rig, heads, latents, chosen=None, sizes=(8, 8, 8), format="F32", split=False, **runs):
    """`latents` has each token's entry. `sizes` are those of a head's key, its RoPE key and its value."""
    key, turned, value = sizes
    latent = latents.shape[1] - turned
    queries = Axis("heads", heads, key + turned)
    cache = PagedCache("cache", Axis("entry", 1, latent + turned), planes=1)
    q = rig.noise(queries, len(latents), spread=2)
    rope = Rope(plain_frequencies(turned, 1e4)) if turned else None
    rig.record.add(ops.RopeAndCacheLatent(rig.input(latents, cache.heads), rig.norm(latent), rope, cache, q))
    if split:
        k_b = rig.matrix([heads, latent, key], format, row_norm=(key / latent) ** 0.5)
        kv_b = Linear(k_b), Linear(rig.matrix([heads, value, latent], format))
    else:
        kv_b = (Linear(rig.matrix([heads * (key + value), latent], format)),)
    out = operand(queries.widened(value))
    absorbed = operand(queries.widened(latent))
    rig.record.add(ops.PagedLatentAttention(q, cache, kv_b, queries.width**-0.5, chosen, absorbed, out, **runs))
    return out


def record_compressor(rig, size, ratio, overlaps):
    wide = 2 * size if overlaps else size
    runs = Axis("both", 2), Axis("run", ratio)
    pending = FixedState("pending", (*runs, Axis("wide", wide)), F32)
    overlap = FixedState("overlap", (*runs, Axis("entry", size)), F32) if overlaps else None
    cache = PagedCache("past", Axis("entry", 1, size), planes=1, ratio=ratio)
    bias = rig.weight([ratio, wide], "BF16", stored(rig.rng.normal(0, 1, (ratio, wide)), "BF16"))
    kv = rig.noise(wide, TOKENS)
    gate = rig.noise(wide, TOKENS, spread=2)
    rig.record.add(ops.Compress(kv, gate, bias, rig.norm(size), ROPE, pending, overlap, cache))
    return cache


def record_compressed_attention(rig, heads, size, past=None, chosen=None, window=9):
    heads = Axis("heads", heads, size)
    recent = PagedCache("window", Axis("entry", 1, size), window, planes=1, may_roll=False)
    q = rig.noise(heads, TOKENS)
    rig.record.add(ops.RopeAndCacheWindow(rig.noise(recent.heads, TOKENS), rig.norm(size), ROPE, recent, q))
    out = operand(heads)
    sinks = rig.vector(heads.parts, mean=2.0)
    rig.record.add(ops.PagedCompressedAttention(q, recent, past, chosen, sinks, ROPE, size**-0.5, out))
    return out


def record_groups(rig, x, groups, outputs, format):
    out = operand(Axis("groups", groups, outputs))
    rig.record.add(ops.ProjectGroups(x, Linear(rig.matrix([out.axis, x.width // groups], format)), out))
    return out


def record_streams(rig, count, width, iterations, format="F32", spread=5):
    """Returns some expanded streams, and what is read from others, and those others once they are written."""
    axis = Axis("streams", count, width)
    expanded = buffer(axis)
    rig.record.add(ops.ExpandStreams(rig.noise(width), expanded))
    streams = rig.noise(axis, spread=spread)
    logits = buffer(count * (2 + count))
    linear = rig.linear(logits.width, axis.size, format)
    mixer = ops.Mixer(linear, rig.vector(logits.width), rig.vector(3, "F16", 1.0), 0.5, 0.01)
    read = buffer(width)
    rig.record.add(ops.ReadStreams(streams, mixer, logits, read))
    rig.record.add(ops.WriteStreams(rig.noise(width, spread=spread), logits, iterations, mixer.eps, streams))
    return [expanded, read, streams]
