"""Which backend runs, and what happens when a tuned one does not work."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxboost as jb
from jaxboost.kernels import dispatch
from jaxboost.kernels.cuda.growth import Cuda
from jaxboost.kernels.cuda.launch import TARGET
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.xla.growth import Xla
from jaxboost.kernels.xla.one_hot import OneHot
from tests import common
from tests.kernels.lowering import custom_calls


@pytest.fixture
def unchecked(monkeypatch):
    """No backend has been checked yet, and what is found now is forgotten afterwards."""
    monkeypatch.setattr(dispatch, "_works", functools.cache(dispatch._works.__wrapped__))


def choose(name, platform, portable=False):
    return Kernels.choose(name, platform, None, portable=portable)


def fail(*_, **__):
    raise RuntimeError("out of order")


def test_a_gpu_is_nvidias_if_jax_has_a_cuda_backend(monkeypatch):
    monkeypatch.setattr(dispatch, "_works", lambda platform: True)
    monkeypatch.setattr(jax, "devices", lambda platform: [])
    assert choose("auto", "gpu") == choose("cuda", "gpu") == Kernels(Cuda(), "cuda")
    monkeypatch.setattr(jax, "devices", fail)
    assert choose("auto", "gpu") == Kernels(Xla(loops_are_cheap=False), "rocm")
    with pytest.raises(ValueError, match="backend='cuda' cannot run on a 'rocm' device"):
        choose("cuda", "gpu")


def test_a_tpu_multiplies_matrices():
    assert choose("auto", "tpu").backend == choose("xla", "tpu").backend == OneHot()


def test_auto_warns_once_and_falls_back_but_a_named_backend_does_not(monkeypatch, unchecked):
    monkeypatch.setitem(dispatch._CHECKS, "cuda", fail)
    monkeypatch.setattr(jax, "local_devices", lambda backend: jax.devices())
    with pytest.warns(UserWarning, match="cuda kernels do not work here.*out of order"):
        assert choose("auto", "cuda").backend == Xla(loops_are_cheap=False)
    assert choose("auto", "cuda").backend == Xla(loops_are_cheap=False)
    assert choose("cuda", "cuda", portable=True) == Kernels(Cuda(), "cuda")


@pytest.mark.parametrize(
    ("here", "works", "there", "calls"),
    [
        ("cuda", True, "cuda", {TARGET}),
        ("cuda", True, "cpu", set()),
        ("cuda", False, "cuda", set()),
        ("cpu", True, "cuda", set()),
    ],
)
def test_a_portable_program_has_kernels_only_where_they_were_checked(monkeypatch, here, works, there, calls):
    monkeypatch.setattr(dispatch, "_works", lambda platform: works)
    total = jax.jit(choose("auto", here, portable=True).exact_total)
    assert custom_calls(total.trace(np.ones(9, np.float32)).lower(lowering_platforms=(there,))) == calls


def test_a_fit_survives_cpu_kernels_that_do_not_import(monkeypatch, unchecked):
    X, y = common.table()
    with jax.default_device(jax.devices("cpu")[0]):
        data, config = jb.dataset(X, y), jb.Config(n_estimators=3, max_depth=1, method="newton", intercept=0.0)
        monkeypatch.setitem(sys.modules, "jaxboost.kernels.cpu.backend", None)
        with pytest.raises(ImportError):
            jb.fit(common.squared, data, jb.Config(backend="cpu"))
        with pytest.warns(UserWarning, match="cpu kernels do not work here"):
            model = jb.fit(common.squared, data, config)
    assert (np.diff(model.history["train"]) < 0).all()


def test_the_check_passes_when_first_reached_under_transforms(monkeypatch, unchecked):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", "")  # or an earlier verdict would stand in for it

    def inside(x):
        assert type(choose("auto", "cpu").backend).__name__ == "Cpu"
        return x

    mesh, rows = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2]), PartitionSpec("rows")
    with jax.enable_x64(True), jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"):
        sharded = jax.shard_map(jax.vmap(jax.grad(inside)), in_specs=rows, out_specs=rows)
        jax.jit(lambda: sharded(jnp.ones(2, out_sharding=rows))).trace()
    assert dispatch._works.cache_info().misses == 1
