"""Many one-dimensional minimisations at once, from slopes alone: bracketing, then interpolation or bisection."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import packing_stage, whole

_MOST_PASSES = 256
_FASTEST_GROWTH = 3  # doublings of a trial in one pass, while the minimum is not yet bracketed
_FLAT = 64  # in epsilons of the first slope: on a flat stretch, rounding must not pick the way
_ENOUGH_NARROWING = 0.55  # interpolation goes on while it does about as well as bisection


class Lines(NamedTuple):
    """The steps `origin + length · direction`, which are (outputs, leaves), and how closely to search them.

    The lengths have the shape of `guess`: (1, leaves) for a line for each leaf, or (1, 1) for one that moves them all.

    Attributes:
        l2, l1: The penalties on the steps, which are minimised with the loss.
        guess: Positive lengths to try first.
        tolerance: The relative width to narrow a bracket down to.
        finest: The width that is narrow enough whatever the length.
        reach: The lengths at which to give up.
        is_smooth: Whether a trial without slope ends the search. Otherwise it may lie on a flat stretch between two
            kinks, whose nearest end is wanted.
    """

    origin: jax.Array
    direction: jax.Array
    l2: jax.Array
    l1: jax.Array
    guess: jax.Array
    tolerance: jax.Array
    finest: jax.Array
    reach: jax.Array
    is_smooth: jax.Array


class Minima(NamedTuple):
    """The nearest lengths downhill at which each function stops falling, and whether it rises again there."""

    length: jax.Array
    rises: jax.Array


class _Bracket(NamedTuple):
    """Distances downhill. A function falls at `near`, and at `far` it does not, or is not defined.

    Attributes:
        way: -1 or 1, the sign of the lengths that go downhill.
        steepness: The size of the slope at 0.
        trial: The distance to try next, where the steps are `steps`.
        goes_on: Whether any bracket is still too wide.
    """

    way: jax.Array
    steepness: jax.Array
    near: jax.Array
    near_slope: jax.Array
    far: jax.Array
    far_slope: jax.Array
    rises: jax.Array
    passes: jax.Array
    trial: jax.Array
    steps: jax.Array
    goes_on: jax.Array


def line_search(slopes_after: Callable[[jax.Array], jax.Array], lines: Lines) -> Minima:
    """`slopes_after` gives the loss's derivative in each step, or NaN outside its domain. Kinks are welcome."""

    def narrow(bracket: _Bracket) -> _Bracket:
        return _narrow(lines, bracket, slopes_after(bracket.steps))

    bracket = _open(lines, slopes_after(lines.origin))
    return _minima(flow.while_loop(lambda bracket: bracket.goes_on, narrow, bracket))


@packing_stage
def _open(lines: Lines, slopes: jax.Array) -> _Bracket:
    # The slope at 0 gives only the way: a row that sits on a kink has either sign there, as rounding falls.
    slope = _slope_along(lines, lines.origin, slopes)
    unknown = jnp.full_like(slope, np.inf)
    bracket = _Bracket(
        way=jnp.where(slope > 0, -1, 1).astype(slope.dtype),
        steepness=abs(slope),
        near=jnp.zeros_like(slope),
        near_slope=-abs(slope),
        far=unknown,
        far_slope=unknown,
        rises=jnp.zeros(slope.shape, bool),
        passes=jnp.zeros((), slope.dtype),
        trial=lines.guess,
        steps=lines.origin,
        goes_on=jnp.array(True),
    )
    return _ready_for_trial(lines, bracket)


@packing_stage
def _narrow(lines: Lines, old: _Bracket, slopes: jax.Array) -> _Bracket:
    slope = old.way * _slope_along(lines, old.steps, slopes)
    flat = _FLAT * epsilon(slope) * old.steepness
    falls = _is_wide(lines, old) & (slope < -flat)
    stops = _is_wide(lines, old) & ~falls
    new = old._replace(
        near=jnp.where(falls, old.trial, old.near),
        near_slope=jnp.where(falls, slope, old.near_slope),
        far=jnp.where(stops, old.trial, old.far),
        far_slope=jnp.where(stops, slope, old.far_slope),
        rises=old.rises | (stops & (slope > flat)),
        passes=old.passes + 1,
    )
    has_arrived = lines.is_smooth & stops & (abs(slope) <= flat)
    root = old.trial - slope * (old.trial - old.near) / (slope - old.near_slope)
    root = jnp.where(jnp.isfinite(root), jnp.minimum(root, 2 * old.trial), old.trial)
    new = new._replace(near=jnp.where(has_arrived, root, new.near), far=jnp.where(has_arrived, root, new.far))
    width = new.far - new.near
    # The trial stays off both ends, so that the bracket closes from both.
    interpolated = _crossing(new, -flat)
    margin = jnp.minimum(jnp.maximum(lines.tolerance * interpolated, lines.finest), width) / 2
    interpolated = jnp.clip(interpolated, new.near + margin, new.far - margin)
    interpolates = (width <= _ENOUGH_NARROWING * (old.far - old.near)) & (new.near > 0) & (new.far_slope < np.inf)
    growth = 2.0 ** jnp.minimum(new.passes, _FASTEST_GROWTH)
    bisected = jnp.where(new.near > 0, (new.near + new.far) / 2, new.far / growth)
    trial = jnp.where(new.far < np.inf, jnp.where(interpolates, interpolated, bisected), growth * new.near)
    return _ready_for_trial(lines, new._replace(trial=trial))


@packing_stage
def _minima(bracket: _Bracket) -> Minima:
    return Minima(bracket.way * jnp.where(bracket.near > 0, _crossing(bracket, 0), 0), bracket.rises)


def _ready_for_trial(lines: Lines, bracket: _Bracket) -> _Bracket:
    steps = lines.origin + bracket.way * bracket.trial * lines.direction
    return bracket._replace(
        steps=whole(steps), goes_on=_is_wide(lines, bracket).any() & (bracket.passes < _MOST_PASSES)
    )


def _slope_along(lines: Lines, steps: jax.Array, slopes: jax.Array) -> jax.Array:
    """The derivative of the penalised loss in the lengths."""
    of_l1 = jnp.where(steps == 0, -jnp.clip(slopes, -lines.l1, lines.l1), lines.l1 * jnp.sign(steps))
    penalised = slopes + lines.l2 * steps + of_l1
    terms = jnp.where(lines.direction != 0, penalised * lines.direction, 0)
    return terms.sum(None if lines.guess.size == 1 else 0, keepdims=True)


def _is_wide(lines: Lines, bracket: _Bracket) -> jax.Array:
    is_narrow = bracket.far - bracket.near <= jnp.maximum(lines.tolerance * bracket.near, lines.finest)
    return ~is_narrow & (bracket.near < lines.reach) & (bracket.steepness > 0)


def _crossing(bracket: _Bracket, slope: jax.Array | float) -> jax.Array:
    """Where the straight line between the slopes at the bracket's ends has this slope."""
    share = (bracket.near_slope - slope) / (bracket.near_slope - bracket.far_slope)
    inside = bracket.near + jnp.clip(share, 0, 1) * (bracket.far - bracket.near)
    return jnp.where(jnp.isfinite(bracket.far_slope), inside, bracket.near)
