"""Where the bytes of an offloaded program lie."""

import pytest

from steelyard.backends.layout import Holds
from steelyard.backends.offload.experts import STAGE, UNBORROWED
from steelyard.planner.deployment import deployment_for
from steelyard.planner.options import Options
from steelyard.spec.program import Offload, Space
from support import tiny


@pytest.fixture(scope="module")
def model():
    return tiny.build("qwen3_moe", tie_word_embeddings=False)


@pytest.fixture(scope="module")
def layout_of(model, tmp_path_factory):
    deployment = deployment_for(tiny.save(model, tmp_path_factory.mktemp("experts")), Options("h100"))
    return lambda **split: deployment.estimator(Options("h100", offload=Offload(**split))).plan_stages(64, 1)[0].layout


def nbytes(model, *fragments):
    return sum(each.nbytes for name, each in model.named_parameters() if any(part in name for part in fragments))


def test_experts_move_to_the_host_and_the_card_has_room_for_some(model, layout_of):
    layout = layout_of(expert_slots=2)
    experts = nbytes(model, ".experts.")
    assert layout.host_experts.layout.held(Holds.WEIGHTS) == experts
    assert layout.held(Holds.WEIGHTS) == nbytes(model, "") - experts
    assert layout.held(Holds.EXPERT_CACHE) - layout.regions[STAGE].nbytes - layout.regions[UNBORROWED].nbytes == (
        experts * 2 // model.config.num_experts
    )


def test_a_layer_takes_its_weights_and_its_kv_cache_to_the_cpu(model, layout_of):
    layout = layout_of(layers=1)
    on_cpu = layout.cpu_layers.layout
    assert on_cpu.held(Holds.WEIGHTS) == nbytes(model, "layers.0.")
    for holds in (Holds.WEIGHTS, Holds.CACHE):
        assert layout.held(holds) + on_cpu.held(holds) == layout_of().held(holds)


@pytest.mark.parametrize("space", [Space.HOST, Space.DISK])
def test_a_table_that_is_read_by_rows_leaves_the_card(model, layout_of, space):
    assert layout_of(tables=space).held(Holds.WEIGHTS) == nbytes(model, "") - nbytes(model, "embed_tokens")
