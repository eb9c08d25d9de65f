"""Losses of several outputs: classes, labels, targets and quantiles."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxboost.losses import binary, lookup, regression
from jaxboost.losses.loss import Domain, Loss, LossLike, between
from jaxboost.losses.supplied import OBSERVED


def softmax(n_classes: int) -> Loss:
    """Cross-entropy of a class from 0 to `n_classes − 1`. The prediction is each class's probability."""
    return _of_classes(_softmax, n_classes)


def _softmax(raw: jax.Array, y: jax.Array) -> jax.Array:
    _require_shape(y, ())
    return jax.nn.logsumexp(raw) - jnp.where(jnp.arange(len(raw)) == y, raw, 0).sum()


def ordinal(n_classes: int) -> Loss:
    """Ordered classes from 0 to `n_classes − 1`: the log loss of each question "is y above k?", summed over k.

    The prediction is each class's probability, as for `softmax`, but a distant class costs more than a near one.
    """
    return _of_classes(_ordinal, n_classes)


def _ordinal(raw: jax.Array, y: jax.Array) -> jax.Array:
    _require_shape(y, ())
    classes = jnp.arange(len(raw))
    k = classes[:-1, None]
    agrees = (classes[None] > k) == (y > k)  # (questions, classes) whether a class gives the answer that y does
    return (jax.nn.logsumexp(raw) - jax.nn.logsumexp(jnp.where(agrees, raw[None], -jnp.inf), 1)).sum()


def _of_classes(fn: Callable, n_classes: int) -> Loss:
    between(1, n_classes=n_classes)
    domain = Domain(functools.partial(_is_class, n_classes), f"y to be a whole number from 0 to {n_classes - 1}")
    return Loss(fn, n_outputs=n_classes, inverse_link="softmax", domain=domain)


def _is_class(n_classes: int, y: jax.Array) -> jax.Array:
    return (y >= 0) & (y < n_classes) & (y == jnp.floor(y))


def multi_label(n: int) -> Loss:
    """The log loss of each of `n` labels, which are 0 or 1 in a (rows, n) target."""
    return multi_target(n, binary.logistic())


def multi_target(n: int, loss: LossLike = "squared") -> Loss:
    """A loss of one score, summed over the columns of a (rows, n) target. Its link and domain hold for each column.

    A target that is NaN adds nothing to its row's loss.
    """
    scalar = lookup.resolve(lookup.BUILT_INS | BUILT_INS, loss, params={}, sizes={})
    if scalar.n_outputs is not None or scalar.over != "row":
        raise ValueError("multi_target needs a loss of one score for one row: no n_outputs, and over='row'.")
    link = scalar.inverse_link
    if callable(link):
        link = _wrapped(_mapped, link)
    curvature = scalar.curvature
    if curvature is not None:
        curvature = _of_observed(_by_target, curvature)
    domain = scalar.domain
    if domain is not None:
        domain = Domain(_wrapped(_mapped, domain.holds), domain.description)
    fn = _of_observed(_summed, scalar.fn)
    return dataclasses.replace(scalar, fn=fn, n_outputs=n, inverse_link=link, curvature=curvature, domain=domain)


def _wrapped(wrapper: Callable, fn: Callable) -> Callable:
    """`wrapper` around `fn`, with the signature of `fn`, which says what columns and parameters to pass."""
    return functools.update_wrapper(functools.partial(wrapper, fn), fn, assigned=(), updated=())


def _mapped(fn: Callable, /, *columns: jax.Array, **named: Any) -> jax.Array:
    return jax.vmap(functools.partial(fn, **named))(*columns)


def _of_observed(wrapper: Callable, fn: Callable) -> Callable:
    """As `_wrapped`, and it may also be given `observed`."""
    wrapped = _wrapped(wrapper, fn)
    signature = inspect.signature(fn)
    if OBSERVED not in signature.parameters:
        mask = inspect.Parameter(OBSERVED, inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), mask], key=lambda parameter: parameter.kind)
        wrapped.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapped


def _by_target(fn: Callable, /, raw: jax.Array, y: jax.Array, **named: Any) -> jax.Array:
    """`fn` of each score and its target, and 0 where that is missing."""
    _require_shape(y, raw.shape)
    observed = None if OBSERVED in inspect.signature(fn).parameters else named.pop(OBSERVED, None)
    values = _mapped(fn, raw, y, **named)
    return values if observed is None else jnp.where(observed, values, 0)


def _summed(fn: Callable, /, raw: jax.Array, y: jax.Array, **named: Any) -> jax.Array:
    return _by_target(fn, raw, y, **named).sum(0)


def quantiles(levels: ArrayLike) -> Loss:
    """The pinball loss at each of the ascending `levels`. Predictions are sorted, so that they never cross."""
    if not isinstance(levels, jax.Array):
        levels = np.asarray(levels, float)
    if levels.ndim != 1 or not (isinstance(levels, jax.core.Tracer) or (np.diff(np.asarray(levels)) > 0).all()):
        raise ValueError(f"levels must be a list in ascending order, as in [0.1, 0.5, 0.9], but is {levels!r}.")
    return Loss(_quantiles, between(0, 1, levels=levels), n_outputs=len(levels), inverse_link="sort")


def _quantiles(raw: jax.Array, y: jax.Array, levels: jax.Array) -> jax.Array:
    _require_shape(y, ())
    return regression.quantile().fn(raw, y, levels).sum()


def _require_shape(y: jax.Array, shape: tuple[int, ...]) -> None:
    """Broadcasting would turn a target of the wrong shape into another problem."""
    if y.shape != shape:
        raise ValueError(
            f"This loss needs a target of shape {_with_rows(shape)}, but y has shape {_with_rows(y.shape)}."
        )


def _with_rows(shape: tuple[int, ...]) -> str:
    """The shape of one row's target, written as that of all rows: "(rows, 3)"."""
    return "(" + ", ".join(["rows", *map(str, shape)]) + ")"


BUILT_INS: lookup.BuiltIns = {make.__name__: make for make in (softmax, ordinal, multi_label, multi_target, quantiles)}
