"""A loss: a formula, and what the library must know about it."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.config import MAX_OUTPUTS
from jaxboost.losses import links

_TARGET_NAMES = {"y", "y_true", "ytrue", "y_obs", "label", "labels", "target", "targets", "actual", "observed"}


def takes_target_first(fn: Callable) -> bool:
    return next(iter(inspect.signature(fn).parameters), "").lower() in _TARGET_NAMES


class Domain(NamedTuple):
    """The targets that a loss accepts.

    Attributes:
        holds: From one row's target, and any `extra` columns or parameters that it names, to booleans that must all
            be true. It is written with `jax.numpy`, as the loss is.
        description: Completes "the loss needs ...", as in "y >= 0".
    """

    holds: Callable[..., ArrayLike]
    description: str


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """A function to minimise. A pytree: `params` are traced, and all else is static.

    Attributes:
        fn: `fn(raw, y, **named)` returns a scalar. It receives `params`, and the data set's `extra` columns that it
            names. It may also name `round`, the round's number; `key`, a PRNG key for this row and round; and
            `observed`, which marks the entries of a vector target that are not missing.
        params: Numbers or arrays, passed to `fn` by name. Changing them does not recompile.
        n_outputs: K, if `raw` is a vector of K scores.
        inverse_link: From a row's raw score to its prediction: "identity", "exp", "expm1", "sigmoid", "softmax",
            "softplus", "sort" or a function.
        over: What `fn` sees: one "row", one padded "group" of rows, or the whole padded "dataset". The last two also
            receive `where`, which marks the real rows, and `weight` if they name it.
        curvature: Replaces the Hessian. It takes the arguments of `fn`, and returns the diagonal (shaped like `raw`)
            or, for one row with K outputs, a K × K matrix.
        domain: The valid targets. Others are an error that names the row.
        learn: The names of the `params` that are fitted with the trees, from the values given. `Model.params` has
            the results.
    """

    fn: Callable[..., Any]
    params: Mapping[str, Any] | None = None
    n_outputs: int | None = None
    inverse_link: str | Callable = "identity"
    over: Literal["row", "group", "dataset"] = "row"
    curvature: Callable[..., Any] | None = None
    domain: Domain | None = None
    learn: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"A loss is a function fn(raw, y), a Loss, or the name of a built-in; got {self.fn!r}.")
        if takes_target_first(self.fn):
            first = next(iter(inspect.signature(self.fn).parameters))
            raise TypeError(f"The loss takes {first!r} first, but the prediction comes first: fn(raw, {first}).")
        if not callable(self.inverse_link) and self.inverse_link not in links.NAMES:
            raise ValueError(f"inverse_link must be a function or one of {links.NAMES}, not {self.inverse_link!r}.")
        if self.over not in ("row", "group", "dataset"):
            raise ValueError(f"over must be 'row', 'group' or 'dataset', not {self.over!r}.")
        outputs = self.n_outputs
        if outputs is not None and not (isinstance(outputs, numbers.Integral) and 1 <= outputs <= MAX_OUTPUTS):
            raise ValueError(f"n_outputs must be None or from 1 to {MAX_OUTPUTS}, not {outputs!r}.")
        if outputs is None and self.inverse_link in ("softmax", "sort"):
            raise ValueError(f"inverse_link={self.inverse_link!r} needs several outputs: set n_outputs.")
        object.__setattr__(self, "params", dict(self.params or {}))
        object.__setattr__(self, "learn", (self.learn,) if isinstance(self.learn, str) else tuple(self.learn))


LossLike = Loss | Callable[..., Any] | str  # a `Loss`, its `fn`, or a built-in or its name


def between(low: float, high: float = np.inf, **params: ArrayLike) -> dict[str, ArrayLike]:
    """The parameters of a built-in, once those that are not traced are known to lie strictly between the bounds."""
    for name, value in params.items():
        if isinstance(value, jax.core.Tracer):
            continue
        # An array may be a batch for `jax.vmap`, but a list would reach the formula as a list.
        if isinstance(value, list | tuple) or np.asarray(value).dtype.kind in "OSU":
            hint = " For several quantiles, use jaxboost.losses.quantiles(levels)." if name == "alpha" else ""
            raise TypeError(f"{name} must be one number, but is {value!r}.{hint}")
        array = np.asarray(value)
        if not np.all((low < array) & (array < high)):
            raise ValueError(f"{name} must be above {low} and below {high}, but is {value!r}.")
    return params


_STATIC = tuple(field.name for field in dataclasses.fields(Loss) if field.name != "params")


def _flatten(loss: Loss) -> tuple[tuple, tuple]:
    return (loss.params,), tuple(getattr(loss, name) for name in _STATIC)


def _unflatten(static: tuple, traced: tuple) -> Loss:
    return Loss(params=traced[0], **dict(zip(_STATIC, static, strict=True)))


jax.tree_util.register_pytree_node(Loss, _flatten, _unflatten)
