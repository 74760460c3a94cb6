"""Passes are wired only by what they declare, and a layout has one arena for each memory space."""

from itertools import combinations

import pytest

from steelyard.backends.kernel import Scratch
from steelyard.backends.layout import ALIGNMENT, Holds, lay_out
from steelyard.backends.reference.registry import ReferenceRegistry
from steelyard.models import describe
from steelyard.models.config import Config
from steelyard.models.drafts import dflash
from steelyard.models.drafts.small_model import SmallModel
from steelyard.planner import ledger
from steelyard.spec.formats import BF16, F16
from steelyard.spec.ops import Buffer
from steelyard.spec.program import DRAFT, DRAFT_CONTEXT, MODEL, Pass, Program, Space, Trace
from steelyard.spec.recorder import Recorder
from steelyard.spec.state import Limits

SHAPE = {
    "model_type": "qwen3",
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def decoder():
    return describe(Config(SHAPE, "config.json"))[0]


def with_dflash():
    target = decoder()
    settings = {"block_size": 4, "mask_token_id": 1, "target_layer_ids": [2, 0]}
    config = Config(SHAPE | {"num_hidden_layers": 1, "dflash_config": settings}, "config.json")
    return dflash.describe(config, target).record(target, Recorder())


def program_of(trace):
    return Program(trace, dict.fromkeys(trace.weights, BF16), F16, Limits(64, 2, 32, 4))


def test_a_pass_that_follows_runs_the_one_before_in_its_steps():
    trace = with_dflash()
    model, context, draft = trace.passes
    assert context.inputs == (model.outputs["taps"],)
    assert [trace.ops[index] for index in trace.op_ranges[MODEL]] == [*model.ops]
    assert [trace.ops[index] for index in trace.op_ranges[DRAFT_CONTEXT]] == [*model.ops, *context.ops]
    assert [trace.ops[index] for index in trace.op_ranges[DRAFT]] == [*draft.ops]
    assert trace.samplers == {MODEL: model.ops[-1], DRAFT_CONTEXT: model.ops[-1], DRAFT: draft.ops[-1]}


def test_a_small_model_shares_nothing_with_its_target():
    trace = SmallModel(decoder()).record(decoder(), Recorder())
    assert len(trace.weights) == 2 * len(decoder().trace.weights)
    assert [cache.may_roll for cache in trace.caches] == [True] * 4 + [False] * 4


def test_passes_that_are_wired_otherwise_than_they_declare_are_refused():
    model, context, draft = with_dflash().passes
    without_outputs = Pass(MODEL, model.ops)
    without_inputs = Pass(context.name, context.ops)
    for passes in ((without_outputs, context), (model, without_inputs), (context, model)):
        with pytest.raises(ValueError, match="shares a buffer"):
            Trace(passes)
    with pytest.raises(ValueError, match="just after"):
        Trace((model, draft, context))
    with pytest.raises(ValueError, match="one name"):
        Trace((model, Pass(MODEL, draft.ops)))


class TwoSpaces(ReferenceRegistry):
    space = Space.DEVICE

    def common_scratch(self, program):
        return [Scratch("staging", 1000, Space.HOST), Scratch("tiles", 300), Scratch("lanes", 70, Space.HOST)]


def test_a_layout_in_two_spaces_is_consistent():
    program = program_of(with_dflash())
    layout = lay_out(program, TwoSpaces())
    assert {key for key, region in layout.regions.items() if region.space is Space.HOST} == {"staging", "lanes"}
    assert layout.arenas[Space.HOST] == 1024 + 256
    for space, nbytes in layout.arenas.items():
        regions = [region for region in layout.regions.values() if region.space is space]
        assert min(region.offset for region in regions) == 0
        assert 0 <= nbytes - max(region.slice.stop for region in regions) < ALIGNMENT
        assert all(region.offset % ALIGNMENT == 0 for region in regions)

    lifetimes = program.trace.lifetimes
    for (key, region), (other_key, other) in combinations(layout.regions.items(), 2):
        overlap = max(region.offset, other.offset) < min(region.slice.stop, other.slice.stop)
        if overlap and region.space is other.space:
            assert isinstance(key, Buffer) and isinstance(other_key, Buffer)
            assert set(lifetimes[key]).isdisjoint(lifetimes[other_key])

    rank = ledger.count(layout, runtime=0, stage=0, layers=4)
    assert rank.weights + rank.kv_cache + rank.workspace == rank.total == layout.arenas[Space.DEVICE]
    assert rank.weights == sum(2 * weight.elements for weight in program.trace.weights)
    assert all(span.space is Space.DEVICE for holds in Holds for span in layout.spans(holds))
