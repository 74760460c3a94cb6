"""A LoRA adapter as PEFT or llama.cpp stores it: its files, its settings and the names of its tensors."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steelyard.checkpoint import safetensors
from steelyard.checkpoint.files import Files, Folder, reading
from steelyard.checkpoint.gguf_header import read_table
from steelyard.checkpoint.locate import split_hub_id
from steelyard.checkpoint.stored import Checkpoint, Table
from steelyard.checkpoint.weight_set import ADAPTER_CONFIG, some_of
from steelyard.errors import BadUsage, Refused, Unreadable
from steelyard.models.config import Config

_PEFT_WEIGHTS = "adapter_model.safetensors"

# Any other key of PEFT's must be unset, since nearly all of them choose a variant of LoRA.
_READ_KEYS = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"}
_SHOWN_BY_TENSORS = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "ensure_weight_tying", "task_type"),
}
_OF_NO_EFFECT = {
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA and LoftQ, change the base model's weights too.
_PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal")


def locate_adapter(name: str) -> Checkpoint:
    """Read the headers of a folder, a GGUF file or a repository. A file of PEFT's stands for its folder."""
    if not name:
        raise BadUsage("the adapter's name is empty")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (which never raises)
    with reading(name):
        is_folder = path.is_dir()
        is_file = path.is_file()
    if is_file and path.name not in (ADAPTER_CONFIG, _PEFT_WEIGHTS):
        return _open_gguf(name, Folder(path.parent), path.name)
    if is_folder or is_file:
        return _open_folder(name, Folder(path if is_folder else path.parent), None)
    repository, tag = split_hub_id(name)
    from steelyard.checkpoint.hub import Repository

    return _open_folder(name, Repository(repository, None), tag)


def _open_folder(name: str, files: Files, tag: str | None) -> Checkpoint:
    if tag is None and files.holds(_PEFT_WEIGHTS):
        return _open_peft(name, files)
    ggufs = [file for file in files.names if file.endswith(".gguf") and (tag or "").lower() in file.lower()]
    if len(ggufs) == 1:
        return _open_gguf(name, files, ggufs[0])
    if ggufs:
        raise Unreadable(f"{files.origin} holds several GGUF files, {some_of(ggufs)}; name the adapter's")
    if files.holds("adapter_model.bin"):
        raise Unreadable(f"{files.origin} holds only a pickled adapter, which is never opened; convert to safetensors")
    raise Unreadable(f"{files.origin} is no adapter: it has neither {_PEFT_WEIGHTS} nor a GGUF file of that name")


def _open_peft(name: str, files: Files) -> Checkpoint:
    settings = files.json(ADAPTER_CONFIG)
    if settings is None:
        raise Unreadable(f"{files.label(ADAPTER_CONFIG)} is missing")
    config = Config(settings, files.label(ADAPTER_CONFIG))
    config.choice("peft_type", ["LORA"])
    config.require("bias", "none", "an adapter's own biases are not run")
    if settings.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
        raise config.refuse(
            "init_lora_weights", "one that leaves the base as it is; have PEFT convert it to plain LoRA"
        )
    for key in sorted(settings.keys() - _READ_KEYS - _SHOWN_BY_TENSORS - _OF_NO_EFFECT):
        if settings[key] not in (None, False, [], {}):
            raise Refused(f"{config.origin}: {key!r:.60} is set, and only plain LoRA is run; merge it into its base")
    table = Table(files)
    safetensors.read_headers(table, [_PEFT_WEIGHTS])
    return Checkpoint(name, table, config.origin, settings)


def _open_gguf(name: str, files: Files, file: str) -> Checkpoint:
    if file.endswith((".safetensors", ".json", ".bin")):
        raise BadUsage(f"{name} is not a GGUF file; name the folder that holds {ADAPTER_CONFIG} and {_PEFT_WEIGHTS}")
    table, metadata = read_table(files, file)
    config = Config(metadata, files.label(file))
    if metadata and not table.damage:
        if metadata.get("general.type") != "adapter":
            raise Refused(f"{config.origin} is no adapter")
        config.choice("adapter.type", ["lora"])
        if "adapter.alora.invocation_tokens" in metadata:
            raise Refused(f"{config.origin} is an activated LoRA (adapter.alora), and only plain LoRA is run")
    return Checkpoint(name, table, config.origin, metadata, gguf=True)


def factor_names(adapter: Checkpoint, module: str) -> tuple[str, str]:
    """The names of a module's two tensors."""
    if adapter.gguf:
        return f"{module}.weight.lora_a", f"{module}.weight.lora_b"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def modules_of(adapter: Checkpoint) -> dict[str, int]:
    """Each module that an adapter has a first factor for, with its rank."""
    ending = factor_names(adapter, "")[0]
    firsts = (tensor for name, tensor in adapter.table.tensors.items() if name.endswith(ending) and tensor.shape)
    return {tensor.name.removesuffix(ending): tensor.shape[0] for tensor in firsts if tensor.shape[0]}


def scale_of(adapter: Checkpoint, module: str, rank: int) -> float:
    """The factor on a module's update."""
    config = Config(adapter.settings, adapter.origin)
    if adapter.gguf:
        return (_alpha(config, "adapter.lora.alpha", 0) or rank) / rank
    alpha = _alpha(config, "lora_alpha", 8)
    patterns: Any = adapter.settings.get("alpha_pattern") or {}
    if not isinstance(patterns, Mapping):
        raise config.refuse("alpha_pattern", "an object")
    try:
        found = [key for key in patterns if re.match(rf"(.*\.)?({key})$", module.removeprefix("base_model.model."))]
    except re.error:
        raise config.refuse("alpha_pattern", "an object whose keys are regular expressions") from None
    if found:
        alpha = _alpha(Config(patterns, f"{adapter.origin}, under alpha_pattern"), found[0], alpha)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _alpha(config: Config, key: str, default: float) -> float:
    value = config.values.get(key, default)
    if type(value) not in (int, float) or not abs(value) < 1e9:
        raise config.refuse(key, "a number")
    return float(value)
