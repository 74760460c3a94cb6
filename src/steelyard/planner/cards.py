"""The devices that can be planned for by name: the built-in table, and a user's own TOML file."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

from steelyard.errors import BadUsage, Unreadable
from steelyard.units import parse_bytes

MAX_FILE_BYTES = 1 << 20

_KEYS = (
    "name",
    "aliases",
    "product",
    "memory",
    "bandwidth",
    "link",
    "peaks",
    "cuda_capability",
    "vulkan",
    "source",
    "note",
)
_DTYPES = {dtype: dtype for dtype in ("f32", "bf16", "fp8", "int8", "fp4")} | {
    "fp32": "f32",
    "float32": "f32",
    "f16": "bf16",
    "fp16": "bf16",
    "float16": "bf16",
    "bfloat16": "bf16",
}
_BITS = re.compile(r"(?i:bits?)|[KMGT]i?b|b ?/|bps")
_DOT_BEFORE_THREE_DIGITS = re.compile(r"[1-9]\d{0,2}\.\d{3}(?![\de])", re.IGNORECASE)
_EXPONENT = re.compile(r"\d+(\.\d+)?e\+?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Card:
    name: str
    product: str
    memory: int
    bandwidth: float | None  # bytes a second
    link: float | None  # bytes a second that one card can send to its peers
    peaks: Mapping[str, float]  # dense operations a second, by dtype; an unknown one is left out
    cuda_capability: tuple[int, int] | None
    source: str
    note: str
    aliases: tuple[str, ...] = ()
    vulkan: bool = False  # it has a driver on Linux with what the vulkan back end needs


@dataclass(frozen=True)
class _Measure:
    unit: str  # what may follow the number, as a pattern; its group is the part that scales
    least: float  # the range is wide: it only catches a forgotten or mistaken unit
    most: float
    example: str


_BYTES_A_SECOND = r"([kmgt]?i?b)(?:/s|/sec|ps)"
_MEMORY = _Measure(r"([kmgt]?i?b?)", 1e6, 1e14, "24 GiB")
_BANDWIDTH = _Measure(_BYTES_A_SECOND, 1e8, 1e15, "1008 GB/s")
_LINK = _Measure(_BYTES_A_SECOND, 1e6, 1e14, "32 GB/s")
_PEAK = _Measure(r"([gtp]?)(?:fl)?op(?:s|s?/s|s?/sec)", 1e8, 5e17, "165 TFLOP/s")
_OPERATIONS = {"": 1, "g": 10**9, "t": 10**12, "p": 10**15}


@cache
def builtin_cards() -> Mapping[str, Card]:
    return MappingProxyType(read_cards(Path(__file__).with_suffix(".toml")))


def read_cards(path: str | Path) -> dict[str, Card]:
    """Read a TOML file. It holds a table for each device, or the keys of one device with no table."""
    path = Path(path)
    document = _read_toml(path)
    if not document:
        raise Unreadable(f'{path} describes no device; it needs at least a line such as memory = "24 GiB"')
    tables = {key: value for key, value in document.items() if isinstance(value, dict) and key.lower() != "peaks"}
    try:
        if not tables:
            cards = [_card(document, path.stem, "")]
        elif loose := [key for key in document if key not in tables]:
            raise BadUsage(
                f"{loose[0]} is outside any device, yet [{next(iter(tables))}] is read as one; give each device "
                "a [name] with its peaks under [name.peaks], or describe one device with no table but [peaks]"
            )
        else:
            cards = [_card(table, name, f"{name}.") for name, table in tables.items()]
        _check_distinct(cards)
    except BadUsage as error:
        raise Unreadable(f"{path}: {error}") from None
    return {card.name: card for card in cards}


def find_card(name: str, cards: Mapping[str, Card]) -> Card | None:
    """Find a card by name, else by alias or product, else by a number such as 4070 Ti. None unless just one matches."""
    wanted = _normalized(name)
    found = (
        [card for key, card in cards.items() if key == name]
        or [card for key, card in cards.items() if _normalized(key) == wanted]
        or [card for card in cards.values() if wanted in map(_normalized, (*card.aliases, card.product))]
        or [card for key, card in cards.items() if wanted in map(_normalized, re.findall(r"\b\d{4}\b.*", key))]
    )
    return found[0] if len(found) == 1 else None


def similar_names(name: str, names: Iterable[str]) -> list[str]:
    """The names that contain the one that was typed."""
    return [each for each in names if _normalized(name) in _normalized(each)]


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise Unreadable(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, the limit for a file of devices")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Unreadable(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Unreadable(f'{path} is not valid TOML: {error}; a line looks like memory = "24 GiB"') from None


def _check_distinct(cards: list[Card]) -> None:
    owners: dict[str, Card] = {}
    for card in cards:
        for name in (card.name, *card.aliases):
            if not _normalized(name):
                raise BadUsage(f'{name!r} is no name for a device; give one such as "my-card"')
            owner = owners.setdefault(_normalized(name), card)
            if owner is not card:
                raise BadUsage(f"{owner.name} and {card.name} both answer to {name!r}; rename one")


def _card(table: dict[str, Any], default_name: str, prefix: str) -> Card:
    fields = _known(table, _KEYS, prefix)
    if "memory" not in fields:
        raise BadUsage(f'{prefix}memory is missing; add a line such as memory = "24 GiB"')

    def text(key: str, default: str = "") -> str:
        joined = " ".join(_strings(fields.get(key, ""), prefix + key))
        return " ".join(joined.split()) or default

    def rate(key: str, measure: _Measure) -> float | None:
        return _quantity(fields[key], prefix + key, measure) if key in fields else None

    name = text("name", default_name)
    return Card(
        name=name,
        product=text("product", name),
        memory=int(_quantity(fields["memory"], f"{prefix}memory", _MEMORY)),
        bandwidth=rate("bandwidth", _BANDWIDTH),
        link=rate("link", _LINK),
        peaks=_peaks(fields.get("peaks", {}), f"{prefix}peaks"),
        cuda_capability=_capability(fields.get("cuda_capability"), f"{prefix}cuda_capability"),
        source=text("source"),
        note=text("note"),
        aliases=_strings(fields.get("aliases", []), f"{prefix}aliases"),
        vulkan=_flag(fields.get("vulkan", False), f"{prefix}vulkan"),
    )


def _known(table: dict[str, Any], keys: Collection[str], prefix: str) -> dict[str, Any]:
    """The table with its keys in our spelling. A key that was ignored would be a figure silently lost."""
    fields = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in keys:
            close = "".join(f"did you mean {match}? " for match in get_close_matches(key, keys, n=1))
            raise BadUsage(f"{prefix}{written} is not a known key; {close}the keys there are {', '.join(keys)}")
        if key in fields:
            raise BadUsage(f"{prefix}{key} is given twice; keep one")
        fields[key] = value
    return fields


def _strings(value: Any, key: str) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise BadUsage(f"{key} is {value!r}; give text in quotes")
    return tuple(items)


def _flag(value: object, key: str) -> bool:
    if not isinstance(value, bool):
        raise BadUsage(f"{key} is {value!r}; give true or false, without quotes")
    return value


def _peaks(table: object, key: str) -> dict[str, float]:
    if not isinstance(table, dict):
        raise BadUsage(f'{key} is {table!r}; give a rate for each dtype, such as {{ bf16 = "165 TFLOP/s" }}')
    peaks: dict[str, float] = {}
    for written, value in _known(table, _DTYPES, f"{key}.").items():
        dtype = _DTYPES[written]
        rate = _quantity(value, f"{key}.{written}", _PEAK)
        if peaks.setdefault(dtype, rate) != rate:
            raise BadUsage(
                f"{key}.{written} is a second, different rate for {dtype}; keep one (the rate with 32-bit accumulation)"
            )
    return peaks


def _capability(value: object, key: str) -> tuple[int, int] | None:
    if value is None:
        return None
    if match := re.fullmatch(r"([1-9]\d?)\.(\d)", str(value).strip()):
        return int(match[1]), int(match[2])
    raise BadUsage(f'{key} is {value!r}; give the major and minor number, such as "8.9"')


def read_bandwidth(value: object, key: str) -> float:
    """Read bytes a second as a card's file has them, such as "80 GB/s"."""
    return _quantity(value, key, _LINK)


