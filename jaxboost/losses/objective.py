"""A loss bound to its rows: all that boosting knows of either.

Scores are (outputs, rows), offsets included, with rows padded at weight 0. Weights are applied here.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxboost.kernels import random_numbers
from jaxboost.losses.diagonal import Entangled, hessian_diagonal
from jaxboost.losses.formula import Code, Formula, wanted_names
from jaxboost.losses.loss import Loss
from jaxboost.losses.mistakes import explained, require_indices_in_range
from jaxboost.losses.supplied import KEY, ROUND, Draw

Result = TypeVar("Result")
ScoreFunction = Callable[..., jax.Array]  # of a score, and by name of any parameters that are to change
Columns = dict[str, jax.Array]

_PROBES = 8  # of a group's Hessian, for its diagonal; exact for groups of up to so many rows
_UNROLLED_OUTPUTS = 2
_MOST_LEARNED = 256  # numbers; each round takes their Hessian
_entangled: weakref.WeakKeyDictionary[Code, bool] = weakref.WeakKeyDictionary()


class _Arguments(NamedTuple):
    """The shapes that a loss is traced for."""

    positional: tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]
    named: dict[str, object]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """Values and derivatives of the weighted loss.

    Attributes:
        formulas: The loss, traced for a row, for the data set, or for each size of group.
        curvatures: Likewise for `Loss.curvature`, or empty.
        domain: `Loss.domain`, for a row.
        groups: (groups, size) rows for each formula, -1 padded; None if `fn` sees single rows.
        round: The round's number, if the loss names it.
        draw: What keys are made from, if the loss names one. The rows' numbers are then `extra["key"]`.
        learn: `Loss.learn`.
    """

    formulas: tuple[Formula, ...]
    curvatures: tuple[Formula, ...]
    domain: Formula | None
    params: dict[str, jax.Array]
    y: jax.Array
    weight: jax.Array
    extra: Columns
    groups: tuple[jax.Array, ...] | None
    n_outputs: int | None = dataclasses.field(metadata={"static": True})
    round: jax.Array | None = None
    draw: Draw | None = None
    learn: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def bind(
        cls,
        loss: Loss,
        y: jax.Array,
        weight: jax.Array,
        extra: Columns,
        groups: tuple | None,
        *,
        weighted: bool,
        round: jax.Array | None = None,
        draw: Draw | None = None,
    ) -> "Objective":
        """Trace `loss` for these padded rows, and check that it is a loss."""
        params = jax.tree.map(lambda value: _as_array(value, weight.dtype), dict(loss.params or {}))
        params |= _first_values(loss, weight.dtype)
        groups = _groups_for(loss, groups, len(y))
        reserved = {"where", "weight"} if groups else set()
        if clash := params.keys() & extra.keys() | reserved & {*params, *extra}:
            raise ValueError(f"The name {min(clash)!r} would reach the loss twice. Rename the parameter or the column.")

        def arguments(rows: tuple[int, ...]) -> _Arguments:
            def shape_of(column: jax.Array) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(rows + column.shape[1:], column.dtype)

            named = params | jax.tree.map(shape_of, extra)
            if round is not None:
                named[ROUND] = round
            if draw is not None:
                named[KEY] = jax.eval_shape(Draw.key_for, draw, draw.number)
            if rows:
                named |= {"where": jax.ShapeDtypeStruct(rows, bool), "weight": shape_of(weight)}
            outputs = () if loss.n_outputs is None else (loss.n_outputs,)
            return _Arguments((jax.ShapeDtypeStruct(rows + outputs, weight.dtype), shape_of(y)), named)

        of_row = arguments(())
        shapes = [of_row] if groups is None else [arguments(bucket.shape[1:]) for bucket in groups]
        _check_names(loss, wanted_names(loss.fn, 2, shapes[0].named), weighted)
        with explained(loss, *shapes[0].positional, shapes[0].named):
            formulas = tuple(Formula.trace(loss.fn, *shape, differentiated=True) for shape in shapes)
        require_indices_in_range(formulas[0])
        curvatures = tuple(Formula.trace(loss.curvature, *shape) for shape in shapes) if loss.curvature else ()
        _check_shapes(loss, shapes[0], formulas, curvatures)
        domain = loss.domain and Formula.trace(loss.domain.holds, of_row.positional[1:], of_row.named)
        used = {name for formula in (*formulas, *curvatures, domain) if formula for name in formula.names}
        extra = {name: column for name, column in extra.items() if name in used}
        return cls(
            formulas, curvatures, domain, params, y, weight, extra, groups, loss.n_outputs, round, draw, (*loss.learn,)
        )

    @property
    def outputs(self) -> int:
        return self.n_outputs or 1

    @property
    def couples_rows(self) -> bool:
        return self.groups is not None

    @property
    def varies(self) -> bool:
        """Whether the loss changes from round to round."""
        return bool(self.learn) or self.round is not None or self.draw is not None

    @property
    def learned(self) -> dict[str, jax.Array]:
        return {name: self.params[name] for name in self.learn}

    def with_params(self, params: dict[str, jax.Array]) -> "Objective":
        return dataclasses.replace(self, params=self.params | params)

    def at_round(self, number: jax.Array, *, redraws: bool) -> "Objective":
        """Unless it `redraws` them, the rows keep their keys."""
        draw = self.draw._replace(number=number) if self.draw and redraws else self.draw
        return dataclasses.replace(self, round=None if self.round is None else number, draw=draw)

    @property
    def is_entangled(self) -> bool:
        """Whether a row's Hessian may be more than a diagonal and a few outer products."""
        if self.couples_rows or self.curvatures:
            return True
        code = self.formulas[0].code
        if code not in _entangled:
            try:
                jax.eval_shape(lambda objective: objective._separable_diagonal(objective.along(0, 0.0)), self)
                _entangled[code] = False
            except Entangled:
                _entangled[code] = True
        return _entangled[code]

    def in_domain(self) -> jax.Array:
        """(rows,) whether each target is one that the loss accepts."""
        if (domain := self.domain) is None:
            return jnp.ones(len(self.y), bool)
        holds = jax.vmap(lambda y, extra: domain(y, named=self._named(extra)).all())(self.y, self.extra)
        return holds | (self.weight == 0)

    def values(self, raw: jax.Array) -> jax.Array:
        """The terms that add up to the loss: one for each row, or for each group."""
        return self._each(self.formulas, raw, lambda formula: formula, per_row=False)

    def gradient(self, raw: jax.Array) -> jax.Array:
        return self._each(self.formulas, raw, jax.grad)

    def learned_gradient(self, raw: jax.Array) -> jax.Array:
        """(numbers, terms) each term's gradient in the learned parameters, as `ravel_pytree` orders their numbers."""

        def in_params(formula: ScoreFunction) -> ScoreFunction:
            return lambda score: ravel_pytree(jax.grad(lambda params: formula(score, **params))(self.learned))[0]

        return self._each(self.formulas, raw, in_params, per_row=False)

    def defined_gradient(self, raw: jax.Array) -> jax.Array:
        """The gradient, but NaN for any row whose loss is not finite: `log` has a slope even where it has no value."""

        def defined(formula: ScoreFunction) -> ScoreFunction:
            def slope(score: jax.Array) -> jax.Array:
                value, gradient = jax.value_and_grad(formula)(score)
                return jnp.where(jnp.isfinite(value), gradient, jnp.nan)

            return slope

        return self._each(self.formulas, raw, defined)

    def hessian_times(self, raw: jax.Array, vector: jax.Array) -> jax.Array:
        if not self.curvatures:
            return jax.jvp(self.gradient, (raw,), (vector,))[1]
        given = self._each(self.curvatures, raw, lambda formula: formula)
        return given * vector if given.ndim == 2 else (given * vector[None]).sum(1)

    def derivatives(self, raw: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(outputs, rows) the gradient and the Hessian's diagonal."""
        if self.outputs == 1 and not self.couples_rows and not self.curvatures:
            return jax.jvp(self.gradient, (raw,), (jnp.ones_like(raw),))
        return self.gradient(raw), self.diagonal(raw)

    def diagonal(self, raw: jax.Array) -> jax.Array:
        """(outputs, rows) the Hessian's diagonal."""
        if self.outputs <= _UNROLLED_OUTPUTS or self.is_entangled:
            return self.for_outputs(functools.partial(self._curvature, raw))
        return self._separable_diagonal(raw)

    def for_outputs(self, function: Callable[[int | jax.Array], Result]) -> Result:
        """`function(output)`, stacked over outputs."""
        if self.outputs <= _UNROLLED_OUTPUTS:
            return jax.tree.map(lambda *parts: jnp.stack(parts), *map(function, range(self.outputs)))
        return lax.map(function, jnp.arange(self.outputs))

    def along(self, output: int | jax.Array, shift: ArrayLike) -> jax.Array:
        """(outputs, rows): `shift` in one output, and 0 in the others."""
        by_row = jnp.broadcast_to(jnp.asarray(shift, self.weight.dtype), self.weight.shape)
        return jnp.where(jnp.arange(self.outputs)[:, None] == output, by_row[None], 0)

    def signs(self) -> jax.Array:
        return probe_signs(self.weight, couples_rows=self.couples_rows)

    def _named(self, columns: Columns) -> Columns:
        """All that a formula may name, given the columns of its row or group. A group has its first row's key."""
        named = self.params | columns
        if self.round is not None:
            named[ROUND] = self.round
        if self.draw is not None:
            named[KEY] = self.draw.key_for(columns[KEY].ravel()[0])
        return named

    def _separable_diagonal(self, raw: jax.Array) -> jax.Array:
        return self._each(self.formulas, raw, lambda formula: functools.partial(hessian_diagonal, formula))

    def _curvature(self, raw: jax.Array, output: int | jax.Array) -> jax.Array:
        """(rows,) the Hessian's diagonal for one output.

        Coupled rows get Hutchinson's probe: random signs, under which the other rows' terms cancel on average. The
        rows of a group are probed in a few classes, which leaves fewer such terms.
        """
        if self.groups is None or self.curvatures:
            return self.hessian_times(raw, self.along(output, 1.0))[output]
        signs = self.signs()
        if len(self.groups) == 1 and len(self.groups[0]) == 1:
            return signs * self.hessian_times(raw, self.along(output, signs))[output]
        classes = min(_PROBES, max(bucket.shape[1] for bucket in self.groups))
        position = jnp.zeros(len(self.y), np.int32)
        for rows in self.groups:
            positions = jnp.arange(rows.shape[1], dtype=np.int32)[None]
            position = position.at[rows].set(positions, mode="drop", wrap_negative_indices=False)

        def add_class(index: jax.Array, diagonal: jax.Array) -> jax.Array:
            probe = jnp.where(position % classes == index, signs, 0)
            return diagonal + probe * self.hessian_times(raw, self.along(output, probe))[output]

        return lax.fori_loop(0, classes, add_class, jnp.zeros_like(raw[0]))

    def _each(
        self,
        formulas: tuple[Formula, ...],
        raw: jax.Array,
        transform: Callable[[ScoreFunction], ScoreFunction],
        *,
        per_row: bool = True,
    ) -> jax.Array:
        """`transform(formula as a function of its score)` for every row or group, with rows along the last axis."""

        def apply(formula: Formula, score: jax.Array, y: jax.Array, named: Columns) -> jax.Array:
            function = transform(lambda score, **params: formula(score, y, named=self._named(named) | params))
            if self.n_outputs is not None:
                return function(score)
            return function(score[..., 0])[..., None] if per_row else function(score[..., 0])

        if self.groups is None:
            results = jax.vmap(functools.partial(apply, formulas[0]), (1, 0, 0), -1)(raw, self.y, self.extra)
            weight = jnp.expand_dims(self.weight, range(results.ndim - 1))
            # A row of weight 0 may overflow. One that does not still has a derivative with respect to its weight.
            return weight * jnp.where((weight > 0) | jnp.isfinite(results), results, 0)
        by_row = jnp.zeros_like(raw.T)
        terms = []
        for formula, rows in zip(formulas, self.groups, strict=True):
            where = (rows >= 0) & (self.weight[rows] > 0)
            # Padding repeats a real row of its group, so that what `where` leaves out is finite too.
            source = jnp.where(where, rows, jnp.take_along_axis(rows, where.argmax(1, keepdims=True), 1))
            named = {name: column[source] for name, column in self.extra.items()}
            named |= {"where": where, "weight": where * self.weight[rows]}
            results = jax.vmap(functools.partial(apply, formula))(raw.T[source], self.y[source], named)
            if per_row:
                by_row = by_row.at[jnp.where(where, rows, len(by_row))].set(results, mode="drop")
            else:
                terms.append(jnp.where(jnp.expand_dims(where.any(1), range(results.ndim - 1)), results.T, 0))
        return by_row.T if per_row else jnp.concatenate(terms, -1)


def probe_signs(like: jax.Array, *, couples_rows: bool) -> jax.Array:
    """(rows,) a direction to probe a loss in. Coupled losses are often flat along all ones, so they get mixed signs."""
    if not couples_rows:
        return jnp.ones_like(like)
    return random_numbers.signs(np.uint32(0), jnp.arange(len(like))).astype(like.dtype)


def _groups_for(loss: Loss, groups: tuple | None, rows: int) -> tuple | None:
    if loss.over == "row":
        return None
    if loss.over == "dataset":
        return (np.arange(rows, dtype=np.int32)[None],)
    if groups is None:
        raise ValueError("The loss is over groups, but the data set has none: pass dataset(..., groups=ids).")
    return groups


def _as_array(value: object, dtype: np.dtype) -> np.ndarray | jax.Array:
    """A parameter. Floats and single numbers take the fit's precision; masks and arrays of indices keep their type."""
    if isinstance(value, jax.Array):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"A loss's params are numbers or arrays, not {value!r}. Bind others with functools.partial.")
    is_mask_or_index = array.dtype.kind == "b" or (array.ndim > 0 and array.dtype.kind != "f")
    return array if is_mask_or_index else array.astype(dtype)


