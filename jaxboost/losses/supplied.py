"""The arguments that a fit supplies to a loss which names them: `round`, `key` and `observed`."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels import random_numbers
from jaxboost.losses.loss import Loss

ROUND = "round"
KEY = "key"
OBSERVED = "observed"

_STREAM = 1  # of the seed; `boosting.sampling` draws from stream 0


class Draw(NamedTuple):
    """What the keys of all rows are made from: the fit's seed, and a round's number."""

    seed: jax.Array
    number: jax.Array

    def key_for(self, row: jax.Array) -> jax.Array:
        of_round = random_numbers.fold(random_numbers.fold(self.seed, _STREAM), self.number)
        return jax.random.wrap_key_data(jnp.stack([of_round, row.astype(np.uint32)]), impl="threefry2x32")


def supplied_names(loss: Loss, extra: Collection[str] = ()) -> set[str]:
    """Those that the loss or its curvature names, and that no parameter or column gives. `**named` asks for none."""
    named = _open_names(loss.fn) | (_open_names(loss.curvature) if loss.curvature else set())
    return named & {ROUND, KEY, OBSERVED} - {*(loss.params or ()), *extra}


def stand_ins(loss: Loss, target_shape: tuple[int, ...], extra: Collection[str] = ()) -> dict[str, jax.Array]:
    """Values for the supplied arguments outside a fit: round 0, one fixed key, and a target that is all there."""
    make = {
        ROUND: lambda: jnp.int32(0),
        KEY: lambda: jax.random.key(0),
        OBSERVED: lambda: jnp.ones(target_shape, bool),
    }
    return {name: make[name]() for name in supplied_names(loss, extra)}


def _open_names(fn: Callable) -> set[str]:
    """The parameters after `raw` and `y`, less those that `functools.partial` has bound."""
    names = set(list(inspect.signature(fn).parameters)[2:])
    return names - fn.keywords.keys() if isinstance(fn, functools.partial) else names
