"""What `--device` names: a back end on this machine, or a card to plan for."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from steelyard.backends import host_resources
from steelyard.backends.kernel import KernelRegistry
from steelyard.backends.platform import DeviceQuery, LocalDevice, Platform
from steelyard.backends.registry import PLATFORMS
from steelyard.errors import BadUsage
from steelyard.planner.cards import Card, builtin_cards, find_card, read_cards, similar_names
from steelyard.planner.distributed_env import DistributedEnv
from steelyard.planner.options import Options
from steelyard.planner.peaks import Peaks, cached_peaks, measure_peaks

if TYPE_CHECKING:
    from steelyard.backends.backend import Backend
    from steelyard.backends.layout import Layout
    from steelyard.spec.program import Program

ALL = "all"  # as a device: every card that has a name

_ESTIMATING_BACKEND = "cuda"  # its workspace stands in for that of a card that no back end runs on
_SIZE = re.compile(r" \d+GB$")  # which the driver leaves out of a desktop card's name
_ANOTHER_MEMORY = 1.1  # times the rated bandwidth: more than the driver's top clock adds to it


@dataclass(frozen=True)
class Device:
    name: str
    backend: str
    product: str
    memory: int  # available now; all of it, for a named card
    threads: int
    rated: Peaks | None = None  # a CPU has none, and is measured
    uuid: str | None = None  # of a GPU in this machine
    local_gpus: tuple[str, ...] = ()  # the UUIDs of all that this machine's ranks use
    present: bool = True  # in this machine
    obstacles: tuple[str, ...] = ()  # why nothing can even be planned here
    unsupported: tuple[str, ...] = ()  # why Steelyard could run nothing on a named card
    notes: tuple[str, ...] = ()
    ranks_per_device: int = 1  # `memory` and the default `threads` are one rank's share
    host_memory: int = 0  # available now for what is offloaded; a named card has only what the options give it
    is_integrated: bool = False  # a Vulkan GPU whose memory is the host's
    largest_allocation: int | None = None  # where the driver has a limit
    software_versions: str = ""  # for which a self-test holds
    untried: "Device | None" = None  # a faster one, which `auto` takes for a model that passes its self-test there

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.backend]

    @property
    def kernels(self) -> KernelRegistry:
        return self.platform.kernels

    def new_backend(self, program: "Program", layout: "Layout") -> "Backend":
        """Make a back end that will open on this very device."""
        backend = self.platform.new_backend(layout.device_program, layout, self.threads)
        if self.uuid:
            backend.gpu = self.uuid
        if layout.cpu_layers or layout.tables:
            from steelyard.backends.offload.backend import OffloadingBackend

            return OffloadingBackend(program, layout, backend)
        return backend

    def peaks(self, *, fresh: bool = False) -> Peaks:
        """The device's peak rates: measured if there is a record, and otherwise rated.

        A CPU has no rated peaks, so it is measured when first asked.
        """
        measured = None
        if self.present:
            device_id = self.uuid or str(self.threads)
            if not fresh:
                measured = cached_peaks(device_id)
            if not measured and (fresh or not self.rated):
                measured = measure_peaks(self.backend if self.uuid else "cpu", device_id)
        return measured or self.rated or Peaks(None, {}, "unknown")


def find_device(options: Options, *, only_planning: bool = False) -> Device:
    """Find the device that the options ask for. Unless it is `only_planning`, a GPU is tried by starting its driver."""
    name = options.device.lower()
    if name == ALL:
        raise BadUsage(
            "--device all ranks cards in a plan; to load, use the device auto, cpu, cuda, vulkan or reference"
        )
    if name not in ("auto", *PLATFORMS):
        return _card_as_device(_named_card(options), options.threads or 1)

    env = DistributedEnv.among(options.topology.ranks)
    threads = options.threads or max(1, host_resources.available_threads() // env.local_ranks)
    query = DeviceQuery(env.local_ranks, env.local_rank, threads, only_planning, automatic=name == "auto")
    if name != "auto":
        platform = PLATFORMS[name]
        found = platform.discover(query) or LocalDevice("no GPU", 0, obstacles=(platform.absent,))
        return _local_device(name, found, threads)
    if options.devices:
        return _card_as_device(_named_card(options), threads)
    return _fastest_usable(query)


def every_card(options: Options) -> list[Device]:
    """The user's own devices, and then the built-in ones whose names they do not take."""
    own = read_cards(options.devices) if options.devices else {}
    builtin = [card for name, card in builtin_cards().items() if not find_card(name, own)]
    return [_card_as_device(card, options.threads or 1) for card in (*own.values(), *builtin)]


