"""The `cpu` backend. `kernels/ops.py` states what each operation does."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax

from jaxboost.kernels.cpu import totals
from jaxboost.kernels.cpu.histogram import build, entries
from jaxboost.kernels.cpu.rows import partition, start
from jaxboost.kernels.cpu.rows.partition import Rows
from jaxboost.kernels.cpu.runtime import launch
from jaxboost.kernels.cpu.splits import search
from jaxboost.kernels.layout import Binned, Layout
from jaxboost.kernels.ops import BestSplits, GradientPairs, Scoring, Siblings, Splits


class _Empty(NamedTuple):
    array: jax.Array
    after: jax.Array


@dataclasses.dataclass(frozen=True)
class Cpu:
    threads: int
    loops_are_cheap = True

    def start(self, binned: Binned, stats: GradientPairs, leaves: int) -> tuple[Rows, jax.Array]:
        return start.start(self.threads, stats, leaves)

    def split(self, binned: Binned, rows: Rows, splits: Splits) -> Rows:
        return partition.split(self.threads, binned, rows, splits)

    def leaf_of_row(self, rows: Rows, leaves: jax.Array) -> jax.Array:
        return partition.leaf_of_row(self.threads, rows, leaves)

    def empty(self, like: jax.ShapeDtypeStruct, after: jax.Array) -> jax.Array:
        # XLA fills even `jnp.empty` with zeros, which costs more than a deep tree's live nodes do.
        buffers = _Empty(launch.result(like.shape, like.dtype), after)
        return launch.Kernel().launch(launch.Plan(threads=1, tasks=0, nanoseconds=0), buffers).array

    def build_histograms(self, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
        if binned.entries is not None:
            return entries.build_histograms(self.threads, binned.entries, binned.layout, rows, sums, siblings)
        return build.build_histograms(self.threads, binned, rows, sums, siblings)

    def best_splits(
        self, layout: Layout, sums: jax.Array, first_slot: jax.Array, count: jax.Array, scoring: Scoring
    ) -> BestSplits:
        return search.best_splits(self.threads, layout, sums, first_slot, count, scoring)

    def targets_in(self, program: str) -> list[launch.Target]:
        return launch.targets_in(program)

    def register(self, targets: object) -> None:
        for target in cast(list[launch.Target], targets):
            target.register()

    def partial_sums(self, values: jax.Array) -> jax.Array:
        return values

    def gradient_sums(self, h: jax.Array, g: jax.Array) -> jax.Array:
        return totals.gradient_sums(self.threads, h, g)

    def leaf_sums(self, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
        return totals.leaf_sums(self.threads, values, leaf, leaves)
