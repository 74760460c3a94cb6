"""Every CUDA kernel compiles, and takes the parameters that Python gives it. This needs NVRTC, and no GPU."""

import re
from functools import cache

import numpy as np
import pytest

from steelyard.backends.abi import I32, U64, Float
from steelyard.backends.cuda.launch import Params
from steelyard.spec.formats import BF16, CACHE_INT8, F16
from steelyard.spec.rope import Rope, plain_frequencies
from support import cubin
from support.cuda_programs import every_op, finished, launches_of
from support.packed import KINDS
from support.rig import Rig
from support.twins import record_attention
from support.weights import GGUF_FORMATS, RARER_GGUF_FORMATS, ROTATED

pytest.importorskip("cuda.core", reason="cuda-core is not installed")

from steelyard.backends.cuda import compiler

KERNEL = re.compile(r"^(?:__global__ .*?void|SMALL_M_KERNEL) (\w+)\(([^)]*)\)", re.MULTILINE)
ALIASES = {"u8": "unsigned char", "u16": "unsigned short", "u32": "unsigned", "u64": "unsigned long long"}

# They run alone: at load, among cuBLAS's kernels in a large step, as experts arrive from host memory, or to change
# the step table.
WITHOUT_PDL = {
    *("repack", "repack_bands", "measure_magnitude", "fill_randomly", "read_through", "transpose", "sort_columns"),
    *("dequantize", "add_bias", "activate_and_mul", "restore", "move_kept", "moe_find_slots", "keep_output_rows"),
    *("attention_prefill", "delta_rule_prepare_chunks", "delta_rule_scan_chunks", "moe_fetch_guests"),
}


def signatures():
    """Each kernel in the sources, with the type and name of each of its parameters."""
    found = {}
    for path in compiler.SOURCES.rglob("*.cuh"):
        for name, parameters in KERNEL.findall(path.read_text()):
            spelt_out = re.sub(r"\w+", lambda word: ALIASES.get(word[0], word[0]), parameters)
            spelt_out = spelt_out.replace("const __grid_constant__ ", "")
            found[name] = [" ".join(parameter.split()) for parameter in spelt_out.split(",")]
    return found


SIGNATURES = signatures()


@cache
def one_launch_of_each(format="Q4_0", cache_format=F16, hopper=True):
    """With `hopper`, Hopper's own kernels are there too, and those for entries, which are compiled only once."""
    program = every_op(format, cache_format, with_entries=hopper)
    launches = {}
    for launch in launches_of(program) + (launches_of(program, hopper=True) if hopper else []):
        launches.setdefault(launch.params.function, launch)
    return launches


def compiled(launch, arch="sm_90"):
    return compiler.binaries([launch.kernel], arch)[launch.kernel]


def assert_parameters_match(params, binary):
    fields = [getattr(params, name) for name in params.c_types]
    assert [(field.offset, field.size) for field in fields] == cubin.parameters(binary)
    # The cubin cannot tell an int from a float, or two pointers that have changed places.
    assert [f"{kind.name} {name}" for name, kind in params.c_types.items()] == SIGNATURES[params.function]


def test_the_program_reaches_every_kernel():
    sources = "".join(path.read_text() for path in compiler.SOURCES.rglob("*.cuh"))
    macro_definitions = 1
    assert len(SIGNATURES) == sources.count("__global__") + sources.count("\nSMALL_M_KERNEL") - macro_definitions
    assert one_launch_of_each().keys() == SIGNATURES.keys()


@pytest.mark.parametrize("function", sorted(SIGNATURES))
def test_a_kernel_takes_what_python_gives_it(function):
    launch = one_launch_of_each()[function]
    binary = compiled(launch)
    assert_parameters_match(type(launch.params), binary)
    assert binary.pdl == (function not in WITHOUT_PDL)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields | {"extra": I32},
        lambda fields: {name: kind for name, kind in fields.items() if name != "x"},
        lambda fields: fields | {"cap": U64},  # which moves no other parameter
        lambda fields: fields | {"cap": I32},
    ],
    ids=["added", "dropped", "widened", "retyped"],
)
def test_a_parameter_that_changes_in_python_is_caught(change):
    launch = one_launch_of_each()["soft_cap"]
    fields = type(launch.params).__annotations__
    assert fields["cap"] == Float
    changed = type(Params)("Changed", (Params,), {"function": "soft_cap", "__annotations__": change(fields)})
    with pytest.raises(AssertionError):
        assert_parameters_match(changed, compiled(launch))


