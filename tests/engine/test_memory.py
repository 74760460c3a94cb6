"""The plan is what is allocated, once, and all of it is given back."""

import gc
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

import steelyard
from steelyard.backends.layout import Holds
from steelyard.engine.load import prepare
from steelyard.engine.sampling import GenerationConfig
from steelyard.planner.options import Options
from support import tiny
from support.inside import executor_of

MIB = 1 << 20


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory):
    return tiny.save(tiny.build(vocab_size=256_000, tie_word_embeddings=True), tmp_path_factory.mktemp("vocabulary"))


def in_use(device):
    gc.collect()
    if device != "cuda":
        return psutil.Process().memory_info().rss
    from cuda.bindings import driver

    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])  # kept, so that a leak is not swept away with it
    _, free, total = driver.cuMemGetInfo()
    return total - free


@pytest.mark.alone
def test_a_fresh_process_stays_within_a_budget_equal_to_the_plan(fast_device, large_vocabulary):
    asked = {"device": fast_device, "context": 600, "batch": 2}
    total = steelyard.plan(large_vocabulary, **asked).ranks[0].total
    flags = [f"--{key}={value}" for key, value in asked.items()]
    phases = ["--prompt=590", "--generate=8", "--repeats=1", "--temperature=1", "--top-p=0.9", "--json"]
    command = [sys.executable, "-m", "steelyard", "bench", large_vocabulary, f"--memory={total}", *flags, *phases]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert total - steelyard.plan(large_vocabulary, **asked).ranks[0].runtime < result["measured_bytes"] + 32 * MIB
    assert result["measured_bytes"] <= total == result["planned_bytes"]
    with pytest.raises(steelyard.Refused, match="kv_cache is short by 1 byte:"):
        steelyard.load(large_vocabulary, memory=total - 1, **asked)


def test_weights_are_the_same_bytes_after_steps_of_every_size(fast_device, tmp_path):
    model = tiny.build(**tiny.WIDE, tie_word_embeddings=True)
    path = tiny.save_gguf(model, tmp_path / "m.gguf", "Q6_K")
    with steelyard.load(path, device=fast_device, context=520) as engine:
        backend = executor_of(engine)
        regions = [region for region in backend.layout.regions.values() if region.holds is Holds.WEIGHTS]
        before = np.concatenate([backend.raw(region) for region in regions])
        assert before.nbytes == engine.plan.ranks[0].weights == engine.plan.stored_bytes
        for rows in (*range(1, 18), 63, 64, 65, 513):
            engine.generate(tiny.tokens(rows), max_tokens=2)
            np.testing.assert_array_equal(np.concatenate([backend.raw(region) for region in regions]), before)
        assert str(path) not in "".join(mapping.path for mapping in psutil.Process().memory_maps())


@pytest.mark.slow
@pytest.mark.alone
def test_reloads_and_a_load_that_fails_half_way_leak_nothing(fast_device, large_vocabulary):
    def generate():
        with steelyard.load(large_vocabulary, device=fast_device, context=128) as engine:
            return engine, engine.generate(tiny.tokens(70), max_tokens=4).token_ids

    def fail_half_way():
        prepared, read = prepare(large_vocabulary, Options(device=fast_device, context=128)), []

        def progress(nbytes):
            read.append(nbytes)
            if sum(read) > prepared.admission.plan.stored_bytes // 2:
                raise OSError("the disk went away")

        with pytest.raises(OSError, match="went away") as failure:
            prepared.load(progress)
        return failure

    in_use(fast_device)
    expected = generate()[1]
    before, threads = in_use(fast_device), psutil.Process().num_threads()
    kept = [generate() for _ in range(10)], fail_half_way()  # closed engines and tracebacks must hold nothing
    assert [reply for _, reply in kept[0]] == [expected] * 10
    assert in_use(fast_device) - before < 24 * MIB  # the weights are 98 MB
    assert psutil.Process().num_threads() <= threads


@pytest.mark.alone
@pytest.mark.cuda
def test_the_largest_admitted_cache_runs_every_size_and_allocates_nothing(tmp_path):
    model = tiny.build(**tiny.WIDE, num_key_value_heads=4, max_position_embeddings=1 << 22)
    path = tiny.save_gguf(model, tmp_path / "m.gguf", "Q4_K")
    batch = steelyard.plan(path, device="cuda", context=1 << 18).max_sequences
    with steelyard.load(path, device="cuda", batch=batch) as engine:
        assert engine.plan.ranks[0].total > 0.99 * engine.plan.budget
        before = in_use("cuda")
        for rows in (*range(1, 18), 32, 63, 64, 65, 200, 513, 2100):
            assert len(engine.generate(tiny.tokens(rows), max_tokens=2).token_ids) == 2
        assert in_use("cuda") == before


def test_a_large_batch_decodes_without_collecting_garbage(tiny_folder):
    thresholds = gc.get_threshold()
    gc.set_threshold(700)
    try:
        with steelyard.load(tiny_folder, device="cpu", context=32, batch=128, threads=1) as engine:
            generations = [engine.core.prepare([5], GenerationConfig(8)) for _ in range(128)]
            with engine.core.running(*generations):
                gc.collect()
                before = gc.get_stats()
                engine.core.wait(generations[-1])
                assert gc.get_stats() == before
    finally:
        gc.set_threshold(*thresholds)
