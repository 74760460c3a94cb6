"""One rank's part in the audit of several. Each runs the same exercises in step, and measures its own process."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.auditor.engine import Subject, audit_rank
from steelyard.auditor.exercise import Loaded
from steelyard.backends.backend import Executor
from steelyard.backends.step import Logprobs, SampledToken, Step
from steelyard.engine.core import EngineCore
from steelyard.engine.ranks.executor import whole_program
from steelyard.engine.ranks.worker import Worker
from steelyard.spec.ops import Buffer


class _LockstepExecutor(Executor):
    """Runs one rank's steps, and gives every rank the last one's tokens, so that their schedulers agree."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.program = whole_program(worker.deployment, worker.admission)
        self._store = worker.rendezvous()
        self._keys = map(str, count())

    def run(self, step: Step) -> list[SampledToken]:
        own = self._worker.run(step)
        key = next(self._keys)
        if self._worker.env.rank == self._worker.env.ranks - 1:
            self._store.set(key, json.dumps([sampled[:3] for sampled in own]))
        stamps = json.loads(self._store.get(key))
        certain = Logprobs(0.0, [])  # a draft proposes no token that lacks a log-probability
        return [
            SampledToken(token, number, owner, None if output.params.logprobs is None else certain)
            for output, (token, number, owner) in zip(step.outputs, stamps, strict=False)  # a pass may not sample
        ]

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        return self._worker.backend.read(buffer, rows)

    def make_resident(self) -> None:
        self._worker.make_resident()

    def close(self) -> None:
        self._worker.unload()


def audit_worker(worker: Worker) -> dict[str, Any]:
    subject = Subject(worker.deployment, worker.admission, worker.env.rank, partial(_loaded, worker))
    return asdict(audit_rank(subject, worker.report_progress if worker.env.rank == 0 else lambda what: None))


@contextmanager
def _loaded(worker: Worker) -> Iterator[Loaded]:
    worker.open()
    executor = _LockstepExecutor(worker) if worker.options.topology.has_exchanges else worker.backend
    with closing(EngineCore(executor, worker.admission.shared_chunk, worker.admission.draft, worker.backend)) as core:
        yield Loaded(core, core)
