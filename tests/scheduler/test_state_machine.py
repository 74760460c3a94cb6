"""Seeded histories of arrivals, finishes, cancels, errors, pre-emptions and slot reuse, on the `cpu` back end."""

import copy
import os
import random
from collections import Counter

import pytest

import steelyard
from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.engine.core import EngineCore
from steelyard.engine.head import Head
from steelyard.engine.sampling import GenerationConfig
from steelyard.engine.text_processor import TextProcessor
from steelyard.planner.draft import Draft
from support import tiny, zoo
from support.inside import executor_of, scheduler_of
from support.lagging import Lagging
from support.tiers import slow_unless

CONTEXT = 160
OPENINGS = [tiny.tokens(100, seed) for seed in range(3)]
TEXT = TextProcessor("tiny", None, 301, frozenset({0, 149, 298}), GenerationConfig())


class WrongToken(AssertionError):
    pass


class Detokenizer:
    def __init__(self, breaks):
        self.breaks = breaks

    def copy(self):
        return copy.copy(self)

    def push(self, token):
        if self.breaks and token % 7 == 0:
            raise ValueError("this request alone is broken")
        return "x"


class Machine:
    def __init__(self, engine, alone, seed, overlap, stages=1):
        self.rng, self.alone = random.Random(seed), alone
        self.device = Lagging(executor_of(engine))
        self.device.overlaps = overlap
        self.device.stages = stages
        self.core = EngineCore(self.device, shared_chunk=24, draft=Draft() if engine.plan.draft else None)
        self.scheduler = self.core._loop.scheduler
        self.expected, self.outcomes = {}, Counter()
        self.answered = []

    def arrive(self):
        rng = self.rng
        # Few lengths, so that a slot's next owner is often at its last one's position.
        prompt = rng.choice(OPENINGS)[: rng.choice([0, 32, 64, 90])] + rng.choices(range(301), k=rng.choice([1, 6]))
        if self.answered and rng.random() < 0.3:  # a conversation's next turn
            prompt = [*self.answered[-1][: CONTEXT - 70], rng.randrange(301)]
        choices = rng.choice([{}, {"temperature": 1.0}, {"temperature": 1.0}, {"frequency_penalty": 0.5}])
        choices |= {"seed": rng.randrange(9), "max_tokens": rng.choice([0, 1, 5, 40, 60, 60])}
        detokenizer = Detokenizer(breaks=rng.random() < 0.1)
        self.alone.core.reset_prefix_cache()
        branches = {"branch_points": rng.sample(range(len(prompt) + 1), 2), "branch_tokens": range(0, 301, 20)}
        generation = self.core.prepare(prompt, GenerationConfig(**choices), TEXT, detokenizer=detokenizer, **branches)
        self.expected[generation._state] = prompt + self.alone.generate(prompt, **choices).token_ids
        self.core.submit(generation)

    def cancel(self):
        if self.expected:
            self.core._loop.cancel(self.rng.choice(list(self.expected)))

    def fail(self):
        self.device.fail = True

    def lose_a_write(self):
        self.device.lose_a_write = True

    def interrupt(self):
        self.core._loop.abandon_steps()  # as Ctrl-C leaves it: launched, and never committed

    def check(self):
        pool = self.scheduler.cache.pool
        held = Counter(page for state in self.expected for page in state.request.block_table)
        assert held == pool.holders
        assert all(len(each.holders) + each.free == each.capacity for each in self.scheduler.cache.pools)
        checkpoints = [
            digests for turn in self.scheduler.cache._checkpoints._turns for digests in turn.checkpoints.values()
        ]
        for index, each in enumerate(self.scheduler.cache.pools[1:]):
            assert each._kept == Counter(digest for digests in checkpoints for digest in digests[index])
            idle = {page for page in each._digests if page not in each.holders}
            assert each._idle_kept.keys() == {page for page in idle if each._digests[page] in each._kept}
            assert each._idle.keys() == idle - each._idle_kept.keys()
        for state, expected in list(self.expected.items()):
            request = state.request
            if request.tokens != expected[: len(request.tokens)]:
                raise WrongToken
            if request.finish_reason:
                assert not request.block_table
                assert request.finish_reason != "length" or request.tokens == expected
                self.outcomes[type(state.error).__name__ if state.error else request.finish_reason] += 1
                self.answered.append(request.tokens)
                del self.expected[state]

    def run(self):
        events = {self.core.step: 400, self.arrive: 40, self.cancel: 6, self.fail: 1, self.lose_a_write: 4}
        events[self.interrupt] = 4
        for event in self.rng.choices(list(events), list(events.values()), k=1200):
            event()
            self.check()
        while self.core.busy:
            self.core.step()
            self.check()
        assert not self.expected and not self.core._loop._states
        assert not any(pool.holders for pool in self.scheduler.cache.pools)


@pytest.fixture(scope="module", params=["llama", "gemma2", "qwen3_5_moe_text", "qwen3_next"])
def engines(request, tmp_path_factory):
    """With pages alone, with a window that rolls, with recurrent state, and with that and a draft."""
    folder = tiny.save(zoo.build(request.param, narrow=True), tmp_path_factory.mktemp("model"))
    asked = {"device": "cpu", "context": CONTEXT, "threads": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuRegistry, "chunk", 32)
        batch, cache_tokens = (3, 256) if request.param == "gemma2" else (4, 192)  # a window rolls only if that saves
        small = steelyard.load(
            folder,
            batch=batch,
            cache_tokens=cache_tokens,
            draft="ngram" if request.param == "qwen3_next" else None,
            **asked,
        )
    with small as shared, steelyard.load(folder, **asked) as alone:
        assert len(scheduler_of(shared).cache.managers) == (request.param != "llama")
        yield shared, alone


SEEDS = range(int(os.environ.get("STEELYARD_TEST_SEEDS", "3")))
OVERLAPS = [(seed, seed % 2 == 0) for seed in SEEDS]


@pytest.mark.sweep
@pytest.mark.parametrize(("seed", "overlap"), slow_unless(lambda seed, _: seed == 0, OVERLAPS))
def test_pages_are_conserved_and_each_request_gets_the_tokens_that_it_gets_alone(engines, seed, overlap):
    machine = Machine(*engines, seed, overlap)
    machine.run()
    counts = machine.scheduler.counts
    assert machine.outcomes.keys() >= {"length", "stop", "cancelled", "RuntimeError"}
    assert counts.preemptions and counts.reused_tokens
    assert bool(machine.device.carried) == overlap


@pytest.mark.sweep
@pytest.mark.slow
def test_so_it_is_with_micro_batches_in_a_pipeline(engines):
    machine = Machine(*engines, seed=0, overlap=False, stages=3)
    machine.run()
    assert machine.outcomes.keys() >= {"length", "stop", "cancelled", "RuntimeError"}
    assert machine.scheduler.counts.preemptions and not machine.device.carried


def test_without_the_check_of_the_devices_stamps_it_fails(engines, monkeypatch):
    monkeypatch.setattr(Head, "check", lambda head, sampled, step, owner: None)
    with pytest.raises(WrongToken):
        Machine(*engines, seed=0, overlap=True).run()
