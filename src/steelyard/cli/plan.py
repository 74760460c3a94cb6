"""steelyard plan"""

from pathlib import Path
from typing import Any

import click
from click import option

from steelyard.cli import flags
from steelyard.cli.terminal import print_json, print_notes
from steelyard.output.files import refuse_unwritable
from steelyard.output.inputs import refuse_input


@click.command(epilog=flags.MODEL_HELP)
@flags.model
@flags.plan
@option("--search", is_flag=True, help="List the layouts that fit, fewest cards first. It keeps --tp and the like.")
@option("--format", metavar="NAME", help="As if quantized so: fp8, awq, nvfp4, Q4_K_M, bf16 and others.")
@option("--prompt", metavar="N", help="The prompt's length that ceilings are for. Default: 512.")
@option("--depth", metavar="N", help="Cached tokens that ceilings start from. Default: 0.")
@option("--devices", metavar="FILE", help="A TOML file of your own devices.")
@option("--html", type=Path, metavar="FILE", help="Also write the plan as one web page.")
@flags.json
def plan(model: str, search: bool, html: Path | None, json: bool, **arguments: Any) -> int:
    """Weigh a model for a device, without loading it.

    Gives the bytes that each rank will hold, and how fast it can go at best. With --device all, it ranks every
    card by how few are needed.
    """
    from steelyard.planner.question import Question

    flags.refuse_unused_revision(model, arguments["revision"])
    question = Question.read(model, arguments, search=search)
    if html:
        from steelyard.cli.page import is_page, write_page

        deployment = question.deployment
        options = question.options
        draft = deployment.draft.name if deployment.draft else options.draft
        refuse_unwritable(html)
        refuse_input(html, [model, draft, *options.adapter, options.mmproj, options.device, options.devices], is_page)
    admission = question.answer()
    print_notes(admission.plan.notes)
    if html:
        write_page(html, admission)
    if json:
        print_json(admission.plan.as_dict())
    else:
        from steelyard.cli.plan_text import print_plan

        print_plan(admission.plan)
    return 0 if admission.plan.admitted else 1