def _fastest_usable(query: DeviceQuery) -> Device:
    """The choice of `--device auto`, with a note on each faster device that was passed over."""
    obstacles: list[str] = []
    untried = None
    for name, platform in reversed(PLATFORMS.items()):
        found = platform.discover(query)
        if found is None:
            continue
        if found.obstacles:
            obstacles += found.obstacles
        elif platform.needs_self_test:
            notes = [f"passing over a GPU: {obstacle}" for obstacle in obstacles]
            untried = _local_device(name, replace(found, notes=(*notes, *found.notes)), query.threads)
        else:
            notes = [f"using {platform.label}: {obstacle}" for obstacle in obstacles]
            device = _local_device(name, replace(found, notes=(*notes, *found.notes)), query.threads)
            return replace(device, untried=untried)
    raise AssertionError("the CPU can always be used")


def _local_device(backend: str, found: LocalDevice, threads: int) -> Device:
    return Device(
        name=backend,
        backend=backend,
        product=found.product,
        memory=found.memory,
        threads=threads,
        rated=_rated_peaks_of_gpu(found) if found.uuid else None,
        uuid=found.uuid,
        local_gpus=found.local_gpus,
        obstacles=found.obstacles,
        notes=found.notes,
        ranks_per_device=found.ranks_per_device,
        host_memory=found.host_memory,
        is_integrated=found.is_integrated,
        largest_allocation=found.largest_allocation,
        software_versions=found.software_versions,
    )


def _rated_peaks_of_gpu(gpu: LocalDevice) -> Peaks:
    """The peaks of the built-in card of that product. One product may come in several sizes, and with faster memory."""
    named = find_card(gpu.product, builtin_cards())
    for card in builtin_cards().values():
        if card is named or _SIZE.sub("", card.product) == _SIZE.sub("", gpu.product):
            peaks = _rated_peaks(card)
            faster = gpu.bandwidth and card.bandwidth and gpu.bandwidth > _ANOTHER_MEMORY * card.bandwidth
            return replace(peaks, bandwidth=gpu.bandwidth, basis="derived") if faster else peaks
    return Peaks(gpu.bandwidth, {}, "derived" if gpu.bandwidth else "unknown")


def _rated_peaks(card: Card) -> Peaks:
    return Peaks(card.bandwidth, card.peaks, "rated", card.link)


def _card_as_device(card: Card, threads: int) -> Device:
    backends = [name for name, platform in PLATFORMS.items() if platform.runs_on(card)]
    return Device(
        name=card.name,
        backend=backends[-1] if backends else _ESTIMATING_BACKEND,
        product=card.product,
        memory=card.memory,
        threads=threads,
        rated=_rated_peaks(card),
        present=False,
        unsupported=() if backends else (f"Steelyard has no back end for {card.product}",),
    )


def _named_card(options: Options) -> Card:
    name = options.device
    is_file = name.lower().endswith(".toml")
    path = name if is_file else options.devices
    user_cards = read_cards(path) if path else {}
    if is_file or name == "auto":
        if len(user_cards) > 1:
            names = ", ".join(user_cards)
            raise BadUsage(f"{path} has several devices; use --devices with it, and a --device of {names}")
        return next(iter(user_cards.values()))
    if card := find_card(name, user_cards) or find_card(name, builtin_cards()):
        return card
    known = [*user_cards, *builtin_cards()]
    if name and (similar := similar_names(name, known)):
        raise BadUsage(f"device is {name!r}, which is no card's whole name; did you mean {' or '.join(similar)}?")
    backends = ", ".join(sorted(PLATFORMS))
    cards = ", ".join(known)
    raise BadUsage(
        f"device is {name!r}; it must be auto, {backends}, or for a plan all, a .toml file, or a card: {cards}"
    )
