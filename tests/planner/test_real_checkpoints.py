"""Real configs and tensor tables, where ../shared has them."""

import gzip
import json
import shutil

import pytest

import steelyard
from support.headers import SHARED, hollow, needs_shared

pytestmark = needs_shared
ROOT = SHARED / "checkpoints"

# Source: a rank's weight bytes and cache growth at each degree of tensor parallelism; None is not on record.
FIGURES = {
    "safetensors/Qwen--Qwen3-0.6B": {1: (1_192_099_840, 114_688)},
    "safetensors/Qwen--Qwen3-8B": {2: (8_191_043_584, None)},
    "safetensors/Qwen--Qwen3-30B-A3B": {1: (None, 98_304), 4: (15_285_252_096, 24_576), 8: (7_680_585_728, 24_576)},
    "safetensors/deepseek-ai--DeepSeek-V3": {8: (pytest.approx(79.29 * 2**30, abs=0.005 * 2**30), 70_272)},
    "safetensors/Qwen--Qwen3.5-35B-A3B": {1: (None, 20_480)},
    "safetensors/openai--gpt-oss-20b": {1: (None, 24_576)},
}


def sources(*kinds):
    return [f"{kind}/{path.name}" for kind in kinds for path in sorted((ROOT / kind).glob("*"))]


def assert_runnable_on_h200s(path):
    """On as few as hold it."""
    plans = (steelyard.plan(path, device="h200", pp=ranks, context=4096) for ranks in (1, 2, 4, 8))
    plan = next(plan for plan in plans if plan.admitted)
    assert plan.runnable, plan.missing_kernels or plan.reasons


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("source", sources("safetensors", "gguf"))
def test_a_table_joins_to_the_byte_and_gives_the_recorded_figures(source, tmp_path):
    path, stored_bytes = hollow(source, tmp_path)
    check = steelyard.check(path)
    assert (check.ok, check.stored_bytes) == (True, stored_bytes), check.reasons
    (rank,) = steelyard.plan(path, device="h200", memory="2TiB", context=4096).ranks
    assert rank.weights == stored_bytes - check.unused_bytes
    assert_runnable_on_h200s(path)
    for tp, (weights, growth) in FIGURES.get(source, {}).items():
        ranks = steelyard.plan(path, device="h200", tp=tp, context=4096).ranks
        assert len(ranks) == tp
        assert all(weights in (None, rank.weights) and growth in (None, rank.kv_bytes_per_token) for rank in ranks)


@pytest.mark.parametrize("source", sources("index-only"))
def test_an_index_joins_by_name(source, tmp_path):
    shutil.copy(ROOT / source / "config.json", tmp_path)
    index = gzip.decompress((ROOT / source / "model.safetensors.index.json.gz").read_bytes())
    (tmp_path / "model.safetensors.index.json").write_bytes(index)
    check, total = steelyard.check(tmp_path), json.loads(index)["metadata"]["total_size"]
    assert (check.ok, check.weights_anchored) == (True, False), check.reasons
    assert 0.9 * total < check.stored_bytes < total if check.unused else check.stored_bytes == total


@pytest.mark.parametrize("source", sources("config-only"))
def test_a_config_alone_is_planned(source):
    plan = steelyard.plan(ROOT / source, device="h200", pp=2, context=4096)
    assert (plan.admitted, plan.weights_anchored) == (True, False), plan.reasons
    assert sum(rank.weights for rank in plan.ranks) == plan.stored_bytes
    assert_runnable_on_h200s(ROOT / source)


def test_heads_that_do_not_divide():
    plan = steelyard.plan(ROOT / "config-only/Qwen--Qwen2.5-7B", device="h100", tp=8)
    assert "valid degrees for --tp: 1, 2 and 4" in plan.reasons
