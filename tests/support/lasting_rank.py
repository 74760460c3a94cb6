"""Ranks whose processes serve one load after another, as under torchrun. Run as a script, it is one of them."""

import sys
from contextlib import contextmanager

from steelyard.cli.rank import RankWorker
from steelyard.engine.ranks import executor, launch, worker_process
from steelyard.engine.ranks.worker_group import WorkerGroup
from steelyard.planner.distributed_env import DistributedEnv
from support.lagging import Lagging


@contextmanager
def lasting_groups(patch):
    """Meanwhile, loads on the same number of ranks share their processes. Yields the function that finds those."""
    groups = {}

    def get_worker_group(ranks):
        if ranks not in groups or groups[ranks].lost.done():
            with patch.context() as starting:
                starting.setattr(launch, "RANK_COMMAND", (sys.executable, "-P", __file__))
                groups[ranks] = workers = WorkerGroup(DistributedEnv.among(ranks))
            workers.release = lambda: workers.collective_rpc("unload")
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


if __name__ == "__main__":
    worker_process.run_worker(LastingWorker, int(sys.argv[1]))
