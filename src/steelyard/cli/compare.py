"""steelyard compare"""

from dataclasses import asdict
from typing import Any

import click

from steelyard.cli import flags
from steelyard.cli.terminal import print_json, print_notes, print_table, progress
from steelyard.units import parse_tokens


@click.command(epilog=f"{flags.MODEL_HELP} So is BASE.")
@flags.model
@click.argument("base")
@flags.one_file("--text", required=True, help="What to compare them on; not what MODEL was calibrated on.")
@click.option("--tokens", metavar="N", help="Use only this much of the text, such as 8k.")
@click.option("--context", metavar="N", help="Tokens in each chunk of it. Default: 512.")
@click.option("--skip", default="0", metavar="N", help="Predictions at each chunk's start to leave unscored.")
@click.option("--kv-dtype", metavar="TYPE", help="MODEL's cache: f16 (default), bf16, f32, int8 or fp8.")
@click.option("--base-kv-dtype", metavar="TYPE", help="BASE's cache. Default: f16.")
@click.option("--base-revision", metavar="REV", help="As --revision, for BASE.")
@click.option("--memory", metavar="SIZE", help="Budget for each model in turn. Default: what is available now.")
@flags.running
@flags.json
def compare(model: str, base: str, text: str, tokens: str | None, skip: str, json: bool, **arguments: Any) -> int:
    """Measure how far MODEL's predictions are from BASE's.

    They need the same tokens, and are loaded one at a time. To try a cache type, name one model twice.
    """
    from steelyard.planner.options import Options
    from steelyard.quantizer.compare import pair_of

    flags.refuse_unused_revision(model, arguments["revision"])
    flags.refuse_unused_revision(base, arguments["base_revision"], "--base-revision")
    base_arguments = {key: arguments.pop(f"base_{key}") for key in ("kv_dtype", "revision")}
    arguments |= {"draft": "off", "images": False}  # nothing is generated, or shown
    options = Options.read(**arguments)
    base_options = Options.read(**(arguments | base_arguments))
    most = None if tokens is None else parse_tokens(tokens, "tokens")
    pair = pair_of(model, base, text, options, base_options, parse_tokens(skip, "skip", least=0), most)
    device_notes = pair.model.deployment.device.notes  # a reason, perhaps, not to wait for the download
    print_notes(device_notes)
    pair = pair.download()
    plan = pair.model.admission.plan
    total = sum(map(len, pair.chunks))
    notes = dict.fromkeys([*plan.notes, *pair.base.admission.plan.notes])
    print_notes(note for note in notes if note not in device_notes)
    with progress(f"Comparing {total:,} tokens on {plan.device}", 2 * total, logged=True) as advance:
        found = pair.compare(advance)
    if json:
        print_json({"ok": True, "model": model, "base": base, "device": plan.device} | asdict(found))
        return 0
    print(f"{model} against {base}, on {found.tokens:,} tokens of {text}\n")
    rows = [
        ("KL divergence", f"{found.kl_divergence:.5f} +/- {found.kl_error:.5f}"),
        ("  99th percentile", f"{found.kl_p99:.5f}"),
        ("top-1 agreement", f"{found.top1_agreement:.2%}"),
        ("perplexity", f"{found.perplexity:,.4f}"),
        ("  of the base", f"{found.base_perplexity:,.4f}"),
    ]
    print_table(rows, "<<")
    return 0
