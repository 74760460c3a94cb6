"""Typed reads of a model's config. A value that we read and cannot honour is refused by name."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from steelyard.errors import Refused
from steelyard.spec.weights import MAX_COUNT

MAX_LAYERS = 2048


def _is_number(value: Any, above: float) -> bool:
    return type(value) in (int, float) and above < value < 1e38


def _is_count(value: Any) -> bool:
    return type(value) in (int, bool) and 0 <= value <= MAX_COUNT


class Header(Protocol):
    """What a checkpoint says of one stored tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Yarn:
    """YaRN as a user asks for it, for a model whose config does not."""

    factor: float
    original_context: int | None = None  # that the model was trained at; by default, the config's


@dataclass(frozen=True)
class Config:
    """A model's config. Its keys are those of `transformers`, also where they were translated from a GGUF."""

    values: Mapping[str, Any]
    origin: str
    from_gguf: bool = False
    names: Collection[str] = ()  # of the stored tensors: only for choosing between known ways to store one thing
    headers: Mapping[str, Header] = field(default_factory=dict)  # likewise, of the files that were read
    yarn: Yarn | None = None

    @property
    def from_mlx(self) -> bool:
        """Whether mlx-lm quantized the checkpoint. Like llama.cpp's converter, it splits and shifts some weights."""
        settings = self.values.get("quantization")
        return isinstance(settings, dict) and "bits" in settings

    def stacks_experts(self, habit: bool) -> bool:
        """Whether experts are 3-D tensors, with gate and up in one. `habit` is the answer where no names are known."""
        if self.from_mlx:
            return False
        return self._stacked_experts if self.names else habit

    @cached_property
    def _stacked_experts(self) -> bool:
        return any(".experts.down_proj" in name or ".ffn_gate_up_exps." in name for name in self.names)

    def with_defaults(self, /, **defaults: Any) -> "Config":
        """A copy in which keys that are left out take these defaults. A null stays null, as in `transformers`."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, /, **values: Any) -> "Config":
        return replace(self, values={**self.values, **values})

    def with_aliases(self, /, **aliases: str) -> "Config":
        """A copy in which each key takes the value of its alias, where the config has one under that name."""
        return self.with_values(**{key: self.values[alias] for key, alias in aliases.items() if self.has(alias)})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def first(self, *keys: str) -> str:
        """The first of a key's spellings that has a value, or else the last."""
        return next((key for key in keys if self.has(key)), keys[-1])

    def refuse(self, key: str, wanted: str) -> Refused:
        found = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return Refused(f"{self.origin}: {key} {found}; it must be {wanted}")

    def _get(self, key: str, otherwise: Any) -> Any:
        return self.values[key] if self.has(key) else otherwise

    def count(self, key: str, otherwise: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        value = self._get(key, otherwise)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self.refuse(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def counts(self, key: str) -> list[int]:
        """A list of whole numbers, empty where left out."""
        value = self._get(key, [])
        items = value.tolist() if hasattr(value, "tolist") else value  # a GGUF's array
        if not isinstance(items, list) or not all(map(_is_count, items)):
            raise self.refuse(key, "a list of whole numbers")
        return [int(item) for item in items]

    def number(self, key: str, otherwise: float | None = None, *, above: float = 0) -> float:
        value = self._get(key, otherwise)
        if not _is_number(value, above):
            raise self.refuse(key, "a number" if above == -math.inf else f"a number above {above:g}")
        return float(value)

    def numbers(self, key: str, length: int, *, above: float = 0) -> list[float]:
        items = self.values.get(key)
        if not isinstance(items, list) or len(items) != length or not all(_is_number(item, above) for item in items):
            raise self.refuse(key, f"a list of {length} numbers above {above:g}")
        return items

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def flag(self, key: str, otherwise: bool = False) -> bool:
        value = self._get(key, otherwise)
        if type(value) is not bool:
            raise self.refuse(key, "true or false")
        return value

    def choice(self, key: str, known: Collection[str], otherwise: str | None = None) -> str:
        value = self._get(key, otherwise)
        if not isinstance(value, str) or value not in known:
            raise self.refuse(key, f"one that Steelyard knows: {', '.join(known)}")
        return value

    def require(self, key: str, value: float | str, reason: str) -> None:
        """Refuse a key that is set to anything but the one value that we can honour."""
        found = self._get(key, value)
        if not isinstance(found, int | float | str) or found != value:
            raise self.refuse(key, f"{json.dumps(value)}: {reason}")

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            raise self.refuse(key, "an object")
        return replace(self, values=value, origin=f"{self.origin}, in {key}")

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=MAX_LAYERS)
