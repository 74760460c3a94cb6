"""An expert that reaches the GPU from the CPU's layout has the bytes that it has when it is loaded there."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from steelyard.backends.cpu.stored_bits import SIDE
from steelyard.backends.cuda.restore import held_as
from steelyard.backends.layout import lay_out
from steelyard.backends.offload.experts import sections
from steelyard.backends.offload.host_experts import HostExperts
from steelyard.backends.registry import REGISTRIES
from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.spec.formats import F16
from steelyard.spec.program import Offload, Program
from steelyard.spec.state import Limits
from steelyard.spec.weights import Axis
from support.cuda_experts import record_moe
from support.packed import ALL_KINDS
from support.rig import Rig
from support.twins import random_scores, record_route
from support.weights import GGUF_FORMATS, RARER_GGUF_FORMATS, ROTATED

FORMATS = [*GGUF_FORMATS, *RARER_GGUF_FORMATS, *ROTATED, *ALL_KINDS]


def three_experts(format, width, channels, **fields):
    rig = Rig()
    routes = record_route(rig, random_scores(rig, 3), 2)
    return rig, rig.finish(record_moe(rig, routes, Axis("experts", 3), format, width, channels, bias="F16", **fields))


def program_of(rig, trace, offload):
    program = Program(trace, rig.formats, F16, Limits(8, 1, 8, 1), offload=offload)
    return program, lay_out(program, REGISTRIES["cuda"])


def stored_again(held, data):
    """The twin of the kernel's first half."""
    bits = held.bits
    rows = np.arange(held.rows)[:, None]
    above = rows // held.panel * held.panel
    lanes = np.minimum(held.panel, held.rows - above)
    before = above * held.units + np.arange(held.units) * lanes
    pitch = held.rows * held.units * bits.plane_bytes
    words = np.zeros((held.rows, held.units, len(bits.words)), np.uint32)
    for index, terms in enumerate(bits.words):
        for (plane, offset, size), flipped, rotation, mask in terms:
            unit_bytes = bits.nbytes - SIDE * bits.plane_bytes if plane == SIDE else bits.plane_bytes
            at = plane * pitch + before * unit_bytes + offset * lanes + (rows - above) * size
            field = sum(data[at + byte].astype(np.uint32) << 8 * byte for byte in range(size)) ^ flipped
            words[..., index] ^= (field << rotation | field >> -rotation % 32) & mask
    return words.view(np.uint8)[..., : bits.nbytes].reshape(-1)


def codes_by_rows(format, codes, rows=256):
    """GPTQ stores [word][row], and AWQ [column][row / 8] with a word's even rows first. Both come back as rows."""
    if format.startswith("GPTQ"):
        return codes.view(np.uint32).reshape(-1, rows).T.copy().view(np.uint8).reshape(-1)
    if format == "AWQ":
        nibbles = codes.view(np.uint32)[:, None] >> 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7]) & 15
        by_rows = nibbles.reshape(-1, rows).T
        return (by_rows[:, 0::2] | by_rows[:, 1::2] << 4).reshape(-1)
    return codes


@pytest.mark.parametrize("format", FORMATS)
def test_the_cpus_layout_is_undone(format):
    rig, trace = three_experts(format, 256, 256, gated=False)
    part = program_of(rig, trace, Offload(expert_slots=0))[1].host_experts
    with closing(HostExperts(part.program, part.layout, 1)) as host:
        host.open(rig.reader)
        for weight in trace.routed[:2]:
            for section in sections(part.program, weight):
                second = slice(section.offset(1, 3), section.offset(2, 3))
                held = held_as(host.library, section, rig.formats[weight])
                stored = rig.data[weight][second]
                expected = codes_by_rows(format, stored) if held.columns else stored
                assert np.array_equal(stored_again(held, host.bytes_of(weight)[second]), expected)


@pytest.fixture(scope="module")
def gpu():
    """Its context is held throughout, since making one takes longer than a test."""
    from steelyard.backends.cuda.driver import primary_context

    uuid = find_device(Options("cuda"), only_planning=True).uuid
    with primary_context(uuid):
        yield uuid


def loaded_experts(gpu, rig, trace, offload):
    """Each routed weight's bytes on the device, with no kernel compiled but those that load them."""
    from steelyard.backends.cuda.context import Context
    from steelyard.backends.cuda.driver import Session
    from steelyard.backends.cuda.expert_cache import CudaExpertCache
    from steelyard.backends.cuda.upload import upload_weights

    program, layout = program_of(rig, trace, offload)
    with ExitStack() as cleanup:
        session = Session(cleanup, gpu)
        ctx = Context(program, layout, session.allocate_zeroed(layout.nbytes), session.num_sms)
        upload_weights(session, ctx, rig.reader)
        order = slice(None)
        if layout.host_experts:
            cache = CudaExpertCache(session, ctx, rig.reader, 1, cleanup)
            cache.reset()
            order = cache.places[0]
        arena = np.empty(layout.nbytes, np.uint8)
        session.download(arena.ctypes.data, ctx.bases[layout.space], layout.nbytes)
        session.wait()
    return {
        section: arena[layout.regions[weight].offset + 3 * section.before :][: 3 * section.nbytes].reshape(3, -1)[order]
        for weight in trace.routed
        for section in sections(program, weight)
    }


def assert_restored(gpu, format, width, channels, **fields):
    rig, trace = three_experts(format, width, channels, **fields)
    expected = loaded_experts(gpu, rig, trace, Offload())
    for section, actual in loaded_experts(gpu, rig, trace, Offload(expert_slots=3)).items():
        np.testing.assert_array_equal(actual, expected[section], f"{section.role} of {section.weight.shape}")


@pytest.mark.cuda
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(gpu, format):
    assert_restored(gpu, format, 768, 256)


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["Q5_0", "MXFP4-packed", "GPTQ", "BF16", "FP8-small-blocks"])
def test_widths_that_end_inside_a_span(gpu, format):
    assert_restored(gpu, format, 352, 160, fused=True, transposed=format in ("BF16", "FP8-small-blocks"))


@pytest.mark.cuda
def test_rows_that_end_inside_a_panel(gpu):
    assert_restored(gpu, "F16", 72, 40)
