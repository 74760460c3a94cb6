"""A device of integers: its next token is a hash of what its pages, windows and slots of state really hold."""

from collections import defaultdict
from itertools import chain
from types import SimpleNamespace

from steelyard.backends.step import Output, SampledToken, SamplingParams, Step
from steelyard.scheduler.batch import Verified
from steelyard.spec.state import PAGE

WINDOW = 50


def following(state, seen):
    return hash((state, tuple(seen))) % 50


def expected(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(following(tuple(tokens), tokens[-WINDOW:]))
    return tokens


def next_batch(scheduler, in_flight=None):
    return scheduler.make_batch(scheduler.schedule(in_flight), {})


def step_of(batch):
    entries = batch.entries.values()
    outputs = [Output(each.row_at(each.end - 1), each.owner, SamplingParams()) for each in entries if each.carry]
    return Step(batch.number, [entry.span for entry in entries], outputs)


def commit(scheduler, batch, tokens):
    """Do the engine's part for a batch without draft tokens. `tokens` has one for each output."""
    for request, entry in batch.entries.items():
        if entry.carry and batch.entry_of(request):
            request.tokens.append(tokens[entry.carry.output])
    scheduler.commit(batch, dict.fromkeys(batch.entries, Verified()))


def shared_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


class Device:
    overlaps = False
    stages = 1

    def __init__(self, limits, windows=(), recurrent=False):
        self.limits = limits
        self.windows = windows
        self.recurrent = recurrent
        self.cache = defaultdict(lambda: [None] * PAGE)  # the tokens of each page
        self.window_cache = defaultdict(lambda: [None] * PAGE)  # the same, for the sliding window's pages
        self.states = {-1: ()}  # the tokens that each slot of recurrent state has seen
        self.rows = []
        trace = SimpleNamespace(states=recurrent, pooled=None, updates=(), model=SimpleNamespace(ops=()))
        work = SimpleNamespace(operations={"any": 1})
        self.program = SimpleNamespace(limits=limits, windows=windows, trace=trace, work=lambda load: work)

    def tokens_of(self, batch):
        return [sampled.token for sampled in self.run(step_of(batch))]

    def run(self, step):
        if step.spans:
            self.rows = [token for span in step.spans for token in self._run_span(span)]
        return [SampledToken(self.rows[output.row], step.number, output.owner) for output in step.outputs]

    def launch(self, step):
        results = self.run(step)
        return lambda: results

    def close(self):
        pass

    def _run_span(self, span):
        state = self.states[span.slots.source]
        whole = tuple(chain.from_iterable(self.cache[page] for page in span.block_table))[: span.start]
        for position, token in enumerate(span.tokens, span.start):
            self.cache[span.block_table[position // PAGE]][position % PAGE] = token
            whole = (*whole, token)
            state = (*state, token)
            seen = whole[-WINDOW:]
            if self.windows:
                assert max(span.window_table) < self.limits.window_pages(WINDOW)
                page = position // PAGE - span.first_window_page
                self.window_cache[span.window_table[page]][position % PAGE] = token
                pages = map(self.window_cache.get, span.window_table[: page + 1])
                seen = tuple(chain.from_iterable(pages))[: page * PAGE + position % PAGE + 1][-WINDOW:]
            if (snapshot := span.slots.after_rows.get(position + 1 - span.start)) is not None:
                assert 0 <= snapshot < self.limits.state_slots
                self.states[snapshot] = state
            yield following(state if self.recurrent else whole, seen)
        self.states[span.slots.own] = state
