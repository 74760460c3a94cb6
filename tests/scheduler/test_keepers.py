"""Windows and recurrent state, against a device of integers that keeps each as the real ones do."""

import random

import pytest

from steelyard.backends.step import Drawn
from steelyard.scheduler.request import Request
from steelyard.scheduler.scheduler import Scheduler
from steelyard.spec.state import PAGE, Limits

WINDOW = 50


def following(state, seen):
    return hash((state, tuple(seen))) % 50


def expected(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(following(tuple(tokens), tokens[-WINDOW:]))
    return tokens


class Bench:
    def __init__(self, sequences=3, cache_tokens=None, windows=(WINDOW,), recurs=True):
        self.limits = Limits(1024, sequences, 96, sequences, cache_tokens)
        self.scheduler = Scheduler(self.limits, 40, windows, recurs)
        self.cache, self.recent, self.states, self.windows, self.recurs = {}, {}, {-1: ()}, windows, recurs

    def submit(self, prompt, max_tokens=1):
        self.scheduler.submit(request := Request(list(prompt), max_tokens))
        return request

    def run(self, batch):
        rows = []
        for span in batch.spans:
            state = self.states[span.slots.source]
            for position, token in enumerate(span.tokens, span.start):
                self.cache[span.pages[position // PAGE], position % PAGE] = token
                whole = tuple(self.cache[span.pages[at // PAGE], at % PAGE] for at in range(position + 1))
                seen, state = whole[-WINDOW:], (*state, token)
                if self.windows:
                    assert max(span.recent) < self.limits.window_pages(WINDOW)
                    window = range(max(0, position - WINDOW + 1), position + 1)
                    places = [(span.recent[at // PAGE - span.first_recent], at % PAGE) for at in window]
                    self.recent[places[-1]] = token
                    seen = [self.recent[place] for place in places]
                if position + 1 - span.start == span.slots.snapshot_rows:
                    assert self.limits.sequences <= span.slots.snapshot < self.limits.sequences + self.limits.snapshots
                    self.states[span.slots.snapshot] = state
                rows.append(following(state if self.recurs else whole, seen))
            self.states[span.slots.own] = state
        return [Drawn(rows[output.row], batch.number, output.owner) for output in batch.outputs]

    def finish(self, *requests):
        while not all(request.finish_reason for request in requests):
            batch = self.scheduler.schedule()
            self.scheduler.commit(batch, self.run(batch))
        for request in requests:
            assert request.tokens == expected(request.tokens[: request.prompt_length], request.max_tokens)
        assert not any(pool.holders for pool in self.scheduler.pools)
        return requests[0]


KINDS = pytest.mark.parametrize("kind", [{"recurs": False}, {"windows": ()}, {}], ids=["window", "state", "both"])


@KINDS
def test_a_repeated_prompt_and_the_next_turn_resume_near_their_ends(kind):
    bench, prompt = Bench(**kind), [n % 47 for n in range(400)]
    first = bench.finish(bench.submit(prompt, 10))
    assert bench.finish(bench.submit(prompt, 3)).reused == 384
    assert bench.finish(bench.submit([*first.tokens, 1, 2])).reused == 384


@KINDS
def test_a_shared_opening_is_resumed_from_once_it_has_been_seen_twice(kind):
    bench, opening = Bench(sequences=1, **kind), list(range(130))
    reused = [bench.finish(bench.submit(opening + [question] * 40)).reused for question in range(5)]
    assert reused[2:] == [128] * 3


@KINDS
def test_a_step_that_is_never_committed_changes_no_token(kind):
    bench = Bench(**kind)
    requests = bench.submit(range(150), 20), bench.submit([7] * 5, 30)
    for committed in (False, True, True, False, True, True, False):
        results = bench.run(batch := bench.scheduler.schedule())
        if committed:
            bench.scheduler.commit(batch, results)
    bench.finish(*requests)


@KINDS
@pytest.mark.parametrize("seed", range(3))
def test_long_requests_that_crowd_one_another(kind, seed):
    bench, rng = Bench(cache_tokens=1024, **kind), random.Random(seed)
    prompts = ([rng.randrange(2)] * rng.choice([1, 70, 290]) + [rng.randrange(9)] * rng.randrange(40) for _ in range(9))
    bench.finish(*(bench.submit(prompt, rng.choice([1, 40, 250])) for prompt in prompts))
    assert bench.scheduler.counts.reused_tokens
