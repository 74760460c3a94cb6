"""One rank: the methods that the driver calls.

The communicators are imported where they are used. They bring in torch, which takes seconds, and which neither the
driver nor a replica of one rank needs.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from steelyard.backends.backend import Backend
from steelyard.backends.collective import DeviceCommunicator
from steelyard.backends.registry import PLATFORMS
from steelyard.backends.step import Output, SampledToken, SamplingParams, Span, Step
from steelyard.checkpoint.identity import refuse_another
from steelyard.checkpoint.join import join
from steelyard.engine.opening import StandIn, open_backend
from steelyard.errors import Refused
from steelyard.planner.deployment import deployment_for
from steelyard.planner.distributed_env import DistributedEnv
from steelyard.planner.options import Options
from steelyard.planner.planning import make_plan
from steelyard.spec.program import MODEL

if TYPE_CHECKING:
    from steelyard.engine.ranks.communicator import GlooCommunicator


@dataclass(frozen=True)
class DriverPlan:
    """What the driver read and chose, for each worker to admit for itself."""

    model: str
    identity: dict[str, Any]  # of the checkpoint's files
    draft_identity: dict[str, Any] | None
    adapter_identities: list[dict[str, Any]]
    options: Options
    budget: int
    tied: bool  # whether the output head is the embedding table
    gpus: tuple[str, ...]  # the UUIDs of those on the driver's machine
    visible_devices: str | None  # the driver's setting of them


@dataclass(frozen=True)
class WorkerPlan:
    """What a worker's admission found, for the driver to compare with its own."""

    arena_bytes: int
    gpu: str | None


@dataclass(frozen=True)
class WorkerLoad:
    bytes_read: int  # of the weights, padding included
    overlaps: bool  # as its back end does
    holds_tokens: bool  # likewise


