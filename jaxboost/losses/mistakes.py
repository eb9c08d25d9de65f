"""Telling a user whose loss does not fit the shapes of its scores or targets what to write."""

import contextlib
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.extend import core

from jaxboost.kernels.jaxpr_types import type_of
from jaxboost.losses.formula import Formula
from jaxboost.losses.loss import Loss

_MOST_GUESSED_OUTPUTS = 12
_SHAPE_ERRORS = (IndexError, TypeError, ValueError)


@contextlib.contextmanager
def explained(
    loss: Loss, raw: jax.ShapeDtypeStruct, y: jax.ShapeDtypeStruct, named: Mapping[str, object]
) -> Iterator[None]:
    """If tracing the loss in this block fails, and would not with other shapes, the error says which."""

    axes = 0 if loss.over == "row" else 1  # that come before the outputs or the targets

    def fits(raw: jax.ShapeDtypeStruct, y: jax.ShapeDtypeStruct) -> bool:
        """A loss may index with its target, which is then given as an integer."""
        for target in (y, y.update(dtype=np.int32)):
            with contextlib.suppress(*_SHAPE_ERRORS):
                formula = Formula.trace(loss.fn, (raw, target), named)
                return not formula.shape and _index_out_of_range(formula) is None
        return False

    def fits_outputs(count: int) -> bool:
        return fits(raw.update(shape=(*raw.shape[:axes], count)), y)

    try:
        yield
    except _SHAPE_ERRORS as error:
        if fits(raw, y):
            raise
        for count in dict.fromkeys([*y.shape[axes:], *range(2, _MOST_GUESSED_OUTPUTS + 1)]):
            if fits_outputs(count):
                or_more = ", or more" if fits_outputs(count + 1) else ""
                raise ValueError(
                    f"The loss fails with n_outputs={loss.n_outputs}, where raw has shape {raw.shape}: {error}. It "
                    f"works on {count} scores for each row, so write Loss(fn, n_outputs={count}){or_more}."
                ) from error
            if y.ndim == axes and fits(raw, y.update(shape=(*y.shape, count))):
                raise ValueError(
                    f"The loss takes {count} targets for each row, but y has one: {error}. Pass a y of shape "
                    f"(rows, {count}), as in np.column_stack([...])."
                ) from error
        raise


def require_indices_in_range(formula: Formula) -> None:
    """JAX would silently take the last entry instead."""
    if (found := _index_out_of_range(formula)) is not None:
        name, index, size = found
        advice = "Raise n_outputs" if name == "raw" else "Give y more columns"
        raise ValueError(f"The loss reads entry {index} of {name}, which has {size}. {advice}, or change the index.")


def _index_out_of_range(formula: Formula) -> tuple[str, int, int] | None:
    """The argument, a constant index beyond its last axis, and the length of that axis."""
    jaxpr = formula.code.jaxpr
    names = dict(zip(jaxpr.invars[len(formula.constants) :], ("raw", "y"), strict=False))
    # JAX makes a slice of a constant index that is in range. Of any other, it first selects the index or its wrap.
    constant_of = {
        step.outvars[0]: index
        for step in jaxpr.eqns
        if step.primitive.name == "select_n" and (index := _as_index(step.invars[1])) is not None
    }
    for step in jaxpr.eqns:
        if step.primitive.name != "dynamic_slice":
            continue
        array = step.invars[0]
        last = step.invars[-1]
        if isinstance(array, core.Var) and isinstance(last, core.Var) and array in names and last in constant_of:
            size = type_of(array).shape[-1]
            if not -size <= constant_of[last] < size:
                return names[array], constant_of[last], size
    return None


def _as_index(atom: core.Var | core.Literal) -> int | None:
    if isinstance(atom, core.Literal) and not type_of(atom).shape and type_of(atom).dtype.kind == "i":
        return int(np.asarray(atom.val))
    return None
