"""Why a fit cannot start. Under a transform nothing can raise, so a fault travels as numbers."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import loss_stage, stage
from jaxboost.boosting.state import Fault
from jaxboost.kernels.dispatch import Kernels
from jaxboost.losses.objective import Objective
from jaxboost.model.status import Status

_NO_ROW = np.iinfo(np.int32).max
NO_FAULT = Fault(np.int32(Status.OK), np.int32(-1), np.int32(False))  # type: ignore[arg-type]


def first_row(kernels: Kernels, is_faulty: jax.Array) -> jax.Array:
    """The first of the rows of all devices that is, or -1."""
    row = -kernels.highest(jnp.where(is_faulty, -kernels.row_index(len(is_faulty)), -_NO_ROW).max())
    return jnp.where(row < _NO_ROW, row, -1)


def first_of(faults: list[Fault]) -> Fault:
    """The first whose status is not OK."""
    stacked = Fault(*(jnp.array(field, np.int32) for field in zip(*faults, strict=True)))
    first = (stacked.status != Status.OK).argmax()
    return Fault(stacked.status[first], stacked.row[first], stacked.in_valid[first])


def fault_if(holds: jax.Array, status: Status, row: jax.Array | int = -1, in_valid: jax.Array | bool = False) -> Fault:
    return Fault(jnp.where(holds, status, Status.OK), row, in_valid)  # type: ignore[arg-type]


def diagnose(
    kernels: Kernels,
    objective: Objective,
    offset: jax.Array | None,
    terms: jax.Array,
    g: jax.Array | None,
    *,
    in_valid: bool,
) -> Fault:
    """The first fault of these rows, given the terms of their loss and perhaps its gradient."""
    outside = np.int32(-1) if objective.domain is None else _first_outside_domain(objective, kernels=kernels)

    def locate() -> Fault:
        data = objective.y, objective.weight, offset
        return _locate(data, outside, terms, g, kernels=kernels, by_row=not objective.couples_rows, in_valid=in_valid)

    if flow.is_tracing():  # nothing has checked the data on the host
        return locate()
    return flow.cond(_is_suspect(outside, terms, g, kernels=kernels), locate, lambda: NO_FAULT)


@loss_stage
def _first_outside_domain(objective: Objective, *, kernels: Kernels) -> jax.Array:
    return first_row(kernels, ~objective.in_domain())


@stage
def _is_suspect(outside: flow.Scalar, terms: jax.Array, g: jax.Array | None, *, kernels: Kernels) -> jax.Array:
    return (outside >= 0) | ~are_finite(terms, g, kernels=kernels)


def are_finite(*by_row: jax.Array | None, kernels: Kernels) -> jax.Array:
    """Whether the sums of these arrays over all devices are."""
    return jnp.isfinite(sum(kernels.total(array).sum() for array in by_row if array is not None))


@stage
def _locate(
    data: tuple[jax.Array, jax.Array, jax.Array | None],
    outside: flow.Scalar,
    terms: jax.Array,
    g: jax.Array | None,
    *,
    kernels: Kernels,
    by_row: bool,
    in_valid: bool,
) -> Fault:
    y, weight, offset = data
    is_live = weight != 0
    is_sound = jnp.isfinite(y).reshape(len(y), -1).all(1) & (weight >= 0) & (weight < np.inf)
    if offset is not None:
        is_sound &= jnp.isfinite(offset).all(0)
    rows = {
        Status.BAD_DATA: first_row(kernels, is_live & ~is_sound),
        Status.BAD_TARGET: outside,
        Status.NAN_VALUE: first_row(kernels, is_live & ~jnp.isfinite(terms[0] if by_row else terms.sum())),
    }
    if g is not None:
        rows[Status.NAN_GRADIENT] = first_row(kernels, ~jnp.isfinite(g).all(0))
    has_no_weight = ~(kernels.highest(weight.max()) > 0)
    by_status = [fault_if(row >= 0, status, row, in_valid) for status, row in rows.items()]  # type: ignore[arg-type]
    return first_of([fault_if(has_no_weight, Status.BAD_DATA, -1, in_valid), *by_status])
