"""The functions of the Python API."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Unpack

from steelyard.checkpoint.draft import with_prediction_layer_checked
from steelyard.checkpoint.join import Check, join
from steelyard.checkpoint.locate import locate
from steelyard.checkpoint.vision import with_tower_checked
from steelyard.errors import BadUsage
from steelyard.planner.options import LoadArguments, Options, PlanArguments
from steelyard.planner.plan import Plan
from steelyard.planner.question import Question

if TYPE_CHECKING:
    from steelyard.api.engine import Engine
    from steelyard.auditor.report import ModelAudit


def check(model: str | os.PathLike[str], *, revision: str | None = None) -> Check:
    """Join a checkpoint's stored tensors with its architecture's, from headers alone."""
    result, joined = join(locate(model, revision))
    return with_tower_checked(with_prediction_layer_checked(result, joined), joined) if joined else result


def plan(model: str | os.PathLike[str], *, search: bool = False, **arguments: Unpack[PlanArguments]) -> Plan:
    """Weigh a model for a device. A plan that is not admitted is returned, not raised."""
    return Question.read(model, arguments, search=search).answer().plan


def load(model: str | os.PathLike[str], **arguments: Unpack[LoadArguments]) -> "Engine":
    """Load exactly what `plan` gives for the same arguments, or raise `Refused`. The plan's notes are warnings."""
    from steelyard.api.engine import Engine
    from steelyard.engine.load import prepare
    from steelyard.engine.ranks.launch import exec_worker_unless_driver

    options = Options.read(**arguments)
    exec_worker_unless_driver(options)
    prepared = prepare(model, options)
    early_notes = prepared.early_notes
    for note in early_notes:
        warnings.warn(note, stacklevel=2)
    prepared = prepared.download()
    for note in prepared.admission.plan.notes:
        if note not in early_notes:
            warnings.warn(note, stacklevel=2)
    return Engine(prepared.load())


def audit(
    model: object, run: Callable[[int], object] | None = None, sizes: Iterable[int] | None = None
) -> "ModelAudit":
    """Find what a loaded PyTorch model holds twice. `run(size)` is called for each size, to see what that leaves."""
    if isinstance(model, str | os.PathLike) or "torch" not in sys.modules:
        raise BadUsage("audit takes a loaded PyTorch model; for a checkpoint, run `steelyard audit MODEL`")
    from steelyard.auditor.torch_model import audit_model

    return audit_model(model, run, sizes)
