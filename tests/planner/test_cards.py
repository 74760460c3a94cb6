import re
from itertools import pairwise
from pathlib import Path

import pytest

from steelyard.errors import Unreadable
from steelyard.planner.cards import MAX_FILE_BYTES, Card, builtin_cards, find_card, read_cards
from steelyard.units import show_bytes

DOCS = (Path(__file__).parents[2] / "docs" / "devices.md").read_text(encoding="utf-8")
MEMORY = 'memory = "24 GiB"\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cards(path)

    return read


def test_h100_has_the_figures_of_a_real_card():
    card = builtin_cards()["h100"]
    assert (card.product, card.memory, card.cuda_capability) == ("NVIDIA H100 80GB HBM3", 81559 << 20, (9, 0))
    assert (card.bandwidth, card.link) == (3350e9, 450e9)
    assert card.peaks == {"f32": 67e12, "bf16": 989e12, "fp8": 1979e12, "int8": 1979e12}


def test_every_maker_is_present():
    cards = builtin_cards().values()
    assert len(cards) >= 24
    assert {card.product.split()[0] for card in cards} == {"NVIDIA", "AMD", "Intel", "Apple", "Tenstorrent"}


def test_builtin_cards_are_sourced_and_consistent():
    for name, card in builtin_cards().items():
        assert card.source.startswith("https://") and card.note and card.bandwidth, name
        assert (card.cuda_capability is not None) == card.product.startswith("NVIDIA"), name
        assert card.link is None or card.link < card.bandwidth, name
        narrowing = [card.peaks[dtype] for dtype in ("f32", "bf16", "fp8", "fp4") if dtype in card.peaks]
        assert all(wide < narrow for wide, narrow in pairwise(narrowing)), name
        for typed in (name, card.product, *card.aliases):
            assert find_card(typed, builtin_cards()) is card


def test_docs_list_the_builtin_cards():
    def rate(value):
        return f"{value / 1e9:g} GB/s" if value else "unknown"

    expected = [
        f"| `{card.name}` | {card.product} | {show_bytes(card.memory)} | {rate(card.bandwidth)} | {rate(card.link)} "
        f"| {', '.join(card.peaks) or 'none'} |"
        for card in builtin_cards().values()
    ]
    assert re.findall(r"^\| `.*", DOCS.partition("## Built-in devices")[2], re.MULTILINE) == expected


def test_docs_examples_read(read):
    one, several = map(read, re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL))
    peaks = {"f32": 82.6e12, "bf16": 165e12, "int8": 660e12}
    assert one == {"mine": Card("mine", "mine", 24 << 30, 1008e9, 32e9, peaks, (8, 9), "", "")}
    assert {name: card.peaks for name, card in several.items()} == {"laptop": {}, "server": {"bf16": 989e12}}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("RTX 4090", "rtx-4090"),
        ("rtx4090", "rtx-4090"),
        ("4090", "rtx-4090"),
        ("4070", "rtx-4070"),
        ("4070 Ti", "rtx-4070-ti"),
        ("9070xt", "rx-9070-xt"),
        ("4060 ti", None),  # which is sold in two sizes
        (" H100_PCIe ", "h100-pcie"),
        ("h100-sxm", "h100"),
        ("a10", "a10"),
        ("a10g", None),
        ("p100", None),  # NVIDIA's P100 is not Tenstorrent's p100a
        ("100", None),
        ("max", None),
        ("", None),
    ],
)
def test_names_as_people_type_them(typed, name):
    card = find_card(typed, builtin_cards())
    assert (card and card.name) == name


def test_an_ambiguous_number_finds_nothing_and_a_name_beats_an_alias(read):
    cards = {**builtin_cards(), **read(f"[modded-4090]\n{MEMORY}[gb10]\n{MEMORY}")}
    assert find_card("4090", cards) is None
    assert find_card("GB10", cards).name == "gb10"


def test_only_memory_is_required(read):
    assert read(MEMORY) == {"mine": Card("mine", "mine", 24 << 30, None, None, {}, None, "", "")}


def test_one_device_with_a_name_and_a_table_of_peaks(read):
    cards = read(f'name = "Box"\n{MEMORY}CUDA-Capability = 12.0\n[peaks]\nFP16 = 1e14\nbf16 = 1e14\nfp32 = 5e13')
    assert cards["Box"].peaks == {"bf16": 1e14, "f32": 5e13}
    assert cards["Box"].cuda_capability == (12, 0)


def test_a_file_saved_on_windows(read):
    text = f'[a]\n{MEMORY}product = "Café"\n'
    assert read(text.replace("\n", "\r\n").encode("utf-8-sig")) == read(text)


