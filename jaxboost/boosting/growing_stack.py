"""A stack that can be read after every round, at a cost that does not grow with the rounds before."""

from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

Stacked = TypeVar("Stacked")


class GrowingStack(NamedTuple, Generic[Stacked]):
    """A pytree of NumPy arrays with room to spare along their first axes. Entries that were written never change."""

    storage: Stacked
    length: int

    @classmethod
    def of(cls, stacked: Stacked) -> "GrowingStack[Stacked]":
        return cls(jax.tree.map(np.asarray, stacked), _length(stacked))

    def view(self) -> Stacked:
        return jax.tree.map(lambda array: array[: self.length], self.storage)

    def extended(self, more: Stacked) -> "GrowingStack[Stacked]":
        """It may write to this stack's spare room, so only the result may be extended again."""
        length = self.length + _length(more)

        def write(array: np.ndarray, entries: np.ndarray) -> np.ndarray:
            if len(array) < length:
                old = array[: self.length]
                array = np.empty((2 * length, *array.shape[1:]), np.result_type(array, entries))
                array[: self.length] = old
            array[self.length : length] = entries
            return array

        arrays, structure = jax.tree.flatten(self.storage)
        return GrowingStack(jax.tree.unflatten(structure, map(write, arrays, jax.tree.leaves(more))), length)


def _length(stacked: object) -> int:
    return len(jax.tree.leaves(stacked)[0])
