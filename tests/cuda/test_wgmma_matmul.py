"""The matmul of Hopper: which ops take it, and on a GPU its results against NumPy's."""

import numpy as np
import pytest

from steelyard.backends.cuda.common import staged_operand
from steelyard.backends.cuda.launch import Launch
from steelyard.backends.cuda.ops import linear_wgmma
from steelyard.backends.layout import Holds
from steelyard.backends.registry import REGISTRIES
from steelyard.spec.weights import Axis, Linear
from support.cuda_programs import context_of, finished, launches_of
from support.packed import ALL_KINDS, random_packed, rounded_to_fp8
from support.rig import Rig
from support.twins import LIMITS, assert_twins, error, read_steps, step_of, twin_results
from support.weights import random_stored, values_of

ROWS = [17, 64, 65, 200, 257, 513]


@pytest.fixture(autouse=True)
def as_if_long(monkeypatch):
    """Products as short as these would take the small-M kernel up to 64 rows, and never the widest pieces."""
    monkeypatch.setattr(staged_operand, "_SHORT_PRODUCT", 0)
    monkeypatch.setattr(linear_wgmma, "_LONG_PRODUCT", 0)


def functions(program, bucket, hopper=True):
    ctx = context_of(program, hopper=hopper)
    calls = [call for op in program.trace.ops for call in REGISTRIES["cuda"].lower(ctx, op)[bucket]]
    return [call.params.function if isinstance(call, Launch) else "cuBLAS" for call in calls]


def record_mlp(rig, format, width=256, channels=384, limit=None):
    residual = rig.input(rig.rng.normal(0, 1, (513, width)))
    normed = rig.record.normalize(residual, rig.norm(width))
    gate, up = (rig.linear(channels, width, format, "F32") for _ in range(2))
    gated = rig.record.gated_linear(normed, gate, up, limit=limit)
    rig.record.linear_add(residual, gated, rig.linear(width, channels, format))
    return residual, gated, normed


def test_only_hopper_leaves_cublas():
    rig = Rig()
    program = finished(rig, record_mlp(rig, "Q4_0")[0])
    assert functions(program, 128).count("matmul_wgmma") == 2
    assert "cuBLAS" not in functions(program, 128)
    assert "matmul_wgmma" not in functions(program, 128, hopper=False)


def test_a_buffer_that_is_read_elsewhere_stays_row_major():
    def copies(kept):
        rig = Rig()
        return functions(finished(rig, *record_mlp(rig, "Q4_0")[:kept]), 128).count("stage_operand")

    assert [copies(kept) for kept in (1, 2, 3)] == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["BF16", "FP8"])
def test_the_loops_for_weights_that_need_no_decoder_compile(format):
    compiler = pytest.importorskip("steelyard.backends.cuda.compiler", reason="cuda-core is not installed")
    rig = Rig(fp8_activations=True)
    launches = launches_of(finished(rig, record_mlp(rig, format)[0]), hopper=True)
    gates = [launch.kernel for launch in launches if "Gate<" in launch.kernel.expression]
    binaries = compiler.binaries([gates[0], gates[-1]], "sm_90")  # with weights as rows, and with tokens
    assert [binary.pdl for binary in binaries.values()] == [True, True]


def test_projections_keep_16_bit_activations():
    rig = Rig(fp8_activations=True)
    residual, *_ = record_mlp(rig, "FP8")
    projected = rig.record.project(rig.record.normalize(residual, rig.norm(256)), rig.linear(256, 256, "FP8"))
    program = finished(rig, *projected)
    ctx = context_of(program, hopper=True)
    products = [op for op in program.trace.ops if op.matrices]
    forms = [staged_operand.form_of(ctx, op, 128).name for op in products]
    assert forms == ["FP8_GROUPS", "FP8_GROUPS", "FRAGMENT_ORDER"]


