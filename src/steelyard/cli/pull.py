"""steelyard pull"""

import os
from typing import Any

import click

from steelyard.cli import flags
from steelyard.cli.terminal import print_json, print_notes
from steelyard.errors import BadUsage, Refused
from steelyard.units import show_bytes


@click.command(epilog="MODEL is a hub id: org/name, or org/name:Q4_K_M for a GGUF in it.")
@flags.model
@flags.plan
@flags.json
def pull(model: str, json: bool, **arguments: Any) -> None:
    """Download a model, if it can run here.

    It goes into the Hugging Face cache, and resumes if it was interrupted.
    To download for another machine, give its card as --device, or its --memory.
    To update a model, give --revision main.
    """
    from steelyard.engine.load import fetch
    from steelyard.engine.text_processor import TextProcessor
    from steelyard.planner.deployment import deployment_for
    from steelyard.planner.options import Options
    from steelyard.planner.planner import plan_deployment

    if os.path.exists(os.path.expanduser(model)):  # noqa: PTH110, PTH111 (never raise)
        raise BadUsage(f"{model} is a file or folder on this machine, so there is nothing to download")
    options = Options.read(**arguments)
    deployment = deployment_for(model, options, only_planning=True)
    admission = plan_deployment(deployment, options, "pull")
    described = deployment.model
    if not admission.plan.admitted or described is None:
        raise Refused(admission.plan.refusal)
    if not described.stored:
        raise Refused(f"{model} holds no weights, so it can be planned but not loaded")
    print_notes(admission.plan.notes)

    files = described.checkpoint.files
    tower = admission.vision.model if admission.vision else None
    stored = described.files | (tower.files if tower and not options.mmproj else set())
    was_here = all(map(files.is_here, stored))
    if not deployment.text_refused:  # which still leaves a plan for a card that is not here
        TextProcessor.read(described, None)  # downloads the tokenizer's files, just as a load would
    fetch(described)
    if admission.draft and admission.draft.model:
        fetch(admission.draft.model)
    for adapter in deployment.adapters:
        fetch(adapter.model)
    if tower:
        fetch(tower)

    format = deployment.format
    size = sum(map(files.size, stored))
    if json:
        print_json({"ok": True, "model": model, "commit": files.commit, "format": format, "size": size})
        return
    if was_here and options.revision is None:
        print_notes(["it was already downloaded; to look for a newer version, add --revision main"])
    untagged_format = "" if ":" in model else f" of {format}"
    print(f"{model} is downloaded: {show_bytes(size)}{untagged_format}")
