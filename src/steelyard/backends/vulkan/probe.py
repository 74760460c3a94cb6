"""What a Vulkan device can do at best. `python -m steelyard.backends.vulkan.probe UUID` prints it as JSON.

With "UUID link" as its argument, it measures the link from the host instead.
"""

import json
import sys
from contextlib import ExitStack
from functools import partial

from steelyard.backends.vulkan import rates
from steelyard.backends.vulkan.launch import Launch, Shape
from steelyard.backends.vulkan.session import Session

_TRIES = 5
_COPIED_BYTES = 128 << 20


def measure(uuid: str) -> dict[str, float]:
    """Bytes a second read from memory, and operations a second on 16-bit cooperative matrices if it has those."""
    with ExitStack() as cleanup:
        session = Session(cleanup, uuid)
        address = session.device.allocate(rates.READ_BYTES).address

        def best_seconds(launch: Launch) -> float:
            session.load([launch])
            return min(session.time(partial(session.bind(launch), Shape(0))) for _ in range(_TRIES))

        best_seconds(rates.pass_over(address, writes=True))
        peaks = {"bandwidth": rates.READ_BYTES / best_seconds(rates.pass_over(address, writes=False))}
        if session.features.cooperative_matrices:
            launch, operations = rates.multiply(address, session.features)
            peaks["bf16"] = operations / best_seconds(launch)
        return peaks


def measure_link(uuid: str) -> dict[str, float]:
    """Bytes a second that are copied to the device from host memory."""
    with ExitStack() as cleanup:
        session = Session(cleanup, uuid)
        source = session.device.allocate(_COPIED_BYTES, on_host=True)
        copy = partial(session.copy, session.device.allocate(_COPIED_BYTES).at(), source.at(), _COPIED_BYTES)
        return {"bandwidth": _COPIED_BYTES / min(session.time(copy) for _ in range(_TRIES))}


if __name__ == "__main__":
    uuid, _, link = sys.argv[1].partition(" ")
    print(json.dumps(measure_link(uuid) if link else measure(uuid)))
