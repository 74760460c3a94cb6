"""steelyard serve"""

import gc
import signal
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from click import option

from steelyard.cli import flags
from steelyard.cli.terminal import load_with_progress, print_notes
from steelyard.errors import BadUsage
from steelyard.units import show_bytes

if TYPE_CHECKING:
    from socket import socket

    from steelyard.server.host import Settings
    from steelyard.server.resident import Resident


@click.command(epilog=flags.MODEL_HELP)
@flags.model
@option("--host", default="127.0.0.1", metavar="ADDRESS", help="To listen on. Default: 127.0.0.1, this machine only.")
@option("--port", default=8000, type=click.IntRange(0, 65535), metavar="N", help="Default: 8000. 0 takes a free one.")
@option("--api-key", envvar="STEELYARD_API_KEY", metavar="KEY", help="That clients must give; or STEELYARD_API_KEY.")
@option("--name", help="That clients ask for. Default: MODEL.")
@option("--max-queue", default=512, type=click.IntRange(0), metavar="N", help="Sequences that may wait. Default: 512.")
@option(
    "--drain",
    default=60.0,
    type=click.FloatRange(0),
    metavar="S",
    help="Seconds that replies get to finish, after SIGTERM or before a swap. Default: 60.",
)
@option("--swap-to", multiple=True, metavar="MODEL", help="Let POST /admin/model load this one. May be repeated.")
@flags.plan
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    name: str | None,
    max_queue: int,
    drain: float,
    swap_to: tuple[str, ...],
    **asked: Any,
) -> int:
    """Serve a model through OpenAI's API, with a chat page at /."""
    import asyncio
    import ipaddress

    from steelyard.backends.registry import TABLES
    from steelyard.cli.plan_words import setting
    from steelyard.engine.ranks.launch import step_aside
    from steelyard.planner.devices import find_device
    from steelyard.planner.options import Options
    from steelyard.server.host import Settings
    from steelyard.server.lifetime import bind
    from steelyard.server.resident import Resident, prepare_to_serve

    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise BadUsage("--api-key must be ASCII without spaces, and not empty")
    step_aside(options := Options.read(**asked))
    device = find_device(options)
    options = replace(options, batch=asked["batch"] or TABLES[device.backend].serving_batch)
    with bind(host, port) as bound:
        if not api_key and not ipaddress.ip_address(address := bound.getsockname()[0]).is_loopback:
            print(f"warning: anyone who can reach {address} can use this server; set --api-key", file=sys.stderr)
        resident = Resident(name or model, prepare_to_serve(model, options, device), load_with_progress)
        print_notes([f"{show_bytes(resident.plan.ranks[0].total)} {setting(resident.plan)}"])
        held = [resident]  # handed over, so that a swap leaves nothing of it here
        del resident
        return asyncio.run(_until_signalled(model, held, Settings(options, api_key, max_queue, drain, swap_to), bound))


async def _until_signalled(model: str, held: "list[Resident]", settings: "Settings", bound: "socket") -> int:
    """SIGTERM drains. Ctrl-C, or a second signal, does not wait."""
    import asyncio
    import logging

    from steelyard.server.errors import log
    from steelyard.server.host import Host
    from steelyard.server.lifetime import listening

    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    gc.set_threshold(20_000)  # requests leave cycles
    sys.setswitchinterval(0.001)  # so that preparing a request cannot keep the next step waiting for long
    stop, hurry, received = asyncio.Event(), asyncio.Event(), []

    def signalled(number: int) -> None:
        received.append(number)
        (hurry if stop.is_set() or number == signal.SIGINT else stop).set()
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled, number)
    host = Host(model, held.pop(), settings)
    async with listening(host, bound, hurry):
        address, port = bound.getsockname()[:2]
        print(
            f"Serving {host.resident.name} at http://{f'[{address}]' if ':' in address else address}:{port}", flush=True
        )
        waits: list[asyncio.Future[Any]] = [asyncio.create_task(stop.wait()), host.lost]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    if host.lost.done():
        raise host.lost.result()
    return 130 if signal.SIGINT in received else 0
