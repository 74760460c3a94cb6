"""Plans one deployment in one layout. A refusal comes with advice."""

from dataclasses import replace

from steelyard.planner.admission import ONE_RANK_OFFLOADS
from steelyard.planner.deployment import Deployment
from steelyard.planner.draft import Draft
from steelyard.planner.offload import could_offload, offloaded
from steelyard.planner.options import Options
from steelyard.planner.planning import Admission, make_plan
from steelyard.planner.vision import with_vision


def plan_deployment(deployment: Deployment, options: Options, command: str = "plan") -> Admission:
    """Plan with the options' layout. `command` is the subcommand that a refusal's choices are for."""
    deployment, admission = plan_without_advice(deployment, options)
    if admission.plan.admitted:
        return admission
    from steelyard.planner.advice import with_advice  # which a plan that is admitted need not wait for

    return replace(admission, plan=with_advice(admission.plan, deployment, options, command))


def plan_without_advice(deployment: Deployment, options: Options) -> tuple[Deployment, Admission]:
    """The plan, and the deployment that it is of. It has the model's vision tower if there is room for that.

    A model's own prediction layer is its draft, unless another or none is asked for, or the plan would lose by it.
    """
    deployment, admission = with_vision(*_plan_text_model(deployment, options), options)
    if admission.plan.admitted and not options.draft and (drafted := _with_own_draft(deployment, admission, options)):
        return drafted
    return deployment, admission


def _plan_text_model(deployment: Deployment, options: Options) -> tuple[Deployment, Admission]:
    """The plan without a vision tower.

    Where it does not fit, `--draft auto` falls back on the look-up, which has no weights, and then it is offloaded.
    """
    admission = make_plan(deployment, options)
    draft = deployment.draft
    if not admission.plan.admitted and draft and draft.chosen and draft.model:
        why = f"{draft.name} would suit, but with it {admission.plan.reasons[0]}"
        return _plan_text_model(replace(deployment, draft=Draft(chosen=why)), options)
    plan = admission.plan
    if not any(rank.total > plan.budget for rank in plan.ranks):
        return deployment, admission
    if split := offloaded(deployment, options):
        return deployment, make_plan(deployment, split, asked=options)
    if plan.cards > 1 and could_offload(deployment, options) and not deployment.device.kernels.on_host:
        return deployment, replace(admission, plan=replace(plan, reasons=[*plan.reasons, ONE_RANK_OFFLOADS]))
    return deployment, admission


def _with_own_draft(deployment: Deployment, plain: Admission, options: Options) -> tuple[Deployment, Admission] | None:
    drafted = deployment.self_drafting
    if not drafted or plain.plan.host:
        return None
    admission = make_plan(drafted, options)
    plan = admission.plan
    if not (plan.admitted and plan.runnable and plan.context == plain.plan.context):
        return None
    # It would give way to a longer context or a larger batch.
    plan = replace(plan, max_context=plain.plan.max_context, max_sequences=plain.plan.max_sequences)
    notes = list(dict.fromkeys([*plan.notes, *plain.plan.notes]))
    return drafted, replace(admission, plan=replace(plan, images_refused=plain.plan.images_refused, notes=notes))