@pytest.mark.parametrize(
    ("written", "memory"),
    [
        ('"24GB"', 24 * 10**9),
        ('"24gb"', 24 * 10**9),
        ('"24G"', 24 << 30),
        ("2.4e10", 24 * 10**9),
        ("25769803776", 24 << 30),
    ],
)
def test_memory_as_written(read, written, memory):
    found = read(f"memory = {written}")["mine"].memory
    assert (found, type(found)) == (memory, int)


@pytest.mark.parametrize(
    "written",
    ['"1,008 GB/s"', '"1008GBps"', '"1.008 TB/s"', '"1008\u00a0GB / sec"', "1.008e12", '"1.008e12"', "1008000000000"],
)
def test_bandwidth_as_written(read, written):
    assert read(f"{MEMORY}bandwidth = {written}")["mine"].bandwidth == 1008e9


@pytest.mark.parametrize(
    "written",
    ['"1,321.5 TFLOPS"', '"1321.5 TFLOPs/s"', '"1321.5tops"', '"1.3215 PFLOP/s"', '"1321500 GOP/s"', "1.3215e15"],
)
def test_peaks_as_written(read, written):
    assert read(f"{MEMORY}peaks.f16 = {written}")["mine"].peaks == {"bf16": 1321.5e12}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('bandwith = "1 TB/s"', "a.bandwith is not a known key; did you mean bandwidth"),
        ('peaks.tf32 = "1 TFLOPS"', "a.peaks.tf32 is not a known key"),
        ('Memory = "8 GiB"', "a.memory is given twice"),
        ('link = "400 Gb/s"', "a.link .* means bits"),
        ('link = "400 gbps"', "a.link .* means bits"),
        ('link = "400 GBit/s"', "a.link .* means bits"),
        ('link = "400000000000 bps"', "a.link .* means bits"),
        ("bandwidth = 3350", "a.bandwidth .* implausibly small"),
        ("peaks.bf16 = 989", "a.peaks.bf16 .* implausibly small"),
        ('bandwidth = "1,008 TB/s"', "a.bandwidth .* implausibly large"),
        ("bandwidth = inf", "a.bandwidth .* implausibly large"),
        ('bandwidth = "3.350 GB/s"', "a.bandwidth .* thousands or decimals"),
        ('bandwidth = "0,864 TB/s"', "a.bandwidth .* dot for decimals"),
        ('bandwidth = "3,35 TB/s"', "a.bandwidth .* dot for decimals"),
        ("bandwidth = 0", "a.bandwidth .* positive"),
        ("bandwidth = -1e12", "a.bandwidth .* positive"),
        ("bandwidth = nan", "a.bandwidth .* positive"),
        ("bandwidth = [1e12]", "a.bandwidth .* positive"),
        ('bandwidth = "165 TFLOPS"', "a.bandwidth .*1008 GB/s"),
        ('peaks.bf16 = "1 TB/s"', "a.peaks.bf16 .*165 TFLOP/s"),
        ('peaks = "165 TFLOPS"', "a.peaks .* for each dtype"),
        ("peaks = { bf16 = 1e14, fp16 = 2e14 }", "a.peaks.fp16 is a second, different rate"),
        ("cuda_capability = 89", "a.cuda_capability .* major and minor"),
        ("product = 4090", "a.product .* in quotes"),
        ('aliases = [""]', "no name"),
    ],
)
def test_a_bad_value_is_refused_with_its_file_and_key(read, line, message):
    with pytest.raises(Unreadable, match=rf"mine\.toml: .*{message}"):
        read(f"[a]\n{MEMORY}{line}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "describes no device"),
        ("memory = 24GB", "not valid TOML.*line 1"),
        ("memory = 24576", "memory .* implausibly small"),
        ('memory = "16 Gb"', "memory .* means bits"),
        ('[a]\nbandwidth = "1 TB/s"', "a.memory is missing"),
        (f"{MEMORY}[peak]\nbf16 = 1e14", r"memory is outside any device, yet \[peak\]"),
        (f"[a]\n{MEMORY}[peaks]\nbf16 = 1e14", r"peaks is outside any device.*\[name.peaks\]"),
        (f"[my-card]\n{MEMORY}[My_Card]\n{MEMORY}", "my-card and My_Card both answer"),
        (MEMORY.encode("utf-16"), "save it as UTF-8"),
        pytest.param(MEMORY + "#" * MAX_FILE_BYTES, "over 1 MiB", id="too large"),
    ],
)
def test_a_bad_file_is_refused_by_name(read, content, message):
    with pytest.raises(Unreadable, match=rf"mine\.toml.*{message}"):
        read(content)


def test_a_missing_file_is_refused_by_name(tmp_path):
    with pytest.raises(Unreadable, match=r"absent\.toml cannot be read"):
        read_cards(tmp_path / "absent.toml")
