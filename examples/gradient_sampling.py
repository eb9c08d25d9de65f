"""Sampling rows by their gradients, as a `Rule`: well-fitted rows are seldom drawn, and then count for more."""

import dataclasses

import jax
import jax.numpy as jnp
from sklearn.datasets import make_classification

import jaxboost as jb


@dataclasses.dataclass
class GradientSampling(jb.Rule):
    share: float  # of the rows that a round draws, at most and on average

    def gradients(self, rows):
        size = jnp.hypot(rows.g, rows.h)
        chance = jnp.minimum(self.share * size / size.mean(), 1)
        is_drawn = jax.random.uniform(rows.key, chance.shape) < chance
        factor = is_drawn / jnp.where(is_drawn, chance, 1)  # so that every sum is right on average
        return factor * rows.g, factor * rows.h


def main(rows=10_000, share=0.1):
    X, y = make_classification(2 * rows, 10, n_informative=6, weights=[0.9], random_state=0)
    data = jb.dataset(X[:rows], y[:rows])
    valid = jb.dataset(X[rows:], y[rows:], like=data)
    configs = {
        "all rows": jb.Config(method="newton"),
        "a uniform sample": jb.Config(method="newton", subsample=share),
        "a sample by gradient": jb.Config(method=GradientSampling(share)),
    }
    models = {name: jb.fit("logistic", data, config, valid=valid) for name, config in configs.items()}
    return {name: model.history["valid"].min() for name, model in models.items()}


if __name__ == "__main__":
    for name, loss in main().items():
        print(f"Lowest validation loss with {name}: {loss:.3f}")
