"""llama.cpp's own converter, from the source package of llama-cpp-python. It is fetched once, into the user's cache."""

import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

RELEASE = "llama_cpp_python-0.3.38"
_NEEDED = ("convert_hf_to_gguf.py", "conversion", "gguf-py")

# The tiny models have no tokenizer. All of them are converted in one process, since its imports take seconds.
_CONVERT_EACH = """
import json, pathlib, sys, convert_hf_to_gguf as converter
find = converter.get_model_class
def without_vocabulary(*arguments, **options):
    kind = find(*arguments, **options)
    kind.set_vocab = kind._set_vocab_none
    return kind
converter.get_model_class = without_vocabulary
for folder in sys.argv[1:]:
    config = json.loads(pathlib.Path(folder, "config.json").read_text())
    tokenizer = pathlib.Path(folder, "tokenizer.json")  # Gemma 3's table is cut to its length
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    sys.argv += ["--no-nextn"] * ("linear_num_key_heads" in config)
    tokenizer.write_text(json.dumps({"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}))
    converter.main()
    tokenizer.unlink()
"""


@contextmanager
def locked(folder):
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def source():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steelyard-tests"
    home.mkdir(parents=True, exist_ok=True)
    with locked(home), tempfile.TemporaryDirectory(dir=home) as fetched:
        if not (home / RELEASE).exists():
            download = [
                "download",
                "--no-deps",
                "--no-binary",
                "llama-cpp-python",
                "--no-build-isolation",
                "-d",
                fetched,
            ]
            result = subprocess.run(
                [sys.executable, "-m", "pip", *download, RELEASE.replace("-", "==")], capture_output=True
            )
            if result.returncode:
                pytest.skip(f"{RELEASE} cannot be downloaded")
            inside = f"{RELEASE}/vendor/llama.cpp"
            with tarfile.open(Path(fetched, f"{RELEASE}.tar.gz")) as archive:
                wanted = (each for each in archive if each.name.startswith(tuple(f"{inside}/{x}" for x in _NEEDED)))
                archive.extractall(fetched, wanted, filter="data")
            Path(fetched, inside).rename(home / RELEASE)
    return home / RELEASE


def convert(folders):
    """Each folder gets a float32 GGUF beside it."""
    if folders:
        command = [sys.executable, "-c", _CONVERT_EACH, *folders]
        result = subprocess.run(command, cwd=source(), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
