"""From a name to a loaded model: admit, download, admit again, and allocate exactly that plan."""

import gc
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from steelyard.backends.backend import Executor
from steelyard.checkpoint.join import Model, join
from steelyard.engine.core import EngineCore
from steelyard.engine.loaded import LoadedModel
from steelyard.engine.opening import StandIn, open_backend, with_tower
from steelyard.engine.text_processor import TextProcessor
from steelyard.errors import BadUsage, Refused
from steelyard.planner.deployment import Deployment, deployment_for
from steelyard.planner.options import Options
from steelyard.planner.planner import plan_deployment
from steelyard.planner.planning import Admission

_OBJECTS_A_SEQUENCE = 80  # well over what the steps in flight and their outputs hold


@dataclass(frozen=True)
class Prepared:
    """An admitted model. Nothing is allocated, and until `download` no weights are fetched."""

    deployment: Deployment
    options: Options
    model: Model
    admission: Admission
    text_processor: TextProcessor
    command: str  # the subcommand that a refusal suggests
    stand_in: StandIn | None = None

    @property
    def early_notes(self) -> list[str]:
        """The notes that may be a reason not to wait for the download. The others are final only after it."""
        return [*self.deployment.device.notes, *filter(None, [self.admission.offload_note])]

    def download(self) -> "Prepared":
        """Fetch the weights. A stored head that may only be a copy of the embedding is then compared, and replanned."""
        if self.stand_in:
            return self
        draft = self.admission.draft
        fetch(self.model)
        if draft and draft.model:
            fetch(draft.model)
        for adapter in self.deployment.adapters:
            fetch(adapter.model)
        if self.admission.vision:
            fetch(self.admission.vision.model)
        if not self.model.spare_head:
            return self
        check, model = join(self.model.checkpoint, compare_all=True)
        deployment = replace(self.deployment, check=check, model=model)
        model, admission = _admitted(deployment, self.options, self.command)
        text_processor = _seeing(self.text_processor, admission)
        return replace(self, deployment=deployment, model=model, admission=admission, text_processor=text_processor)

    def load(self, progress: Callable[[int], None] = lambda nbytes: None) -> LoadedModel:
        """Allocate the plan and read the weights. `progress` is told the bytes of each piece, from any thread."""
        local = None
        other_replicas: Sequence[Executor] = ()
        if self.options.topology.ranks > 1:
            from steelyard.engine.ranks.executor import open_ranks

            executor: Executor
            executor, *other_replicas = open_ranks(
                self.deployment, self.admission, self.options, progress, made_up=bool(self.stand_in)
            )
        else:
            local = open_backend(self.deployment, self.admission, 0, progress, self.stand_in)
            executor = with_tower(local, self.admission, progress, self.stand_in) if self.admission.vision else local
        try:
            core = EngineCore(executor, self.admission.shared_chunk, self.admission.draft, local, other_replicas)
            _collect_less_often(core.max_running)
            return LoadedModel(self.admission.plan, core, self.text_processor)
        except BaseException:
            executor.close()
            raise


def _collect_less_often(sequences: int) -> None:
    """Keep a step's own objects from setting off the garbage collector.

    They would survive into its oldest generation, and so cause full collections, each of which stalls several steps.
    """
    young, *older = gc.get_threshold()
    if young:
        gc.set_threshold(max(young, _OBJECTS_A_SEQUENCE * sequences), *older)


def prepare(
    name: str | os.PathLike[str], options: Options, command: str = "run", stand_in: StandIn | None = None
) -> Prepared:
    """Find a model by name and admit it."""
    return admit(deployment_for(name, options), options, command, stand_in)


def admit(deployment: Deployment, options: Options, command: str, stand_in: StandIn | None = None) -> Prepared:
    """Plan a model for loading on this machine, or raise the reason that it cannot be loaded."""
    if not deployment.device.present:
        raise BadUsage(
            f"{options.device} is a card to plan for; to load, use the device auto, cpu, cuda, vulkan or reference"
        )
    if not stand_in and options.format:
        raise BadUsage("a format is for a plan or for --random-weights; loading takes weights as they are stored")
    if not stand_in and deployment.model and not deployment.model.stored:
        raise Refused(f"{deployment.name} holds no weights, so it can be planned but not loaded")
    model, admission = _admitted(deployment, options, command)
    if not stand_in and admission.draft and admission.draft.model and not admission.draft.model.stored:
        raise Refused(f"{admission.draft.name} holds no weights, so it can be planned but not loaded")
    text_processor = _seeing(TextProcessor.read(model, options.chat_template), admission)
    return Prepared(deployment, options, model, admission, text_processor, command, stand_in)


def _seeing(text_processor: TextProcessor, admission: Admission) -> TextProcessor:
    return replace(text_processor, vision=admission.vision, images_refused=admission.plan.images_refused or "")


def _admitted(deployment: Deployment, options: Options, command: str) -> tuple[Model, Admission]:
    admission = plan_deployment(deployment, options, command)
    if not admission.plan.admitted or deployment.model is None:
        raise Refused(admission.plan.refusal)
    return deployment.model, admission


def fetch(model: Model) -> None:
    """Download the weights, and refuse a config, index or tokenizer that has changed while the rest were read."""
    files = model.checkpoint.files
    files.fetch(sorted(model.files))
    files.refuse_if_any_changed()
