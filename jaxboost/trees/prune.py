"""`max_leaves`: the tree of best-first growth, found one level at a time.

Best-first growth reaches a split once it has taken every split above it, so splits come in the order of their
*priority*: the least gain on the path from the root. The grower follows every split that is among the best so far,
and those that deeper ones overtake are cut off at the end.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.ops import Splits
from jaxboost.trees.levels import write

_FEW = 32  # entries, for which comparing all pairs is as quick as a scatter, and saves a GPU its launches
_JUST_AFTER = 1e-4  # the share by which a split that is held back ranks below the one that holds it


def priority(gain: jax.Array, above: jax.Array) -> jax.Array:
    """Splits that a weaker one holds back come just after it, the higher gain first."""
    held_back = above * (1 - _JUST_AFTER * above / jnp.maximum(gain, np.finfo(np.float32).tiny))
    return jnp.where(gain < above, gain, held_back)


def among_best(earlier: jax.Array, priorities: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The best `len(earlier)` of both, and which of the new priorities are among them. Ties go to the earlier."""
    best, index = lax.top_k(jnp.concatenate([earlier, priorities]), len(earlier))
    is_among = jnp.zeros(len(earlier) + len(priorities), bool).at[index].set(best > 0)
    return best, is_among[len(earlier) :]


def first_places(chosen: jax.Array) -> jax.Array:
    """The indices of the true entries, in order, and then zeros."""
    index = jnp.arange(len(chosen), dtype=np.int32)
    if len(chosen) <= _FEW:
        places_before = (lax.cumsum(chosen.astype(np.int32))[None] <= index[:, None]).sum(1, np.int32)
        return jnp.where(places_before < len(chosen), places_before, 0)
    place = jnp.where(chosen, lax.cumsum(chosen.astype(np.int32)) - 1, len(chosen))
    return jnp.zeros_like(index).at[place].set(index, mode="drop")


def prune(
    splits: Splits, gain: jax.Array, priorities: jax.Array, grown: int, kept: int
) -> tuple[Splits, jax.Array, jax.Array]:
    """Keep `kept` leaves. Returns the splits and their gains, and the new number of each of the `grown` leaves."""
    keep = among_best(jnp.zeros(kept - 1, np.float32), priorities.ravel())[1].reshape(priorities.shape)
    new_leaf = jnp.cumsum(keep.ravel(), dtype=np.int32).reshape(keep.shape)

    def renumber(number: jax.Array, level: tuple) -> tuple[jax.Array, tuple[Splits, jax.Array]]:
        splits, gain, keep, new_leaf = level
        left = number[splits.leaves[:, 0]]
        right = jnp.where(keep, new_leaf, left)
        order = first_places(keep)
        kept_splits = Splits(
            count=keep.sum(dtype=np.int32),
            leaves=jnp.stack([left, right], 1)[order],
            feature=splits.feature[order],
            last_left=splits.last_left[order],
            missing_left=splits.missing_left[order],
            categories=splits.categories[order],
        )
        return write(number, splits, splits.leaves[:, 1], right), (kept_splits, gain[order])

    number, (splits, gain) = lax.scan(renumber, jnp.zeros(grown, np.int32), (splits, gain, keep, new_leaf))
    return splits, gain, number