def _quantity(value: object, key: str, measure: _Measure) -> float:
    def mistake(fix: str) -> BadUsage:
        return BadUsage(f"{key} is {value!r}; {fix}")

    text = " ".join(str(value).split())
    if _BITS.search(text):  # "Gb" is as often a slip for GB as it is gigabits, so converting would be a guess
        raise mistake(f'a small b means bits: write bytes, as in "{measure.example}" (8 Gb are 1 GB)')
    amount = value if isinstance(value, int | float) else _in_base_units(text, measure)
    if amount is None or not amount > 0:  # the second is true of NaN too
        raise mistake(f'give a positive number, with a dot for decimals, and its unit, such as "{measure.example}"')
    if not measure.least <= amount <= measure.most:
        size = "small" if amount < measure.least else "large"
        raise mistake(f'that is implausibly {size}: check the unit, and write it as in "{measure.example}"')
    if _DOT_BEFORE_THREE_DIGITS.match(text) and amount * 1000 <= measure.most:
        raise mistake("the dot could mark thousands or decimals: leave it out, or add a fourth decimal")
    return float(amount)


def _in_base_units(text: str, measure: _Measure) -> float | None:
    if _EXPONENT.fullmatch(text):
        return float(text)
    match = re.fullmatch(rf"([\d,._]+)(?:{measure.unit})?", re.sub(r" (?=\D)|(?<=/) ", "", text.lower()))
    if not match or text.startswith("0,"):  # in "0,864 TB/s" the comma cannot mark thousands
        return None
    number = match[1]
    scale = match[2] or ""
    try:
        if measure is _PEAK:  # borrows the grammar of sizes, in billionths so that no decimal is lost
            return parse_bytes(f"{number} GB", "") * _OPERATIONS[scale] / 10**9
        return parse_bytes(number + scale, "")
    except BadUsage:
        return None
