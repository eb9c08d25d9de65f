"""Growing one tree, a level at a time: sum, choose, split."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import BestSplits, GradientPairs, Siblings, Splits
from jaxboost.trees import prune
from jaxboost.trees.constraints import Constraints, allowed_features, child_bounds
from jaxboost.trees.split import Penalties, can_split, missing_side, node_values, scoring

_NARROW = 32  # levels up to this width have too few dead ends to be worth dropping


@dataclasses.dataclass(frozen=True)
class Limits:
    """What fixes the shapes of a tree."""

    depth: int
    max_leaves: int | None
    rows: int
    constraints: Constraints

    @property
    def leaves(self) -> int:
        return min(2**self.depth, self.max_leaves or self.rows, self.rows)

    @property
    def prunes(self) -> bool:
        return self.leaves < min(2**self.depth, self.rows)

    @property
    def grown_leaves(self) -> int:
        """The most leaves before pruning."""
        return min(self.rows, 1 + sum(min(2**level, self.leaves - 1) for level in range(self.depth)))

    @property
    def width(self) -> int:
        """The most nodes searched in one level, as a power of two."""
        return max(2, 1 << (min(2 ** (self.depth - 1), 2 * (self.leaves - 1), self.rows) - 1).bit_length())


class Nodes(NamedTuple):
    """The nodes of a level, in sibling pairs. The last four fields are None unless a constraint needs them."""

    leaf: jax.Array
    totals: jax.Array
    bounds: Any
    priority: Any
    open_sets: Any
    last_feature: Any


class Growth(NamedTuple):
    """The state between levels. Levels take turns in the two halves of `sums`."""

    rows: Any
    sums: jax.Array
    nodes: Nodes
    live: jax.Array
    parent_slot: jax.Array
    leaves: jax.Array
    best_priorities: Any


def grow(
    kernels: Kernels,
    limits: Limits,
    binned: Binned,
    stats: GradientPairs,
    penalties: Penalties,
    preferences: jax.Array,
) -> tuple[Splits, jax.Array, jax.Array]:
    """The splits stacked over depth, their gains, and the leaf of each row.

    `penalties` are in the units of fixed point.
    `preferences` is (depth, features) float32, the weights of features' gains: 0 for one that may not be used.
    """
    backend, layout, width = kernels.backend, binned.layout, limits.width
    in_tree = preferences.any(0)
    membership = limits.constraints.membership(len(layout.categorical)) if limits.constraints.sets else None

    def level(state: Growth, depth: Any, reach: int = width) -> tuple[Growth, tuple]:
        first_slot, nodes = jnp.int32(depth % 2 * width), jax.tree.map(lambda x: x[:reach], state.nodes)
        pairs, parents = nodes.leaf.reshape(-1, 2), state.parent_slot[: reach // 2]
        siblings = Siblings((state.live + 1) // 2, pairs, parents, first_slot, in_tree)
        sums = backend.build_histograms(binned, state.rows, state.sums, siblings)
        preference = preferences[depth][None]
        if membership is not None:
            preference = jnp.where(allowed_features(membership, nodes.open_sets, nodes.last_feature), preference, 0)
        judged = scoring(layout, penalties, nodes.totals, nodes.bounds, limits.constraints.signs, preference)
        choice = kernels.best_splits(layout, sums, first_slot, state.live, judged)
        choice = jax.tree.map(lambda x: jnp.pad(x, [(0, width - reach)] + [(0, 0)] * (x.ndim - 1)), choice)
        state, level = _split(limits, penalties, membership, state._replace(sums=sums), choice, first_slot)
        return state._replace(rows=backend.split(binned, state.rows, level[0])), level

    state = _root(kernels, limits, binned, stats)
    if backend.loops_are_cheap and kernels.axis is None:
        state, (splits, gain, priorities) = lax.scan(level, state, jnp.arange(limits.depth))
    else:
        levels = []
        for depth in range(limits.depth):
            state, found = level(state, depth, min(width, max(2, 2**depth)))
            levels.append(found)
        splits, gain, priorities = jax.tree.map(lambda *parts: jnp.stack(parts), *levels)
    leaf = backend.leaf_of_row(state.rows, state.leaves)
    if limits.prunes:
        splits, gain, number = prune.prune(splits, gain, priorities, limits.grown_leaves, limits.leaves)
        leaf = number[leaf]
    return splits, gain, leaf


def _root(kernels: Kernels, limits: Limits, binned: Binned, stats: GradientPairs) -> Growth:
    width, channels, (signs, sets) = limits.width, len(stats.h), dataclasses.astuple(limits.constraints)
    rows, total = kernels.backend.start(binned, stats, limits.grown_leaves)
    total = kernels.psum(total)
    nodes = Nodes(
        leaf=jnp.zeros(width, np.int32),
        totals=jnp.broadcast_to(total, (width, channels, 2)),
        bounds=jnp.broadcast_to(np.array([-np.inf, np.inf], np.float32), (width, channels, 2)) if signs else None,
        priority=jnp.full(width, np.inf, np.float32) if limits.prunes else None,
        open_sets=jnp.ones((width, len(sets)), bool) if sets else None,
        last_feature=jnp.full(width, -1, np.int32) if sets else None,
    )
    sums = kernels.backend.empty(
        jax.ShapeDtypeStruct((2 * width, channels, 2, binned.layout.total_cells), np.int32), total
    )
    best = jnp.zeros(limits.leaves - 1, np.float32) if limits.prunes else None
    return Growth(rows, sums, nodes, jnp.int32(1), jnp.full(width // 2, -1, np.int32), jnp.int32(1), best)


def _split(
    limits: Limits, penalties: Penalties, membership: Any, state: Growth, choice: BestSplits, first_slot: jax.Array
) -> tuple[Growth, tuple]:
    """Take the splits that gain, and make their sides the next level's nodes. Returns the splits, gains, priorities."""
    index, nodes, best = jnp.arange(limits.width, dtype=np.int32), state.nodes, state.best_priorities
    gains = (choice.gain > 0) & (index < state.live)
    if limits.prunes:
        nodes = nodes._replace(priority=jnp.where(gains, prune.priority(choice.gain, nodes.priority), 0))
        best, gains = prune.among_best(best, nodes.priority)
    parent, count = prune.first_places(gains), gains.sum(dtype=np.int32)
    nodes, choice = jax.tree.map(lambda x: x[parent], (nodes, choice))
    sides = jax.tree.map(lambda x: jnp.stack([x, x], 1), nodes)._replace(
        leaf=jnp.stack([nodes.leaf, state.leaves + index], 1),
        totals=jnp.stack([choice.left, nodes.totals - choice.left], 1),
    )
    if limits.constraints.signs:
        values = jax.vmap(jax.vmap(lambda *node: jnp.stack(node_values(penalties, *node))))(sides.totals, sides.bounds)
        sign = jnp.array(limits.constraints.signs)[choice.feature]
        sides = sides._replace(bounds=jax.vmap(child_bounds)(nodes.bounds, values, sign))
    if membership is not None:
        feature = jnp.stack([choice.feature] * 2, 1)
        in_sets = jnp.asarray(membership.T)[feature]
        sides = sides._replace(open_sets=sides.open_sets & in_sets, last_feature=feature)
    searched: Any = slice(limits.width // 2)
    pairs = count
    if limits.width > _NARROW:
        goes_on = jax.vmap(jax.vmap(functools.partial(can_split, penalties)))(sides.totals).any(1) & (index < count)
        searched, pairs = prune.first_places(goes_on)[searched], goes_on.sum(dtype=np.int32)
    state = state._replace(
        nodes=jax.tree.map(lambda x: x[searched].reshape(limits.width, *x.shape[2:]), sides),
        live=2 * pairs,
        parent_slot=first_slot + parent[searched],
        leaves=state.leaves + count,
        best_priorities=best,
    )
    priorities = jnp.where(index < count, nodes.priority, 0) if limits.prunes else None
    splits = Splits(
        count, sides.leaf, choice.feature, choice.last_left, missing_side(choice, nodes.totals), choice.categories
    )
    return state, (splits, choice.gain, priorities)
