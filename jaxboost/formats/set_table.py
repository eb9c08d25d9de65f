"""The sets of categories in a model file: each distinct set once, as its difference from a similar one.

Thresholds on a statistic of the categories make nested sets. Their differences are nearly all zeros, which compress.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboost.model.sets import DistinctSets

_WINDOW = 64  # the earlier sets that each is compared with; a distance must fit a byte
_LEAST_SAVING = 64  # bits. Small sets are thus stored as they are, and load without a loop
_SETS_PER_PASS = 256  # which stay in the cache


class SetTable(NamedTuple):
    """Set i is `differences[i]`, XOR set `i - distances[i]` unless that distance is 0.

    Attributes:
        differences: (sets, words) uint32.
        distances: (sets,) uint8.
    """

    differences: np.ndarray
    distances: np.ndarray

    def sets(self) -> np.ndarray:
        """(sets, words) uint32. Raises ValueError if the table is malformed."""
        sets = self.differences.copy()
        has_shapes = sets.ndim == 2 and self.distances.shape == sets.shape[:1]
        if not has_shapes or self.distances.dtype != np.uint8 or np.any(self.distances > np.arange(len(sets))):
            raise ValueError("The table of sets is malformed.")
        for index in np.flatnonzero(self.distances).tolist():
            sets[index] ^= sets[index - int(self.distances[index])]
        return sets


def tabulate(arrays: Sequence[np.ndarray]) -> tuple[SetTable, list[np.ndarray]]:
    """A table of the sets in some (..., words) arrays, and for each array the (...) int32 rows of its sets."""
    distinct = DistinctSets(arrays[0].shape[-1])
    numbers = [np.zeros(array.shape[:-1], np.int32) for array in arrays]
    for array, of_array in zip(arrays, numbers, strict=True):
        not_empty = np.nonzero(array.max(-1, initial=0))
        of_array[not_empty] = distinct.number(array, not_empty)
    sets = distinct.table()
    order = np.argsort(_sizes(sets), kind="stable")  # similar sets have similar sizes, and the empty one stays first
    row_of_number = np.argsort(order).astype(np.int32)
    sets = sets[order]
    distances = _distances_to_nearest(sets)
    bases = np.where(distances[:, None] > 0, sets[np.arange(len(sets)) - distances], 0)
    return SetTable(sets ^ bases, distances), [row_of_number[of_array] for of_array in numbers]


def _sizes(sets: np.ndarray) -> np.ndarray:
    return np.bitwise_count(sets).sum(1, np.int32)


def _distances_to_nearest(sets: np.ndarray) -> np.ndarray:
    """(sets,) uint8: how far back the set lies that differs least from each, or 0 if none is worth referring to."""
    distances = np.zeros(len(sets), np.uint8)
    fewest_bits = _sizes(sets) - _LEAST_SAVING
    for start in range(np.count_nonzero(fewest_bits <= 0), len(sets), _SETS_PER_PASS):
        stop = min(start + _SETS_PER_PASS, len(sets))
        for distance in range(1, min(_WINDOW + 1, stop)):
            first = max(start, distance)
            bits = _sizes(sets[first:stop] ^ sets[first - distance : stop - distance])
            distances[first:stop][bits < fewest_bits[first:stop]] = distance
            fewest_bits[first:stop] = np.minimum(bits, fewest_bits[first:stop])
    return distances
