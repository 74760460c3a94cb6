"""The command line. Exit status: 0 yes, 1 no, 2 bad usage or unreadable input, 130 interrupted."""

import errno
import gc
import io
import os
import sys
from contextlib import suppress

import click

from steelyard.cli.audit import audit
from steelyard.cli.bench import bench
from steelyard.cli.check import check
from steelyard.cli.compare import compare
from steelyard.cli.list import list_models
from steelyard.cli.models import models
from steelyard.cli.plan import plan
from steelyard.cli.pull import pull
from steelyard.cli.quantize import quantize
from steelyard.cli.rm import rm
from steelyard.cli.run import run
from steelyard.cli.selftest import selftest
from steelyard.cli.serve import serve
from steelyard.cli.terminal import print_json
from steelyard.errors import BadUsage, Refused, Unreadable
from steelyard.signals import handle_signals

_OUTPUT_FAILURES = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


_FIRST_STEPS = """\b
To download a small model, and chat with it:
  steelyard run HuggingFaceTB/SmolLM2-360M-Instruct
To see whether a model fits, without downloading it:
  steelyard plan Qwen/Qwen3-8B
"""


class _Commands(click.Group):
    """A group whose help has the commands in the order given, the everyday ones first."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.command("help", hidden=True)
@click.argument("command", required=False)
def show_help(command: str | None) -> None:
    """Show the help of COMMAND, or list the commands."""
    context = click.get_current_context().find_root()
    if command:
        name, found, _ = steelyard.resolve_command(context, [command])  # an unknown one is a usage error
        assert found
        context = click.Context(found, parent=context, info_name=name)
    print(context.get_help())


@click.group(
    cls=_Commands,
    commands=[
        *(run, serve, plan, check, pull, list_models, rm, models),
        *(bench, audit, selftest, quantize, compare, show_help),
    ],
    epilog=_FIRST_STEPS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="steelyard")
def steelyard() -> None:
    """An LLM inference engine that weighs a model before it loads it."""
    handle_signals()


def _answer_no(message: str) -> None:
    if "--json" in sys.argv:
        print_json({"ok": False, "admitted": False, "reasons": message.splitlines()})


def _run() -> int:
    try:
        return int(steelyard.main(prog_name="steelyard", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        _answer_no(error.format_message())
        return 2
    except Refused as refusal:
        print(f"steelyard: {refusal}", file=sys.stderr)
        _answer_no(str(refusal))
        return 2 if isinstance(refusal, BadUsage | Unreadable) else 1


def _discard_output() -> None:
    """Python flushes both streams as it exits, and would report their failure again."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def main() -> None:
    gc.set_threshold(500_000)  # headers and vocabularies are many objects and no cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal cannot encode
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one prompt at a time gains nothing from a pool
    try:
        status = _run()
        if sys.stdout:
            sys.stdout.flush()
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except OSError as error:
        if error.errno not in _OUTPUT_FAILURES:
            raise
        if error.errno != errno.EPIPE:  # as after `| head`, which is no news
            with suppress(OSError):
                print(f"steelyard: the output cannot be written: {error.strerror}", file=sys.stderr, flush=True)
        _discard_output()
        status = 1
    sys.exit(status)
