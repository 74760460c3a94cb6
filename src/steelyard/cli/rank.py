"""A rank's process. The driver or `torchrun` starts it, and never a user."""

import sys
from typing import Any

from steelyard.bench.random_weights import random_reader
from steelyard.engine.ranks.worker import Worker
from steelyard.engine.ranks.worker_process import run_worker


class RankWorker(Worker):
    """A worker that can serve every command."""

    stand_in = staticmethod(random_reader)

    def audit(self) -> dict[str, Any]:
        from steelyard.auditor.ranks import audit_worker  # with the whole engine, which no other command's rank needs

        return audit_worker(self)


if __name__ == "__main__":
    run_worker(RankWorker, int(sys.argv[1]) if sys.argv[1:] else None)
