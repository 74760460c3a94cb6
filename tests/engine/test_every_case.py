"""Family by format by layout by back end: each case is refused at admission, or generates the right tokens.

A pairwise cover of them runs. A family and a layout meet each kind of format rather than each format, since formats of
one kind take one path through the loader. Set STEELYARD_TEST_EVERY_CASE=1 for the whole product.
"""

import functools
import itertools
import shutil
from typing import NamedTuple

import gguf
import pytest
import torch
import transformers

import steelyard
from steelyard.engine.load import prepare
from steelyard.planner.options import Options
from support import pairwise, tiny, zoo
from support.oracle import BOUNDS, QUANTIZED_BOUND, assert_engine_matches
from support.packed_folder import pack_folder
from support.quantize import dequantized, quantize
from support.requantize import requantize
from support.tiers import EVERY_CASE
from support.weights import GGUF_FORMATS, ROTATED, SCALES

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
PACKED = ["FP8", "AWQ", "GPTQ", "GPTQ-reordered"]
RARE = ["TQ2_0"]  # on each device, with any one family
KINDS = {"floats": FLOATS, "packed": PACKED, "rotated": ROTATED, "gguf": GGUF_FORMATS, "mixed gguf": ["mixed"]}
KIND_OF = {format: kind for kind, formats in KINDS.items() for format in formats}
LAYOUTS = [
    {"tp": 2},
    {"tp": 4},
    {"pp": 2},
    {"ep": 2},
    {"tp": 2, "ep": 2},
    {"tp": 2, "ep": 4},
    {"tp": 2, "pp": 2},
    {"tp": 3},
]
DEVICE_GROUPS = [["reference", "cpu"], ["cuda"]]  # covered apart, so that a machine without a GPU loses no pair
PROMPT = tiny.tokens(66)
REPLY = 3


class Case(NamedTuple):
    format: str
    family: str
    layout: tuple
    device: str

    @property
    def kind(self):
        return KIND_OF[self.format]


def cases_of(formats, layouts, devices, pairs):
    layouts = [tuple(layout.items()) for layout in layouts]
    every = [Case(*values) for values in itertools.product(formats, zoo.FAMILIES, layouts, devices)]
    return every if EVERY_CASE else pairwise.cover(every, pairs)


def one_rank_cases(devices):
    pairs = [("family", "kind"), ("family", "device"), ("format", "device")]
    return cases_of(KIND_OF, [{}], devices, pairs) + cases_of(RARE, [{}], devices, [("format", "device")])


def sharded_cases(devices):
    pairs = [("layout", "kind"), ("layout", "device"), ("family", "device")]
    return cases_of(KIND_OF, LAYOUTS, devices, pairs)


def cases():
    for devices in DEVICE_GROUPS:
        for format, family, layout, device in one_rank_cases(devices) + sharded_cases(devices):
            name = "-".join([family, format, *(f"{axis}{size}" for axis, size in layout), device])
            marks = [pytest.mark.cuda] if device == "cuda" else []
            if layout:
                marks.append(pytest.mark.slow)
            yield pytest.param(family, format, dict(layout), device, id=name, marks=marks)


@pytest.mark.parametrize("devices", DEVICE_GROUPS, ids="+".join)
def test_the_cover_holds_every_pair(devices):
    def assert_pairs(cases, first, first_values, second, second_values):
        held = {(getattr(case, first), getattr(case, second)) for case in cases}
        assert held >= set(itertools.product(first_values, second_values))

    one_rank = one_rank_cases(devices)
    assert_pairs(one_rank, "format", [*KIND_OF, *RARE], "device", devices)
    loaded = [case for case in one_rank if case.format not in RARE]
    assert_pairs(loaded, "family", zoo.FAMILIES, "kind", KINDS)
    assert_pairs(loaded, "family", zoo.FAMILIES, "device", devices)

    sharded = sharded_cases(devices)
    layouts = [tuple(layout.items()) for layout in LAYOUTS]
    assert_pairs(sharded, "layout", layouts, "kind", KINDS)
    assert_pairs(sharded, "layout", layouts, "device", devices)
    assert_pairs(sharded, "family", zoo.FAMILIES, "device", devices)


