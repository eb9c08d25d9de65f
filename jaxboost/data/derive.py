"""Data sets that are made from another one's codes, without reading its table again."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxboost.config import MAX_BINS
from jaxboost.data import bins as binning
from jaxboost.data.arrays import Array, is_tracer
from jaxboost.data.coded import Coded
from jaxboost.data.dataset import Dataset, checked
from jaxboost.data.groups import group_numbers
from jaxboost.data.schema import Column
from jaxboost.data.words import from_words, to_words
from jaxboost.kernels.cpu import binning as cpu
from jaxboost.kernels.layout import Binned, Layout, padded


def take(data: Dataset, rows: Sequence[int] | np.ndarray) -> Dataset:
    """These rows, in this order, with the columns, edges and layout of `data`."""
    data = checked(data)
    rows = np.asarray(rows)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= data.n_rows:
        raise ValueError(f"The rows to take must be one or more whole numbers from 0 to {data.n_rows - 1}.")
    slots = _slots(data)[rows]

    def codes_in_slots(codes: Array) -> np.ndarray:
        taken = np.take(np.asarray(codes), np.pad(slots, (0, padded(len(slots)) - len(slots))), axis=1)
        taken[:, len(slots) :] = 0
        return taken

    binned = dataclasses.replace(
        data.binned, by_row=codes_in_slots(data.binned.by_row), by_column=codes_in_slots(data.binned.by_column)
    )
    coded = Coded.placed(binned, data.edges, data.columns, _groups(data, rows), len(rows), data.mesh)
    fields = (data.y, data.weight, data.offset, data.extra)
    y, weight, offset, extra = jax.tree.map(lambda x: (x if is_tracer(x) else np.asarray(x))[rows], fields)
    return Dataset(y, weight, offset, extra, coded)


def with_codes(data: Dataset, codes: np.ndarray, bins: Sequence[int] | np.ndarray) -> Dataset:
    """`data` with more numeric features, which have no names.

    The layout has room for missing values in all of them, so it depends on `bins` and not on `codes`.

    Args:
        data: The rows to add features to.
        codes: (new features, rows) whole numbers. 0 is a missing value, and the edge above code c is c + 0.5.
        bins: (new features,) the highest code that each may have.
    """
    codes = np.asarray(codes)
    bins = np.asarray(bins, np.int32)
    if codes.shape != (len(bins), data.n_rows):
        raise ValueError(f"codes must have shape {(len(bins), data.n_rows)}, but has shape {codes.shape}.")
    if ((bins < 1) | (bins > MAX_BINS) | (codes.min(1) < 0) | (codes.max(1) > bins)).any():
        raise ValueError(f"A feature must have from 1 to {MAX_BINS} bins, and codes from 0 to that number.")
    old = jax.device_get(data.binned.layout)
    size = np.concatenate([old.size, bins])
    has_missing = np.concatenate([old.cells > old.size, np.ones(len(bins), bool)])
    layout = Layout.of(size, has_missing, old.categorical + (False,) * len(bins), size.max())
    room = max(data.edges.shape[1], binning.room_for(size.max()))
    above_code = np.arange(1, room + 1)[None]
    even_edges = np.where(above_code < size[:, None], above_code + 0.5, np.inf)
    edges = even_edges.copy()
    edges[: len(old.size)] = from_words(binning.resized(np.asarray(data.edges), room))

    all_codes = np.concatenate([np.asarray(data.binned.by_column)[:, _slots(data)], codes.astype(np.uint16)])
    by_row, by_column, _ = cpu.code_rows(
        lambda start, stop: np.where(all_codes[:, start:stop] > 0, all_codes[:, start:stop], np.float32(np.nan)).T,
        data.n_rows,
        even_edges.astype(np.float32),
        size,
        np.uint8 if room == 255 else np.uint16,
        bundled=data.binned.bundled is not None and bool(np.asarray(data.binned.bundled)[0]),
    )
    binned = Binned(by_row, by_column, layout, data.binned.bundled)
    columns = (*data.columns, *[Column()] * len(bins))
    coded = Coded.placed(binned, to_words(edges), columns, _groups(data, slice(None)), data.n_rows, data.mesh)
    return dataclasses.replace(data, _coded=dataclasses.replace(coded, indexes=data._coded.indexes))


def codes_of(data: Dataset, feature: int) -> np.ndarray:
    """(rows,) one feature's codes. 0 is a missing value, and a category's code is its position plus 1."""
    slots = _slots(data)
    return np.asarray(data.binned.by_column)[feature, slots]


def _slots(data: Dataset) -> np.ndarray:
    """(rows,) where each row's codes are."""
    if is_tracer(data.binned.by_column):
        raise TypeError("The rows of a traced Dataset cannot be regrouped. Make the Dataset outside jit and vmap.")
    if data.mesh is not None and data.mesh.is_multi_process:
        raise ValueError("The rows of a Dataset that spans several processes cannot be regrouped.")
    if data.order is None:
        return np.arange(data.n_rows)
    return np.argsort(data.order)[-data.n_rows :]  # padding is -1, and sorts first


def _groups(data: Dataset, rows: np.ndarray | slice) -> np.ndarray | None:
    """The `group_numbers` of some rows."""
    if data.groups is None:
        return None
    devices = data.mesh.size if data.mesh else 1
    group_of_slot = np.zeros(data.binned.by_column.shape[1], np.int64)
    first_group = 0
    for bucket in map(np.asarray, data.groups):
        group, place = np.nonzero(bucket >= 0)
        first_slot = group // (len(bucket) // devices) * (len(group_of_slot) // devices)
        group_of_slot[first_slot + bucket[group, place]] = first_group + group
        first_group += len(bucket)
    ids = group_of_slot[_slots(data)[rows]]
    return group_numbers(ids, len(ids), None)
