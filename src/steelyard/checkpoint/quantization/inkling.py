"""The experts of Inkling's release, in NVFP4 or MXFP8.

Its config calls that ModelOpt's NVFP4. But as in `transformers`, the tensors beside each matrix tell its format.
"""

from collections.abc import Collection, Sequence

from steelyard.checkpoint.quantization.rules import Choose
from steelyard.models import family_of
from steelyard.models.config import Config
from steelyard.spec.formats import DTYPES, FP8, Format, packings
from steelyard.spec.weights import Weight


def is_inklings_release(config: Config) -> bool:
    """Without tensors, it is taken to be so if it says that it is ModelOpt's and its family is released that way."""
    if config.names:
        return any(name.endswith(".w2_weight_scale") for name in config.names)
    declared = config.section("quantization_config").values.get("quant_method")
    return declared == "modelopt" and family_of(config).modelopt_by_amax


def read_inkling(names: Collection[str]) -> Choose:
    nvfp4 = packings.nvfp4_by_amax()
    mxfp8 = packings.eight_bit(FP8, (1, 32), activations=None, scales=DTYPES["U8"])

    def choose(weight: Weight, modules: Sequence[str]) -> Format | None:
        if f"{modules[0]}_amax" in names or (not names and ".experts." in weight.name):
            return nvfp4
        return mxfp8 if f"{modules[0]}_scale" in names else None

    return choose
