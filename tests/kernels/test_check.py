"""The check that `backend="auto"` makes of the CPU kernels."""

import functools

import jax
import pytest

from jaxboost.kernels import dispatch
from jaxboost.kernels.cpu import check
from jaxboost.kernels.cpu.backend import Cpu

CPU = Cpu(threads=2)
FAULTS = {
    "start": lambda found: (found[0], found[1] + 1),
    "leaf_of_row": lambda leaf: leaf.at[7].set(1 - leaf[7]),
    "split": lambda rows: rows._replace(order=rows.order[::-1]),
    "build_histograms": lambda histograms: histograms.at[3, 0, 1, 5].add(1),
    "best_splits": lambda best: best._replace(last_left=best.last_left + 1),
    "leaf_sums": lambda sums: sums.at[0, 1, 1].add(1),
    "gradient_sums": lambda sums: sums.at[3, 0, 1].add(1),
}


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def faulty(kernel):
    def run(self, *args):
        return FAULTS[kernel](getattr(CPU, kernel)(*args))

    return type("Faulty", (Cpu,), {kernel: run})(threads=2)


@pytest.mark.parametrize("kernel", FAULTS)
def test_the_check_names_a_faulty_kernel(kernel):
    with pytest.raises(RuntimeError, match=f"results of {kernel} differ"):
        check.compare(faulty(kernel))


def test_a_pass_is_kept_on_disk_and_a_failure_is_not(monkeypatch, tmp_path):
    check.compare(CPU)
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        with pytest.raises(RuntimeError):
            check.check(faulty("start"))
    check.check(CPU)
    check.check(faulty("start"))


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 1024 bytes"),
        jax.errors.JaxRuntimeError("INTERNAL: A jaxboost CPU kernel ran out of memory."),
    ],
)
def test_a_lack_of_memory_is_not_remembered(monkeypatch, error):
    errors = [error]

    def fail_once():
        if errors:
            raise errors.pop()

    monkeypatch.setattr(dispatch, "_works", functools.cache(dispatch._works.__wrapped__))
    monkeypatch.setitem(dispatch._CHECKS, "cpu", fail_once)
    with pytest.raises(type(error)):
        dispatch.Kernels.choose("auto", "cpu", None, portable=False)
    assert isinstance(dispatch.Kernels.choose("auto", "cpu", None, portable=False).backend, Cpu)
