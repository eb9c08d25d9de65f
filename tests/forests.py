"""Random models laid out as a fit leaves them, and a plain walk through them to test against."""

import itertools

import jax
import numpy as np

from jaxboost.data.schema import Column
from jaxboost.data.words import to_words
from jaxboost.model.model import Model, split_intercept
from jaxboost.model.tree import Level, Tree


def columns_of(*counts):
    """Unnamed columns: numbers where the count of categories is 0."""
    return tuple(Column(None, "category", tuple(range(count))) if count else Column() for count in counts)


def random_tree(rng, columns, depth, width, outputs, cuts, stop):
    """Splits and leaves lie in random slots, with unused ones between them."""
    words = -(-max(len(column.categories) for column in columns) // 32)
    sizes = [min(2**level, width) for level in range(depth)] + [0]
    leaves = list(rng.permutation(sum(sizes) + 1))
    levels, live = [], [0] if rng.random() > stop / 2 else []
    for size, below in itertools.pairwise(sizes):
        feature, children = np.full(size, -1, np.int32), np.full((size, 2), ~0, np.int32)
        free, reached = list(rng.permutation(below)), []
        for slot in live:
            feature[slot] = rng.integers(len(columns))
            for side in range(2):
                children[slot, side] = free.pop() if free and rng.random() > stop else ~leaves.pop()
                reached += [children[slot, side]] * int(children[slot, side] >= 0)
        sets = rng.integers(2**32, size=(size, words), dtype=np.uint32)
        threshold, sides = to_words(rng.choice(cuts, size)), rng.random(size) < 0.5
        levels.append(Level(feature, threshold, sets, sides, children, rng.random(size), rng.random(size)))
        live = reached
    return Tree(tuple(levels), rng.normal(size=(sum(sizes) + 1, *outputs)), rng.random(sum(sizes) + 1), columns)


def random_model(rng, columns, shape=(5,), depth=4, width=12, outputs=(), cuts=None, stop=0.15):
    cuts = rng.normal(size=40) if cuts is None else cuts
    trees = [random_tree(rng, columns, depth, width, outputs, cuts, stop) for _ in range(np.prod(shape))]
    stack = jax.tree.map(lambda *arrays: np.stack(arrays).reshape(shape + arrays[0].shape), *trees)
    intercept, zero = split_intercept(rng.normal(size=shape[1:] + outputs)), np.zeros((), np.int32)
    return Model(stack, intercept, {}, zero, np.array(shape[0], np.int32), zero, {}, "identity")


def random_rows(rng, columns, n_rows, pool=None):
    """With missing values, and with one category that no model knows."""
    X = rng.normal(size=(n_rows, len(columns))) if pool is None else rng.choice(pool, (n_rows, len(columns)))
    for feature, column in enumerate(columns):
        if column.categories:
            X[:, feature] = rng.integers(len(column.categories) + 1, size=n_rows)
    return np.where(rng.random(X.shape) < 0.1, np.nan, X)


def walk(tree, X):
    """The leaf of each row in one tree."""
    leaf = np.zeros(len(X), int)

    def visit(depth, slot, rows):
        level = tree.levels[depth]
        x, column = X[rows, level.feature[slot]].astype(float), tree.columns[level.feature[slot]]
        left, missing = x <= level.threshold[slot], np.isnan(x)
        if column.kind == "category":
            bits = sum(int(word) << 32 * index for index, word in enumerate(level.categories[slot]))
            left = np.isin(x, [code for code in column.categories if bits >> code & 1])
            missing = ~np.isin(x, column.categories)
        left = np.where(missing, level.missing_left[slot], left)
        for child, part in zip(level.children[slot], (rows[left], rows[~left]), strict=True):
            if child < 0:
                leaf[part] = ~child
            elif len(part):
                visit(depth + 1, child, part)

    if tree.levels[0].feature[0] >= 0:
        visit(0, 0, np.arange(len(X)))
    return leaf


def naive(model, X, n_rounds=None):
    """Raw scores and leaf indices."""
    scores, leaves = 0.0, []
    for trees in model.trees[: model.n_rounds if n_rounds is None else n_rounds]:
        if trees.shape:
            leaves.append(np.stack([walk(tree, X) for tree in trees], -1))
            scores = scores + trees.values[np.arange(len(trees)), leaves[-1]]
        else:
            leaves.append(walk(trees, X))
            scores = scores + trees.values[leaves[-1]]
    return scores + model.intercept, np.stack(leaves, 1)
