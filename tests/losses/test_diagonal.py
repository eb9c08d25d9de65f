"""The O(K) diagonal against `jax.hessian`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.losses.diagonal import Entangled, hessian_diagonal

X, Y = np.random.default_rng(0).normal(size=(2, 7)).astype(np.float32)
SUMS = {
    "softmax": lambda f: jax.nn.logsumexp(f) - f[3],
    "focal": lambda f: -((1 - jax.nn.softmax(f)[3]) ** 2) * jax.nn.log_softmax(f)[3],
    "Brier": lambda f: ((jax.nn.softmax(f) - Y) ** 2).sum(),
    "separate": lambda f: jnp.where(f > Y, jnp.exp(f), f**4).sum(),
    "single entries": lambda f: jnp.linalg.norm(f - Y) + f[0] * f[1] * f.sum(),
}


@pytest.mark.parametrize("name", SUMS)
def test_outputs_that_meet_in_sums(name):
    found, whole = jax.jit(lambda x: (hessian_diagonal(SUMS[name], x), jax.hessian(SUMS[name])(x)))(X)
    np.testing.assert_allclose(found, np.diag(whole), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "mix", [jnp.flip, jnp.cumsum, jnp.sort, lambda f: np.tri(7) @ f, lambda f: f[:, None] - f[None]]
)
def test_outputs_that_meet_otherwise_are_refused(mix):
    with pytest.raises(Entangled):
        jax.eval_shape(lambda x: hessian_diagonal(lambda f: jnp.sin(mix(f)).sum(), x), X)
