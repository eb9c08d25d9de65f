"""Monotone and interaction constraints."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.config import Config
from jaxboost.data.schema import Schema, labels, position
from jaxboost.kernels.ops import Splits
from jaxboost.trees.levels import merge_upward, write


@dataclasses.dataclass(frozen=True)
class Constraints:
    """A Config's constraints by position. `signs` has one entry for each feature, or none if all would be 0."""

    signs: tuple[int, ...] = ()
    sets: tuple[tuple[int, ...], ...] | None = None

    @classmethod
    def of(cls, config: Config, columns: Schema) -> "Constraints":
        names, signs, sets = [column.name for column in columns], config.monotone_constraints, None
        if isinstance(signs, Mapping):
            given = {position(names, feature, "monotone_constraints"): sign for feature, sign in signs.items()}
            signs = [given.get(index, 0) for index in range(len(columns))]
        if signs is not None and len(signs) != len(columns):
            raise ValueError(f"monotone_constraints has {len(signs)} entries for {len(columns)} features.")
        for sign, column, label in zip(signs or (), columns, labels(columns), strict=False):
            if sign and column.kind == "category":
                raise ValueError(f"Column {label!r} is categorical, so it has no order for monotone_constraints.")
        if config.interaction_constraints:
            sets = tuple(
                tuple(position(names, f, "interaction_constraints") for f in s) for s in config.interaction_constraints
            )
        return cls(tuple(map(int, signs)) if signs and any(signs) else (), sets)

    def membership(self, features: int) -> np.ndarray:
        """(sets, features) bool."""
        return np.array([np.isin(np.arange(features), members) for members in self.sets or ()])


def allowed_features(membership: np.ndarray, open_sets: jax.Array, last_feature: jax.Array) -> jax.Array:
    """(nodes, features) bool, for nodes whose paths lie in these sets. A feature in no set interacts with no other."""
    in_a_set = jnp.matmul(open_sets.astype(np.float32), membership.astype(np.float32)) > 0
    return in_a_set | (last_feature[:, None] == jnp.arange(membership.shape[1])[None]) | (last_feature[:, None] < 0)


def child_bounds(bounds: jax.Array, values: jax.Array, sign: jax.Array) -> jax.Array:
    """(2, channels, 2) bounds for the sides of a split: their (2, channels) values' midpoint keeps them in order."""
    low, high = bounds.T
    middle = jnp.clip(values.mean(0), low, high)
    is_above = (sign * jnp.array([-1, 1]))[:, None]
    return jnp.stack(
        [jnp.where(is_above > 0, middle[None], low[None]), jnp.where(is_above < 0, middle[None], high[None])], -1
    )


def make_monotone(signs: tuple[int, ...], values: jax.Array, weights: jax.Array, splits: Splits) -> jax.Array:
    """Clip (outputs, leaves) values so that the tree is exactly monotone, however they were found."""
    sides = merge_upward(splits, jnp.stack([(weights * values).T, weights.T], -1))
    means = sides[..., 0] / jnp.where(sides[..., 1] > 0, sides[..., 1], 1)

    def descend(bounds: jax.Array, level: tuple[Splits, jax.Array]) -> tuple[jax.Array, None]:
        splits, means = level
        narrowed = jax.vmap(child_bounds)(bounds[splits.leaves[:, 0]], means, jnp.array(signs)[splits.feature])
        return write(bounds, splits, splits.leaves, narrowed), None

    free = jnp.broadcast_to(jnp.array([-np.inf, np.inf], values.dtype), (*values.T.shape, 2))
    return jnp.clip(values, *lax.scan(descend, free, (splits, means))[0].T)
