"""From a model's name and the user's options to a planner for them."""

import os

from steelyard.checkpoint.join import join
from steelyard.checkpoint.locate import locate
from steelyard.checkpoint.reformat import reformat
from steelyard.planner.admission import Planner
from steelyard.planner.devices import Device, find_device
from steelyard.planner.options import Options


def planner_for(
    name: str | os.PathLike[str], options: Options, verb: str = "plan", device: Device | None = None
) -> Planner:
    """`device` is one that was found earlier, with the memory that it had free then."""
    device = device or find_device(options)
    checkpoint = locate(name, options.revision)
    check, model = join(checkpoint)
    if options.format and model:
        check, model = reformat(check, model, options.format)
    return Planner(checkpoint.name, check, model, device, verb)
