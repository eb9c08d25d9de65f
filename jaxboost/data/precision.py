"""Whether float32 and int32 are enough for the columns that a loss sees."""

import numpy as np

from jaxboost.data.arrays import is_tracer
from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import hosts_of

_SAMPLE_ROWS = 4096  # of each process
_INT32 = np.iinfo(np.int32)


def strains_float32(data: Dataset, level: float, size: float) -> bool:
    """Whether the target, the offset or an extra column needs 64 bits. Traced columns cannot be looked at.

    Args:
        data: A `checked` data set.
        level: How many interquartile ranges from 0 a column's median may be.
        size: A column's largest magnitude may be from 1 / size to size, or 0.
    """
    is_live = None
    if data.weight is not None and not is_tracer(data.weight):
        is_live = np.asarray(data.weight) > 0
    scores = [np.asarray(column) for column in (data.y, data.offset) if column is not None and not is_tracer(column)]
    extra = [np.asarray(data.extra[name]) for name in sorted(data.extra) if not is_tracer(data.extra[name])]
    samples = [_sample(column, is_live) for column in scores + extra]
    wraps = any(_wraps_int32(column, is_live) for column in extra)  # the loss gets other integers as floats

    hosts = hosts_of(data.mesh)
    hosts.require_same(**{"widths of y, offset and extra": [sample.shape[1] for sample in samples]})
    pooled = [np.concatenate(parts) for parts in zip(*hosts.gather(samples), strict=True)]
    return any(hosts.gather(wraps)) or any(_is_strained(sample, level, size) for sample in pooled)


def _sample(column: np.ndarray, is_live: np.ndarray | None) -> np.ndarray:
    """(rows, width) float64: evenly spaced live rows, with 0 for what is not finite."""
    stride = -(-len(column) // _SAMPLE_ROWS)
    sample = column[::stride]
    if is_live is not None:
        sample = sample[is_live[::stride]]
    sample = sample.astype(float).reshape(len(sample), column[0].size)
    return np.where(np.isfinite(sample), sample, 0)


def _wraps_int32(column: np.ndarray, is_live: np.ndarray | None) -> bool:
    """All rows are read, since a single id that wraps would become another id."""
    if column.dtype.kind not in "iu" or np.can_cast(column.dtype, np.int32):
        return False
    values = column if is_live is None else column[is_live]
    return int(values.min(initial=0)) < _INT32.min or int(values.max(initial=0)) > _INT32.max


def _is_strained(sample: np.ndarray, level: float, size: float) -> bool:
    if not len(sample):
        return False
    quartile_rows = np.arange(5) * (len(sample) - 1) // 4
    least, lower, median, upper, greatest = np.sort(sample, 0)[quartile_rows]
    spread = np.where(upper > lower, upper - lower, greatest - least)
    magnitude = np.maximum(abs(least), abs(greatest))
    is_far_from_zero = (spread > 0) & (abs(median) > level * spread)
    is_huge = magnitude > size
    is_tiny = (magnitude > 0) & (magnitude < 1 / size)
    return bool(np.any(is_far_from_zero | is_huge | is_tiny))
