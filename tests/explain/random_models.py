"""Random trees as nested tuples, which the tests' oracles walk without any help from the package."""

import math
from typing import NamedTuple

import numpy as np

from jaxboost.data.schema import Column
from jaxboost.model.model import Model
from jaxboost.model.tree import Tree

CUTS = (-math.inf, -1.5, -0.25, 0.0, 0.5, 1.0, math.inf)
COLUMNS = (
    Column(),
    Column(),
    Column(),
    Column(None, "category", (0, 1, 2, 5, 9)),
    Column(None, "category", tuple(range(3, 2003))),
)


class Leaf(NamedTuple):
    value: np.ndarray
    cover: float


class Split(NamedTuple):
    feature: int
    test: float | set
    missing_left: bool
    left: tuple
    right: tuple

    @property
    def cover(self):
        return self.left.cover + self.right.cover

    def branch(self, row):
        value = row[self.feature]
        if isinstance(self.test, set):
            is_left = value in self.test if value in COLUMNS[self.feature].categories else self.missing_left
        else:
            is_left = self.missing_left if math.isnan(value) else value <= self.test
        return self.left if is_left else self.right


def random_tree(rng, depth, shape=()):
    if depth == 0 or rng.random() < 0.15:
        return Leaf(rng.normal(size=shape), rng.choice([0, 0.5, 1, 7, 300]))
    feature = int(rng.integers(len(COLUMNS)))
    known = COLUMNS[feature].categories
    test = set(rng.choice(known, rng.integers(1, 2 * len(known))).tolist()) if known else float(rng.choice(CUTS))
    return Split(feature, test, rng.random() < 0.5, *(random_tree(rng, depth - 1, shape) for _ in range(2)))


def build(node):
    if isinstance(node, Leaf):
        return Tree.leaf(node.value, node.cover)
    return Tree.split(node.feature, node.test, build(node.left), build(node.right), node.missing_left)


def random_model(seed, layout="scalar", rounds=4, depth=4):
    """A model and its rounds. The layout is "scalar", "vector" (leaves of 3 outputs) or "each" (3 trees a round)."""
    rng = np.random.default_rng(seed)
    shape, count = (3,) * (layout == "vector"), 3 if layout == "each" else 1
    grid = [[random_tree(rng, depth, shape) for _ in range(count)] for _ in range(rounds)]
    trees = [[*map(build, each)] if layout == "each" else build(each[0]) for each in grid]
    return Model.from_trees(trees, rng.normal(size=() if layout == "scalar" else 3), columns=COLUMNS), grid


def random_rows(seed, count):
    """float32 values at and next to every threshold, missing values, and known and unseen categories."""
    rng = np.random.default_rng(seed)
    cuts = np.float32(CUTS[1:-1])
    numbers = [*cuts, *np.nextafter(cuts, np.float32(9)), *np.nextafter(cuts, np.float32(-9)), -1e30, 1e30, np.nan]
    pools = [numbers] * 3 + [[*range(12), np.nan], [*range(0, 2300, 23), 2002, *[np.nan] * 9]]
    return np.stack([rng.choice(np.array(pool, np.float64), count) for pool in pools], 1)
