"""steelyard list"""

import shlex
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import click
from click import option

from steelyard.cli import flags
from steelyard.cli.terminal import print_json, print_notes, print_table, printable
from steelyard.errors import Refused
from steelyard.units import show_bytes

if TYPE_CHECKING:
    from steelyard.checkpoint.downloaded import Download
    from steelyard.planner.devices import Device
    from steelyard.planner.options import Options

_NO_MODEL = "only a config, or not a language model"
_LONGEST_REASON = 60  # in the table; `plan` gives all of it


@dataclass(frozen=True)
class _Fit:
    """Admission's answer for one download. All is unknown for one that is incomplete."""

    fits: bool | None = None
    context: int | None = None  # that `run` would take
    needs: int | None = None  # bytes, at that context
    trained_context: int | None = None
    reason: str | None = None  # why it cannot run, whatever the budget
    offloaded: bool = False  # it fits only with part of it off the device


@click.command("list")
@option("--all", "show_all", is_flag=True, help="Also list the repositories that hold no language model's weights.")
@option(
    "--device", metavar="NAME", help="To weigh them for: auto (default), cpu, cuda, vulkan, a card or a .toml file."
)
@option("--memory", metavar="SIZE", help="The budget, such as 24GiB. Default: what is available now.")
@option("--context", metavar="N", help="Tokens that must fit, such as 32k. Default: as many as do.")
@flags.json
def list_models(show_all: bool, json: bool, **arguments: Any) -> None:
    """List the downloaded models, and whether each fits this machine.

    It reads the Hugging Face cache, and never asks the hub.
    """
    from steelyard.checkpoint.downloaded import downloads
    from steelyard.checkpoint.hub_cache import bytes_on_disk, cache_folder, cached_repositories
    from steelyard.planner.devices import find_device
    from steelyard.planner.options import Options

    options = Options.read(**arguments)
    device = find_device(options, only_planning=True)
    preferred = device.untried or device  # a model that cannot run there is weighed for the CPU, as it would be loaded
    budget = options.budget(preferred.memory)
    models = []
    others = {}
    for repo, folder in cached_repositories().items():
        found = downloads(repo, folder)
        models += [(download, _weigh(download, options, device)) for download in found]
        if not found:
            others[repo] = bytes_on_disk(folder)

    print_notes(device.notes)
    if json:
        rows = [asdict(download) | asdict(fit) | {"path": str(download.path)} for download, fit in models]
        other_rows = [{"name": repo, "size": size} for repo, size in others.items()]
        about = {"cache": str(cache_folder()), "device": preferred.name, "budget": budget}
        print_json(about | {"models": rows, "others": other_rows})
        return
    table = [[shown_name(each), each.format, show_bytes(each.size), _verdict(each, fit)] for each, fit in models]
    if show_all:
        table += [[repo, "", show_bytes(size), _NO_MODEL] for repo, size in others.items()]
    if table:
        header = ["Model", "Format", "Size", f"Fits in {show_bytes(budget)} on {preferred.name}"]
        print_table([header, *(map(printable, row) for row in table)], "<<><")
    else:
        print_notes([f"no model is in {cache_folder()}; download one with `steelyard pull org/name`"])
    print_notes(
        f"to finish a download: steelyard pull {printable(shown_name(each))}" for each, _ in models if not each.complete
    )
    if others and not show_all:
        count = "1 other repository takes" if len(others) == 1 else f"{len(others):,} other repositories take"
        print_notes([f"{count} {show_bytes(sum(others.values()))}; see --all"])


def shown_name(download: "Download") -> str:
    """The words that choose a download on a command line."""
    return shlex.join([download.name, *(["--revision", download.revision] if download.revision else [])])


def _weigh(download: "Download", options: "Options", device: "Device") -> _Fit:
    from steelyard.planner.admission import admit, obstacles_to_planning
    from steelyard.planner.capacity import choose_context
    from steelyard.planner.deployment import deployment_for
    from steelyard.planner.offload import offloaded
    from steelyard.planner.reasons import Obstacle

    if not download.complete:
        return _Fit()
    try:
        deployment = deployment_for(download.path, options, device, only_planning=True)
        if obstacles := obstacles_to_planning(deployment, options.topology):
            return _cannot_run(download, obstacles[0])
        assert deployment.model
        trained = deployment.model.decoder.context
        context = choose_context(deployment, options)
        verdict = admit(deployment, options, context)
        split = None if verdict.admitted else offloaded(deployment, options)
        if split and split.context and (with_host := admit(deployment, split, split.context)).admitted:
            return _Fit(True, split.context, with_host.stages[0].rank.total, trained, offloaded=True)
    except Refused as refusal:
        return _cannot_run(download, refusal)
    if obstacles := [reason for reason in verdict.reasons if isinstance(reason, Obstacle)]:
        return _cannot_run(download, obstacles[0])
    return _Fit(verdict.admitted, context, verdict.stages[0].rank.total, trained)


def _cannot_run(download: "Download", reason: object) -> _Fit:
    """A refusal, without the long path that the row's name stands for."""
    folder = download.path if download.path.is_dir() else download.path.parent
    message = str(reason).removeprefix(f"{download.path}: ").replace(f"{folder}/", "")
    return _Fit(fits=False, reason=message)


def _verdict(download: "Download", fit: _Fit) -> str:
    if not download.complete:
        share = f", {100 * download.size // download.whole_size}%" if download.whole_size else ""
        return f"incomplete{share}"
    if fit.reason:
        line = fit.reason.partition("\n")[0]
        return f"cannot run: {line if len(line) <= _LONGEST_REASON else line[:_LONGEST_REASON] + '...'}"
    if fit.fits and (fit.context or 0) > (fit.trained_context or 0):
        return f"yes, but it was made for {fit.trained_context:,} tokens"
    if fit.fits:
        return f"yes, {fit.context:,} tokens{', offloaded' * fit.offloaded}"
    return f"no, needs {show_bytes(fit.needs or 0)} for {fit.context:,} tokens"
