import jax
import pytest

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
