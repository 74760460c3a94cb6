"""Adds a model's vision tower to its plan. The tower never makes a plan fail: the text model then runs alone."""

from collections.abc import Iterator
from dataclasses import replace

from steelyard.checkpoint.vision import has_tower, join_vision
from steelyard.errors import Refused
from steelyard.planner.deployment import Deployment
from steelyard.planner.offload import offloaded
from steelyard.planner.options import Options
from steelyard.planner.planning import Admission, make_plan

LEAST_CONTEXT = 8192  # a default context gives way to the tower only down to this


def with_vision(deployment: Deployment, text: Admission, options: Options) -> tuple[Deployment, Admission]:
    """The plan with the tower; or `text`, the plan without it, which then says why it takes no images."""

    def without(why: str, *notes: str) -> tuple[Deployment, Admission]:
        return deployment, replace(text, plan=replace(text.plan, images_refused=why, notes=[*text.plan.notes, *notes]))

    if not (deployment.model and text.plan.admitted and text.plan.context):
        return without("the text model is refused")
    if not options.images:
        return without("the model was loaded with --no-images")
    try:
        vision = join_vision(deployment.model, options.image_tokens, options.mmproj)
    except Refused as refusal:
        if options.mmproj:
            raise
        is_passed_over = deployment.model.checkpoint.gguf and has_tower(deployment.model)
        return without(str(refusal), *[f"images are off: {refusal}"] * is_passed_over)

    if options.topology.ranks > 1:
        why = "the vision tower runs only on one rank that holds the whole model"
    elif adapter := next((each for each in deployment.adapters if each.adapts_tower), None):
        why = f"{adapter.name} adapts the vision tower too, which is not supported"
    else:
        seeing = replace(deployment, vision=vision)
        admission = _planned_as(text, seeing, options)
        plan = admission.plan
        if missing := [each for each in plan.missing_kernels if each not in text.plan.missing_kernels]:
            why = missing[0] + ("" if deployment.device.kernels.on_host else "; --device cpu runs the vision tower")
        elif not plan.admitted or (plan.context or 0) < min(text.plan.context, LEAST_CONTEXT):
            why = "the vision tower does not fit; see --context, --image-tokens and --memory"
        else:
            return seeing, replace(admission, plan=replace(plan, notes=[*plan.notes, *_notes(admission)]))
    return without(why, f"images are off: {why}")


def _planned_as(text: Admission, seeing: Deployment, options: Options) -> Admission:
    """The tower never has a model offloaded, nor offloaded in a slower way."""
    assert text.estimator
    split = offloaded(seeing, options) if text.plan.offload else None
    if split and seeing.estimator(split).offload.kinds == text.estimator.offload.kinds:
        return make_plan(seeing, split, asked=options)
    return make_plan(seeing, options)


def _notes(admission: Admission) -> Iterator[str]:
    assert admission.vision
    checkpoint = admission.vision.model.checkpoint
    if checkpoint.gguf and not admission.options.mmproj:
        yield f"the vision tower is {checkpoint.name}"
    if admission.plan.host and admission.plan.host.vision:
        yield "the card is full, so images are encoded on the CPU"
