"""Norms, products, RoPE and recurrences on a GPU, against their reference twins. tests/cpu has them at odd widths."""

import pytest

from steelyard.backends.step import Slots, Span, Step
from steelyard.spec import ops
from steelyard.spec.formats import CACHE_INT8, F16
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import Limits, PagedCache
from steelyard.spec.weights import Axis
from support.recurrences import record_delta_net, record_mamba
from support.rig import Rig
from support.twins import LIMITS, assert_close, buffer, step_of

pytestmark = pytest.mark.cuda

STEPS = [step_of(rows) for rows in (1, 7, 70, 3)]
HALF = 1e-3  # what rounding to F16 may cost a row


def operand(width):
    return Buffer("out", Axis("out", width), Rows.STEP, operand=True)


@pytest.mark.parametrize("width", [37, 1096])
def test_products(width):
    rig = Rig()
    add = rig.record.add
    scaled = rig.noise(width)
    add(ops.Elementwise(scale=0.7, factor=rig.vector(1, "BF16", mean=2.0), x=scaled, out=scaled))
    piece = buffer(width)
    add(ops.Elementwise(activation="gelu_new", x=rig.noise(width), other=rig.noise(3 * width), piece=2, out=piece))
    sevens = buffer(width)
    add(ops.Elementwise(scale=7.0, out=sevens))
    limited = rig.record.activate(rig.noise(96), "silu", Axis("out", 48), limit=0.5)
    pieces = rig.record.split(rig.noise(width + 24), *(Axis("piece", size) for size in (4, width, 4, 8, 8)))
    results = [scaled, piece, sevens, limited, rig.record.as_operand(piece), *pieces]
    assert_close(rig, results, STEPS, LIMITS, 4 * HALF, device="cuda")


@pytest.mark.parametrize(("groups", "group_width"), [(3, 40), (2, 4104)])
def test_norms_of_groups(groups, group_width):
    rig = Rig()
    add = rig.record.add
    width = groups * group_width
    x, gate, in_place, shared, grouped = (rig.noise(width) for _ in range(5))
    add(ops.NormalizeAdd(x, rig.norm(group_width), grouped, groups))
    add(ops.NormalizeInPlace(rig.norm(width, "BF16"), None, in_place))
    squares = buffer(1)
    add(ops.SumSquares(x, squares))
    add(ops.NormalizeInPlace(rig.norm(width), squares, shared))
    by_group = operand(width)
    add(ops.GateThenNormalize(x, gate, rig.norm(width, "F16"), groups, None, by_group))
    gated_squares = buffer(1)
    by_sum = operand(width)
    add(ops.SumGatedSquares(grouped, gate, 1, gated_squares))
    add(ops.GateThenNormalize(x, gate, rig.norm(width), 1, gated_squares, by_sum, ranks=2))
    normed = rig.record.normalize(x, rig.norm(width))
    assert_close(rig, [grouped, in_place, shared, by_group, by_sum, normed], STEPS, LIMITS, HALF, device="cuda")


@pytest.mark.parametrize(("size", "cache_format", "tolerance"), [(256, F16, 0.005), (24, CACHE_INT8, 0.02)])
def test_norms_around_rope_scaled_queries_and_a_cache_without_rope(size, cache_format, tolerance):
    rig = Rig()
    record = rig.record
    q, later_q, late_q = (rig.noise(Axis("heads", 10, size)) for _ in range(3))
    k, v = (rig.noise(Axis("kv", 5, size), spread=2) for _ in range(2))
    rope = Rope(plain_frequencies(size // 2, 1e4), 1.2)
    turned, plain, late = (PagedCache(name, k.axis) for name in ("turned", "plain", "late"))
    record.rope_and_cache((q, k, k), rope, turned, rig.norm(size), rig.norm(size), v_norm_eps=0.5)
    record.rope_and_cache((q, k, v), None, plain)
    record.add(ops.RopeQueries(rig.norm(size, "BF16"), rope, later_q))
    record.rope_and_cache((late_q, k, v), rope, late, late_norm_eps=0.5)
    record.add(ops.ScaleQueries(ops.QueryScale(0.3, 3, offset=1), late_q))
    pairs = ((q, turned), (later_q, plain), (late_q, late))
    results = [record.paged_attention(*pair, size**-0.5) for pair in pairs]
    assert_close(rig, [*results, later_q, late_q], STEPS, LIMITS, tolerance, cache_format, "cuda")


@pytest.mark.parametrize(
    "record",
    [lambda rig: record_delta_net(rig, 2, 3, 8, 12, 2, True), lambda rig: record_mamba(rig, 6, 2, 22, 10, True)],
    ids=["delta net", "mamba"],
)
def test_long_spans_among_many_short_ones(record):
    rig = Rig()
    results = record(rig)
    decoding = [1] * 90
    mixed = [1] * 30 + [17, 2, 40, 16] + [1] * 35 + [33, 3, 70]
    steps = []
    for number, lengths in enumerate([decoding, mixed, decoding]):
        slots = [Slots(index if number else -1, index) for index in range(len(lengths))]
        tokens = [rig.rng.integers(0, 50, length).tolist() for length in lengths]
        steps.append(Step(number, [Span(t, 0, [], slots=s) for t, s in zip(tokens, slots, strict=True)], []))
    limits = Limits(context=128, sequences=90, rows=300, outputs=90)
    assert_close(rig, results, steps, limits, 0.003, device="cuda")
