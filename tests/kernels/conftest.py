import pytest

from steelyard.backends.cpu.native import LEVEL_VARIABLE, LEVELS, supported_levels


@pytest.fixture(params=[*LEVELS, pytest.param("cuda", marks=pytest.mark.cuda)])
def kernels(request, monkeypatch):
    """The name of a fast back end, with each of the CPU's instruction sets forced in turn."""
    if request.param == "cuda":
        return "cuda"
    if request.param not in supported_levels():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv(LEVEL_VARIABLE, request.param)
    return "cpu"