@pytest.fixture(scope="module")
def made(request, saved, tmp_path_factory):
    """A checkpoint in a format, with its oracle. That of a GGUF is its twin in float32, which
    test_families.py holds against `transformers`: only the converter knows how the two files' values correspond.
    """
    folder = tmp_path_factory.mktemp("cases")

    @functools.lru_cache(1)
    def make(family, format):
        shutil.rmtree(folder)
        folder.mkdir()
        if format in FLOATS:
            model = zoo.build(family)
            return tiny.save(model, folder / "model", FLOATS[format]), functools.partial(tiny.logits, model)
        if format in PACKED:
            pack_folder(saved[family], format, folder / "model", folder / "twin")
        elif format in ROTATED:
            dequantized(quantize(saved[family], folder / "model", format), saved[family], folder / "twin")
        if format in (*PACKED, *ROTATED):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder / "twin", attn_implementation="eager")
            return folder / "model", functools.partial(tiny.logits, model)
        formats = GGUF_FORMATS if format == "mixed" else [format]
        requantize(request.getfixturevalue("converted")[family], formats, folder / "model.gguf", folder / "twin.gguf")

        @functools.cache
        def logits_of(ids):
            with steelyard.load(folder / "twin.gguf", device="reference", context=len(ids), kv_dtype="f32") as twin:
                return twin.logits(ids)

        return folder / "model.gguf", lambda ids: logits_of(tuple(ids))

    return make


def expected_refusal(path, family, format, layout, device):
    """The cause for which a case must be refused, or None. It goes by the zoo's sizes, and asks the planner nothing."""
    settings = zoo.settings(family)
    tp = layout.get("tp", 1)
    ep = layout.get("ep", 1)
    if ep > 1 and not {"num_experts", "num_local_experts"} & settings.keys():
        return "needs experts"
    if settings["num_attention_heads"] % tp:
        return "does not divide"
    if tp == 1:
        return None
    if format in ROTATED:  # one rotation spans all 256 inputs of a matrix
        return "would cut a rotation"
    if format == "FP8":  # one block of 128 rows spans both KV heads
        return "would cut a quantization group"
    if path.suffix == ".gguf":
        row_parallel = {"attn_output": tp, "ssm_out": tp, "ffn_down": tp, "ffn_down_shexp": tp}
        row_parallel["ffn_down_exps"] = max(1, tp // ep)
        for tensor in gguf.GGUFReader(path).tensors:
            shards = row_parallel.get(tensor.name.split(".")[-2], 1)
            block, _ = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
            if int(tensor.shape[0]) // shards % block:
                return "would cut a quantization group"
    return None  # floats have no groups, and a quarter of 256 inputs is whole groups of AWQ and GPTQ


@pytest.mark.parametrize(("family", "format", "layout", "device"), list(cases()))
def test_refused_or_right(lasting_ranks, made, family, format, layout, device):
    path, logits_of = made(family, format)
    options = Options(device, context=len(PROMPT) + REPLY, kv_dtype="f32" if device == "reference" else "f16", **layout)
    if cause := expected_refusal(path, family, format, layout, device):
        with pytest.raises(steelyard.Refused, match=cause):
            prepare(path, options)
        return
    prepared = prepare(path, options)
    rounds_activations = device != "reference" and format in (*SCALES, *PACKED, *ROTATED, *RARE, "mixed")
    with steelyard.Engine(prepared.download().load()) as engine:
        assert_engine_matches(
            engine, logits_of, QUANTIZED_BOUND if rounds_activations else BOUNDS[device], PROMPT, REPLY
        )
