"""Growing one tree, a level at a time: build histograms, find the best splits, and partition the rows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned, Layout
from jaxboost.kernels.ops import BestSplits, GradientPairs, Scoring, Siblings, Splits
from jaxboost.trees import categories, prune
from jaxboost.trees.constraints import Constraints, allowed_features, child_bounds
from jaxboost.trees.custom_gain import CustomGain
from jaxboost.trees.gain import Node, can_split, gain, node_values
from jaxboost.trees.limits import Limits
from jaxboost.trees.penalties import Penalties

_NARROW = 32  # levels up to this width have too few dead ends to be worth dropping


class GrownSplits(NamedTuple):
    """A tree without its values.

    Attributes:
        splits: Stacked over depth.
        gain: (depth, width)
        leaf: (rows,) the leaf of each row.
        workspace: The large arrays that growing worked in, for a caller that reuses their memory.
    """

    splits: Splits
    gain: jax.Array
    leaf: jax.Array
    workspace: list[jax.Array]


class _Nodes(NamedTuple):
    """The nodes of a level, in sibling pairs. The last four fields are None unless a constraint needs them."""

    leaf: jax.Array
    sums: jax.Array
    bounds: jax.Array | None
    priority: jax.Array | None
    open_sets: jax.Array | None
    last_feature: jax.Array | None


class _Growth(NamedTuple):
    """The state between levels.

    Attributes:
        rows: The backend's record of which rows are in which leaf.
        histograms: Levels take turns in its two halves.
        live: How many of the nodes are real.
        parent_slot: For each pair of nodes, where its parent's histogram is.
        leaves: How many the tree has so far.
        best_priorities: None, or those of the splits that `max_leaves` would keep so far.
    """

    rows: object
    histograms: jax.Array
    nodes: _Nodes
    live: jax.Array
    parent_slot: jax.Array
    leaves: jax.Array
    best_priorities: jax.Array | None


class _Level(NamedTuple):
    splits: Splits
    gain: jax.Array
    priority: jax.Array | None


def grow(
    kernels: Kernels,
    limits: Limits,
    binned: Binned,
    pairs: GradientPairs,
    penalties: Penalties,
    constraints: Constraints,
    feature_weights: jax.Array,
    custom_gain: CustomGain | None = None,
) -> GrownSplits:
    """Grow a tree on the rows' g and h.

    `penalties` are in the units of fixed point. `feature_weights` is (depth, features) float32: what each feature's
    gain is multiplied by when features are compared, and 0 for one that may not be used.
    """
    kernels, binned = kernels.for_codes(binned)
    grower = _Grower(kernels, limits, binned, penalties, constraints, feature_weights, custom_gain)
    growth = grower.root(pairs)
    if kernels.backend.loops_are_cheap and kernels.axis is None:
        growth, levels = lax.scan(functools.partial(grower.level, limits.width), growth, jnp.arange(limits.depth))
    else:
        unrolled = []
        for depth in range(limits.depth):
            growth, level = grower.level(min(limits.width, max(2, 2**depth)), growth, depth)
            unrolled.append(level)
        levels = jax.tree.map(lambda *parts: jnp.stack(parts), *unrolled)
    leaf = kernels.backend.leaf_of_row(growth.rows, growth.leaves)
    workspace = jax.tree.leaves((growth.rows, growth.histograms))
    if levels.priority is None:
        return GrownSplits(levels.splits, levels.gain, leaf, workspace)
    splits, gains, kept_leaf = prune.prune(
        levels.splits, levels.gain, levels.priority, limits.grown_leaves, limits.leaves
    )
    return GrownSplits(splits, gains, kept_leaf[leaf], workspace)


@dataclasses.dataclass(frozen=True)
class _Grower:
    kernels: Kernels
    limits: Limits
    binned: Binned
    penalties: Penalties
    constraints: Constraints
    feature_weights: jax.Array
    custom_gain: CustomGain | None

    def root(self, pairs: GradientPairs) -> _Growth:
        backend = self.kernels.backend
        width = self.limits.width
        rows, sums = backend.start(self.binned, pairs, self.limits.grown_leaves)
        sums = self.kernels.psum(sums)
        by_node = (width, *sums.shape)
        nodes = _Nodes(jnp.zeros(width, np.int32), jnp.broadcast_to(sums, by_node), None, None, None, None)
        if self.constraints.signs is not None:
            nodes = nodes._replace(bounds=jnp.broadcast_to(np.array([-np.inf, np.inf], np.float32), by_node))
        if self.constraints.sets is not None:
            open_sets = jnp.ones((width, len(self.constraints.sets)), bool)
            nodes = nodes._replace(open_sets=open_sets, last_feature=jnp.full(width, -1, np.int32))
        best_priorities = None
        if self.limits.prunes:
            nodes = nodes._replace(priority=jnp.full(width, np.inf, np.float32))
            best_priorities = jnp.zeros(self.limits.leaves - 1, np.float32)
        histograms = jax.ShapeDtypeStruct((2 * width, *sums.shape, self.binned.layout.total_cells), np.int32)
        return _Growth(
            rows=rows,
            histograms=backend.empty(histograms, sums),
            nodes=nodes,
            live=jnp.int32(1),
            parent_slot=jnp.full(width // 2, -1, np.int32),
            leaves=jnp.int32(1),
            best_priorities=best_priorities,
        )

    def level(self, width: int, growth: _Growth, depth: int | jax.Array) -> tuple[_Growth, _Level]:
        """Split the nodes of one level, of which at most `width` are real."""
        backend = self.kernels.backend
        first_slot = jnp.int32(depth % 2 * self.limits.width)
        nodes = jax.tree.map(lambda field: field[:width], growth.nodes)
        siblings = Siblings(
            count=(growth.live + 1) // 2,
            leaves=nodes.leaf.reshape(-1, 2),
            parent_slot=growth.parent_slot[: width // 2],
            first_slot=first_slot,
            features=self.feature_weights.any(0),
        )
        histograms = backend.build_histograms(self.binned, growth.rows, growth.histograms, siblings)
        scoring = self._scoring(nodes, depth)
        best = self.kernels.best_splits(self.binned.layout, histograms, first_slot, growth.live, scoring)
        best = jax.tree.map(lambda field: _padded(field, self.limits.width), best)
        growth, level = self._take(growth._replace(histograms=histograms), best, first_slot)
        return growth._replace(rows=backend.split(self.binned, growth.rows, level.splits)), level

    def _scoring(self, nodes: _Nodes, depth: int | jax.Array) -> Scoring:
        weights = self.feature_weights[depth][None]
        if self.constraints.sets is not None:
            is_allowed = allowed_features(self.constraints.sets, nodes.open_sets, nodes.last_feature)  # type: ignore[arg-type]
            weights = jnp.where(is_allowed, weights, 0)
        usual = scoring(
            self.binned.layout, self.penalties, Node(nodes.sums, nodes.bounds), self.constraints.signs, weights
        )
        return usual if self.custom_gain is None else self.custom_gain.in_place_of(usual)

    def _take(self, growth: _Growth, best: BestSplits, first_slot: jax.Array) -> tuple[_Growth, _Level]:
        """Take the splits that gain, and make their sides the next level's nodes."""
        width = self.limits.width
        index = jnp.arange(width, dtype=np.int32)
        nodes = growth.nodes
        is_taken = (best.gain > 0) & (index < growth.live)
        if nodes.priority is not None and growth.best_priorities is not None:
            priority = jnp.where(is_taken, prune.priority(best.gain, nodes.priority), 0)
            best_priorities, is_taken = prune.among_best(growth.best_priorities, priority)
            nodes = nodes._replace(priority=priority)
            growth = growth._replace(best_priorities=best_priorities)
        count = is_taken.sum(dtype=np.int32)
        parent = prune.first_places(is_taken)
        nodes, best = jax.tree.map(lambda field: field[parent], (nodes, best))
        sides = self._sides(nodes, best, growth.leaves + index)
        searched, pairs = self._pairs_to_search(sides, count)
        growth = growth._replace(
            nodes=jax.tree.map(lambda field: field[searched].reshape(width, *field.shape[2:]), sides),
            live=2 * pairs,
            parent_slot=first_slot + parent[searched],
            leaves=growth.leaves + count,
        )
        missing_left = _missing_left(best, nodes.sums)
        splits = Splits(count, sides.leaf, best.feature, best.last_left, missing_left, best.categories)
        kept_priority = None if nodes.priority is None else jnp.where(index < count, nodes.priority, 0)
        return growth, _Level(splits, best.gain, kept_priority)

    def _sides(self, nodes: _Nodes, best: BestSplits, new_leaf: jax.Array) -> _Nodes:
        """(width, 2, ...) the children of these nodes."""
        sides = jax.tree.map(lambda field: jnp.stack([field, field], 1), nodes)._replace(
            leaf=jnp.stack([nodes.leaf, new_leaf], 1),
            sums=jnp.stack([best.left, nodes.sums - best.left], 1),
        )
        if self.constraints.signs is not None and nodes.bounds is not None:

            def values_of(side: Node) -> jax.Array:
                return jnp.stack(node_values(self.penalties, side))

            values = jax.vmap(jax.vmap(values_of))(Node(sides.sums, sides.bounds))
            sign = self.constraints.signs[best.feature]
            sides = sides._replace(bounds=jax.vmap(child_bounds)(nodes.bounds, values, sign))
        if self.constraints.sets is not None:
            feature = jnp.stack([best.feature, best.feature], 1)
            sides = sides._replace(open_sets=sides.open_sets & self.constraints.sets.T[feature], last_feature=feature)
        return sides

    def _pairs_to_search(self, sides: _Nodes, count: jax.Array) -> tuple[jax.Array | slice, jax.Array]:
        """Which pairs of siblings go on to the next level, and how many of those are real."""
        width = self.limits.width
        if width <= _NARROW:
            return slice(width // 2), count
        either_can_split = jax.vmap(jax.vmap(functools.partial(can_split, self.penalties)))(sides.sums).any(1)
        goes_on = either_can_split & (jnp.arange(width) < count)
        return prune.first_places(goes_on)[: width // 2], goes_on.sum(dtype=np.int32)


def scoring(layout: Layout, penalties: Penalties, nodes: Node, signs: jax.Array | None, weights: jax.Array) -> Scoring:
    """How the kernels are to judge the candidates of these nodes."""
    cardinality_penalty = categories.cardinality_penalty(penalties, layout.category_words)
    return Scoring(gain, categories.order, penalties, nodes, signs, weights, cardinality_penalty)


def _padded(field: jax.Array, width: int) -> jax.Array:
    return jnp.pad(field, [(0, width - len(field))] + [(0, 0)] * (field.ndim - 1))


def _missing_left(best: BestSplits, sums: jax.Array) -> jax.Array:
    """Where no training row was missing, later ones join the heavier side."""
    has_missing = (best.known != sums).any((1, 2))
    left_H = best.left[:, 0, 0]
    return jnp.where(has_missing, best.missing_left, left_H > sums[:, 0, 0] - left_H)
