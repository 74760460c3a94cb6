"""Ranks whose processes serve one load after another, as under torchrun.

Importing torch is most of what a rank costs a test, so they are forked from one process that has done it.
"""

import multiprocessing
import os
from contextlib import contextmanager, suppress
from functools import partial

from steelyard.cli.rank import RankWorker
from steelyard.engine.ranks import executor, worker_group
from steelyard.engine.ranks.rpc import Channel
from steelyard.engine.ranks.worker_process import run_worker
from steelyard.errors import RankLost
from steelyard.planner.distributed_env import DistributedEnv
from support.lagging import Lagging

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["steelyard.cli.rank", "steelyard.engine.ranks.communicator"])


class ForkedRank(FORKS.Process):
    def __init__(self, environment, connection):
        super().__init__()
        self.environment = environment
        self.connection = connection

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        run_worker(LastingWorker, self.connection.fileno())

    def wait(self, timeout=None):
        """As `subprocess.Popen` has it."""
        self.join(timeout)
        return self.exitcode


def fork_rank(environment):
    driver_end, worker_end = FORKS.Pipe()
    with worker_end:
        rank = ForkedRank(environment, worker_end)
        rank.start()
    return rank, Channel(driver_end)


def unload(workers):
    with suppress(RankLost):
        workers.collective_rpc("unload")


@contextmanager
def lasting_groups(patch):
    """Meanwhile, loads on the same number of ranks share their processes. Yields the function that finds those."""
    groups = {}

    def get_worker_group(ranks):
        if ranks not in groups or groups[ranks].lost.done():
            with patch.context() as starting:
                starting.setattr(worker_group, "start_rank", fork_rank)
                groups[ranks] = workers = worker_group.WorkerGroup(DistributedEnv.among(ranks))
            workers.release = partial(unload, workers)
        return groups[ranks]

    patch.setattr(executor, "get_worker_group", get_worker_group)
    try:
        yield get_worker_group
    finally:
        for workers in groups.values():
            workers.close()


class LastingWorker(RankWorker):
    """On a GPU its collectives are captured in the graphs, as NCCL's are."""

    lags = False

    def _new_device_communicator(self, gpu, group_sizes):
        if not self._gloo:
            return super()._new_device_communicator(gpu, group_sizes)
        from support.captured_gloo import CapturedGloo

        return CapturedGloo(self._gloo, gpu)

    def lag_in_next_load(self):
        self.lags = True

    def open(self, *arguments):
        super().open(*arguments)
        if self.lags:
            self.lags = False
            self._backend = Lagging(self._backend)
            self._backend.close = self._backend.backend.close

    def carried_tokens(self):
        return self.backend.carried
