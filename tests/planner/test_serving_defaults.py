"""The chunk, the prompts' share of a step and a server's batch follow the model and the card."""

import pytest

from steelyard.planner.deployment import deployment_for
from steelyard.planner.options import Options
from steelyard.planner.planner import plan_without_advice
from steelyard.planner.serving import serving_batch, serving_options
from support.headers import config_only


def served(folder, **asked):
    options = Options.read(**asked)
    deployment = deployment_for(folder, options, only_planning=True)
    options = Options.read(**asked, batch=serving_batch(deployment, options))
    options, _ = serving_options(deployment, options)
    _, admission = plan_without_advice(deployment, options)
    assert admission.plan.admitted
    return admission


@pytest.mark.parametrize(
    ("asked", "batch", "shared_chunk"),
    [
        ({"device": "h100"}, 256, 2048),
        ({"device": "h100", "cache_tokens": 140_000}, 128, 2048),
        ({"device": "rtx-4090"}, 64, 512),
    ],
)
def test_a_large_cache_takes_a_large_batch_and_a_fast_card_more_of_a_prompt(asked, batch, shared_chunk, tmp_path):
    admission = served(config_only(tmp_path, "llama", num_key_value_heads=8, intermediate_size=14336), **asked)
    assert (admission.plan.batch, admission.shared_chunk) == (batch, shared_chunk)


def test_the_batch_shrinks_where_its_recurrent_state_would_not_fit(tmp_path):
    admission = served(config_only(tmp_path, "qwen3_5_text"), device="rtx-4090")
    assert 1 < admission.plan.batch < 64


@pytest.mark.parametrize(("experts", "rows"), [(16, 2048), (128, 4096)])
def test_the_chunk_is_longer_where_each_expert_sees_few_rows(experts, rows, tmp_path):
    folder = config_only(tmp_path, "qwen3_moe", num_experts=experts, num_hidden_layers=2)
    assert served(folder, device="h100").stages[0].program.limits.rows == rows
