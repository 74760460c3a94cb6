"""What the user asks of a plan, read and checked once."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypedDict

from steelyard.errors import BadUsage
from steelyard.planner.cards import read_bandwidth
from steelyard.planner.topology import Topology
from steelyard.spec.formats import BF16, CACHE_INT8, F16, F32, FP8, Format
from steelyard.spec.program import Offload
from steelyard.spec.weights import MAX_ADAPTERS, MAX_COUNT
from steelyard.units import parse_bytes, parse_tokens, show_bytes, spell_bytes

MAX_BATCH = 32_768
MAX_THREADS = 1024
MAX_RANKS = 4096
MAX_YARN = 1024
MAX_IMAGE_TOKENS = 16_384

CACHE_FORMATS = {"f16": F16, "bf16": BF16, "f32": F32, "fp8": FP8, "int8": CACHE_INT8}
_CACHE_SPELLINGS = {
    spelling: name
    for name, others in {
        "f16": "auto fp16 float16",
        "bf16": "bfloat16",
        "f32": "fp32 float32",
        "fp8": "f8 e4m3 fp8_e4m3 fp8_e5m2",
        "int8": "i8 q8 q8_0",
    }.items()
    for spelling in (name, *others.split())
}
_SWITCHES = ("images", "offload")  # on, unless a flag turns them off
_PERCENT = re.compile(r"\s*(\d{1,2}(\.\d+)?)\s*%\s*")


class LoadArguments(TypedDict, total=False):
    """The keyword arguments of `steelyard.load`. None means the default."""

    device: str | os.PathLike[str] | None
    memory: int | str | None
    reserve: int | str | None
    context: int | str | None
    yarn: float | None
    yarn_context: int | str | None
    batch: int | None
    cache_tokens: int | str | None
    kv_dtype: str | None
    threads: int | None
    revision: str | None
    draft: str | os.PathLike[str] | None
    adapter: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    chat_template: str | os.PathLike[str] | None
    tp: int | None
    pp: int | None
    ep: int | None
    dp: int | None
    images: bool | None
    image_tokens: int | str | None
    mmproj: str | os.PathLike[str] | None
    offload: bool | None
    host_memory: int | str | None
    host_bandwidth: float | str | None
    link_bandwidth: float | str | None


class PlanArguments(LoadArguments, total=False):
    """The keyword arguments of `steelyard.plan`."""

    devices: str | os.PathLike[str] | None
    format: str | None
    prompt: int | str | None
    depth: int | str | None


def _cache_name(value: object, name: str) -> str:
    if str(value).lower() not in _CACHE_SPELLINGS:
        raise BadUsage(f"kv-dtype is {value!r}; it must be one of {', '.join(CACHE_FORMATS)}")
    return _CACHE_SPELLINGS[str(value).lower()]


def _reserve(value: int | str, name: str) -> int | str:
    share = _PERCENT.fullmatch(str(value))
    return f"{share[1]}%" if share else parse_bytes(value, name, least=0)


def _yarn(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 < value <= MAX_YARN:
        raise BadUsage(f"yarn is {value!r}; it must be a factor above 1 and up to {MAX_YARN:,}, such as 4")
    return int(value) if value == int(value) else value  # a command then says 4, and not 4.0


def _switch(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise BadUsage(f"{name} is {value!r}; it must be True or False")
    return value


def _adapters(value: object, name: str) -> tuple[str, ...]:
    given: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        raise BadUsage(f"adapter is {value!r:.80}; it must be a path or a hub id, or a list of those")
    names = tuple(dict.fromkeys(map(os.fspath, given)))
    if len(names) > MAX_ADAPTERS:
        raise BadUsage(f"{len(names):,} adapters are given; the limit is {MAX_ADAPTERS}")
    return names


def _offload(value: object, name: str) -> bool | Offload:
    return value if isinstance(value, Offload) else _switch(value, name)


_PARSERS: dict[str, Callable[[Any, str], object]] = {
    "device": lambda value, name: str(value),
    "devices": lambda value, name: str(value),
    "draft": lambda value, name: str(value),
    "adapter": _adapters,
    "chat_template": lambda value, name: str(value),
    "memory": parse_bytes,
    "reserve": _reserve,
    "context": parse_tokens,
    "yarn": _yarn,
    "yarn_context": lambda value, name: parse_tokens(value, "yarn-context"),
    "cache_tokens": lambda value, name: parse_tokens(value, "cache-tokens"),
    "prompt": parse_tokens,
    "depth": partial(parse_tokens, least=0),
    "kv_dtype": _cache_name,
    "images": _switch,
    "image_tokens": lambda value, name: parse_tokens(value, "image-tokens"),
    "mmproj": lambda value, name: str(value),
    "offload": _offload,
    "host_memory": lambda value, name: parse_bytes(value, "host-memory"),
    "host_bandwidth": lambda value, name: read_bandwidth(value, "host-bandwidth"),
    "link_bandwidth": lambda value, name: read_bandwidth(value, "link-bandwidth"),
}


def as_argument(path: str) -> str:
    """A name as a command takes it for an argument, and not for a flag."""
    return f"./{path}" if path.startswith("-") else path


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    devices: str | None = None
    memory: int | None = None
    reserve: int | str | None = None  # bytes, or a percentage
    context: int | None = None
    yarn: float | None = None  # the factor by which YaRN stretches the model's context
    yarn_context: int | None = None  # the context that it stretches; default: the config's
    batch: int = 1
    cache_tokens: int | None = None  # shared by the batch; default: a whole context each
    kv_dtype: str = "f16"
    format: str | None = None
    threads: int | None = None
    revision: str | None = None
    draft: str | None = None
    adapter: tuple[str, ...] = ()
    chat_template: str | None = None  # a file; it changes no plan
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1
    images: bool = True  # whether to load a vision tower, if there is one and it fits
    image_tokens: int = 1024  # the most that one image becomes, in a family that takes it in its own size
    mmproj: str | None = None  # the file of a GGUF's vision tower; default: one that lies beside it
    offload: bool | Offload = True  # whether host memory may take what does not fit; or exactly what it takes
    host_memory: int | None = None  # the budget there; default: what is available now, or for a named card none
    host_bandwidth: float | None = None  # bytes a second, for the ceilings
    link_bandwidth: float | None = None
    prompt: int | None = None
    depth: int = 0

    @classmethod
    def read(cls, **arguments: Any) -> "Options":
        given = {key: value for key, value in arguments.items() if value is not None}
        given |= {name: False for name in _SWITCHES if given.pop(f"no_{name}", False)}  # their flags
        given |= {key: parse(given[key], key) for key, parse in _PARSERS.items() if key in given}
        options = cls(**given)
        if options.mmproj and not options.images:
            raise BadUsage("--mmproj does not go with --no-images")
        for name in sorted(given.keys() & {"host_memory", "host_bandwidth", "link_bandwidth"}):
            flag = f"--{name.replace('_', '-')}"
            if not options.offload:
                raise BadUsage(f"{flag} does not go with --no-offload")
            if options.offload is True and options.device.lower() in ("cpu", "reference"):
                raise BadUsage(f"{flag} is for the host of a card, so it does not go with --device {options.device}")
        return options

    def __post_init__(self) -> None:
        limits = {"batch": MAX_BATCH, "context": MAX_COUNT, "yarn_context": MAX_COUNT, "threads": MAX_THREADS}
        for name, most in (limits | dict.fromkeys(("tp", "pp", "ep", "dp"), MAX_RANKS)).items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                raise BadUsage(f"{name} is {value!r}; it must be a whole number from 1 to {most:,}")
        if self.image_tokens > MAX_IMAGE_TOKENS:
            raise BadUsage(f"image-tokens is {self.image_tokens:,}; the limit is {MAX_IMAGE_TOKENS:,}")
        if self.yarn_context and not self.yarn:
            raise BadUsage("--yarn-context goes with --yarn")
        if self.topology.ranks > MAX_RANKS:
            raise BadUsage(f"{self.topology} is {self.topology.ranks:,} ranks; the limit is {MAX_RANKS:,}")

    @property
    def topology(self) -> Topology:
        return Topology(self.tp, self.pp, self.ep, self.dp)

    @property
    def cache_format(self) -> Format:
        return CACHE_FORMATS[self.kv_dtype]

    @property
    def timed_tokens(self) -> int:
        """The least context that holds the case which the ceilings are for."""
        return self.depth + (self.prompt or 1)

    def budget(self, available: int) -> int:
        memory = self.memory or available
        reserve = self.reserve or 0
        held_back = round(memory * float(reserve[:-1]) / 100) if isinstance(reserve, str) else reserve
        if held_back and held_back >= memory:
            raise BadUsage(f"a reserve of {show_bytes(held_back)} leaves nothing of {show_bytes(memory)}")
        return memory - held_back

    def command_line(self, command: str, model: str) -> str:
        """The command line that asks for these options."""
        words = ["steelyard", command, as_argument(model)]
        for field in fields(self):
            if field.name == "chat_template" and command not in ("run", "serve"):
                continue
            if field.name == "adapter":
                words += [word for name in self.adapter for word in ("--adapter", name)]
            elif field.name in _SWITCHES:
                words += [] if getattr(self, field.name) else [f"--no-{field.name}"]
            elif (value := getattr(self, field.name)) != field.default:
                words += [f"--{field.name.replace('_', '-')}", _spelt(field.name, value)]
        return shlex.join(words)


def _spelt(name: str, value: Any) -> str:
    if name.endswith("_bandwidth"):
        return f"{spell_bytes(round(value))}/s" if value % 10**6 == 0 else f"{value:.0f}"
    is_size = name in ("memory", "reserve", "host_memory") and isinstance(value, int)
    return spell_bytes(value) if is_size else str(value)
