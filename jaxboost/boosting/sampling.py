"""The random draws of a round. Each depends on the seed, the round's number and its purpose alone."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting.arithmetic import scaled
from jaxboost.boosting.run.flow import Scalar
from jaxboost.boosting.run.stage import stage
from jaxboost.kernels import random_numbers
from jaxboost.kernels.dispatch import Kernels

_JUST_UNDER = 1e-3  # so that a share which is a whole number of features, but for rounding, gives that number


class Purpose(enum.IntEnum):
    ROWS = 0
    ROUNDING = 1
    FEATURES = 2
    SKETCH = 3


def key_for(purpose: Purpose, seed: jax.Array, number: Scalar) -> jax.Array:
    of_round = random_numbers.fold(random_numbers.fold(seed, 0), number)
    return random_numbers.fold(of_round, int(purpose))


@stage
def sample_rows(weight: jax.Array, share: jax.Array, seed: jax.Array, number: Scalar, *, kernels: Kernels) -> jax.Array:
    """(rows,) 1 for each row with a chance of `share`, and otherwise 0."""

    def draw() -> jax.Array:
        return random_numbers.uniform(key_for(Purpose.ROWS, seed, number), kernels.row_index(len(weight))) < share

    return kernels.skipping(share == 1, draw).astype(weight.dtype)


@stage
def in_sample(by_row: tuple[jax.Array, ...], sample: jax.Array) -> tuple[jax.Array, ...]:
    """Each (outputs, rows) array, with 0 outside the sample."""
    return tuple(scaled(part, sample) for part in by_row)


@stage
def sample_features(
    by_tree: jax.Array,
    by_level: jax.Array,
    seed: jax.Array,
    number: jax.Array,
    *,
    kernels: Kernels,
    shape: tuple[int, int, int],
) -> jax.Array:
    """(trees, levels, features) bool: a share of the features for each tree, and a share of those for each level."""
    trees, levels, features = shape

    def keep(draws: jax.Array, share: jax.Array, among: jax.Array | int) -> jax.Array:
        count = jnp.maximum(1, jnp.floor(share * among + _JUST_UNDER)).astype(np.int32)
        return draws <= jnp.sort(draws)[..., count - 1, None]

    def for_tree(tree: jax.Array) -> jax.Array:
        # Without the barriers, XLA copies the hashes into each of their readers, and compiles several times as long.
        key = lax.optimization_barrier(random_numbers.fold(key_for(Purpose.FEATURES, seed, number), tree))
        draws = random_numbers.uniform(key, jnp.arange((levels + 1) * features).reshape(-1, features))
        draws = lax.optimization_barrier(draws)
        in_tree = keep(draws[0], by_tree, features)
        return keep(jnp.where(in_tree[None], draws[1:], np.inf), by_level, in_tree.sum())

    return kernels.skipping(by_tree * by_level == 1, lambda: jax.vmap(for_tree)(jnp.arange(trees)))
