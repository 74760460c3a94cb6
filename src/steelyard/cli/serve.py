"""steelyard serve"""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import option

from steelyard.cli import flags
from steelyard.cli.terminal import load_with_progress, print_notes, print_table, progress
from steelyard.errors import BadUsage, Refused
from steelyard.units import show_bytes

if TYPE_CHECKING:
    from socket import socket

    from steelyard.planner.devices import Device
    from steelyard.planner.options import Options
    from steelyard.server.lineup import Lineup
    from steelyard.server.model_manager import Settings

_KEY_VARIABLE = "STEELYARD_API_KEY"


@click.command(epilog=flags.MODEL_HELP)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@option("--host", default="127.0.0.1", metavar="ADDRESS", help="To listen on. Default: 127.0.0.1, this machine only.")
@option("--port", default=8000, type=click.IntRange(0, 65535), metavar="N", help="Default: 8000. 0 takes a free one.")
@option("--api-key", multiple=True, metavar="KEY", help=f"That clients must give; or {_KEY_VARIABLE}. May be repeated.")
@option("--api-key-file", multiple=True, type=Path, metavar="FILE", help="More keys, one on each line.")
@option(
    "--admin-key",
    envvar="STEELYARD_ADMIN_KEY",
    metavar="KEY",
    help="Among several keys, the one that sees all figures and may swap; or STEELYARD_ADMIN_KEY.",
)
@option("--allow-host", multiple=True, metavar="NAME", help="A name to answer to without a key. May be repeated.")
@option("--cors-origin", multiple=True, metavar="ORIGIN", help="A site whose pages may call. May be repeated.")
@option("--name", help="That clients ask for the first MODEL by. Default: the last part of its name.")
@option("--max-queue", default=512, type=click.IntRange(0), metavar="N", help="Sequences that may wait. Default: 512.")
@option(
    "--drain",
    default=60.0,
    type=click.FloatRange(0),
    metavar="S",
    help="Seconds that replies get to finish, after SIGTERM or before a swap. Default: 60.",
)
@option(
    "--swap-to",
    multiple=True,
    metavar="MODEL",
    help="Let POST /admin/model replace the first MODEL by this. May be repeated.",
)
@flags.chat_template
@flags.plan
def serve(
    models: tuple[str, ...],
    host: str,
    port: int,
    api_key: tuple[str, ...],
    api_key_file: tuple[Path, ...],
    admin_key: str | None,
    allow_host: tuple[str, ...],
    cors_origin: tuple[str, ...],
    name: str | None,
    max_queue: int,
    drain: float,
    swap_to: tuple[str, ...],
    **arguments: Any,
) -> int:
    """Serve models over HTTP, with a chat page.

    The APIs are OpenAI's, Anthropic's and ollama's, and the page is at /.
    With no MODEL, serve all that are downloaded. A request chooses a model, which is loaded if need be.
    """
    import asyncio
    import ipaddress

    from steelyard.engine.ranks.launch import exec_worker_unless_driver
    from steelyard.planner.devices import find_device
    from steelyard.planner.options import Options
    from steelyard.server.access import Access
    from steelyard.server.keys import checked_key
    from steelyard.server.lifetime import bind
    from steelyard.server.lineup import of_named
    from steelyard.server.model_manager import Settings
    from steelyard.server.tuning import release_freed_memory, tune_for_serving

    of_one_model = {
        "--name": name,
        "--swap-to": swap_to,
        "--revision": arguments["revision"],
        "--adapter": arguments["adapter"],
        "--chat-template": arguments["chat_template"],
    }
    if not models and (flag := next(filter(of_one_model.get, of_one_model), None)):
        raise BadUsage(f"{flag} is for the first MODEL, so name one")
    options = Options.read(**arguments)
    exec_worker_unless_driver(options)
    admin_key = None if admin_key is None else checked_key(admin_key, "--admin-key")
    access = Access(_keys(api_key, api_key_file), admin_key, allow_host, cors_origin, listens_on=host)
    tune_for_serving()
    device = find_device(options)
    chooses_batch = arguments["batch"] is None
    if chooses_batch:
        options = replace(options, batch=device.kernels.serving_batch)
    with bind(host, port) as bound:
        address = bound.getsockname()[0]
        if not access.has_keys and not ipaddress.ip_address(address).is_loopback:
            print(f"warning: anyone who can reach {address} can use this server; set --api-key", file=sys.stderr)
        if models:
            lineup = of_named(models, options, device, name, swap_to, load_with_progress, chooses_batch)
        else:
            lineup = _downloaded(options, device, chooses_batch)
        release_freed_memory()
        _print_lineup(lineup)
        return asyncio.run(_until_signalled(lineup, Settings(access, max_queue, drain), bound))


