"""The models that a server starts with: all admitted, downloaded and named, and the first of them loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from steelyard.checkpoint.downloaded import Download
from steelyard.engine.load import Prepared
from steelyard.engine.loaded import LoadedModel
from steelyard.errors import BadUsage, Refused
from steelyard.planner.devices import Device
from steelyard.planner.options import Options
from steelyard.server.listing import ListedModel, Source
from steelyard.server.names import Names, name_models
from steelyard.server.residency import must_leave
from steelyard.server.served_model import ServedModel
from steelyard.server.tuning import release_freed_memory

Load = Callable[[Prepared], LoadedModel]


@dataclass
class Lineup:
    listed: list[ListedModel] = field(default_factory=list)
    loaded: dict[ListedModel, ServedModel] = field(default_factory=dict)  # the manager empties it
    swappable: dict[Names, Source] = field(default_factory=dict)  # what may be the first model, itself included
    left_out: dict[str, str] = field(default_factory=dict)  # downloads that cannot run, each with the first reason


def of_named(
    models: Sequence[str],
    options: Options,
    device: Device,
    name: str | None = None,
    swap_to: Sequence[str] = (),
    load: Load = Prepared.load,
    chooses_batch: bool = False,
) -> Lineup:
    """One that is refused stops the server before any is downloaded. Those that fit together are loaded, in order."""
    models = list(dict.fromkeys(models))
    if both := [model for model in swap_to if model in models[1:]]:
        raise BadUsage(f"{both[0]} is served already, so leave it out of --swap-to")
    every = models + [model for model in dict.fromkeys(swap_to) if name or model != models[0]]
    if name in [*every[1:], *options.adapter]:
        raise BadUsage(f"--name is for the first model, and {name} is another")
    if both := [model for model in every if model in options.adapter]:
        raise BadUsage(f"{both[0]} is given both as a model and as an adapter")
    first_names, *other_names = name_models([*every, *options.adapter], name)
    adapter_names = tuple(other_names[len(every) - 1 :])
    first = Source(every[0], options, device, len(models) > 1, chooses_batch, adapter_names)
    sources = {first_names: first}
    of_the_others = replace(options, revision=None, chat_template=None, adapter=(), mmproj=None)
    for names, model in zip(other_names, every[1:], strict=False):
        sources[names] = replace(first, model=model, options=of_the_others, adapter_names=())
    served = list(sources)[: len(models)]
    lineup = Lineup()
    if swap_to:
        lineup.swappable = {names: source for names, source in sources.items() if names not in served[1:]}

    admitted = [_admit(sources[names]) for names in served]
    for names in served:
        prepared = admitted.pop(0).download()
        listed = ListedModel(names, sources[names], prepared)
        lineup.listed.append(listed)
        if not must_leave(listed, list(lineup.loaded)):
            lineup.loaded[listed] = ServedModel(listed.name, prepared, load)
        del prepared
    return lineup


def _admit(source: Source) -> Prepared:
    try:
        return source.admit()
    except Refused as refusal:
        if source.one_of_several and source.model not in str(refusal).partition("\n")[0]:
            refusal.args = (f"{source.model}: {refusal}",)
        raise


def of_downloaded(
    downloads: Sequence[Download],
    options: Options,
    device: Device,
    done: Callable[[], None],
    chooses_batch: bool = False,
) -> Lineup:
    """Those that cannot run are left out, and none is loaded until it is asked for. `done` is called after each."""
    lineup = Lineup()
    for download, names in zip(downloads, name_models([each.name for each in downloads]), strict=True):
        source = Source(str(download.path), options, device, len(downloads) > 1, chooses_batch)
        try:
            lineup.listed.append(ListedModel(names, source, source.admit().download(), download.name))
        except BadUsage:
            raise
        except Refused as refusal:
            lineup.left_out[download.name] = str(refusal).partition("\n")[0]
        release_freed_memory()
        done()
    # Clients take the first listed model for a chat.
    lineup.listed.sort(key=lambda model: model.description.task != "generate")
    return lineup
