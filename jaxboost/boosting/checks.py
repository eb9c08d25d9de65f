"""What every way to fit checks before its rounds, and how it reports a fault after them."""

import contextlib

import jax
import numpy as np

from jaxboost.boosting.run.flow import read
from jaxboost.boosting.state import State
from jaxboost.data.dataset import Dataset, checked
from jaxboost.data.precision import strains_float32
from jaxboost.data.shards import hosts_of
from jaxboost.losses.loss import Loss
from jaxboost.model.status import Status, raise_for


def checked_pair(data: Dataset, valid: Dataset | None) -> tuple[Dataset, Dataset | None]:
    data = checked(data)
    hosts_of(data.mesh).require_same(**{"use of valid": valid is not None})
    return data, None if valid is None else checked(valid)


def precision_for(data: Dataset, *, may_switch: bool) -> contextlib.AbstractContextManager:
    """float64, for this thread and this fit alone, if the data gain by it. A transform refuses those that need it."""
    bounds = (2.0**10, 2.0**30) if may_switch else (2.0**16, 2.0**50)
    if jax.dtypes.canonicalize_dtype(float) == np.float64 or not strains_float32(data, *bounds):
        return contextlib.nullcontext()
    if not may_switch:
        raise ValueError(
            "float32 cannot tell these targets, offsets or extra columns apart. A plain `fit` changes to float64 by "
            "itself; around a transform, `init` or `step`, use `with jax.enable_x64(True):`, or centre and scale them."
        )
    return jax.enable_x64(True)


def raise_if_failed(state: State, loss: Loss, data: Dataset, valid: Dataset | None) -> None:
    if isinstance(state.fault.status, jax.core.Tracer):
        return
    status, slot, in_valid = map(read, state.fault)
    if status == Status.OK:
        return
    where = ""
    if slot >= 0:
        where = _row_at(slot, valid, "validation") if in_valid and valid else _row_at(slot, data, "training")
    if status == Status.BAD_TARGET and loss.domain:
        raise ValueError(f"{where}the loss needs {loss.domain.description}.")
    raise_for(status, where)


def _row_at(slot: int, data: Dataset, name: str) -> str:
    """The start of a message about a padded row, in the user's own numbering."""
    row = data.shards.local_slot(slot) if data.shards else slot
    if row is not None and data.order is not None:
        row = int(data.order[row])
    rows = hosts_of(data.mesh).gather(row)
    process = next(process for process, row in enumerate(rows) if row is not None)
    prefix = f"Process {process}: " if len(rows) > 1 else ""
    return f"{prefix}Row {rows[process]} of the {name} data: "