def known_linear(rig, shape, format):
    """A linear, and its values."""
    if format in ALL_KINDS:
        tensors, values = random_packed(rig.rng, shape, format, shape[1] ** -0.5)
        data = np.frombuffer(b"".join(part.tobytes() for part in tensors.values()), np.uint8)
    else:
        data = random_stored(rig.rng, shape, format, shape[1] ** -0.5)
        values = values_of(data, format)
    return Linear(rig.weight(shape, format, data)), values


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(67, 9216), (5000, 768), (17416, 256)], ids=["narrow", "one round", "several"])
@pytest.mark.parametrize("format", ["BF16", "Q4_K", "FP8", "FP8-per-tensor"])
def test_pieces_are_summed_rightly_and_alike_each_time(format, shape):
    rig = Rig(fp8_activations=True)
    x = rig.record.normalize(rig.input(rig.rng.normal(0, 1, (513, shape[1]))), rig.norm(shape[1]))
    linear, values = known_linear(rig, shape, format)
    if format in ALL_KINDS:  # a projection would keep its 16 bits
        padded = rig.input(np.zeros((513, (shape[0] // 8 + 1) * 8)))
        out, _ = rig.record.split(padded, Axis("out", shape[0]), Axis("padding", padded.width - shape[0]))
        rig.record.linear_add(out, x, linear)
    else:
        (out,) = rig.record.project(x, linear)
    with rig.open("cuda", [x, out], LIMITS) as backend:
        for rows in ROWS:
            for span in backend.layout.spans(Holds.SCRATCH):
                backend.fill(span, 0xFFFFFFFF)
            backend.run(step_of(rows))
            operand = backend.read(x, rows)
            found = backend.read(out, rows)
            if format in ALL_KINDS and backend._session.hopper:
                operand = rounded_to_fp8(operand)
            assert error(found, operand @ values.T) < 2e-3, f"at {rows} rows"
            backend.run(step_of(rows))
            np.testing.assert_array_equal(backend.read(out, rows), found)


@pytest.mark.cuda
@pytest.mark.parametrize(("format", "tokens", "tiles"), [("FP8", 128, 2), ("BF16", 128, 2), ("Q4_0", 256, 1)])
def test_the_tiling_of_the_largest_steps(format, tokens, tiles, monkeypatch):
    """Two blocks then share their tokens, or for an even number of pieces their weights."""
    rig = Rig(fp8_activations=True)
    residual, *_ = record_mlp(rig, format, channels=1152)
    steps = [step_of(rows) for rows in (65, 200, 500, 513)]
    with rig.open("cuda", [residual], LIMITS) as backend:
        usual = read_steps(backend, [residual], steps)
    monkeypatch.setattr(linear_wgmma, "choose_tiling", lambda *_: linear_wgmma.Tiling(tokens, tokens, tiles, 2, 0.6))
    with rig.open("cuda", [residual], LIMITS) as backend:
        largest = read_steps(backend, [residual], steps)
    for (found,), (expected,) in zip(largest, usual, strict=True):
        assert error(found, expected) < 1e-5


@pytest.mark.cuda
@pytest.mark.parametrize(("format", "limit"), [("BF16", None), ("Q4_0", 0.5), ("R4", None), ("GPTQ", None)])
def test_operands_reach_each_matmul_in_its_form(format, limit):
    rig = Rig()
    residual, *_ = record_mlp(rig, format, channels=768, limit=limit)
    assert_twins(rig, "cuda", [residual], [1, 8, *ROWS])


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["FP8", "FP8-per-tensor"])
def test_writers_round_to_fp8_as_the_kernel_in_between_does(format):
    """A buffer that is a result must stay row-major, so its writer cannot round it."""
    rig = Rig(fp8_activations=True)
    residual, *operands = record_mlp(rig, format, channels=768)
    steps = [step_of(rows) for rows in ROWS]
    found = []
    for results in ([residual], [residual, *operands]):
        with rig.open("cuda", results, LIMITS) as backend:
            found.append(read_steps(backend, [residual], steps))
    expected = twin_results(rig, [residual], steps)
    for (fused,), (apart,), (exact,) in zip(*found, expected, strict=True):
        np.testing.assert_array_equal(fused, apart)
        assert error(fused, exact) < 0.08  # E4M3 is off by 0.027 in each of three factors
