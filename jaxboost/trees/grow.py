"""Growing one tree, a level at a time: sum, choose, split."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned, Layout
from jaxboost.kernels.ops import Siblings, Splits
from jaxboost.kernels.xla.growth import owners
from jaxboost.trees import prune
from jaxboost.trees.constraints import Constraints, allowed_features, child_bounds
from jaxboost.trees.split import Choice, Penalties, can_split, choose, node_values

_NARROW = 32  # levels up to this width have too few dead ends to be worth dropping
_BATCH_CELLS = 2**15  # scored at once: enough to hide a loop's overhead, and few enough to stay in cache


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
    """The state between levels. Levels take turns in the two halves of `sums`, and overwrite `choice`."""

    rows: Any
    sums: jax.Array
    nodes: Nodes
    live: jax.Array
    parent_slot: jax.Array
    leaves: jax.Array
    best_priorities: Any
    choice: Choice


def grow(
    kernels: Kernels,
    limits: Limits,
    binned: Binned,
    h: jax.Array,
    g: jax.Array,
    penalties: Penalties,
    preferences: jax.Array,
) -> tuple[Splits, jax.Array, jax.Array]:
    """The splits stacked over depth, their gains, and the leaf of each row.

    h and g are (channels, rows) in fixed point, as are `penalties`.
    `preferences` is (depth, features) float32, as `choose` takes them, and 0 for a feature that may not be used.
    """
    backend, layout, width = kernels.backend, binned.layout, limits.width
    follows_live_nodes = backend.loops_are_cheap and kernels.axis is None
    in_tree, sign_of_cell = preferences.any(0), None
    membership = limits.constraints.membership(len(layout.categorical)) if limits.constraints.sets else None
    if limits.constraints.signs:
        owner = owners(layout.total_cells, layout.start, layout.cells)[0][: layout.numeric_cells]
        sign_of_cell = jnp.array([*limits.constraints.signs, 0], np.float32)[owner]

    def level(state: Growth, depth: Any, reach: int = width) -> tuple[Growth, tuple]:
        first_slot = jnp.int32(depth % 2 * width)
        pairs = state.nodes.leaf[:reach].reshape(-1, 2)
        siblings = Siblings((state.live + 1) // 2, pairs, state.parent_slot[: reach // 2], first_slot, in_tree)
        sums = backend.left_sums(binned, state.rows, state.sums, siblings)

        def search(first: Any, size: int) -> Choice:
            totals, bounds = jax.tree.map(
                lambda x: backend.take(x, jnp.int32(first), size), (state.nodes.totals, state.nodes.bounds)
            )
            preference = jnp.broadcast_to(preferences[depth], (size, len(layout.categorical)))
            if membership is not None:
                paths = (
                    lax.dynamic_slice_in_dim(x, first, size) for x in (state.nodes.open_sets, state.nodes.last_feature)
                )
                preference = jnp.where(allowed_features(membership, *paths), preference, 0)
            own = kernels.psum(backend.take(sums, first_slot + jnp.int32(first), size))
            return choose(backend, layout, penalties, own, totals, bounds, sign_of_cell, preference)

        batch = _batch(layout, len(h), width) if follows_live_nodes else reach
        choice = _in_batches(search, state.live, batch, reach, state.choice)
        state, level = _split(limits, penalties, membership, state._replace(sums=sums, choice=choice), first_slot)
        return state._replace(rows=backend.split(binned, state.rows, level[0])), level

    state = _root(kernels, limits, binned, h, g)
    if follows_live_nodes:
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


def _root(kernels: Kernels, limits: Limits, binned: Binned, h: jax.Array, g: jax.Array) -> Growth:
    width, channels, (signs, sets) = limits.width, len(h), dataclasses.astuple(limits.constraints)
    total = kernels.psum(jnp.stack([h.sum(1, np.int32), g.sum(1, np.int32)], 1))
    nodes = Nodes(
        leaf=jnp.zeros(width, np.int32),
        totals=jnp.broadcast_to(total, (width, channels, 2)),
        bounds=jnp.broadcast_to(np.array([-np.inf, np.inf], np.float32), (width, channels, 2)) if signs else None,
        priority=jnp.full(width, np.inf, np.float32) if limits.prunes else None,
        open_sets=jnp.ones((width, len(sets)), bool) if sets else None,
        last_feature=jnp.full(width, -1, np.int32) if sets else None,
    )
    rows = kernels.backend.start(binned, h, g, limits.grown_leaves)
    sums = kernels.backend.empty_sums((2 * width, channels, 2, binned.layout.total_cells), total)
    best = jnp.zeros(limits.leaves - 1, np.float32) if limits.prunes else None
    one, choice = jnp.int32(1), _no_choice(binned.layout, channels, width)
    return Growth(rows, sums, nodes, one, jnp.full(width // 2, -1, np.int32), one, best, choice)


def _batch(layout: Layout, channels: int, width: int) -> int:
    """Nodes to score at once: a power of two, so that it divides the width."""
    return min(width, 8, 1 << max(0, (_BATCH_CELLS // (channels * layout.total_cells)).bit_length() - 1))


def _no_choice(layout: Layout, channels: int, width: int) -> Choice:
    index, sums = jnp.zeros(width, np.int32), jnp.zeros((width, channels, 2), np.int32)
    return Choice(
        jnp.zeros(width, np.float32),
        sums,
        index,
        index,
        index > 0,
        jnp.zeros((width, layout.category_words), np.uint32),
    )


def _in_batches(search: Any, count: jax.Array, batch: int, reach: int, choice: Choice) -> Choice:
    """Fill in the choices of the first `count` nodes, of at most `reach`."""

    def one_batch(index: Any, choice: Choice) -> Choice:
        found = search(index * batch, batch)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, index * batch, 0), choice, found
        )

    return one_batch(0, choice) if batch == reach else lax.fori_loop(0, (count + batch - 1) // batch, one_batch, choice)


def _split(
    limits: Limits, penalties: Penalties, membership: Any, state: Growth, first_slot: jax.Array
) -> tuple[Growth, tuple]:
    """Take the splits that gain, and make their sides the next level's nodes. Returns the splits, gains, priorities."""
    index, nodes, best = jnp.arange(limits.width, dtype=np.int32), state.nodes, state.best_priorities
    gains = (state.choice.gain > 0) & (index < state.live)
    if limits.prunes:
        nodes = nodes._replace(priority=jnp.where(gains, prune.priority(state.choice.gain, nodes.priority), 0))
        best, gains = prune.among_best(best, nodes.priority)
    parent, count = prune.first_places(gains), gains.sum(dtype=np.int32)
    nodes, choice = jax.tree.map(lambda x: x[parent], (nodes, state.choice))
    sides = jax.tree.map(lambda x: jnp.stack([x, x], 1), nodes)._replace(
        leaf=jnp.stack([nodes.leaf, state.leaves + index], 1),
        totals=jnp.stack([choice.left, nodes.totals - choice.left], 1),
    )
    if limits.constraints.signs:
        values = jax.vmap(jax.vmap(lambda sums, bounds: node_values(sums, bounds, penalties)))(
            sides.totals, sides.bounds
        )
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
    return state, (Splits(count, sides.leaf, *choice[2:]), choice.gain, priorities)
