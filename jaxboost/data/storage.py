"""Coding a host table into the form of `Binned` that suits it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.data import entries, float32
from jaxboost.data.hosts import Hosts
from jaxboost.data.table import SparseRows, Stream
from jaxboost.kernels.layout import Binned, Layout, padded

# Smaller tables are kept twice, which is quickest. Theirs is then a small part of a process's memory.
LEAST_SPARSE_CELLS = 2**24
LEAST_ONE_COPY_CELLS = 2**27
_LEAST_SPARSE_FEATURES = 65  # fewer dense codes lie in one cache line
_MOST_SPARSE_SHARE = 1 / 16  # of cells that are not 0. An entry takes four bytes, and several times a dense add's time

Limits = Callable[[np.dtype], np.ndarray]  # the (features, room) edges that values of a type are compared with


class Stored(NamedTuple):
    """A table's codes, and what was seen of it while coding.

    Attributes:
        with_layout: Completes them. The layout depends on the missing values of all processes.
        has_missing: (features,)
        fits_float32: (features,) as `float32.fits` has it.
    """

    with_layout: Callable[[Layout], Binned]
    has_missing: np.ndarray
    fits_float32: np.ndarray


def is_mostly_zeros(table: Stream, features: int, hosts: Hosts) -> bool:
    """Whether a table is large and sparse enough to be read by its entries, the values that are not 0."""
    if features < _LEAST_SPARSE_FEATURES or _cells(table, features, hosts) < LEAST_SPARSE_CELLS:
        return False
    with hosts.together():
        share = table.nonzero_share()
    return max(hosts.gather(share)) <= _MOST_SPARSE_SHARE


def suits_entries(table: Stream, features: int, hosts: Hosts) -> bool:
    """An accelerator's own kernels read dense codes, so there a table that came dense stays so."""
    may_be_entries = jax.default_backend() == "cpu" or any(hosts.gather(table.is_sparse))
    return may_be_entries and is_mostly_zeros(table, features, hosts)


def _cells(table: Stream, features: int, hosts: Hosts) -> int:
    return max(hosts.gather(table.n_rows)) * features


def code_dense(
    table: Stream, limits: Limits, edges: np.ndarray, size: np.ndarray, live: np.ndarray | None, hosts: Hosts
) -> Stored:
    """`edges` are words, as a `Dataset` holds them."""
    from jaxboost.kernels.cpu import binning

    for_cpu = jax.default_backend() == "cpu"
    by_column = not for_cpu or _cells(table, len(size), hosts) < LEAST_ONE_COPY_CELLS
    codes = binning.DenseCodes.blank(table.n_rows, len(size), code_type(edges), bundled=for_cpu, by_column=by_column)
    fits = np.ones(len(size), bool)
    with hosts.together():
        for rows, part in table.parts():
            binning.code_rows(part.rows, rows, limits(part.dtype), size, codes)
            fits &= float32.fits(part, edges, None if live is None else live[rows.start : rows.stop])
    return Stored(codes.with_layout, codes.has_missing, fits)


def code_type(edges: np.ndarray | jax.Array) -> type:
    """Of dense codes. The most bins that fit a byte, beside the code of a missing value, are 255."""
    return np.uint8 if edges.shape[1] <= np.iinfo(np.uint8).max else np.uint16


def code_sparse(table: Stream, limits: Limits, size: np.ndarray, live: np.ndarray | None, hosts: Hosts) -> Stored:
    """The values that are not 0 become entries."""
    from jaxboost.kernels.cpu.binning import code_entries

    exact = limits(np.dtype(np.float64))
    with np.errstate(over="ignore", under="ignore"):
        rounded = exact.astype(np.float32)
    every_feature = np.arange(len(size))
    absent_code = code_entries(every_feature, np.zeros(len(size)), exact, size)
    fits = absent_code == code_entries(every_feature, np.zeros(len(size), np.float32), rounded, size)
    has_missing = np.zeros(len(size), bool)
    first_key = entries.first_keys(size)
    lengths = np.zeros(padded(table.n_rows), np.int32)
    keys = []

    def add(rows: slice, block: SparseRows) -> None:
        lengths[rows] = np.diff(block.indptr)
        codes = code_entries(block.indices, block.data.astype(np.float64), exact, size)
        keys.append(first_key[block.indices] + codes)
        has_missing[block.indices[codes == 0]] = True
        with np.errstate(over="ignore", under="ignore"):
            moves = codes != code_entries(block.indices, block.data.astype(np.float32), rounded, size)
        fits[block.indices[moves if live is None else moves & live[rows].repeat(lengths[rows])]] = False

    with hosts.together():
        for rows, block in table.nonzeros():
            add(rows, block)
        packed = entries.packed(entries.KeyedRows(lengths, np.concatenate(keys)), first_key, absent_code)
    return Stored(functools.partial(Binned, None, None, entries=packed), has_missing, fits)
