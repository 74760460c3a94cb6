"""A real rank's process without torch or a model, so that it starts quickly. Run as a script, it is one."""

import ctypes
import signal
import sys
import time
from unittest.mock import Mock

from steelyard.engine.ranks import heartbeat, launch, worker_process
from steelyard.engine.ranks.rpc import CommunicationError
from steelyard.engine.ranks.worker import Worker
from steelyard.engine.ranks.worker_group import WorkerGroup
from steelyard.planner.distributed_env import DistributedEnv

COMMAND = (sys.executable, "-P", __file__)
PATIENCE_S = 1.0


def impatient_workers(patch=setattr):
    """Two light ranks, of which a stalled one is given up after a second."""
    patch(launch, "RANK_COMMAND", COMMAND)
    patch(heartbeat, "STOPPED_S", PATIENCE_S)
    workers = WorkerGroup(DistributedEnv.among(2))
    patch(heartbeat, "SILENT_S", 2 * PATIENCE_S)
    return workers


class LightWorker(Worker):
    echoes = 0

    def echo(self, text):
        self.echoes += 1
        return [self.echoes, len(text), text[:8]]

    def be_slow(self, seconds):
        """Rank 0 waits, as for a download. Rank 1 computes and never lets another of its threads run."""
        if self.env.rank == 0:
            time.sleep(seconds)
            return
        sys.setswitchinterval(1000)
        time.sleep(0.6)  # for the heartbeat to wait its turn under the new interval
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(10**6))
            ctypes.PyDLL(None).usleep(50_000)  # which spares the tests' CPU, and keeps the interpreter's lock

    def break_link(self):
        """Rank 1's link breaks, and both wait as in a collective, with their heartbeats going on."""
        if self.env.rank == 1:
            self._device_communicator = Mock(**{"check.side_effect": CommunicationError("NCCL: remote error")})
        signal.pause()

    def deadlock(self):
        if self.env.rank == 1:
            ctypes.PyDLL(None).pause()  # a call through PyDLL keeps the interpreter's lock


if __name__ == "__main__":
    worker_process.BEAT_S /= 5  # so that no check of an impatient driver misses one
    worker_process._ROOT_CAUSE_WAIT_S = 0
    worker_process.run_worker(LightWorker, int(sys.argv[1]))
