"""The driver's side of several ranks: for each replica, an `Executor` that sends each step to its workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.backend import Executor
from steelyard.backends.step import SampledToken, Step
from steelyard.checkpoint.identity import identify
from steelyard.engine.ranks.rpc import results_decoder
from steelyard.engine.ranks.worker import DriverPlan, WorkerLoad, WorkerPlan
from steelyard.engine.ranks.worker_group import Call, WorkerGroup, get_worker_group
from steelyard.errors import Refused
from steelyard.planner.deployment import Deployment
from steelyard.planner.options import Options
from steelyard.planner.planning import Admission
from steelyard.planner.topology import Topology
from steelyard.spec.ops import Buffer
from steelyard.spec.program import Program

_decode_plans = results_decoder(WorkerPlan)
_decode_loads = results_decoder(WorkerLoad)
_decode_tokens = results_decoder(list[SampledToken])
_decode_bytes = results_decoder(bytes)


def whole_program(deployment: Deployment, admission: Admission) -> Program:
    """The program that the ranks run together, before it is sharded."""
    (whole,) = deployment.stages(Topology())
    if admission.draft:
        whole = admission.draft.added_to(whole)
    return replace(admission.stages[0].program, trace=whole.trace, formats=whole.formats)


class DistributedExecutor(Executor):
    """The ranks of one replica. `make_resident`, `when_lost` and `close` are for the ranks of all replicas."""

    def __init__(
        self, workers: WorkerGroup, topology: Topology, replica: int, program: Program, loads: Sequence[WorkerLoad]
    ) -> None:
        self.workers = workers
        self.program = program
        self.bytes_read = [load.bytes_read for load in loads]
        self.stages = topology.pp
        # Every rank of one stage samples the same tokens, and so can carry them. A pipeline's first stage has none.
        self.overlaps = topology.pp == 1 and all(load.overlaps for load in loads)
        self.holds_tokens = self.overlaps and all(load.holds_tokens for load in loads)
        self._ranks = topology.ranks_of(replica)  # the last has the logits
        self._steps: list[Call] = []  # that may still be running
        self._tell_step_ended: Callable[[], object] = lambda: None

    def launch(self, step: Step) -> Callable[[], list[SampledToken]]:
        call = self.workers.start_call(self._ranks, "launch", {"step": step}, self._tell_step_ended)
        self._steps = [*self._running_steps(), call]
        return lambda: _decode_tokens(self.workers.gather(call)[-1:])[0]

    def run(self, step: Step) -> list[SampledToken]:
        return self.launch(step)()

    def _running_steps(self) -> list[Call]:
        return [call for call in self._steps if not self.workers.is_over(call)]

    @property
    def num_running_steps(self) -> int:
        return len(self._running_steps())

    def when_step_ends(self, tell: Callable[[], object]) -> None:
        self._tell_step_ended = tell

    def read(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        names = {output: name for name, output in self.program.trace.model.outputs.items()}
        call = self.workers.start_call(self._ranks[-1:], "read", {"output": names[buffer], "rows": rows})
        (data,) = _decode_bytes(self.workers.gather(call))
        return np.frombuffer(data, np.float32).reshape(rows, buffer.width)

    def make_resident(self) -> None:
        self.workers.collective_rpc("make_resident")

    def when_lost(self, tell: Callable[[Exception], object]) -> None:
        self.workers.lost.add_done_callback(lambda lost: tell(lost.result()))

    def close(self) -> None:
        self.workers.release()


@contextmanager
def admitted_workers(deployment: Deployment, admission: Admission, options: Options) -> Iterator[WorkerGroup]:
    """Start workers that have each admitted the driver's plan, and can reach each other. An error ends them."""
    workers = get_worker_group(options.topology.ranks)
    try:
        driver_plan = _driver_plan(deployment, admission, options, workers.env.launched)
        worker_plans = _decode_plans(workers.collective_rpc("admit", plan=driver_plan))
        for rank, ledger in enumerate(admission.plan.ranks):
            if worker_plans[rank].arena_bytes != ledger.total - ledger.runtime:
                raise Refused(f"rank {rank} has another {deployment.name}, or another version of Steelyard")
        if options.topology.has_exchanges:
            _connect(workers, worker_plans)
        yield workers
    except BaseException:
        workers.close()
        raise


def _connect(workers: WorkerGroup, worker_plans: Sequence[WorkerPlan]) -> None:
    # NCCL needs a whole card for each rank: it takes neither a shared one nor a MIG instance.
    whole_cards = {plan.gpu for plan in worker_plans if plan.gpu and plan.gpu.startswith("GPU-")}
    store_port = workers.collective_rpc("start_store")[0]
    workers.collective_rpc("init_communicator", store_port=store_port, nccl=len(whole_cards) == len(worker_plans))


def _driver_plan(deployment: Deployment, admission: Admission, options: Options, launched: bool) -> DriverPlan:
    """Pin all that the driver chose, so that no worker chooses again."""
    assert deployment.model
    checkpoint = deployment.model.checkpoint
    device = deployment.device
    plan = admission.plan
    draft = admission.draft.model if admission.draft else None
    revision = checkpoint.files.commit if options.revision or launched else None
    return DriverPlan(
        model=deployment.name,
        identity=identify(checkpoint),
        draft_identity=identify(draft.checkpoint) if draft else None,
        adapter_identities=[identify(adapter.model.checkpoint) for adapter in deployment.adapters],
        options=replace(options, device=device.name, context=plan.context, draft=plan.draft, revision=revision),
        budget=plan.budget,
        tied=deployment.model.decoder.tied,
        gpus=device.local_gpus,
        visible_devices=device.platform.visible_devices(),
    )


def open_ranks(
    deployment: Deployment, admission: Admission, options: Options, progress: Callable[[int], None], made_up: bool
) -> list[DistributedExecutor]:
    """Start and load every rank, and return an executor for each replica. `made_up` weights are never read."""
    topology = options.topology
    with admitted_workers(deployment, admission, options) as workers:
        loads = _decode_loads(workers.collective_rpc("load", progress, made_up=made_up))
        program = whole_program(deployment, admission)
        return [DistributedExecutor(workers, topology, replica, program, loads) for replica in range(topology.dp)]
