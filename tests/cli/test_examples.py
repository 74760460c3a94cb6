"""The examples of the docs, as they are written. Tiny models stand in, in folders that have the real ones' names."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import chat, retrieval, seeing, tiny, zoo
from support.lora import Lora
from support.quantize import quantize
from support.serving import serve_command
from support.tiers import slow_unless
from support.vulkan import why_no_vulkan

ROOT = Path(__file__).parents[2]
ADDRESS = "http://127.0.0.1:8000"
# These install, test or measure the project, or need a second machine.
NOT_RUN = (
    "STEELYARD_TEST_",
    "python3 -m venv",
    "pip install",
    "python setup.py",
    "python benchmarks/",
    "pytest",
    "steelyard selftest",
    ".ci/",
    ".venv/",
    "export PIP_",
    "torchrun",
)


def blocks(language, pages="*"):
    texts = [path.read_text() for path in sorted([*ROOT.glob(f"{pages}.md"), *ROOT.glob(f"docs/{pages}.md")])]
    return [block for text in texts for block in re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.M)]


LINES = [line.partition("  #")[0].strip() for block in blocks("sh") for line in block.splitlines()]
LINES += re.findall(r"^\$ (.*)", (ROOT / "README.md").read_text(), re.M)
SERVERS = [line for line in LINES if line.startswith("steelyard serve")]
CLIENTS = [line for line in LINES if ADDRESS in line]
OTHERS = [line for line in LINES if line not in SERVERS + CLIENTS and not line.startswith(NOT_RUN)]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    home = tmp_path_factory.mktemp("examples")
    small = {"num_key_value_heads": 3, "intermediate_size": 192, "max_position_embeddings": 1024}
    models = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.build(**small),
        "Qwen/Qwen3-8B": tiny.build("qwen3", **tiny.WIDE | {"num_attention_heads": 8, "head_dim": 32}),
        "Qwen/Qwen3-30B-A3B": zoo.build("qwen3_moe"),
    }
    smol, dense, _ = (chat.add_tokenizer(tiny.save(model, home / name)) for name, model in models.items())
    (smol / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(200, 240)]}))  # short replies
    for name, same in {
        "HuggingFaceTB/SmolLM2-360M-Instruct": smol,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": smol,
        "MODEL": smol,
        "deepseek-ai/DeepSeek-V3": dense,
    }.items():
        shutil.copytree(same, home / name)
    lora = Lora(models["HuggingFaceTB/SmolLM2-135M-Instruct"])
    lora.save(home / "sql")
    lora.save_gguf(home / "law.gguf")
    seeing.Seeing("idefics3", home / "HuggingFaceTB/SmolVLM-256M-Instruct")
    seeing.picture(60, 40).save(home / "photo.jpg")
    retrieval.embedder(home / "sentence-transformers/all-MiniLM-L6-v2")
    retrieval.reranker(home / "cross-encoder/ms-marco-MiniLM-L6-v2")
    for name in ("model", "small", "large"):
        tiny.save_gguf(tiny.build(num_hidden_layers=1), home / f"{name}.gguf")
    for name, text in zip(("my-card.toml", "fleet.toml"), blocks("toml", "devices"), strict=True):
        (home / name).write_text(text)
    (home / "notes.txt").write_text("A steelyard is a balance with arms of unequal length.")
    quantize(smol, home / "smol-r4", "r4")
    return home


@pytest.fixture
def home(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "home"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def run(line):
    if absent := [tool for tool in ("llama-bench", "curl") if tool in line and not shutil.which(tool)]:
        pytest.skip(f"{absent[0]} is not installed")
    if "--device vulkan" in line and why_no_vulkan():
        pytest.skip(why_no_vulkan())
    result = subprocess.run(line, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def is_quick(line):
    return not re.search(r"\b(bench|probe|quantize|audit)\b|\brun .*(--tp|vulkan)", line)


@pytest.mark.parametrize("line", slow_unless(is_quick, OTHERS))
def test_a_command(home, line):
    if "quantize" in line:
        shutil.rmtree("smol-r4")
    run(line)


@pytest.mark.slow
@pytest.mark.parametrize("line", SERVERS)
def test_a_server_and_its_clients(home, line):
    with serve_command(*shlex.split(line)[2:]) as served:
        assert served.http.get("/health").status_code == 200
        if "--swap-to" in line:
            (swap,) = (each for each in CLIENTS if each.startswith("curl"))
            assert "error" not in run(swap.replace(ADDRESS, served.url))
        elif "MiniLM" in line:
            client, without_a_server = blocks("python", "retrieval")
            exec(client.replace(ADDRESS, served.url) + without_a_server, names := {})
            assert names["reply"].data[1].embedding == names["vectors"][1].tolist() and len(names["scores"]) == 2
        elif "360M" in line:
            (load,) = (each for each in CLIENTS if each.startswith("steelyard"))
            assert "throughput" in run(load.replace(ADDRESS, served.url))
            (client,) = blocks("python", "serving")
            exec(client.replace(ADDRESS, served.url), names := {})
            assert names["reply"].usage.completion_tokens
            (client,) = blocks("python", "apis/openai")
            exec(client.replace(ADDRESS, served.url), names := {})
            assert names["chunk"].choices[0].finish_reason
            for page in ("apis/anthropic", "apis/ollama"):
                (client,) = blocks("python", page)
                exec(client.replace(ADDRESS, served.url), names := {})
                assert names["reply"].model.startswith("tiny")


@pytest.mark.filterwarnings("ignore:the model was made for")
def test_the_python_api(home):
    names = {}
    for example in blocks("python", "usage"):
        exec(example, names)
    assert names["logits"].shape == (3, tiny.SHAPE["vocab_size"])


def test_choosing_an_adapter(home, capsys):
    (example,) = blocks("python", "adapters")
    exec(example, {})
    from_peft, from_gguf, base = capsys.readouterr().out.splitlines()
    assert from_peft == from_gguf != base


def test_auditing_a_torch_model():
    (example,) = blocks("python", "audit")
    exec(example, names := {"model": tiny.build()})
    assert names["report"].duplicated_bytes == 0


def test_the_family_that_is_quoted():
    (example,) = blocks("python", "adding-a-model")
    assert example.split("\n\n\n")[1] in (ROOT / "src/steelyard/models/mistral.py").read_text()
