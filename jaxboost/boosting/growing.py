"""From a rule's gradients to a round's trees: fixed point, the features that may be used, and several outputs."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting.arithmetic import ratio, scaled
from jaxboost.boosting.leaves import sum_by_leaf
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.run.stage import packing_stage, scratch, stage, whole
from jaxboost.boosting.sampling import Purpose, key_for, sample_features
from jaxboost.boosting.staged_rule import Gradients, LeafSums, Round
from jaxboost.kernels import random_numbers
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import GradientPairs, Splits
from jaxboost.losses.formula import Function
from jaxboost.trees import feature_reuse, fixed_point
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.custom_gain import CustomGain
from jaxboost.trees.grow import GrownSplits, grow
from jaxboost.trees.limits import Limits
from jaxboost.trees.penalties import Penalties

Result = TypeVar("Result")

CHANNELS = 4  # with more outputs than this, splits are searched on a sketch


class Partition(NamedTuple):
    """A round's trees without their values, stacked over the trees.

    Attributes:
        splits: None if the round was given its rows' leaves, and so is `gain`.
        gain: (trees, depth, width)
        leaf: (trees, rows)
        usage: The next round's, as `trees.feature_reuse` has it.
    """

    splits: Splits | None
    gain: jax.Array | None
    leaf: jax.Array
    sums: LeafSums
    usage: jax.Array


class _FixedPoint(NamedTuple):
    """For each of a round's trees: `GradientPairs.scale` and `seed`, the penalties in those units, and a gain of 1."""

    scale: jax.Array
    seed: jax.Array
    penalties: Penalties
    gain_unit: jax.Array


def grow_trees(
    problem: Problem,
    gradients: Gradients,
    sums: GradientSums,
    penalties: Penalties,
    usage: jax.Array,
    clipping: jax.Array | None,
    number: jax.Array,
) -> Partition:
    """The trees of round `number`. `sums` are those of the gradients, with clipped weights."""
    plan = problem.plan
    settings = problem.settings
    constraints = problem.constraints
    sketch = None
    if len(gradients.g) > CHANNELS and plan.trees == 1 and problem.gain is None:
        sketch, sums, penalties = _sketch(
            gradients, clipping, sums, penalties, settings.seed, number, kernels=plan.kernels
        )
        constraints = constraints._replace(signs=None)  # a mixture has no direction, but the leaves are still clipped
    features = None
    if plan.samples_features:
        shares = settings.colsample_bytree, settings.colsample_bylevel
        shape = plan.trees, plan.limits.depth, usage.shape[-1]
        features = sample_features(*shares, settings.seed, number, kernels=plan.kernels, shape=shape)
    units = _to_fixed_point(sums, penalties, settings.seed, number, trees=plan.trees, balances=sketch is None)
    return _grow(
        problem.train.binned,
        gradients,
        sketch,
        problem.train.objective.weight,
        clipping,
        units,
        constraints,
        features,
        usage,
        settings.feature_reuse_penalty,
        None if problem.gain is None else (problem.gain, settings.penalties.leaf_penalty),
        kernels=plan.kernels,
        limits=plan.limits,
    )


def given_leaves(round_: Round, gradients: Gradients, leaf: jax.Array, usage: jax.Array) -> Partition:
    """For trees whose splits are fixed."""
    sums = _sum_leaves(gradients, round_.objective.weight, leaf, kernels=round_.kernels, capacity=round_.capacity)
    return Partition(None, None, leaf, sums, usage)


