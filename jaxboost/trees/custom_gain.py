"""A gain of the user's, as a formula that the kernels can run: on true units, and under the usual conditions."""

import dataclasses
import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxboost.kernels.jaxpr_types import type_of
from jaxboost.kernels.ops import Scoring
from jaxboost.trees import categories
from jaxboost.trees.formulas import clip, product, where
from jaxboost.trees.gain import Node, is_heavy_enough, leaf_value, sides
from jaxboost.trees.penalties import Penalties

_INFINITE = 3e38  # what an infinite gain counts as


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomGain:
    """`Config.gain`, traced.

    Attributes:
        constants: The arrays that it closes over.
        units: (2, channels) the true sizes of a fixed-point H and G of 1.
        per_leaf: γ, in the gain's own units.
        jaxpr: Of the constants and then G_left, H_left, G_right and H_right, which are float32.
    """

    constants: list[jax.Array]
    units: jax.Array
    per_leaf: jax.Array
    jaxpr: Jaxpr = dataclasses.field(metadata={"static": True})

    def in_place_of(self, usual: Scoring) -> Scoring:
        """The penalty for many categories is in the units of the usual gain, so there is none."""
        shared = _Shared(usual.shared, jax.tree.map(lambda array: jnp.asarray(array, np.float32), self))
        no_penalty = jnp.zeros_like(usual.cardinality_penalty)
        return usual._replace(gain=_Formula(), order=_order, shared=shared, cardinality_penalty=no_penalty)


class _Shared(NamedTuple):
    penalties: Penalties
    custom: CustomGain


@dataclasses.dataclass(frozen=True)
class _Formula:
    """It is no plain function, which tells the CPU kernel that its code is the user's and must stay off the disk."""

    def __call__(self, shared: _Shared, node: Node, sign: jax.Array, left_sums: jax.Array) -> jax.Array:
        penalties, custom = shared
        channels = range(len(node.sums))
        lefts, rights = zip(*(sides(node, left_sums, channel) for channel in channels), strict=True)
        arguments = []
        for side in (lefts, rights):
            arguments.append([product(side[channel].G, custom.units[1, channel]) for channel in channels])
            arguments.append([product(side[channel].H, custom.units[0, channel]) for channel in channels])
        result = _evaluate(custom, arguments) - custom.per_leaf
        conditions = [is_heavy_enough(penalties, lefts), is_heavy_enough(penalties, rights)]
        for channel in channels if node.bounds is not None else ():
            left_value, right_value = (
                clip(leaf_value(side.G, side.H, penalties.l2[channel], penalties.l1[channel]), *node.bounds[channel])  # type: ignore[index]
                for side in (lefts[channel], rights[channel])
            )
            conditions.append(sign * (right_value - left_value) >= 0)
        is_allowed = functools.reduce(operator.and_, conditions, result > 0)
        return where(is_allowed, where(result > _INFINITE, _INFINITE, result), 0)


def _order(shared: _Shared, node: Node, sums: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    return categories.order(shared.penalties, node, sums)


def _evaluate(custom: CustomGain, arguments: list[list[jax.Array]]) -> jax.Array:
    """The gain of each cell. Each argument has an entry for each channel."""
    like = arguments[0][0]
    if not isinstance(like, jax.Array):
        from jaxboost.kernels.cpu.splits import jaxprs

        return jaxprs.run(custom.jaxpr, [*custom.constants, *arguments], like)
    types = [type_of(var) for var in custom.jaxpr.invars]

    def of_cell(*sums: jax.Array) -> jax.Array:
        given = zip([*custom.constants, *sums], types, strict=True)
        (gain,) = jax.core.eval_jaxpr(
            custom.jaxpr, [], *(x.reshape(kind.shape).astype(kind.dtype) for x, kind in given)
        )
        return gain

    by_cell = [jnp.stack(by_channel, -1).reshape(-1, len(by_channel)) for by_channel in arguments]
    return jax.vmap(of_cell)(*by_cell).reshape(like.shape)