class Worker:
    """The driver calls the public methods by name. Their annotations say how the arguments are decoded."""

    stand_in: StandIn | None = None  # for a driver that asks for made-up weights

    def __init__(self, env: DistributedEnv, store: Any, report_progress: Callable[[Any], None]) -> None:
        self.env = env
        self.report_progress = report_progress
        self._store = store
        self._store_port: int | None = None
        self._rendezvous_count = 0
        self._gloo: GlooCommunicator | None = None  # unless the ranks have NCCL
        self._device_communicator: DeviceCommunicator | None = None
        self._backend: Backend | None = None
        self._waiter = ThreadPoolExecutor(1, "steelyard steps")
        self._launched: deque[Future[list[SampledToken]]] = deque()  # the last two steps, on a device that overlaps

    @property
    def backend(self) -> Backend:
        assert self._backend
        return self._backend

    def admit(self, plan: DriverPlan) -> WorkerPlan:
        self.options = plan.options
        on_driver_machine = self.env.rank < self.env.local_ranks
        if on_driver_machine:  # the driver has already chosen the GPUs and measured the memory
            self.options = replace(self.options, memory=plan.budget, reserve=None)
            platform = PLATFORMS[self.options.device]
            if plan.gpus and platform.visible_devices() == plan.visible_devices:  # else a launcher chose for this rank
                platform.restrict_to(plan.gpus)

        self.deployment = deployment_for(plan.model, self.options, only_planning=True)
        model = self.deployment.model
        if model and model.decoder.tied != plan.tied:  # the head and the table differ outside the sampled bytes
            check, model = join(model.checkpoint, compare_all=True)
            self.deployment = replace(self.deployment, check=check, model=model)
        if model:
            refuse_another(model.checkpoint, plan.identity, same_machine=on_driver_machine)
        draft = self.deployment.draft
        if draft and draft.model and plan.draft_identity:
            refuse_another(draft.model.checkpoint, plan.draft_identity, same_machine=on_driver_machine)
        for adapter, identity in zip(self.deployment.adapters, plan.adapter_identities, strict=False):
            refuse_another(adapter.model.checkpoint, identity, same_machine=on_driver_machine)

        self.admission = make_plan(self.deployment, self.options)
        if not self.admission.plan.admitted:
            raise Refused("\n".join(self.admission.plan.reasons))
        return WorkerPlan(self.admission.of_rank(self.env.rank).layout.nbytes, self.deployment.device.uuid)

    def start_store(self) -> int | None:
        """Rank 0 gives the port of a rendezvous store, unless a launcher has one. The others import torch meanwhile."""
        from steelyard.engine.ranks.communicator import start_store

        if self._store is None and self.env.rank == 0:
            self._store, self._store_port = start_store()
        return self._store_port

    def init_communicator(self, store_port: int | None, nccl: bool) -> None:
        from steelyard.engine.ranks.communicator import GlooCommunicator, connect_to_store

        if self._gloo:  # of an earlier model, under torchrun
            self._gloo.close()
            self._gloo = None
        if self._store is None:
            assert store_port
            self._store = connect_to_store(store_port)
        if not nccl:
            self._gloo = GlooCommunicator(self.rendezvous(), self.options.topology, self.env.rank, self.env.one_machine)

    def rendezvous(self) -> Any:
        """An empty store that this rank shares with the others. All ranks must ask for theirs in the same order."""
        from steelyard.engine.ranks.communicator import within

        self._rendezvous_count += 1
        return within(self._store, str(self._rendezvous_count))

    def load(self, made_up: bool) -> WorkerLoad:
        """Load this rank's shard of the weights."""
        counts = []

        def progress(nbytes: int) -> None:
            counts.append(nbytes)
            self.report_progress(nbytes)

        self.open(progress, self.stand_in if made_up else None)
        return WorkerLoad(sum(counts), self.backend.overlaps, self.backend.holds_tokens)

    def open(self, progress: Callable[[int], None] = lambda nbytes: None, stand_in: StandIn | None = None) -> None:
        self._backend = open_backend(self.deployment, self.admission, self.env.rank, progress, stand_in, self._connect)
        if not self.options.topology.has_exchanges:
            return
        # A communicator loads code and allocates at its first use, which must not be a user's step.
        outputs = [Output(0, 0, SamplingParams())] * min(2, self._backend.program.limits.outputs)
        self.run(Step(0, [Span([0], 0, [0], window_table=[0])], outputs))

    def _connect(self, backend: Backend) -> None:
        if not self.options.topology.has_exchanges:
            return
        if backend.gpu:
            self._device_communicator = self._new_device_communicator(backend.gpu, backend.program.trace.group_sizes)
            backend.device_communicator = self._device_communicator
        else:
            assert self._gloo
            backend.communicator = self._gloo

    def _new_device_communicator(self, gpu: str, group_sizes: set[int]) -> DeviceCommunicator:
        if self._gloo:
            from steelyard.engine.ranks.through_host import ThroughHost

            return ThroughHost(self._gloo)
        from steelyard.engine.ranks.nccl import NcclCommunicator

        topology = self.options.topology
        return NcclCommunicator(self.rendezvous(), topology, self.env.rank, group_sizes, gpu, self.env.one_machine)

    def check_links(self) -> None:
        """Raise if this rank can no longer reach a peer. Any thread may call this."""
        if communicator := self._device_communicator:
            communicator.check()

    def run(self, step: Step) -> list[SampledToken]:
        return self._start(step)()

    def launch(self, step: Step) -> list[SampledToken] | Future[list[SampledToken]]:
        """Run a step. On a GPU another thread waits for its tokens, so that this one can launch the next meanwhile."""
        if not self.backend.overlaps:
            return self.run(step)
        if len(self._launched) == 2:  # a back end keeps the results of two steps
            self._launched.popleft().result()
        self._launched.append(self._waiter.submit(self._start(step)))
        return self._launched[-1]

    def _start(self, step: Step) -> Callable[[], list[SampledToken]]:
        if not self.backend.program.vocabulary:  # only the last pipeline stage samples, and has a draft
            if step.pass_name != MODEL:
                return list
            step = replace(step, outputs=[])
        return self.backend.launch(step)

    def read(self, output: str, rows: int) -> bytes:
        """The first rows of one of the model's outputs, as float32."""
        return self.backend.read(self.backend.program.trace.model.outputs[output], rows).tobytes()

    def make_resident(self) -> None:
        self.backend.make_resident()

    def unload(self) -> None:
        while self._launched:
            self._launched.popleft().result()
        if self._backend:
            self._backend.close()
            self._backend = None
        if self._device_communicator:
            self._device_communicator.close()
            self._device_communicator = None
