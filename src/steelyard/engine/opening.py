"""One rank's back end, allocated as it was planned and filled with its share of the weights."""

from collections.abc import Callable
from contextlib import ExitStack

from steelyard.backends.backend import Backend, Executor, Read
from steelyard.checkpoint.join import Model
from steelyard.engine.adapter_reader import beside_adapters
from steelyard.engine.table_reader import table_of
from steelyard.engine.tower_weights import tower_weights
from steelyard.engine.vision import SeeingExecutor
from steelyard.engine.weight_loader import weights_of
from steelyard.planner.deployment import Deployment
from steelyard.planner.planning import Admission
from steelyard.planner.topology import Topology
from steelyard.spec.program import Program
from steelyard.spec.weights import Weight

# Makes up a program's weights, which are then never fetched. It is told whether the model's embedding is its head.
StandIn = Callable[[Program, bool], Callable[[Weight], Read]]


def with_tower(
    text: Backend, admission: Admission, progress: Callable[[int], None], stand_in: StandIn | None
) -> Executor:
    """The text model's back end together with that of its vision tower. If this fails, both are closed."""
    assert admission.estimator and admission.estimator.vision
    vision = admission.estimator.vision
    with ExitStack() as undo:
        undo.callback(text.close)
        tower = _new_tower(admission, vision.program, text.threads)
        undo.callback(tower.close)
        with tower_weights(vision, progress) as reader:
            tower.open(stand_in(vision.program, False) if stand_in else reader)
        executor = SeeingExecutor(vision, text, tower)
        undo.pop_all()
    return executor


def _new_tower(admission: Admission, program: Program, threads: int) -> Backend:
    estimator = admission.estimator
    assert estimator
    if estimator.tower_kernels is estimator.kernels:
        return admission.device.new_backend(program, estimator.tower_layout)
    from steelyard.backends.cpu.backend import CpuBackend

    return CpuBackend(program, estimator.tower_layout, threads)


def open_backend(
    deployment: Deployment,
    admission: Admission,
    rank: int,
    progress: Callable[[int], None],
    stand_in: StandIn | None = None,
    connect: Callable[[Backend], None] = lambda backend: None,
) -> Backend:
    """`connect` gives the back end its communicator."""
    assert deployment.model and admission.estimator
    stage = admission.of_rank(rank)
    backend = deployment.device.new_backend(stage.program, stage.layout)
    of_model = (deployment.model, admission.estimator.topology, rank)
    draft = admission.draft.model if admission.draft else None

    def source_of(weight: Weight) -> tuple[Model, Topology, int]:
        return (draft, Topology(), 0) if draft and weight in draft.formats else of_model

    try:
        connect(backend)
        if stand_in:
            backend.open(stand_in(stage.program, deployment.model.decoder.tied))
        else:
            backend.open_table = lambda table: table_of(*source_of(table), table)
            with ExitStack() as files:
                reader = files.enter_context(weights_of(*of_model, progress))
                reader = files.enter_context(beside_adapters(reader, deployment.adapters, *of_model[1:], progress))
                if draft:
                    draft_reader = files.enter_context(weights_of(draft, Topology(), 0, progress))
                    backend.open(lambda weight: draft_reader(weight) if weight in draft.formats else reader(weight))
                else:
                    backend.open(reader)
    except BaseException:
        backend.close()
        raise
    return backend
