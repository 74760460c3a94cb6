import pytest

from steelyard.backends.cpu.native import LEVEL_VARIABLE, LEVELS, supported_levels
from support.vulkan import IN_SHARED_TESTS


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    """Parametrized last, `kernels` varies fastest: a case's instruction sets run back to back and share its twin."""
    if "kernels" in metafunc.fixturenames:
        gpus = [pytest.param("cuda", marks=pytest.mark.cuda), *IN_SHARED_TESTS]
        metafunc.parametrize("kernels", [*LEVELS, *gpus], indirect=True)


@pytest.fixture
def kernels(request, monkeypatch):
    """The name of a fast back end, with each of the CPU's instruction sets forced in turn."""
    if request.param in ("cuda", "vulkan"):
        return request.param
    if request.param not in supported_levels():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv(LEVEL_VARIABLE, request.param)
    return "cpu"
