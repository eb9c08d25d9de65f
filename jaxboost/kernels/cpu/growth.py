"""The `cpu` backend. `kernels/ops.py` states what each operation does."""

import dataclasses
from typing import Any

import jax

from jaxboost.kernels.cpu import histogram, memory, partition, ranges, totals
from jaxboost.kernels.cpu.partition import Rows
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import Siblings, Splits


@dataclasses.dataclass(frozen=True)
class Cpu:
    threads: int
    loops_are_cheap = True

    def start(self, binned: Binned, h: jax.Array, g: jax.Array, leaves: int) -> Rows:
        return partition.start(self.threads, h, g, leaves)

    def split(self, binned: Binned, rows: Rows, splits: Splits) -> Rows:
        return partition.split(self.threads, binned, rows, splits)

    def leaf_of_row(self, rows: Rows, leaves: jax.Array) -> jax.Array:
        return partition.leaf_of_row(self.threads, rows, leaves)

    def empty_sums(self, shape: tuple[int, ...], after: jax.Array) -> jax.Array:
        return memory.empty(self.threads, shape, after)

    def left_sums(self, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
        return histogram.left_sums(self.threads, binned, rows, sums, siblings)

    def take(self, array: jax.Array, first: jax.Array, size: int) -> jax.Array:
        return memory.take(self.threads, array, first, size)

    def partial_sums(self, values: jax.Array) -> jax.Array:
        return values

    def moments(self, h: jax.Array, g: jax.Array) -> jax.Array:
        return totals.moments(self.threads, h, g)

    def ordered_sums(self, sums: jax.Array, key: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[Any, Any]:
        return ranges.ordered_sums(self.threads, sums, key, start, cells)

    def best_cells(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        return ranges.best_cells(self.threads, gain, start, cells)

    def leaf_sums(self, values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
        return totals.leaf_sums(self.threads, values, leaf, leaves)
