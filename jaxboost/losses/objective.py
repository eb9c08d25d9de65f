"""A loss bound to its rows: all that boosting knows of either.

Scores are (outputs, rows), offsets included, with rows padded at weight 0. Weights are applied here.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.losses.diagonal import Entangled, hessian_diagonal
from jaxboost.losses.formula import Formula, wanted_names
from jaxboost.losses.loss import Loss

_PROBES = 8  # of a group's Hessian, for its diagonal; exact for groups of up to so many rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """Values and derivatives of the weighted loss.

    Attributes:
        formulas: The loss, traced for a row, for the data set, or for each size of group.
        curvatures: Likewise for `Loss.curvature`, or empty.
        domain: `Loss.domain`, for a row.
        groups: (groups, size) rows for each formula, -1 padded; None if `fn` sees single rows.
        sample: (rows,) a mask or a factor on each row's derivatives, 0 outside a sample. Values are those of all rows.
    """

    formulas: tuple[Formula, ...]
    curvatures: tuple[Formula, ...]
    domain: Formula | None
    params: dict[str, Any]
    y: jax.Array
    weight: jax.Array
    extra: dict[str, jax.Array]
    groups: tuple[jax.Array, ...] | None
    sample: jax.Array | None
    n_outputs: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def bind(
        cls, loss: Loss, y: Any, weight: Any, extra: dict[str, Any], groups: Any, *, weighted: bool
    ) -> "Objective":
        """Trace `loss` for these padded rows, and check that it is a loss."""
        params = jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else _as_array(x, weight.dtype), dict(loss.params or {})
        )
        if loss.over == "group" and groups is None:
            raise ValueError("The loss is over groups, but the data set has none: pass dataset(..., groups=ids).")
        groups = {"row": None, "group": groups, "dataset": (np.arange(len(y), dtype=np.int32)[None],)}[loss.over]
        reserved = {"where", "weight"} if groups else set()
        if clash := params.keys() & extra.keys() | reserved & {*params, *extra}:
            raise ValueError(f"The name {min(clash)!r} would reach the loss twice. Rename the parameter or the column.")

        def arguments(rows: tuple[int, ...]) -> tuple[tuple, dict[str, Any]]:
            columns = {**extra, **({"where": weight > 0, "weight": weight} if rows else {})}
            target, columns = jax.tree.map(lambda x: jax.ShapeDtypeStruct(rows + x.shape[1:], x.dtype), (y, columns))
            raw = jax.ShapeDtypeStruct(rows + (() if loss.n_outputs is None else (loss.n_outputs,)), weight.dtype)
            return (raw, target), {**params, **columns}

        shapes = [arguments(rows) for rows in ([()] if groups is None else [bucket.shape[1:] for bucket in groups])]
        _check_names(loss, wanted_names(loss.fn, 2, shapes[0][1]), weighted)
        formulas = tuple(Formula.trace(loss.fn, *shape, differentiated=True) for shape in shapes)
        if formulas[0].shape:
            raise ValueError(
                f"The loss must return one scalar for one {loss.over}, but returns shape {formulas[0].shape} for a raw "
                f"score of shape {shapes[0][0][0].shape} and a target of shape {shapes[0][0][1].shape}. Sum its terms "
                "with jnp.sum, and for several scores use Loss(fn, n_outputs=K)."
            )
        curvatures = tuple(Formula.trace(loss.curvature, *shape) for shape in shapes) if loss.curvature else ()
        raw_shape = shapes[0][0][0].shape
        if curvatures and curvatures[0].shape not in (raw_shape, raw_shape * (1 if groups else 2)):
            raise ValueError(f"curvature must return the shape of raw, {raw_shape}, but returns {curvatures[0].shape}.")
        (_, target), named = arguments(())
        domain = loss.domain and Formula.trace(loss.domain.holds, (target,), named)
        used = {name for formula in (*formulas, *curvatures, domain) if formula for name in formula.names}
        extra = {name: column for name, column in extra.items() if name in used}
        return cls(formulas, curvatures, domain, params, y, weight, extra, groups, None, loss.n_outputs)

    @property
    def outputs(self) -> int:
        return self.n_outputs or 1

    @property
    def couples_rows(self) -> bool:
        return self.groups is not None

    @property
    def is_entangled(self) -> bool:
        """Whether a row's Hessian may be more than a diagonal and a few outer products."""
        if self.couples_rows or self.curvatures:
            return True
        try:
            jax.eval_shape(lambda: self._each(self.formulas, self.along(0, self.weight), _diagonal_of))
        except Entangled:
            return True
        return False

    def in_domain(self) -> jax.Array:
        """(rows,) whether each target is one that the loss accepts."""
        if (domain := self.domain) is None:
            return jnp.ones(len(self.y), bool)
        holds = jax.vmap(lambda y, extra: domain(y, named={**self.params, **extra}).all())(self.y, self.extra)
        return holds | (self.weight == 0)

    def values(self, raw: jax.Array) -> jax.Array:
        """The terms that add up to the loss: one for each row, or for each group."""
        return self._each(self.formulas, raw, lambda formula: formula, per_row=False)

    def gradient(self, raw: jax.Array) -> jax.Array:
        return self._sampled(self._each(self.formulas, raw, jax.grad))

    def defined_gradient(self, raw: jax.Array) -> jax.Array:
        """The gradient, but NaN for any row whose loss is not finite: `log` has a slope even where it has no value."""

        def defined(formula: Callable) -> Callable:
            return lambda x: jnp.where(jnp.isfinite(formula(x)), jax.grad(formula)(x), jnp.nan)

        slope = self._each(self.formulas, raw, defined)
        return jnp.where(jnp.isnan(slope), slope, self._sampled(slope))

    def hessian_times(self, raw: jax.Array, vector: jax.Array) -> jax.Array:
        if not self.curvatures:
            moved = vector if self.sample is None else jnp.where(self.sample[None] > 0, vector, 0)
            return jax.jvp(self.gradient, (raw,), (moved,))[1]
        given = self._sampled(self._each(self.curvatures, raw, lambda formula: formula))
        return given * vector if given.ndim == 2 else (given * vector[None]).sum(1)

    def diagonal(self, raw: jax.Array) -> jax.Array:
        """(outputs, rows) the Hessian's diagonal."""
        if self.outputs <= 2 or self.is_entangled:
            return self.for_outputs(lambda output: self.curvature(raw, output))
        return self._sampled(self._each(self.formulas, raw, _diagonal_of))

    def curvature(self, raw: jax.Array, output: Any) -> jax.Array:
        """(rows,) the Hessian's diagonal for one output.

        Coupled rows are probed in a few classes, with signs under which the other rows' terms cancel on average.
        """
        if not self.couples_rows or self.curvatures:
            return entry(self.hessian_times(raw, self.along(output, jnp.ones_like(raw[0]))), output)
        place, signs = self.places(), self.signs()
        classes = min(
            _PROBES if len(self.formulas) > 1 or len(self._buckets[0]) > 1 else 1,
            max(b.shape[1] for b in self._buckets),
        )

        def add_class(index: Any, diagonal: jax.Array) -> jax.Array:
            probe = jnp.where(place % classes == index, signs, 0)
            return diagonal + probe * self.hessian_times(raw, self.along(output, probe))[output]

        return lax.fori_loop(0, classes, add_class, jnp.zeros_like(raw[0]))

    def for_outputs(self, function: Callable[[Any], Any]) -> Any:
        """`function(output)`, stacked over outputs."""
        if self.outputs <= 2:
            return jax.tree.map(lambda *parts: jnp.stack(parts), *map(function, range(self.outputs)))
        return lax.map(function, jnp.arange(self.outputs))

    def along(self, output: Any, shift: jax.Array) -> jax.Array:
        """(outputs, rows): `shift` in one output, or in (rows,) one for each row, and 0 in the others."""
        return jnp.where(jnp.arange(self.outputs)[:, None] == jnp.reshape(output, (1, -1)), shift[None], 0)

    def places(self) -> jax.Array:
        """(rows,) each row's position in its group."""
        place = jnp.zeros(len(self.y), np.int32)
        for rows in self._buckets:
            place = place.at[rows].set(
                jnp.arange(rows.shape[1], dtype=np.int32)[None], mode="drop", wrap_negative_indices=False
            )
        return place

    def signs(self) -> jax.Array:
        """(rows,) a direction to probe in. Coupled losses are often flat along all ones, so they get mixed signs."""
        if not self.couples_rows:
            return jnp.ones_like(self.weight)
        return jnp.asarray(np.random.default_rng(0).choice([-1, 1], len(self.y)), self.weight.dtype)

    @property
    def _buckets(self) -> tuple[jax.Array, ...]:
        return self.groups or ()

    def _sampled(self, by_row: jax.Array) -> jax.Array:
        return by_row if self.sample is None else by_row * self.sample.reshape(*[1] * (by_row.ndim - 1), -1)

    def _each(
        self, formulas: tuple[Formula, ...], raw: jax.Array, transform: Callable, *, per_row: bool = True
    ) -> jax.Array:
        """`transform(formula as a function of its score)` for every row or group, with rows along the last axis."""
        is_scalar = self.n_outputs is None

        def one(formula: Formula, score: jax.Array, y: jax.Array, named: dict[str, Any]) -> jax.Array:
            result = transform(lambda x: formula(x, y, named={**self.params, **named}))(
                score[..., 0] if is_scalar else score
            )
            return result[..., None] if is_scalar and per_row else result

        if self.groups is None:
            results = jax.vmap(lambda *row: one(formulas[0], *row), (1, 0, 0), -1)(raw, self.y, self.extra)
            weight = self.weight.reshape(*[1] * (results.ndim - 1), -1)
            # A row of weight 0 may overflow. One that does not still has a derivative with respect to its weight.
            return weight * jnp.where((weight > 0) | jnp.isfinite(results), results, 0)
        by_row, terms = jnp.zeros_like(raw.T), []
        for formula, rows in zip(formulas, self.groups, strict=True):
            where = (rows >= 0) & (self.weight[rows] > 0)
            # Padding repeats a real row of its group, so that what `where` leaves out is finite too.
            source = jnp.where(where, rows, jnp.take_along_axis(rows, where.argmax(1, keepdims=True), 1))
            named = {
                "where": where,
                "weight": where * self.weight[rows],
                **{k: v[source] for k, v in self.extra.items()},
            }
            results = jax.vmap(lambda *group, formula=formula: one(formula, *group))(
                raw.T[source], self.y[source], named
            )
            if per_row:
                by_row = by_row.at[jnp.where(where, rows, len(by_row))].set(results, mode="drop")
            else:
                terms.append(jnp.where(where.any(1), results, 0))
        return by_row.T if per_row else jnp.concatenate(terms)


def entry(by_output: jax.Array, output: Any) -> jax.Array:
    """(outputs, rows) -> (rows,), for one output or for (rows,) one for each row."""
    return jnp.take_along_axis(by_output, output[None], 0)[0] if jnp.ndim(output) else by_output[output]


def _diagonal_of(formula: Callable) -> Callable:
    return functools.partial(hessian_diagonal, formula)


def _as_array(value: Any, dtype: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"A loss's params are numbers or arrays, not {value!r}. Bind others with functools.partial.")
    return array if array.dtype.kind == "b" or (array.ndim and array.dtype.kind != "f") else array.astype(dtype)


def _check_names(loss: Loss, taken: tuple[str, ...], weighted: bool) -> None:
    if unused := set(loss.params or ()) - set(taken):
        raise TypeError(f"The loss has no parameter named {min(unused)!r}.")
    if loss.over != "row" and "where" not in taken:
        raise TypeError(f"A loss over a {loss.over} sees padding. It must take `where`, which marks the real rows.")
    if loss.over != "row" and weighted and "weight" not in taken:
        raise ValueError(f"The data set has weights, but this loss over a {loss.over} takes no `weight` to apply them.")