@pytest.mark.parametrize(
    "parameters", ["Elements, float, float*, int", "Elements, float", "Elements, double, float*"], ids=str
)
def test_a_parameter_that_changes_in_cuda_is_caught(parameters, tmp_path, monkeypatch):
    launch = one_launch_of_each()["soft_cap"]
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/elementwise.cuh").write_text(f"template <int> __global__ void soft_cap({parameters}) {{}}")
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    binary = compiler.compile_kernel(launch.kernel, "sm_90")
    assert not binary.pdl  # it does not wait, so it would not be started early
    with pytest.raises(AssertionError):
        assert_parameters_match(type(launch.params), binary)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "cache_format", "arch"),
    [("BF16", BF16, "sm_80"), ("Q8_0", CACHE_INT8, "sm_120")],
)
def test_every_kernel_on_other_cards(format, cache_format, arch):
    launches = one_launch_of_each(format, cache_format, hopper=False).values()
    binaries = compiler.binaries((launch.kernel for launch in launches), arch)
    for launch in launches:
        binary = binaries[launch.kernel]
        assert_parameters_match(type(launch.params), binary)
        assert binary.pdl == (arch == "sm_120" and launch.params.function not in WITHOUT_PDL)


@pytest.mark.slow
def test_the_kernels_that_fuse_a_hadamard_rotation():
    rig = Rig()
    q = rig.rng.normal(size=(1, 256))
    _, attended = record_attention(rig, q, q[:, :64], q[:, :64], 64, Rope(plain_frequencies(64, 1e4)))
    (residual,) = rig.record.project(attended, rig.linear(256, 256, "R4"))
    normed = rig.record.normalize(residual, rig.norm(256))
    gated = rig.record.gated_linear(normed, rig.linear(256, 256, "R4"), rig.linear(256, 256, "R4"))
    rig.record.linear_add(residual, gated, rig.linear(256, 256, "R4"))
    launches = launches_of(finished(rig, residual, cache_format=CACHE_INT8))
    fused = [each for each in launches if 256 in each.template or "HadamardOnLoad" in each.kernel.expression]
    functions = {launch.params.function for launch in fused}
    assert functions == {"attention_decode", "rms_norm", "activate_and_mul", "linear_add_small_m", "hadamard_rows"}
    assert compiler.binaries((launch.kernel for launch in fused), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("format", [*GGUF_FORMATS, *ROTATED, *KINDS])
def test_every_format(format):
    rig = Rig()
    residual = rig.record.embed(rig.matrix([8, 256], format if format in GGUF_FORMATS else "F32"))
    normed = rig.record.normalize(residual, rig.norm(256))
    rig.record.linear_add(residual, normed, rig.linear(256, 256, format))
    program = finished(rig, residual)
    launches = launches_of(program)
    wanted = [each for each in launches if each.params.function in ("embed", "repack", "repack_bands")]
    wanted += [each for each in launches if each.params.function in ("measure_magnitude", "dequantize")]
    wanted += [each for each in launches_of(program, wide=[normed]) if each.params.function == "dequantize"]
    wanted += [each for each in launches if each.params.function == "linear_add_small_m"][:2]  # one token, and two
    assert len(compiler.binaries((launch.kernel for launch in wanted), "sm_90")) >= 3


@pytest.mark.slow
def test_the_rarer_gguf_formats():
    """One matmul reads three, and one kernel repacks each."""
    rig = Rig()
    x = rig.record.normalize(rig.input(np.eye(256)), rig.norm(256))
    linears = [rig.linear(8, 256, format) for format in RARER_GGUF_FORMATS]
    outs = [out for first in range(0, len(linears), 3) for out in rig.record.project(x, *linears[first : first + 3])]
    launches = launches_of(finished(rig, *outs))
    repacks = [each for each in launches if each.params.function == "repack"]
    matmuls = {each.template[3:]: each for each in reversed(launches) if each.params.function == "project_small_m"}
    assert len(repacks) == len(linears) <= 3 * len(matmuls)
    assert compiler.binaries((launch.kernel for launch in [*repacks, *matmuls.values()]), "sm_80")


@pytest.mark.slow
def test_the_rarer_packed_formats():
    """Between them these have every type of codes and of tables that `test_every_format` lacks."""
    rig = Rig()
    x = rig.record.normalize(rig.input(np.eye(64)), rig.norm(64))
    sets = [("MXFP4-packed", "NVFP4-packed", "MLX3"), ("INT4-zeros", "INT8", "GPTQ-8")]
    outs = [out for kinds in sets for out in rig.record.project(x, *(rig.linear(8, 64, kind) for kind in kinds))]
    launches = launches_of(finished(rig, *outs))
    first_of_each = {(each.params.function, each.template[3:]): each for each in reversed(launches)}
    wanted = [each for (function, _), each in first_of_each.items() if function.startswith(("repack", "project"))]
    assert len(wanted) == 6  # each set for one token and for more, and both kinds of repacking
    assert compiler.binaries((launch.kernel for launch in wanted), "sm_80")
