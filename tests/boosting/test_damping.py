"""The cap on enormous weights."""

import jax
import numpy as np

from jaxboost.boosting.weight_clipping import damping
from jaxboost.data.hosts import ALONE


def test_ordinary_weights_are_left_alone():
    for weight in np.random.default_rng(0).lognormal(size=256), np.r_[3.0, 1.0, np.zeros(254)]:
        assert damping(weight, 1, ALONE) is None


def test_a_few_heavy_rows_are_capped_at_the_sum_of_the_rest_whether_traced_or_not():
    weight = np.r_[1e12, 1e6, 150, np.ones(200), np.zeros(53)].astype(np.float32)
    for factors in damping(weight, 1, ALONE), jax.jit(lambda weight: damping(weight, 1, ALONE))(weight):
        np.testing.assert_allclose(factors * weight, np.minimum(weight, 200), rtol=1e-6)
