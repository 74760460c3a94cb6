"""A model that clients can choose. Loaded or not, it keeps none of the checkpoint's headers, tokenizer or weights."""

import hashlib
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import psutil

from steelyard.backends.host_resources import available_memory
from steelyard.chat.layer import Capabilities, ChatLayer
from steelyard.checkpoint.join import Model
from steelyard.checkpoint.weight_set import ADAPTER_CONFIG
from steelyard.engine.load import Prepared, admit
from steelyard.planner.deployment import deployment_for
from steelyard.planner.devices import Device
from steelyard.planner.draft import MTP
from steelyard.planner.options import Options
from steelyard.planner.serving import serving_batch, serving_options, with_server_memory
from steelyard.server.names import Names
from steelyard.spec.program import Task


@dataclass(frozen=True)
class Source:
    """What the operator asked for: a model, and how to run it."""

    model: str
    options: Options
    device: Device  # with the memory that it had free before the first load
    one_of_several: bool = False
    chooses_batch: bool = False  # the operator gave none, so that of `options` is only the device's usual one
    adapter_names: tuple[Names, ...] = ()  # of the adapters in `options`

    def admit(self) -> Prepared:
        """Raises `Refused` unless the model can run with the whole budget. It fetches no weights and allocates none."""
        deployment = with_server_memory(deployment_for(self.model, self.options, self._device_now()))
        options = self.options
        if self.chooses_batch:
            options = replace(options, batch=serving_batch(deployment, options, one_of_several=self.one_of_several))
        options, notes = serving_options(deployment, options, one_of_several=self.one_of_several)
        prepared = admit(deployment, options, "serve")
        prepared.admission.plan.notes.extend(notes)
        return prepared

    def _device_now(self) -> Device:
        """The device, with the memory that it would have free if no model were loaded.

        Other programs may have grown since the server started. A GPU then refuses an allocation, but a host grants it
        and later kills the process.
        """
        device = self.device
        if self.options.topology.ranks > 1:
            return device
        free = available_memory() + psutil.Process().memory_info().rss
        device = replace(device, host_memory=min(device.host_memory, free))
        return replace(device, memory=min(device.memory, free)) if device.kernels.on_host else device

    def on_this_machine(self, downloaded: Prepared) -> "Source":
        """The same files by their absolute paths, which unlike a hub id can never start a download."""
        draft = downloaded.admission.draft
        draft_name = _path_of(draft.model) if draft and draft.model and draft.name != MTP else self.options.draft
        adapters = tuple(_path_of(adapter.model) for adapter in downloaded.deployment.adapters)
        options = replace(self.options, revision=None, draft=draft_name, adapter=adapters)
        chosen = downloaded.deployment.device  # `auto` may have passed over a GPU that cannot run this model
        device = self.device if chosen.backend == self.device.backend else chosen
        return replace(self, model=_path_of(downloaded.model), options=options, device=device)


def _path_of(model: Model) -> str:
    checkpoint = model.checkpoint
    if checkpoint.gguf:
        return str(checkpoint.files.path(min(model.files)).absolute())
    config = ADAPTER_CONFIG if checkpoint.files.holds(ADAPTER_CONFIG) else "config.json"
    return str(checkpoint.files.path(config).parent.absolute())


@dataclass(frozen=True)
class Description:
    """What the APIs say about a model's checkpoint."""

    task: Task
    family: str
    is_gguf: bool
    format: str  # of most of the parameters
    parameters: int
    layers: int
    width: int
    vocabulary: int
    capabilities: Capabilities
    digest: str  # it changes when the files do; hashing the weights would take minutes
    modified_at: int

    @classmethod
    def of(cls, prepared: Prepared, context: int) -> "Description":
        model = prepared.model
        parameters = Counter[str]()
        for weight, stored_as in model.formats.items():
            parameters[stored_as.name] += weight.elements
        versions = model.checkpoint.files.versions
        return cls(
            task=model.decoder.task,
            family=prepared.deployment.check.family or "",
            is_gguf=model.checkpoint.gguf,
            format=parameters.most_common(1)[0][0],
            parameters=parameters.total(),
            layers=len(model.decoder.layers),
            width=model.decoder.embedding.width,
            vocabulary=model.decoder.embedding.shape[0],
            capabilities=ChatLayer(prepared.text_processor, context).capabilities,
            digest=hashlib.sha256(ascii(sorted(versions.items())).encode()).hexdigest(),
            modified_at=max(version.mtime_ns for version in versions.values()) // 10**9,
        )


class ListedModel:
    adapter = 0  # the number of the one that its requests take

    def __init__(self, names: Names, source: Source, downloaded: Prepared, given_as: str | None = None) -> None:
        self.names = names
        self.name = names.listed
        self.source = source.on_this_machine(downloaded)
        self.listed_at = int(time.time())
        self._given_as = given_as or source.model
        self.describe(downloaded)

    @property
    def base(self) -> "ListedModel":
        """What is loaded for its requests."""
        return self

    @property
    def with_adapters(self) -> list["ListedModel"]:
        """Itself, and then each of its adapters."""
        return [self, *(_ListedAdapter(names, self, n) for n, names in enumerate(self.source.adapter_names, 1))]

    def describe(self, prepared: Prepared) -> None:
        """Take the figures of a new reading of the files. It may measure the device, so keep it off an event loop."""
        plan = prepared.admission.plan
        assert plan.context
        self.description = Description.of(prepared, plan.context)
        self.plan: dict[str, Any] = plan.as_dict() | {"model": self._given_as}
        self.context = plan.context
        self.budget = plan.budget
        self.planned_bytes = max(rank.total for rank in plan.ranks)
        self.host_budget = plan.host_budget or 0
        self.host_bytes = plan.host.total if plan.host else 0  # of a model that is offloaded


class _ListedAdapter(ListedModel):
    """An adapter, which clients choose as they do a model. All but its names and its number are its base's."""

    def __init__(self, names: Names, base: ListedModel, number: int) -> None:
        self.names = names
        self.name = names.listed
        self.adapter = number
        self._base = base

    @property
    def base(self) -> ListedModel:
        return self._base

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)
