"""A fake asynchronous device: a host back end whose steps run late, and read carried tokens as a GPU does."""

from collections import deque
from dataclasses import replace

from steelyard.backends.step import SampledToken


class DeviceFault(Exception):
    pass


class Lagging:
    overlaps = holds_tokens = True

    def __init__(self, backend):
        self.backend = backend
        self.queue = deque()
        # The device's output rows, which outlive their step.
        self.results = [SampledToken(0, 0, 0)] * backend.program.limits.results
        self.lose_a_write = self.fail = False  # each holds for the next step that runs
        self.carried = 0
        self.rows_failed = False  # this and `poisoned` are of the last rows, for a head that runs over them later
        self.poisoned = set()

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def close(self):
        """Does nothing: whoever opened the wrapped back end closes it."""

    def launch(self, step):
        landed = []
        self.queue.append((step, landed))

        def wait():
            while not landed:
                self._execute(*self.queue.popleft())
            if isinstance(landed[0], Exception):
                raise landed[0]
            return landed[0]

        return wait

    def run(self, step):
        return self.launch(step)()

    def _execute(self, step, landed):
        if step.spans:
            self.rows_failed = False
            self.poisoned = set()
        if self.fail or self.rows_failed:
            self.fail = False
            self.rows_failed = bool(step.spans)
            landed.append(DeviceFault())
            return
        spans = []
        poisoned = self.poisoned
        row = 0
        for span in step.spans:
            if carry := span.carry:
                self.carried += 1
                last = self.results[carry.output]
                if last.token < 0 or (last.step, last.owner) != (carry.step, carry.owner):
                    poisoned.add(row)
                span = replace(span, tokens=[max(last.token, 0)], carry=None)
            if span.held_tokens:
                self.carried += len(span.held_tokens)
                span = replace(span, tokens=[span.tokens[0], *map(self._held, span.held_tokens)], held_tokens=())
            spans.append(span)
            row += len(span.tokens)
        for index, sampled in enumerate(self.backend.run(replace(step, spans=spans))):
            if self.lose_a_write:
                self.lose_a_write = False
            else:
                self.results[index] = sampled._replace(token=-1) if step.outputs[index].row in poisoned else sampled
        landed.append(self.results[: len(step.outputs)])
        for place, sampled in enumerate(landed[0] if step.held_from else (), step.held_from or 0):
            self.results[place] = sampled

    def _held(self, carry):
        held = self.results[carry.output]
        return max(held.token, 0) if (held.step, held.owner) == (carry.step, carry.owner) else 0


class Remote(Lagging):
    """A replica's ranks. Each look at it lets time pass, and a step ends after `pace` looks."""

    overlaps = holds_tokens = False

    def __init__(self, backend, pace=1):
        super().__init__(backend)
        self.pace = pace
        self.looks = 0
        self.tell = lambda: None

    def when_step_ends(self, tell):
        self.tell = tell

    @property
    def num_running_steps(self):
        self.looks += 1
        if self.queue and self.looks % self.pace == 0:
            self._execute(*self.queue.popleft())
        if self.queue:
            self.tell()  # so that nobody sleeps before the next look
        return len(self.queue)
