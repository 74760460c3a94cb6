import functools
import gc
import os
import shutil
import signal

import pytest

from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from support.downloads import download_failed
from support.locks import locked
from support.tiers import thinned_out
from support.vulkan import IN_SHARED_TESTS

pytest_plugins = ["support.vulkan"]

gc.set_threshold(100_000)  # or each large header has the collector walk all of torch and transformers, many times

# xdist's workers inherit this. Otherwise torch and BLAS spin on every core in each of them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell's background job inherits SIGINT ignored, and so would every process that a test means to interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def why_no_cuda():
    return "; ".join(find_device(Options(device="cuda")).obstacles)


def pytest_addoption(parser):
    parser.addoption("--thin", action="store_true", help="run no nightly test and a quarter of each sweep, as CI does")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--thin"):
        left_out = thinned_out(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: "lasting_ranks" in item.fixturenames)  # last, so no other test meets those processes


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and why_no_cuda():
        pytest.skip(why_no_cuda())


CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["reference", "cpu", CUDA, *IN_SHARED_TESTS])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", CUDA, *IN_SHARED_TESTS])
def fast_device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny Llama that tests only read."""
    from support import tiny

    return tiny.save(tiny.build(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy of it to damage."""
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def smollm():
    import huggingface_hub

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        download_failed(repo, type(error).__name__)
    return repo


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """One for all the workers of a run."""
    return tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent


@pytest.fixture(scope="session")
def saved(shared_folder):
    """A folder for each family of the zoo, which tests only read."""
    from support import tiny, zoo

    with locked(shared_folder / "saved.lock"):
        for family in zoo.FAMILIES:
            if not (shared_folder / family).exists():
                tiny.save(zoo.build(family), shared_folder / family)
    return {family: shared_folder / family for family in zoo.FAMILIES}


@pytest.fixture(scope="session")
def converted(saved, shared_folder):
    """Each of those as a GGUF."""
    from support import converter

    with locked(shared_folder / "converted.lock"):
        converter.convert([folder for folder in saved.values() if not folder.with_suffix(".gguf").exists()])
    return {family: folder.with_suffix(".gguf") for family, folder in saved.items()}


@pytest.fixture(scope="session")
def lasting_ranks():
    """Ranks' processes serve one load after another, as under torchrun, which spares importing torch for each."""
    from support.lasting_rank import lasting_groups

    with pytest.MonkeyPatch.context() as patch, lasting_groups(patch) as group_of:
        yield group_of
