"""Monotone and interaction constraints."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.config import Config
from jaxboost.data.schema import Schema, labels, position
from jaxboost.kernels.ops import Splits
from jaxboost.trees.levels import merge_upward, write


class Constraints(NamedTuple):
    """A Config's constraints as arrays, so that changing them compiles nothing.

    Attributes:
        signs: (features,) float32 -1, 0 or 1; None if all would be 0.
        sets: (sets, features) bool, the features that may share a path; None if all may.
    """

    signs: jax.Array | None = None
    sets: jax.Array | None = None

    @classmethod
    def of(cls, config: Config, columns: Schema) -> "Constraints":
        return cls(_signs(config, columns), _sets(config, columns))  # type: ignore[arg-type]


def _signs(config: Config, columns: Schema) -> np.ndarray | None:
    signs = config.monotone_constraints
    if signs is None:
        return None
    if isinstance(signs, Mapping):
        names = [column.name for column in columns]
        given = {position(names, feature, "monotone_constraints"): sign for feature, sign in signs.items()}
        signs = [given.get(index, 0) for index in range(len(columns))]
    if len(signs) != len(columns):
        raise ValueError(f"monotone_constraints has {len(signs)} entries for {len(columns)} features.")
    for sign, column, label in zip(signs, columns, labels(columns), strict=True):
        if sign and column.kind == "category":
            raise ValueError(f"Column {label!r} is categorical, so it has no order for monotone_constraints.")
    return np.array(signs, np.float32) if any(signs) else None


def _sets(config: Config, columns: Schema) -> np.ndarray | None:
    if not config.interaction_constraints:
        return None
    names = [column.name for column in columns]
    sets = np.zeros((len(config.interaction_constraints), len(columns)), bool)
    for members, features in zip(sets, config.interaction_constraints, strict=True):
        members[[position(names, feature, "interaction_constraints") for feature in features]] = True
    return sets


def allowed_features(sets: jax.Array, open_sets: jax.Array, last_feature: jax.Array) -> jax.Array:
    """(nodes, features) bool, for nodes whose paths lie in these sets. A feature in no set interacts with no other."""
    in_a_set = jnp.matmul(open_sets.astype(np.float32), sets.astype(np.float32)) > 0
    is_repeated = last_feature[:, None] == jnp.arange(sets.shape[1])[None]
    is_root = last_feature[:, None] < 0
    return in_a_set | is_repeated | is_root


def child_bounds(bounds: jax.Array, values: jax.Array, sign: jax.Array) -> jax.Array:
    """(2, channels, 2) bounds for the sides of a split: their (2, channels) values' midpoint keeps them in order."""
    low, high = bounds.T
    middle = jnp.clip(values.mean(0), low, high)
    side = (sign * jnp.array([-1, 1]))[:, None]  # 1 for the side above the midpoint, and -1 for that below
    lows = jnp.where(side > 0, middle[None], low[None])
    highs = jnp.where(side < 0, middle[None], high[None])
    return jnp.stack([lows, highs], -1)


def make_monotone(signs: jax.Array, values: jax.Array, weights: jax.Array, splits: Splits) -> jax.Array:
    """Clip (outputs, leaves) values so that the tree is exactly monotone, however they were found."""
    sides = merge_upward(splits, jnp.stack([(weights * values).T, weights.T], -1))
    means = sides[..., 0] / jnp.where(sides[..., 1] > 0, sides[..., 1], 1)

    def descend(bounds: jax.Array, level: tuple[Splits, jax.Array]) -> tuple[jax.Array, None]:
        splits, means = level
        narrowed = jax.vmap(child_bounds)(bounds[splits.leaves[:, 0]], means, signs[splits.feature])
        return write(bounds, splits, splits.leaves, narrowed), None

    unbounded = jnp.broadcast_to(jnp.array([-np.inf, np.inf], values.dtype), (*values.T.shape, 2))
    low, high = lax.scan(descend, unbounded, (splits, means))[0].T
    return jnp.clip(values, low, high)
