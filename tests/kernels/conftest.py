import jax
import pytest

from jaxboost.kernels.dispatch import load
from tests.kernels import simulator


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            jax.devices("cuda")
        except RuntimeError:
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def simulated(monkeypatch):
    """Launches of CUDA kernels go to the simulator."""
    monkeypatch.setattr(jax.ffi, "ffi_call", simulator.ffi_call)


@pytest.fixture(params=["xla", "cpu", "tpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """The TPU's formulation runs on the CPU, and so does the source of the CUDA kernels."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    name, platform = {"tpu": ("xla", "tpu"), "simulated": ("cuda", "cuda")}.get(request.param, (request.param, "cpu"))
    with jax.default_device(jax.devices("cuda" if request.param == "cuda" else "cpu")[0]):
        yield load(name, platform)
