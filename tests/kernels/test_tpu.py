"""What can be known without a TPU. `test_growth.py` runs its formulation on the CPU."""

import re

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.data import words
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned, Layout
from jaxboost.kernels.xla.one_hot import OneHot
from jaxboost.kernels.xla.powers import exponent_of, power_of_two
from tests import common
from tests.data.test_words import DOUBLES
from tests.kernels.lowering import custom_calls, lower_fit

WIDE_BITCAST = r"bitcast_convert.*[fi]64>"


@pytest.mark.parametrize(("outputs", "default_platform"), [(None, "cpu"), (3, "tpu")])
def test_training_and_prediction_lower_without_kernels_or_callbacks(monkeypatch, outputs, default_platform):
    choose = Kernels.choose
    monkeypatch.setattr(Kernels, "choose", lambda name, _, *args, **more: choose(name, default_platform, *args, **more))
    lowered = lower_fit("tpu", outputs)
    assert not custom_calls(lowered)
    assert "bf16" in lowered.as_text()


def test_sums_of_many_rows_and_slots_need_little_memory_besides():
    rows, slots, shape = 2**24, 512, jax.ShapeDtypeStruct
    binned = Binned(None, shape((4, rows), np.uint8), Layout.of(np.full(4, 255), np.ones(4, bool), (False,) * 4, 255))
    inputs = binned, shape((rows, 1, 2), np.int32), shape((rows,), np.int32)
    compiled = jax.jit(OneHot().code_sums, static_argnums=3).lower(*inputs, slots).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**29  # in one piece, the digits would take 2^37


def test_a_float64_fit_has_no_wide_bitcast_and_no_rounded_product(monkeypatch):
    """XLA emulates float64 on a TPU and refuses to bitcast it. Products of floats are in bfloat16 unless told."""
    monkeypatch.setattr(Kernels, "choose", lambda *_, **__: Kernels(OneHot(), "tpu"))
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    X, y = common.table()

    def fit_and_predict(X, y):
        data = jb.dataset(X, y, max_bins=16, extra={"event": y > 2000})
        model = jb.fit("aft", data, jb.Config(n_estimators=2, max_depth=1, method="newton", intercept=7.0))
        return model.predict(X), model.predict(X, temperature=0.1)

    with jax.enable_x64(True):
        text = jax.jit(fit_and_predict).trace(X.astype(float), 2000 + y).lower(lowering_platforms=("tpu",)).as_text()
    assert not re.findall(WIDE_BITCAST, text)
    products = re.findall(r"dot_general.*", text)
    assert products and all("bf16" in product or "HIGHEST" in product for product in products)


def test_a_float64_distribution_has_no_wide_bitcast(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    loss = jb.losses.negative_binomial_nll()
    with jax.enable_x64(True):
        traced = jax.jit(jax.value_and_grad(loss.fn)).trace(np.zeros(2), 3.0)
        assert not re.findall(WIDE_BITCAST, traced.lower(lowering_platforms=("tpu",)).as_text())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exponents_and_powers_of_two_equal_numpys(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp, info.maxexp)
    powers = np.ldexp(dtype(1), exponents)
    values = np.concatenate([powers, np.nextafter(powers[1:], 0), powers * dtype(1.42), dtype([info.max, 0, np.inf])])
    with jax.enable_x64(dtype == np.float64):
        np.testing.assert_array_equal(jax.jit(power_of_two, static_argnums=1)(exponents, dtype), powers, strict=True)
        np.testing.assert_array_equal(jax.jit(exponent_of)(values), np.frexp(values)[1])


def test_words_by_arithmetic_equal_those_by_bitcast():
    values = np.append(DOUBLES[abs(DOUBLES) >= np.finfo(float).tiny], [0, np.nan, np.finfo(float).max])
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(words._split_by_arithmetic)(values), words.to_words(values))
        np.testing.assert_array_equal(jax.jit(words._join_by_arithmetic)(words.to_words(values)), values)
