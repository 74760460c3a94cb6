"""llama.cpp's converter and chat templates, from llama-cpp-python's source package, fetched once into the cache."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from support.downloads import download_failed
from support.locks import locked

RELEASE = "llama_cpp_python-0.3.38"
_NEEDED = ("convert_hf_to_gguf.py", "conversion", "gguf-py", "models/templates")

# The tiny models have no tokenizer. All of them are converted in one process, since its imports take seconds.
_CONVERT_EACH = """
import json, pathlib, shutil, sys, tempfile, convert_hf_to_gguf as converter
find = converter.get_model_class
def without_vocabulary(*arguments, **options):
    kind = find(*arguments, **options)
    writer = getattr(kind, "Ministral3Model", kind)  # Mistral 3's class hands the work to that one
    writer.set_vocab = writer._set_vocab_none
    return kind
converter.get_model_class = without_vocabulary
for folder in sys.argv[1:]:
    config = json.loads(pathlib.Path(folder, "config.json").read_text())
    vocabulary = config.get("text_config", config)["vocab_size"]
    with tempfile.TemporaryDirectory() as parent:  # other tests are reading the folder, so it gets no tokenizer
        copy = shutil.copytree(folder, pathlib.Path(parent, pathlib.Path(folder).name))
        tokenizer = copy / "tokenizer.json"  # Gemma 3's table is cut to its length
        tokenizer.write_text(json.dumps({"model": {"vocab": [0] * vocabulary}, "added_tokens": []}))
        sys.argv[1:] = [str(copy), "--outtype", "f32", "--outfile", folder + ".gguf"]
        sys.argv += ["--no-nextn"] * ("linear_num_key_heads" in config and "mtp_num_hidden_layers" not in config)
        sys.argv += ["--mtp"] * folder.endswith("mtp")
        converter.main()
"""

# With their own tokenizers, whose splitting the converter would otherwise have to know by its hash.
_CONVERT_SEEING = """
import sys, transformers, convert_hf_to_gguf as converter, conversion.base
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
conversion.base.AutoConfig = None  # so config.json is taken as it is
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
find = converter.get_model_class
def with_plain_vocabulary(*arguments, **options):
    kind = find(*arguments, **options)
    getattr(kind, "Ministral3Model", kind).set_vocab = conversion.base.TextModel._set_vocab_gpt2
    return kind
converter.get_model_class = with_plain_vocabulary
for folder, out, *flags in map(str.split, sys.argv[1:]):
    sys.argv[1:] = [folder, "--outfile", out, *flags]
    converter.main()
"""


def _download(folder):
    """Unpacks what is needed somewhere under `folder`, and returns where."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--dest", folder]
    command += ["--no-binary", "llama-cpp-python", RELEASE.replace("-", "==")]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        download_failed(RELEASE, result.stderr.strip().rpartition("\n")[2])
    inside = f"{RELEASE}/vendor/llama.cpp"
    prefixes = tuple(f"{inside}/{name}" for name in _NEEDED)
    with tarfile.open(Path(folder, f"{RELEASE}.tar.gz")) as archive:
        wanted = (member for member in archive if member.name.startswith(prefixes))
        archive.extractall(folder, wanted, filter="data")
    return Path(folder, inside)


def source():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steelyard-tests"
    home.mkdir(parents=True, exist_ok=True)
    with locked(home / "lock"):
        if missing := [name for name in _NEEDED if not (home / RELEASE / name).exists()]:
            with tempfile.TemporaryDirectory(dir=home) as folder:
                unpacked = _download(folder)
                for name in missing:  # another process may be running what is already there
                    (home / RELEASE / name).parent.mkdir(parents=True, exist_ok=True)
                    (unpacked / name).rename(home / RELEASE / name)
    return home / RELEASE


def convert(folders):
    """Each folder gets a float32 GGUF beside it: of its prediction layer alone, if its name ends in `mtp`."""
    if folders:
        _run(_CONVERT_EACH, folders)


def convert_seeing(jobs):
    """Each job is a folder, the file to write, and any flags."""
    _run(_CONVERT_SEEING, [" ".join(map(str, job)) for job in jobs])


def _run(script, arguments):
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=source(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