def _first_values(loss: Loss, dtype: np.dtype) -> dict[str, np.ndarray | jax.Array]:
    """Of the parameters that are learned: each is one array of the fit's precision."""
    given = loss.params or {}
    if unknown := [name for name in loss.learn if name not in given]:
        raise ValueError(
            f"learn names {unknown[0]!r}, which needs a value to start from: Loss(fn, params={{{unknown[0]!r}: ...}}, "
            "learn=...)."
        )
    values = {
        name: given[name] if isinstance(given[name], jax.Array) else np.asarray(given[name]) for name in loss.learn
    }
    if (count := sum(value.size for value in values.values())) > _MOST_LEARNED:
        raise ValueError(
            f"learn names {count} numbers, and the limit is {_MOST_LEARNED}. For more, use jax.grad of fit."
        )
    return {name: value.astype(dtype) for name, value in values.items()}


def _check_names(loss: Loss, taken: tuple[str, ...], weighted: bool) -> None:
    if unused := set(loss.params or ()) - set(taken):
        raise TypeError(f"The loss has no parameter named {min(unused)!r}.")
    if loss.over != "row" and "where" not in taken:
        raise TypeError(f"A loss over a {loss.over} sees padding. It must take `where`, which marks the real rows.")
    if loss.over != "row" and weighted and "weight" not in taken:
        raise ValueError(f"The data set has weights, but this loss over a {loss.over} takes no `weight` to apply them.")


def _check_shapes(
    loss: Loss, arguments: _Arguments, formulas: tuple[Formula, ...], curvatures: tuple[Formula, ...]
) -> None:
    raw, target = arguments.positional
    if formulas[0].shape:
        raise ValueError(
            f"The loss must return one scalar for one {loss.over}, but returns shape {formulas[0].shape} for a raw "
            f"score of shape {raw.shape} and a target of shape {target.shape}. Sum its terms with jnp.sum, and for "
            "several scores use Loss(fn, n_outputs=K)."
        )
    allowed = (raw.shape, raw.shape + raw.shape) if loss.over == "row" else (raw.shape,)
    if curvatures and curvatures[0].shape not in allowed:
        raise ValueError(f"curvature must return the shape of raw, {raw.shape}, but returns {curvatures[0].shape}.")
