"""The fields of each op that the rules of `bounds.py` allow for. One that cannot raise a bound is only listed."""

import dataclasses
from collections.abc import Iterator

from steelyard.spec import ops
from steelyard.spec.ops import Buffer
from steelyard.spec.rope import LongRope, Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.weights import Axis, LayerNorm, Linear, LowRank, RmsNorm, Weight

KNOWN_FIELDS: dict[type, str] = {
    ops.Embed: "table out scale",
    ops.LookUpRows: "ids table out",
    ops.Normalize: "x norm out",
    ops.LayerNormalize: "x norm out",
    ops.NormalizeInPlace: "norm squares x",
    ops.SumSquares: "x out",
    ops.NormalizeAdd: "x norm residual groups",
    ops.NormalizeThenGate: "x gate norm out activation",
    ops.GateThenNormalize: "x gate norm groups squares out ranks",
    ops.SumGatedSquares: "x gate ranks out",
    ops.Project: "x linears outs",
    ops.GatedLinear: "x gate up out activation limit",
    ops.LinearAdd: "x linear residual",
    ops.AddLowRank: "x updates outs",
    ops.Activate: "x activation up out limit",
    ops.Elementwise: "scale factor activation x other piece out",
    ops.MulGate: "gate activation x",
    ops.SoftCap: "cap x",
    ops.Split: "x outs by_head",
    ops.Capture: "x index out",
    ops.KeepRecent: "recent x",
    ops.RecallPrevious: "recent lag x out",
    ops.RopeAndCache: "shifts q k v q_norm k_norm rope cache v_norm_eps late_norm_eps",
    ops.RopeQueries: "offset q_norm rope q",
    ops.ScaleQueries: "scale q",
    ops.CacheStore: "cache entries",
    ops.PagedAttention: "q cache scale row_scores ahead out soft_cap sinks whole_span chunked",
    ops.Route: "x router scores routes",
    ops.FusedMoe: (
        "x routes inner down activation top_k activated out limit sharing gated interleaved weighs_input soft_caps"
    ),
    ops.CausalConv1d: "inputs convolution outs",
    ops.GatedDeltaRule: "q k v beta dt decay state tiled out",
    ops.SelectiveScan: "x b c dt decay skip state out",
    ops.AddPositions: "positions token_types padding x",
    ops.AddTableRows: "taps table x",
    ops.PlaceImageRows: "is_image features piece x",
    ops.Calibrate: "x gain bias scale limits out",
    ops.PoolRows: "x pooling out",
    ops.RopeAndCacheLatent: "kv norm rope cache q",
    ops.PagedLatentAttention: "q cache kv_b scale topk_indices absorbed out run tail",
    ops.RopeAndCacheIndexKey: "k norm rope cache q",
    ops.RopeIndexQueries: "rope q",
    ops.IndexerTopK: "q head_weights cache topk_indices",
    ops.IndexerTopBlocks: "q cache block local_blocks topk_indices",
    ops.RopeAndCacheWindow: "kv norm rope window q",
    ops.Compress: "kv gate position_bias norm rope pending overlap cache",
    ops.PagedCompressedAttention: "q window compressed topk_indices sinks rope scale out",
    ops.ProjectGroups: "x linear out",
    ops.ExpandStreams: "x streams",
    ops.AverageStreams: "streams out",
    ops.ReadStreams: "streams mixer logits out",
    ops.WriteStreams: "update logits sinkhorn_iters eps streams",
    ops.NormalizeStreams: "update gains streams norm normed out",
    ops.MixStreams: "normed gates cleared out",
    ops.GateByStreams: "queries keys value key_norm out_norm streams out",
    ops.PoolIndexKeys: "shifts run_shifts projected q_norm k_norm rope pending cache head_weights q",
    ops.PagedSparseAttention: "q cache topk_indices run tail scale out",
    ops.AttendResiduals: "update base total cleared reads",
    ops.GateMessages: "messages",
    ops.ClipAndCache: "projected_from k v relative heads cache distance_bias q",
    ops.HashNgrams: "rule ids",
    ops.TakeOutputRows: "x out",
    ops.ScatterLogits: "x offsets out",
    ops.MaskClusters: "scores tokens top_k logits",
    ops.SelectPath: "hidden predecessors successors top_k logits",
    ops.ConvolveBlock: "x taps token_taps side add out",
    ops.Sample: "logits",
    ops.ClearUnlessLeader: "x ranks",
    ops.AllReduce: "x ranks",
    ops.AllGather: "x out",
    ops.Send: "x",
    ops.Receive: "outs",
    ops.Handover: "x outs look_up",
    Linear: "matrix bias",
    LowRank: "adapter a b scale",
    RmsNorm: "scale eps offset",
    LayerNorm: "scale bias eps centered",
    ops.QueryScale: "beta period offset",
    Rope: "frequencies magnitude interleaved divisors unturned long",
    LongRope: "trained_context frequencies divisors",
    ops.Router: "linear top_k scoring renormalize scale correction groups by_token temperature gains group_top_k",
    ops.Convolved: "x convolution token_taps",
    ops.SkipConvolution: "taps by_lag scale history",
    ops.ResidualRead: "sources query norm out",
    ops.Query: "weight row",
    ops.GatedMessage: "x message gate low_rank out",
    ops.MessageGate: "down forget gain eps",
    ops.RelativeHeads: "q_clip k_clip v_norm_eps relative_clip log_scale profiles by_distance",
    ops.Clip: "length scale",
    ops.LogScale: "alpha floor",
    ops.RowScores: "distance_bias sinks",
    ops.NgramHash: "stored_multipliers multipliers sizes boundary history",
    ops.Mixer: "linear base scale norm_eps eps",
    ops.Convolution: "taps activation history bias dilation",
    ops.Decay: "rate bias exponentiated least_step floor",
}

# No field of these bears on a bound.
_IRRELEVANT = (Weight, Buffer, Axis, PagedCache, FixedState)


def unknown_parts(op: ops.Op) -> Iterator[str]:
    """The names of whatever in an op the rules have not heard of, except for fields at their defaults."""
    for node in op.nodes:
        kind = type(node)
        if kind in KNOWN_FIELDS:
            known = KNOWN_FIELDS[kind].split()
            for field in dataclasses.fields(node):
                if field.name not in known and getattr(node, field.name) != field.default:
                    yield f"{kind.__name__}.{field.name}"
        elif kind not in _IRRELEVANT:
            yield kind.__name__
