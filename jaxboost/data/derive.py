"""Data sets that are made from another one's codes, without reading its table again."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxboost.config import MAX_BINS
from jaxboost.data import bins as binning
from jaxboost.data import entries
from jaxboost.data.arrays import Array, is_tracer
from jaxboost.data.coded import Coded
from jaxboost.data.dataset import Dataset, checked
from jaxboost.data.groups import group_numbers
from jaxboost.data.row_order import group_of_rows, slots_of_rows
from jaxboost.data.schema import Column
from jaxboost.data.storage import code_type
from jaxboost.data.words import to_words
from jaxboost.kernels.cpu.binning import DenseCodes, code_rows
from jaxboost.kernels.layout import Binned, Entries, Layout, aligned_zeros, padded


def take(data: Dataset, rows: Sequence[int] | np.ndarray) -> Dataset:
    """These rows, in this order, with the columns, edges and layout of `data`."""
    data = checked(data)
    rows = np.asarray(rows)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= data.n_rows:
        raise ValueError(f"The rows to take must be one or more whole numbers from 0 to {data.n_rows - 1}.")
    slots = _padded_slots(_slots(data)[rows])
    binned = data.binned
    if (sparse := binned.entries) is not None:
        taken = entries.rows_in(sparse, slots, _devices(data))
        binned = dataclasses.replace(binned, entries=entries.packed(taken, sparse.first_key, sparse.absent_code))
    else:
        by_row, by_column = jax.tree.map(lambda codes: _in_slots(codes, slots), (binned.by_row, binned.by_column))
        binned = dataclasses.replace(binned, by_row=by_row, by_column=by_column)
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
    edges = np.concatenate([binning.resized(np.asarray(data.edges), room), to_words(_edges_between_codes(bins, room))])
    if data.binned.entries is not None:
        binned = _with_entries(data, data.binned.entries, codes, layout)
    else:
        binned = _with_dense_codes(data, codes, layout, code_type(edges))
    columns = (*data.columns, *[Column()] * len(bins))
    coded = Coded.placed(binned, edges, columns, _groups(data, slice(None)), data.n_rows, data.mesh)
    return dataclasses.replace(data, _coded=dataclasses.replace(coded, indexes=data._coded.indexes))


def codes_of(data: Dataset, feature: int) -> np.ndarray:
    """(rows,) one feature's codes. 0 is a missing value, and a category's code is its position plus 1."""
    slots = _slots(data)
    if (sparse := data.binned.entries) is None:
        return _dense_codes(data.binned, np.array([feature]), slots)[0]
    rows = entries.rows_in(sparse, slots, _devices(data))
    codes = rows.keys - np.asarray(sparse.first_key)[feature]
    at = np.flatnonzero((codes >= 0) & (codes <= np.asarray(data.binned.layout.size)[feature]))
    column: np.ndarray = np.full(len(slots), np.asarray(sparse.absent_code)[feature], code_type(data.edges))
    column[np.searchsorted(rows.lengths.cumsum(), at, "right")] = codes[at]
    return column


def _edges_between_codes(bins: np.ndarray, room: int) -> np.ndarray:
    code = np.arange(1, room + 1)[None]
    return np.where(code < bins[:, None], code + 0.5, np.inf)


def _with_entries(data: Dataset, old: Entries, codes: np.ndarray, layout: Layout) -> Binned:
    first_key = entries.first_keys(layout.size)
    rows = entries.rows_in(old, _slots(data), _devices(data))
    rows = entries.with_more_keys(rows, codes.T + first_key[None, -len(codes) :])
    rows = rows._replace(lengths=np.pad(rows.lengths, (0, padded(data.n_rows) - data.n_rows)))
    absent_code = np.pad(np.asarray(old.absent_code), (0, len(codes)))
    return Binned(None, None, layout, entries=entries.packed(rows, first_key, absent_code))


def _with_dense_codes(data: Dataset, codes: np.ndarray, layout: Layout, dtype: type) -> Binned:
    """All codes are taken for values and coded again, since features may now share bytes in another way."""
    old = jax.device_get(data.binned)
    slots = _slots(data)

    def read(start: int, stop: int) -> np.ndarray:
        old_codes = _dense_codes(old, np.arange(old.n_features), slots[start:stop])
        values = np.concatenate([old_codes, codes[:, start:stop]], dtype=np.float32, casting="unsafe")
        values[values == 0] = np.nan
        return values.T

    bundled = old.bundled is not None
    new = DenseCodes.blank(len(slots), len(layout.size), dtype, bundled=bundled, by_column=old.by_column is not None)
    edges = _edges_between_codes(layout.size, layout.size.max()).astype(np.float32)
    code_rows(read, range(len(slots)), edges, layout.size, new)
    return new.with_layout(layout)


def _dense_codes(binned: Binned, features: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """(features, slots)"""
    if binned.by_column is not None:
        return np.stack([np.asarray(binned.by_column)[feature].take(slots) for feature in features])
    group, column, unit = np.asarray(binned.places)[features].T[..., None]
    by_row = np.asarray(binned.by_row)
    base = np.asarray(binned.layout.size)[features, None] + 1
    return (by_row[group, slots[None], column] // unit % base).astype(by_row.dtype)


def _in_slots(codes: Array, slots: np.ndarray) -> np.ndarray:
    """Dense codes, whose second axis is the slots."""
    taken = aligned_zeros((len(codes), len(slots), *codes.shape[2:]), codes.dtype)
    np.take(np.asarray(codes), slots, axis=1, out=taken, mode="clip")
    taken[:, slots < 0] = 0
    return taken


def _padded_slots(slots: np.ndarray) -> np.ndarray:
    return np.pad(slots, (0, padded(len(slots)) - len(slots)), constant_values=-1)


def _devices(data: Dataset) -> int:
    return data.mesh.size if data.mesh else 1


def _slots(data: Dataset) -> np.ndarray:
    """(rows,) where each row's codes are."""
    if any(map(is_tracer, jax.tree.leaves(data.binned))):
        raise TypeError("The rows of a traced Dataset cannot be regrouped. Make the Dataset outside jit and vmap.")
    if data.mesh is not None and data.mesh.is_multi_process:
        raise ValueError("The rows of a Dataset that spans several processes cannot be regrouped.")
    return slots_of_rows(data)


def _groups(data: Dataset, rows: np.ndarray | slice) -> np.ndarray | None:
    """The `group_numbers` of some rows."""
    group = group_of_rows(data)
    if group is None:
        return None
    ids = group[rows]
    return group_numbers(ids, len(ids), None)
