"""Saved records: their format, and the two thresholds."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from steelyard import Refused
from steelyard.bench import record as records
from steelyard.errors import Unreadable
from support.command import steelyard

VERSION_1 = Path(__file__).with_name("record-v1.json")
DOCS = Path(__file__).parents[2] / "docs"


def edited(tmp_path, **sections):
    values = json.loads(VERSION_1.read_text())
    for key, change in sections.items():
        values[key] = values[key] | change if isinstance(change, dict) else change
    (tmp_path / "record.json").write_text(json.dumps(values), "utf-8-sig")
    return records.read(tmp_path / "record.json")


def test_version_1_opens_whole():
    record = records.read(VERSION_1)
    assert asdict(record) == json.loads(VERSION_1.read_text()) | {"layout": None, "mixed": None, "host": None}
    assert (record.prefill.tok_s, record.prefill.ceiling_tok_s, record.current) == (200, 500, False)


def test_a_saved_record_is_what_was_printed_and_describes_todays_code(tiny_folder, tmp_path):
    flags = "--prompt", "8", "--generate", "4", "--repeats", "2", "--device", "cpu"
    printed = steelyard("bench", tiny_folder, *flags, "--save", tmp_path / "r.json", "--json").json
    read = steelyard("bench", "--read", tmp_path / "r.json", "--json").json
    assert (read.pop("file"), read) == (str(tmp_path / "r.json"), printed)
    assert (read["current"], len(read["decode"]["seconds"]), read["format_version"]) == (True, 2, 1)
    assert "other code" in steelyard("bench", "--read", VERSION_1).stdout


def test_only_a_record_of_the_mixed_load_needs_version_2(tiny_folder, tmp_path):
    flags = "--prompt", "16", "--generate", "4", "--batch", "4", "--device", "cpu", "--threads", "1"
    printed = steelyard("bench", tiny_folder, "--mixed", *flags, "--save", tmp_path / "r.json", "--json").json
    record = records.read(tmp_path / "r.json")
    assert record.summary() == printed and list(record.phases) == ["mixed"]
    assert (record.format_version, record.mixed.requests, record.mixed.tokens) == (2, 6, 24)
    assert 6 * 4 <= record.mixed.prompt_tokens <= 6 * 28 and record.mixed.tok_s < record.mixed.ceiling_tok_s


def test_any_change_to_a_source_file_changes_the_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_PACKAGE", tmp_path)
    digests = set()
    for name in ("a.py", "b.c", "c.h", "d.cuh"):
        (tmp_path / name).write_text("x")
        digests.add(records.code_digest.__wrapped__())
    assert len(digests) == 4


@pytest.mark.parametrize(("phase", "at_the_peak", "words"), [("decode", 0.5, "GB/s"), ("prefill", 1.0, "TOP/s")])
def test_a_record_beyond_its_own_hard_peak_is_refused(phase, at_the_peak, words, tmp_path):
    """Decode must read 10 GB from memory, at 20 GB/s at most; prefill has 1 TOP to do, at 1 TOP/s."""
    edited(tmp_path, **{phase: {"seconds": [9, 9, 1.001 * at_the_peak]}})
    with pytest.raises(Refused, match=f"contradicts itself.*{phase}.*{words}") as refusal:
        edited(tmp_path, **{phase: {"seconds": [9, 9, 0.999 * at_the_peak]}})
    assert type(refusal.value) is Refused


def test_a_record_that_only_beats_its_floor_is_flagged_kept_and_shown_unclamped(tmp_path):
    assert list(edited(tmp_path, decode={"seconds": [1.1 * 0.951]}).flags()) == []
    assert list(edited(tmp_path, decode={"seconds": [1.1 * 0.949]}).flags())
    edited(tmp_path, decode={"seconds": [0.55]})
    assert (
        "| 18.2 | 9.1 | 200% (flagged) | 2.5 | 2.00 (2.00 to 2.00) |"
        in steelyard("bench", "--read", tmp_path, "--markdown").stdout
    )


def test_a_streaming_bandwidth_is_no_hard_peak_for_a_model_that_fits_in_cache(tmp_path):
    quick = {"seconds": [0.05]}
    assert list(edited(tmp_path, decode=quick, machine={"cache_bytes": 1_200_000_000}).flags())
    with pytest.raises(Refused, match="contradicts"):
        edited(tmp_path, decode=quick)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"format_version": None}, "not a benchmark record"),
        ({"decode": {"seconds": []}}, "times above zero"),
        ({"decode": {"seconds": [float("nan")]}}, "decode: seconds"),
        ({"machine": {"hard_bandwidth": "fast"}}, "hard_bandwidth"),
        ({"model": None}, "model is missing"),
    ],
)
def test_a_damaged_or_newer_record_is_named(change, words, tmp_path):
    with pytest.raises(Unreadable, match=words):
        edited(tmp_path, **change)


@pytest.mark.parametrize("machine", ["h100", "h100-formats", "h100-vulkan", "avx2", "avx512", "formats"])
def test_the_tables_of_the_docs_are_generated_from_their_records(machine):
    table = steelyard("bench", "--read", DOCS / "records" / machine, "--markdown").stdout
    assert f"\n\n{table}\n" in (DOCS / "performance.md").read_text() + "\n"