def _downloaded(options: "Options", device: "Device", chooses_batch: bool) -> "Lineup":
    from steelyard.checkpoint.downloaded import downloaded_models
    from steelyard.server.lineup import of_downloaded

    downloads = downloaded_models()
    if not downloads:
        raise BadUsage("no model is downloaded; name one, as in `steelyard serve HuggingFaceTB/SmolLM2-360M-Instruct`")
    print_notes(device.notes)
    with progress("Planning the downloaded models", len(downloads)) as advance:
        lineup = of_downloaded(downloads, options, device, lambda: advance(1), chooses_batch)
    print_notes(f"{model} is left out: {reason}" for model, reason in lineup.left_out.items())
    if not lineup.listed:
        raise Refused("none of the downloaded models can run with these settings")
    return lineup


def _print_lineup(lineup: "Lineup") -> None:
    from steelyard.cli.plan_words import setting

    if len(lineup.listed) == len(lineup.loaded) == 1:
        (model,) = lineup.loaded.values()
        return print_notes([f"{show_bytes(model.plan.ranks[0].total)} {setting(model.plan)}"])
    rows = [
        (
            each.name,
            show_bytes(each.planned_bytes) + (f" + {show_bytes(each.host_bytes)} host" if each.host_bytes else ""),
            f"{each.context:,}",
            "yes" if each in lineup.loaded else "on request",
        )
        for each in lineup.listed
    ]
    with redirect_stdout(sys.stderr):
        print_table([("model", "memory", "context", "loaded"), *rows], "<>><")
    first = lineup.listed[0]
    print_notes([f"as many stay loaded as fit in {show_bytes(first.budget)} on {first.plan['device']}"])


def _keys(given: tuple[str, ...], files: tuple[Path, ...]) -> list[str]:
    from steelyard.server.keys import checked_key, read_keys

    keys = [checked_key(key, "--api-key") for key in given]
    if not keys and (variable := os.environ.get(_KEY_VARIABLE)):
        keys = [checked_key(variable, _KEY_VARIABLE)]
    return keys + [key for file in files for key in read_keys(file)]


async def _until_signalled(lineup: "Lineup", settings: "Settings", bound: "socket") -> int:
    import asyncio
    import logging

    from steelyard.server.errors import log
    from steelyard.server.lifetime import Shutdown, listening
    from steelyard.server.log_output import LogOutput
    from steelyard.server.model_manager import ModelManager

    output = LogOutput()
    logging.getLogger().addHandler(output)  # the root, so that it has aiohttp's and asyncio's complaints too
    log.setLevel(logging.INFO)
    shutdown = Shutdown(settings.drain_s)
    host = ModelManager(lineup, settings)
    async with listening(host, bound, shutdown.hurry):
        address, port = bound.getsockname()[:2]
        url_host = f"[{address}]" if ":" in address else address
        served = f"{len(host.listed)} models" if host.has_several else host.first.name
        print(f"Serving {served} at http://{url_host}:{port}", flush=True)
        waits: list[asyncio.Future[Any]] = [asyncio.create_task(shutdown.asked.wait()), host.lost]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    output.flush()
    if not host.closed:
        # A thread is still in a step or a load. Python's own exit would wait for it, or free its memory under it.
        if host.lost.done():
            print(f"steelyard: {host.lost.result()}", file=sys.stderr, flush=True)
        os._exit(1 if host.lost.done() else shutdown.exit_status)
    if host.lost.done():
        raise host.lost.result()
    return shutdown.exit_status
