"""Which matrices a checkpoint declares as quantized, and in which format."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steelyard.checkpoint.quantization import compressed_tensors, gguf, inkling, methods, mlx
from steelyard.checkpoint.quantization.declared import declared_quantization
from steelyard.checkpoint.quantization.rules import Choose, Naming, Patterns, refuse_if_set
from steelyard.checkpoint.stored import Checkpoint
from steelyard.models.config import Config
from steelyard.spec.formats import Format
from steelyard.spec.weights import Weight

_CACHE_SCALES = r"\.([kvq]|kv|prob|output)_(scale|zero_point)$|_proj\.[kv]_bias$"
_ZERO_BIASES = r"(_proj|\.w[123])\.bias$"  # AutoGPTQ stored one for every matrix, whether the model has it or not
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint declares. The defaults are for one that is not quantized."""

    choose: Choose = lambda weight, modules: None
    ignored: tuple[str, ...] = ()  # as in `Decoder`
    declared: bool = False


class _Method(NamedTuple):
    read: Callable[[Config, Config], Choose]  # from the quantization's settings and the model's config
    naming: Naming = Naming.COMPONENTS  # of the modules that it excludes
    ignored: tuple[str, ...] = ()


_METHODS = {
    "fp8": _Method(methods.read_fp8),
    "fbgemm_fp8": _Method(methods.read_fbgemm_fp8),
    "mxfp4": _Method(methods.read_mxfp4),
    "modelopt": _Method(methods.read_modelopt),
    "awq": _Method(methods.read_awq, Naming.SUBSTRING),
    "gptq": _Method(methods.read_gptq, ignored=(_ZERO_BIASES,)),
    "compressed-tensors": _Method(compressed_tensors.read_compressed_tensors, Naming.WHOLE),
    "steelyard": _Method(methods.read_steelyard),
}


def gguf_quantization(checkpoint: Checkpoint, described: Collection[str]) -> Quantization:
    """A GGUF's headers give each tensor's type, so only a matrix of several tensors is chosen here."""
    return Quantization(gguf.read_gguf_scales(checkpoint, described), (gguf.ACTIVATION_SCALES,))


def read_quantization(config: Config, checkpoint: Checkpoint) -> Quantization:
    if config.from_mlx:
        return Quantization(mlx.read_mlx(config, checkpoint), declared=True)
    if inkling.is_inklings_release(config):
        return Quantization(inkling.read_inkling(checkpoint.names), declared=True)
    settings = declared_quantization(config, checkpoint)
    if settings is None:
        return Quantization()
    refuse_if_set(settings, "load_in_4bit", "load_in_8bit")  # in transformers these overrule the method
    default = "modelopt" if settings.has("quant_algo") else None
    method = _METHODS[settings.choice("quant_method", _METHODS, default)]
    choose = method.read(settings, config)
    excluded = [
        Patterns(settings, key, settings.values[key], method.naming) for key in _EXCLUSION_KEYS if settings.has(key)
    ]

    def choose_unless_excluded(weight: Weight, modules: Sequence[str]) -> Format | None:
        if config.has("text_config"):  # quantizers list the names of a loaded model, which need not be the saved ones
            modules = (*modules, re.sub(r"^model\.", "model.language_model.", modules[-1]))
        return None if any(each.match(modules) for each in excluded) else choose(weight, modules)

    return Quantization(choose_unless_excluded, (_CACHE_SCALES, *method.ignored), declared=True)
