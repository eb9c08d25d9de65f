"""What can be known without a TPU. `test_growth.py` runs its formulation on the CPU."""

import jax
import numpy as np
import pytest

from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned, Layout
from jaxboost.kernels.xla.one_hot import OneHot
from tests.kernels.lowering import custom_calls, lower_fit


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
