"""Each distinct set of categories once. With many categories a set takes kilobytes, and the same ones recur."""

import numpy as np

from jaxboost.kernels.layout import Array

_BYTES_PER_READ = 2**22


class DistinctSets:
    """Numbers sets of so many words in the order in which they are first met. The empty set is number 0."""

    def __init__(self, words: int) -> None:
        self._words = words
        self._numbers = {bytes(4 * words): 0}

    def number(self, sets: Array, places: tuple[np.ndarray, ...]) -> np.ndarray:
        """The int32 number of each of `sets[places]`, where `sets` is (..., words) uint32."""
        numbers = np.zeros(len(places[0]), np.int32)
        if not self._words:
            return numbers
        known = self._numbers
        set_bytes = 4 * self._words
        step = max(1, _BYTES_PER_READ // set_bytes)
        for start in range(0, len(numbers), step):
            part = slice(start, start + step)
            chosen = np.ascontiguousarray(sets[tuple(index[part] for index in places)], "<u4")
            numbers[part] = [known.setdefault(bits, len(known)) for bits in chosen.view(f"V{set_bytes}")[:, 0].tolist()]
        return numbers

    def table(self) -> np.ndarray:
        """(sets, words) uint32, in the order of their numbers."""
        return np.frombuffer(b"".join(self._numbers), "<u4").reshape(len(self._numbers), self._words)
