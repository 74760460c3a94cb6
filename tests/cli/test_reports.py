"""The plan as bars on a terminal, and the table of models."""

import re
from pathlib import Path

import pytest

from support.command import steelyard
from support.headers import config_only


def test_the_terminal_has_a_bar_for_each_rank(tmp_path):
    result = steelyard("plan", config_only(tmp_path, "qwen3"), "--device", "h100", "--tp", "2", "--pp", "2")
    assert re.findall(r"rank (\d) +█+▓+", result.stdout) == ["0", "1", "2", "3"]
    assert "another engine may place things otherwise" in result.stderr


def test_the_docs_table_of_models_is_the_generated_one():
    docs = (Path(__file__).parents[2] / "docs/models.md").read_text()
    tables = "".join(line for line in docs.partition("\n## ")[0].splitlines(True) if line.startswith("|"))
    assert tables == steelyard("models", "--markdown").stdout.replace("\n\n", "\n"), "run `steelyard models --markdown`"


@pytest.mark.slow
def test_models_says_what_the_planner_does():
    rows = {(r["family"], r["container"], r["format"]): r for r in steelyard("models", "--json").json["models"]}
    for key in (("qwen3", "GGUF", "IQ2_S"), ("gpt_oss", "GGUF", "Q8_0"), ("qwen3", "safetensors", "NVFP4")):
        assert rows[key]["planned"]
        assert rows[key]["runs_on"] == ["reference", "cpu", *["vulkan"] * (key[2] == "Q8_0"), "cuda"]
    assert rows["qwen3", "GGUF", "Q8_K"]["runs_on"] == []
