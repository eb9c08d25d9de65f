"""Third-order leaves, as a `Rule`: Halley's step in place of Newton's, with the third derivative from JAX."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb


class Halley(jb.Rule):
    def leaf_values(self, rows, leaves):
        ones = jnp.ones_like(rows.raw)

        def curvature(raw):
            return jax.jvp(rows.gradient, (raw,), (ones,))[1]

        third = leaves.sum(jax.jvp(curvature, (rows.raw,), (ones,))[1])
        H = leaves.H + leaves.reg_lambda
        newton = -leaves.G / H
        # Far from the minimum the correction can change sign, so it may at most double the step.
        return newton / jnp.maximum(1 + newton * third / (2 * H), 0.5)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 4))
    data = jb.dataset(X, rng.poisson(np.exp(X[:, 0] + X[:, 1] * (X[:, 2] > 0))))
    for name, method in {"Newton": "newton", "Halley": Halley(), "auto": "auto"}.items():
        model = jb.fit("poisson", data, jb.Config(n_estimators=4, max_depth=4, learning_rate=1.0, method=method))
        print(f"{name}: training loss by round {model.history['train'].round(3)}")
