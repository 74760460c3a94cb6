"""What ops are lowered to, and what is refused before that. Nothing here needs CUDA."""

import subprocess
import sys

import numpy as np
import pytest

from steelyard.backends.cuda.ops.elementwise import Elements, SoftCapParams
from steelyard.backends.registry import REGISTRIES
from steelyard.spec import ops
from steelyard.spec.formats import F16
from steelyard.spec.ops import Buffer, Rows
from steelyard.spec.program import Pass, Program, Trace
from steelyard.spec.rope import Rope, plain_frequencies
from steelyard.spec.state import PagedCache
from steelyard.spec.weights import Axis
from support.cuda_programs import LIMITS, context_of, every_op, finished
from support.rig import Rig
from support.twins import random_scores, record_attention, record_experts

CUDA = REGISTRIES["cuda"]


def test_a_plan_reads_the_kernels_without_numpy_or_cuda():
    script = (
        "import sys; from steelyard.backends.cuda.registry import CudaRegistry; assert CudaRegistry().kernels;"
        "assert not {'numpy', 'cuda.core', 'cuda.bindings'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_test_program_has_every_op_that_launches():
    exchanges = {ops.Send, ops.Receive, ops.Handover}
    assert {type(op) for op in every_op().trace.ops} == CUDA.kernels.keys() - exchanges


def test_an_argument_that_is_left_out_or_misspelt_is_an_error():
    with pytest.raises(TypeError, match="soft_cap was not given all"):
        SoftCapParams(cap=1, x=0)
    with pytest.raises(AttributeError, match="out"):
        SoftCapParams(all=Elements(), cap=1, x=0, out=0)


def test_each_pass_schedules_once_for_each_kind_of_attention():
    heads = Axis("heads", 2, 64)

    def attention(window=None):
        cache = PagedCache("cache", heads, window)
        return ops.PagedAttention(Buffer("q", heads, Rows.STEP), cache, 0.125, Buffer("out", heads, Rows.STEP, True))

    model = (attention(), attention(window=32), attention(), attention(window=32))
    trace = Trace((Pass("model", model), Pass("draft", (attention(),))))
    ctx = context_of(Program(trace, {}, F16, LIMITS))
    launches = [
        (launch.params.function, launch.params.schedules) for op in trace.ops for launch in CUDA.lower(ctx, op)[1]
    ]
    whole, windowed = dict.fromkeys(address for _, address in launches)
    assert launches == [
        *(("schedule_attention", whole), ("attention_decode", whole)),
        *(("schedule_attention", windowed), ("attention_decode", windowed)),
        *(("attention_decode", whole), ("attention_decode", windowed)),
        *(("schedule_attention", whole), ("attention_decode", whole)),
    ]


@pytest.mark.parametrize(("head_size", "copies"), [(64, 0), (80, 1), (32, 1)])
def test_attention_writes_the_next_matmuls_form_where_its_heads_allow(head_size, copies):
    rig = Rig()
    q = np.zeros((1, 2 * head_size))
    _, attended = record_attention(rig, q, q, q, head_size, Rope(plain_frequencies(head_size, 1e4)))
    program = finished(rig, *rig.record.project(attended, rig.linear(8, attended.width, "Q4_0")))
    launches = [launch for op in program.trace.ops for launch in CUDA.lower(context_of(program, hopper=True), op)[128]]
    assert [launch.params.function for launch in launches].count("stage_operand") == copies


def _attention(rig, head_size=64):
    q = np.zeros((1, head_size))
    return record_attention(rig, q, q, q, head_size, Rope(plain_frequencies(head_size, 1e4)))[1]


def _experts(rig, experts=4, top_k=2, channels=32):
    return record_experts(rig, "F16", Axis("experts", experts), random_scores(rig, experts), top_k, 32, channels)


def _project(rig, x, linears=1):
    return rig.record.project(x, *(rig.linear(8, x.width, "F16") for _ in range(linears)))[0]


def _normed(rig, width=32):
    return rig.record.normalize(rig.noise(width), rig.norm(width))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda rig: _attention(rig, 520), "cache.head_size = 520"),
        (lambda rig: _experts(rig, experts=40, top_k=33), "top_k = 33"),
        (lambda rig: _experts(rig, channels=12), "down.matrix.width = 12"),
        (lambda rig: _normed(rig, 20), "width = 20"),
        (lambda rig: _project(rig, rig.noise(32)), "x.operand = False"),
        (lambda rig: _project(rig, _normed(rig), linears=4), "linears.count = 4"),
        (lambda rig: rig.record.split(rig.noise(48), *[Axis("piece", 8)] * 6)[0], "outs.count = 6"),
        (lambda rig: rig.record.activate(_normed(rig), "silu", Axis("x", 32)), "x.operand = True"),
    ],
)
def test_what_a_kernel_would_get_wrong_is_refused(record, message):
    rig = Rig()
    result = record(rig)
    assert message in "\n".join(CUDA.missing(Program(rig.finish(result), rig.formats, F16, LIMITS)))