def for_trees(function: Callable[..., Result], *stacked: object) -> Result:
    """Map over a round's trees, without a loop if there is one."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return lax.map(lambda args: function(*args), stacked)
    return jax.tree.map(lambda part: part[None], function(*jax.tree.map(lambda part: part[0], stacked)))


@packing_stage
def _to_fixed_point(
    sums: GradientSums, penalties: Penalties, seed: jax.Array, number: jax.Array, *, trees: int, balances: bool
) -> _FixedPoint:
    if balances and len(sums.h) > trees:  # each output's gain counts against its own noise, whatever its scale
        penalties = penalties._replace(output_weight=ratio(penalties.noise.mean(), penalties.noise))

    def of_tree(h: jax.Array, abs_g: jax.Array, penalties: Penalties) -> _FixedPoint:
        units = fixed_point.unit_for(jnp.stack([h, abs_g]))
        return _FixedPoint(1 / units, rounding_seed, *penalties.in_units(*units))

    rounding_seed = key_for(Purpose.ROUNDING, seed, number).astype(np.int32)
    by_tree = jax.tree.map(lambda by_output: by_output.reshape(trees, -1), (sums.h, sums.size, penalties))
    return jax.vmap(of_tree)(*by_tree)


@packing_stage
def _grow(
    binned: Binned,
    gradients: Gradients,
    sketch: Gradients | None,
    weight: jax.Array,
    clipping: jax.Array | None,
    units: _FixedPoint,
    constraints: Constraints,
    features: jax.Array | None,
    usage: jax.Array,
    reuse_penalty: jax.Array,
    custom_gain: tuple[Function, jax.Array] | None,
    *,
    kernels: Kernels,
    limits: Limits,
) -> Partition:
    trees = len(usage)
    searched = sketch or Gradients(*(scaled(part, clipping) for part in gradients))
    first_row = kernels.row_index(len(weight))[0]
    reuses_memory = trees == 1 and not kernels.portable

    def grow_here(here: Kernels, *args: object) -> GrownSplits:
        tree = grow(here, limits, *args)  # type: ignore[arg-type]
        for array in tree.workspace if reuses_memory else ():
            scratch(array)
        return tree._replace(workspace=[])

    def grow_one(searched: Gradients, units: _FixedPoint, features: jax.Array | None, usage: jax.Array) -> tuple:
        weights = feature_reuse.discounts(usage, reuse_penalty.astype(usage.dtype), limits.depth)
        weights = weights if features is None else weights * features
        pairs = GradientPairs(searched.h, searched.g, units.scale, units.seed + first_row)
        custom = None
        if custom_gain is not None:
            function, leaf_penalty = custom_gain
            custom = CustomGain(function.constants, 1 / units.scale, leaf_penalty, function.code.jaxpr)
        tree = kernels.on_platform(grow_here, binned, pairs, units.penalties, constraints, weights, custom)
        gain = tree.gain * units.gain_unit if custom is None else tree.gain.astype(weight.dtype)
        return tree.splits, gain, tree.leaf, feature_reuse.record(usage, tree.splits, tree.gain)

    by_tree = jax.tree.map(lambda part: part.reshape(trees, -1, len(weight)), searched)
    splits, gain, leaf, usage = for_trees(grow_one, by_tree, units, features, usage)
    sums = _sum_leaves(gradients, weight, leaf, kernels=kernels, capacity=limits.capacity)
    # Packed with the splits, the sums would lie elsewhere for each depth, and their readers would compile again.
    return Partition(splits, gain, whole(leaf), jax.tree.map(whole, sums), whole(usage))


@stage
def _sum_leaves(
    gradients: Gradients, weight: jax.Array, leaf: jax.Array, *, kernels: Kernels, capacity: int
) -> LeafSums:
    return LeafSums(*sum_by_leaf((*gradients, weight[None]), leaf, None, kernels=kernels, capacity=capacity))


@stage
def _sketch(
    gradients: Gradients,
    clipping: jax.Array | None,
    sums: GradientSums,
    penalties: Penalties,
    seed: jax.Array,
    number: jax.Array,
    *,
    kernels: Kernels,
) -> tuple[Gradients, GradientSums, Penalties]:
    """Mix many outputs into `CHANNELS`, afresh each round: each joins one channel, with a random sign.

    This is SketchBoost's random projection with a count sketch for its matrix. Unlike a dense one, that leaves a
    channel's curvature on the rows that its gradient is on.
    """
    key = key_for(Purpose.SKETCH, seed, number)
    outputs = jnp.arange(len(sums.h))
    channel = jnp.argsort(random_numbers.uniform(key, outputs)) % CHANNELS
    is_member = channel[None] == jnp.arange(CHANNELS)[:, None]
    h_factor = ratio(jnp.ones_like(sums.h), sums.h)
    g_factor = ratio(jnp.ones_like(sums.h), jnp.sqrt(penalties.noise * sums.h))

    def mix(factor: jax.Array, by_output: jax.Array) -> jax.Array:
        return jnp.matmul(is_member * factor[None], by_output, precision="highest")

    ones = jnp.ones(CHANNELS, sums.h.dtype)
    mixed = Penalties(
        l2=mix(h_factor, penalties.l2),
        l1=mix(g_factor, penalties.l1) / np.sqrt(len(outputs) / CHANNELS).item(),
        min_weight=mix(h_factor, penalties.min_weight),
        per_leaf=penalties.per_leaf[:CHANNELS],
        noise=ones,
        output_weight=ones * penalties.noise.mean(),
        min_category_weight=mix(h_factor, penalties.min_category_weight),
    )
    signs = random_numbers.signs(random_numbers.fold(key, 0), outputs)
    g = scaled(mix(signs * g_factor, gradients.g), clipping)
    h = scaled(mix(h_factor, gradients.h), clipping)
    return Gradients(g, h), kernels.gradient_sums(h, g), mixed
