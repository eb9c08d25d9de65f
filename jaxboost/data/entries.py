"""Sparse codes on the host: from rows' keys to `Entries`, and back."""

from typing import NamedTuple

import numpy as np

from jaxboost.data.hosts import ALONE, Hosts
from jaxboost.kernels.layout import Entries, aligned_zeros, padded

_MOST_ENTRIES = 2**31 - 2**27  # on one device: int32 counts them, padding included


class KeyedRows(NamedTuple):
    """Rows of `Entries` without any padding.

    Attributes:
        lengths: (rows,) the entries of each.
        keys: (entries,) int32, one row's after another's.
    """

    lengths: np.ndarray
    keys: np.ndarray


def first_keys(size: np.ndarray) -> np.ndarray:
    """`Entries.first_key` for features of these sizes."""
    return np.cumsum(size + 1, dtype=np.int32) - size - 1


def packed(
    rows: KeyedRows, first_key: np.ndarray, absent_code: np.ndarray, devices: int = 1, hosts: Hosts = ALONE
) -> Entries:
    """Each of this process's devices gets an equal number of the rows."""
    lengths = rows.lengths.reshape(devices, -1)
    stops = lengths.cumsum(1, dtype=np.int64)
    most = max(hosts.gather(int(stops[:, -1].max())))
    if most > _MOST_ENTRIES:
        raise ValueError(f"X has {most:,} entries for one device, but the limit is {_MOST_ENTRIES:,}. Use fewer rows.")
    keys = aligned_zeros((devices, padded(most)), np.int32)
    for device, own in enumerate(np.split(rows.keys, stops[:-1, -1].cumsum())):
        keys[device, : len(own)] = own
    row_ranges = np.stack([stops - lengths, stops]).astype(np.int32).reshape(2, -1)
    return Entries(row_ranges, keys.reshape(1, -1), first_key, absent_code)


def rows_in(entries: Entries, slots: np.ndarray, devices: int = 1) -> KeyedRows:
    """The rows in these slots of entries that lie on so many devices. Slot -1 gives an empty row."""
    starts, stops = np.asarray(entries.row_ranges)
    keys = np.asarray(entries.row_keys)[0]
    lengths = np.where(slots < 0, 0, stops[slots] - starts[slots])
    device = slots.astype(np.int64) // (len(starts) // devices)
    shift = device * (len(keys) // devices) + starts[slots] - (lengths.cumsum() - lengths)
    source = shift.repeat(lengths)
    source += np.arange(len(source))
    return KeyedRows(lengths, keys[source])


def with_more_keys(rows: KeyedRows, keys: np.ndarray) -> KeyedRows:
    """Rows with (rows, more) keys added at their ends."""
    ends = rows.lengths.cumsum().repeat(keys.shape[1])
    return KeyedRows(rows.lengths + keys.shape[1], np.insert(rows.keys, ends, keys.ravel()))
