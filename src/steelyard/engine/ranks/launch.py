"""How a rank's process starts, and how it finds the front under `torchrun`."""

import os
import sys

from steelyard.planner.options import Options
from steelyard.planner.site import Site

RANK_COMMAND = (sys.executable, "-P", "-m", "steelyard.cli.rank")
FRONT_VARIABLE = "STEELYARD_FRONT"  # tells rank 0 the front's port and key, for it to pass on


def rank_environment(environment: dict[str, str]) -> dict[str, str]:
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}


def step_aside(options: Options) -> None:
    """`torchrun` starts one command everywhere. The first process is the front; any other becomes a rank here."""
    if Site.among(options.topology.ranks).rank:
        os.execve(sys.executable, RANK_COMMAND, rank_environment(dict(os.environ)))
