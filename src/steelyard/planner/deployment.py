"""A deployment: one checkpoint, with its draft, on one kind of device. It is what admission and the searches judge."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from steelyard.checkpoint.format_name import format_name
from steelyard.checkpoint.generation_config import read_generation_config, refuse_unimplemented
from steelyard.checkpoint.join import Check, Model, join
from steelyard.checkpoint.locate import locate
from steelyard.checkpoint.reformat import reformat, usual_spelling
from steelyard.checkpoint.tokenizer import find_tokenizer
from steelyard.checkpoint.vision import Vision
from steelyard.checkpoint.vocabulary import tokens_of
from steelyard.checkpoint.yarn import with_yarn
from steelyard.errors import BadUsage, Refused, Unreadable
from steelyard.planner.allowances import DECODED_IMAGE_BYTES, DRIVER_BYTES, communicator_bytes, tokenizer_bytes
from steelyard.planner.devices import Device, find_device
from steelyard.planner.distributed_env import DistributedEnv
from steelyard.planner.draft import AUTO, MTP, NGRAM, OFF, Draft, draft_from, own_draft
from steelyard.planner.estimator import Counts, MemoryEstimator
from steelyard.planner.options import Options
from steelyard.planner.placement import Placer, Stage
from steelyard.planner.topology import Topology
from steelyard.spec.program import Offload

if TYPE_CHECKING:
    from steelyard.checkpoint.adapter import Adapter


@dataclass
class _Memo:
    """What has been worked out for one model and its draft. Their deployments on every device share it."""

    model: Model | None = None
    draft: Draft | None = None
    adapters: "tuple[Adapter, ...]" = ()
    placer: Placer | None = None
    stages: dict[Topology, list[Stage]] = field(default_factory=dict)
    counts: dict[object, Counts] = field(default_factory=dict)  # by layout, cache type, back end and offload
    formats: dict[str, tuple[Check, "_Memo"]] = field(default_factory=dict)  # the model as if quantized


@dataclass(frozen=True)
class Deployment:
    name: str
    check: Check
    model: Model | None  # None where the check failed
    device: Device
    draft: Draft | None = None
    draft_refused: str | None = None  # why the draft that was asked for cannot be used
    text_refused: str | None = None  # why the tokenizer or the generation config cannot be run
    extra_host_bytes: int = 0  # what the caller will hold in host memory beside the engine, such as a server
    vision: Vision | None = None  # the tower that is planned with it
    extra_image_bytes: int = 0  # what the caller will hold in host memory if it has one
    as_if: str | None = None  # the format that the model is planned in, where that is not the stored one
    adapters: "tuple[Adapter, ...]" = ()
    adapter_refused: str | None = None  # why one of those that were asked for cannot be used

    _memo: _Memo = field(default_factory=_Memo, repr=False, compare=False)
    _estimators: dict[object, MemoryEstimator] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        memo = self._memo
        if memo.model is not self.model or memo.draft is not self.draft or memo.adapters is not self.adapters:
            object.__setattr__(self, "_memo", _Memo(self.model, self.draft, self.adapters))  # `replace` changed one

    @cached_property
    def format(self) -> str | None:
        return self.as_if or (format_name(self.model) if self.model else None)

    @cached_property
    def self_drafting(self) -> "Deployment | None":
        """The deployment with its model's own prediction layer, if it has a whole one and no other draft.

        A model that was downloaded without its prediction layer is left so.
        """
        if not self.model or self.draft or self.model.recipe:
            return None
        try:
            draft = own_draft(self.model, self.as_if)
        except Refused:
            return None
        if not (draft and draft.model):
            return None
        is_here = self.model.checkpoint.files.is_here
        was_left_out = all(map(is_here, self.model.files)) and not all(map(is_here, draft.model.files))
        return None if was_left_out else replace(self, draft=draft)

    @property
    def placer(self) -> Placer:
        if self.model is None:
            raise Refused("\n".join(self.check.reasons))
        self._memo.placer = self._memo.placer or Placer(self._with_adapters(self.model))
        return self._memo.placer

    def _with_adapters(self, model: Model) -> Model:
        if not self.adapters:
            return model
        from steelyard.checkpoint.adapter import with_adapters  # which a plan without one need not wait for

        return with_adapters(model, self.adapters)

    def in_format(self, name: str) -> "Deployment":
        """The deployment as if its model were quantized to another format."""
        assert self.model
        formats = self._memo.formats
        if name not in formats:
            check, model = reformat(self.check, self.model, name)
            formats[name] = check, _Memo(model, self.draft, self.adapters)
        check, memo = formats[name]
        return replace(self, check=check, model=memo.model, as_if=usual_spelling(name), _memo=memo)

    def stages(self, topology: Topology) -> list[Stage]:
        """What each pipeline stage runs. Raises `Refused` where the model cannot be placed so."""
        stages = self._memo.stages
        if topology not in stages:
            stages[topology] = self.placer.place(topology)
        return stages[topology]

    def estimator(self, options: Options) -> MemoryEstimator:
        """The estimator for the options' layout, cache and budget."""
        budgets = (options.memory, options.reserve, options.host_memory)
        key = (options.topology, options.offload, options.kv_dtype, options.cache_tokens, budgets)
        if key not in self._estimators:
            self._estimators[key] = self._new_estimator(options)
        return self._estimators[key]

    def _new_estimator(self, options: Options) -> MemoryEstimator:
        topology = options.topology
        stages = self.stages(topology)
        assert self.model
        device = self.device
        on_host = device.kernels.on_host
        offload = options.offload if isinstance(options.offload, Offload) else Offload()
        driver_bytes = tokenizer_bytes(self.model.checkpoint) + self.extra_host_bytes if on_host or offload.kinds else 0
        drafted = [self.draft.added_to(stage) for stage in stages] if self.draft else []
        if vision := self.vision:
            driver_bytes += DECODED_IMAGE_BYTES + self.extra_image_bytes
            stages, drafted = (
                [replace(it, trace=vision.added_to(it.trace)) for it in each] for each in (stages, drafted)
            )

        available = device.memory
        if topology.ranks > 1:
            # The driver is a process of its own. On a host it takes its memory from the same pool as the ranks.
            if on_host:
                available = max(0, available - (driver_bytes + DRIVER_BYTES) // device.ranks_per_device)
            # Ranks that `torchrun` started need torch to find their driver, even if they exchange nothing.
            holds_torch = topology.has_exchanges or (on_host and DistributedEnv.among(topology.ranks).launched)
            groups = max(len(stage.trace.group_sizes) for stage in stages) + (topology.pp > 1)
            nccl_communicators = groups if device.ranks_per_device == 1 else 0
            extra_runtime_bytes = communicator_bytes(on_host, nccl_communicators) if holds_torch else 0
        else:
            extra_runtime_bytes = driver_bytes if on_host else 0

        counted = (topology, options.kv_dtype, device.backend, offload, vision)
        return MemoryEstimator(
            stages=stages,
            topology=topology,
            kernels=device.kernels,
            cache_format=options.cache_format,
            budget=options.budget(available),
            extra_runtime_bytes=extra_runtime_bytes,
            cache_tokens=options.cache_tokens,
            stages_with_draft=drafted,
            vision=vision,
            num_draft_tokens=self.draft.longest(any(stage.trace.states for stage in stages)) if self.draft else 0,
            offload=offload,
            host_memory=options.host_memory or device.host_memory,
            extra_host_bytes=0 if on_host else driver_bytes,
            counts=self._memo.counts.setdefault(counted, Counts()),
        )


def deployment_for(
    name: str | os.PathLike[str], options: Options, device: Device | None = None, *, only_planning: bool = False
) -> Deployment:
    """Read a checkpoint's headers, and find its device and its draft.

    `device` is one that was found earlier, with the memory that it had free then.
    """
    deployment = _read(name, options, device or find_device(options, only_planning=only_planning))
    if not (deployment.device.untried and deployment.model):
        return deployment
    from steelyard.planner.vetting import with_best_device  # which plans, and so imports this module

    return with_best_device(deployment, options, os.fspath(name), only_planning)


def _read(name: str | os.PathLike[str], options: Options, device: Device) -> Deployment:
    checkpoint = locate(name, options.revision)
    if options.yarn:
        checkpoint = with_yarn(checkpoint, options.yarn, options.yarn_context)
    check, model = join(checkpoint)
    if model is None:
        from steelyard.checkpoint.draft import needs_target  # which a whole model need not wait for

        if needs_target(checkpoint):
            check = replace(check, reasons=[f"{checkpoint.name} is a draft, not a model; give it to --draft"])
        return Deployment(checkpoint.name, check, None, device)

    if model.recipe and options.device.lower() == "auto":
        device = _device_for_pooling(device, options)

    deployment = Deployment(checkpoint.name, check, model, device, text_refused=_text_refused(model, device))
    if options.format:
        deployment = deployment.in_format(options.format)
    if options.adapter:
        deployment = _join_adapters(deployment, options.adapter)
    if options.draft in (None, OFF) or model.recipe:
        return deployment
    assert deployment.model
    try:
        return replace(deployment, draft=_find_draft(options.draft, deployment.model, deployment.as_if))
    except (BadUsage, Unreadable):
        raise
    except Refused as refusal:
        return replace(deployment, draft_refused=str(refusal))


def _join_adapters(deployment: Deployment, names: tuple[str, ...]) -> Deployment:
    from steelyard.checkpoint.adapter import join_adapter
    from steelyard.checkpoint.adapter_files import locate_adapter

    base = deployment.model
    assert base
    try:
        adapters = tuple(join_adapter(locate_adapter(name), base, number) for number, name in enumerate(names, 1))
    except (BadUsage, Unreadable):
        raise
    except Refused as refusal:
        return replace(deployment, adapter_refused=str(refusal))
    return replace(deployment, adapters=adapters)


def _device_for_pooling(device: Device, options: Options) -> Device:
    """What `--device auto` means for a model that embeds or reranks: the CPU, where it displaces no chat model."""
    if not device.present or device.kernels.on_host:
        return replace(device, untried=None)
    note = f"using the CPU, as models that embed or rerank do by default; --device {device.backend} uses the GPU"
    cpu = find_device(replace(options, device="cpu"))
    return replace(cpu, notes=(note, *cpu.notes))


def _text_refused(model: Model, device: Device) -> str | None:
    """Why the tokenizer or the generation config cannot be run.

    Like a missing kernel, that still leaves a plan for a card that is not here.
    """
    try:
        find_tokenizer(model.checkpoint)
        refuse_unimplemented(*read_generation_config(model))
    except Refused as refusal:
        if isinstance(refusal, Unreadable) and device.present:
            raise
        return str(refusal)
    return None


def _find_draft(name: str, target: Model, as_if: str | None) -> Draft:
    if name == MTP:
        if draft := own_draft(target, as_if):
            return draft
        raise Refused(f"{target.checkpoint.name} stores no prediction layer that Steelyard can use")
    if name == NGRAM:
        return Draft()
    if name == AUTO:
        from steelyard.planner.draft_search import search

        return search(target, as_if)
    return draft_from(locate(name), target, tokens_of(target.checkpoint))
