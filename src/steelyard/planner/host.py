"""The rates of a card's host, from which the ceilings of an offloaded model follow."""

from steelyard.planner.devices import Device
from steelyard.planner.options import Options
from steelyard.planner.peaks import HostPeaks, cached_peaks, measure_peaks

DEFAULT_BANDWIDTH = 80e9  # two channels of DDR5
DEFAULT_LINK = 32e9  # PCIe 4.0 x16
_FASTEST_PCIE = 64e9  # a card with a faster link to its peers still reaches its host over PCIe


def host_peaks(device: Device, options: Options, *, fresh: bool = False) -> HostPeaks:
    """The rates that were given, or else measured, or else the defaults.

    This machine's CPU is measured when first asked. Its link is only if `fresh`, since that starts the GPU.
    """
    bandwidth = options.host_bandwidth
    link = options.link_bandwidth
    cpu = None
    if device.present:
        cpu = None if fresh else cached_peaks(str(device.threads))
        cpu = cpu or (None if bandwidth else measure_peaks("cpu", str(device.threads)))
    copies = None
    if device.uuid and not link:
        link_id = f"{device.uuid} link"
        copies = (measure_peaks(device.backend, link_id) if fresh else None) or cached_peaks(link_id)
    usual_link = min((device.rated and device.rated.link) or DEFAULT_LINK, _FASTEST_PCIE)
    return HostPeaks(
        bandwidth=bandwidth or (cpu and cpu.bandwidth) or DEFAULT_BANDWIDTH,
        bandwidth_basis="given" if bandwidth else "measured" if cpu else "assumed",
        link=link or (copies and copies.bandwidth) or usual_link,
        link_basis="given" if link else "measured" if copies else "assumed",
        operations=cpu.operations if cpu else {},
    )
