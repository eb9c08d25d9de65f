"""What both imports share: from another library's lists of nodes to a `Model`."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxboost.config import MAX_BINS, MAX_DEPTH, MAX_MODEL_BYTES
from jaxboost.data.cells import canonical
from jaxboost.data.schema import Schema
from jaxboost.data.words import to_words
from jaxboost.formats.validity import MALFORMED, check_model
from jaxboost.kernels.layout import WORD_BITS
from jaxboost.model.arrays import category_words
from jaxboost.model.model import Model, untrained_model
from jaxboost.model.tree import Level, Tree

LEAF = -1  # as a node's children


class Unsupported(ValueError):
    """A sound model with something that a `Model` cannot represent."""

    def __init__(self, what: str, advice: str) -> None:
        super().__init__(f"The model has {what}, which jaxboost cannot represent. {advice}")


class NodeList(NamedTuple):
    """One tree, whose root is node 0. Entries that do not apply to a node are not read.

    Attributes:
        children: (nodes, 2) left and right node, or `LEAF`.
        feature, threshold, missing_left, gain, cover: (nodes,), as in `Level`.
        values: (nodes,) or (nodes, outputs).
        left_sets: For each categorical split, the positions of the categories that go left.
    """

    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    gain: np.ndarray
    cover: np.ndarray
    values: np.ndarray
    left_sets: dict[int, np.ndarray]


@contextlib.contextmanager
def reading(description: str) -> Iterator[None]:
    """Turns whatever a damaged file makes the code inside raise into one error."""
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused in the end
            yield
    except Unsupported:
        raise
    except MALFORMED as error:
        raise ValueError(f"{description} is damaged, or is no such model: {error!r}") from error


def require_few_categories(count: int) -> None:
    if count > MAX_BINS:
        raise Unsupported(f"a column of {count} categories", f"The limit is {MAX_BINS}: merge the rare ones.")


def assemble(
    trees: Sequence[NodeList], trees_in_round: int, intercept: np.ndarray, link: str, columns: Schema
) -> Model:
    """A checked model of trees that come round by round, and output by output within a round."""
    if not trees:
        raise Unsupported("no trees", "Train it for at least one round.")
    if len(trees) % trees_in_round:
        raise ValueError(f"There are {len(trees)} trees, but {trees_in_round} in each round.")
    shape = (len(trees),) if trees_in_round == 1 else (len(trees) // trees_in_round, trees_in_round)
    model = untrained_model(_stack(trees, shape, columns), intercept, link)
    check_model(model)
    return model


def with_classes(model: Model, source: object) -> Model:
    """`model` with the labels of `source`, if that is a classifier which chooses one of them."""
    classes = np.asarray(getattr(source, "classes_", ()))
    link = "sigmoid" if len(classes) == 2 and not np.ndim(model.intercept) else "softmax"
    if len(classes) < 2 or model.inverse_link != link:
        return model
    labels: list[Hashable] = classes.tolist() if classes.dtype.kind == "f" else list(map(canonical, classes))
    return dataclasses.replace(model, classes=tuple(labels))


def _joined(trees: Sequence[NodeList]) -> tuple[NodeList, np.ndarray]:
    """All nodes in one list, and the (trees,) roots."""
    children = []
    left_sets: dict[int, np.ndarray] = {}
    roots = np.cumsum([0] + [len(tree.children) for tree in trees])[:-1]
    for root, tree in zip(roots.tolist(), trees, strict=True):
        size = len(tree.children)
        is_whole = size > 0 and all(len(array) == size for array in tree[:-1])
        if not is_whole or tree.children.min() < LEAF or tree.children.max() >= size:
            raise ValueError("A tree's arrays differ in length, or refer to nodes that it does not have.")
        children.append(np.where(tree.children == LEAF, LEAF, tree.children + root))
        left_sets |= {root + node: members for node, members in tree.left_sets.items()}
    arrays = [np.concatenate([tree[field] for tree in trees]) for field in range(1, len(NodeList._fields) - 1)]
    return NodeList._make([np.concatenate(children), *arrays, left_sets]), roots


def _by_depth(nodes: NodeList, roots: np.ndarray) -> list[np.ndarray]:
    """The nodes at each depth, tree by tree."""
    depths = [roots]
    while len(splits := depths[-1][nodes.children[depths[-1], 0] != LEAF]):
        depths.append(nodes.children[splits].ravel())
        if depths[-1].min() < 0 or np.bincount(np.concatenate(depths)).max() > 1:
            raise ValueError("A tree has a split with one child, or reaches a node by two paths.")
        if len(depths) > MAX_DEPTH + 1:
            raise Unsupported(f"a tree deeper than {MAX_DEPTH} levels", f"Train it with max_depth={MAX_DEPTH} or less.")
    return depths


def _rank_in_tree(tree: np.ndarray) -> np.ndarray:
    """For ascending tree numbers, how many earlier entries have the same."""
    return np.arange(len(tree)) - np.searchsorted(tree, tree)


def _stack(trees: Sequence[NodeList], shape: tuple[int, ...], columns: Schema) -> Tree:
    nodes, roots = _joined(trees)
    tree_of = np.repeat(np.arange(len(trees)), [len(tree.children) for tree in trees])
    is_leaf = nodes.children[:, 0] == LEAF
    depths = _by_depth(nodes, roots)
    leaves = np.sort(np.concatenate([at_depth[is_leaf[at_depth]] for at_depth in depths]))
    splits_by_depth = [at_depth[~is_leaf[at_depth]] for at_depth in depths[: max(1, len(depths) - 1)]]
    slot = np.zeros(len(is_leaf), np.int32)  # among the splits of a tree's level, or among its leaves
    for group in (leaves, *splits_by_depth):
        slot[group] = _rank_in_tree(tree_of[group])
    words = category_words(columns)
    n_slots = len(trees) * sum(int(slot[splits].max(initial=0)) + 1 for splits in splits_by_depth)
    if n_slots * words * 4 > MAX_MODEL_BYTES:
        raise Unsupported(f"over {MAX_MODEL_BYTES} bytes of sets of categories", "Merge the rare categories.")

    def placed(group: np.ndarray, entries: np.ndarray, unused: int = 0) -> np.ndarray:
        """(*shape, slots, ...) with an entry in the slot of each of these nodes."""
        array = np.full((len(trees), slot[group].max(initial=0) + 1, *entries.shape[1:]), unused, entries.dtype)
        array[tree_of[group], slot[group]] = entries
        return array.reshape(*shape, *array.shape[1:])

    def level(splits: np.ndarray) -> Level:
        children = nodes.children[splits]
        return Level(
            feature=placed(splits, nodes.feature[splits].astype(np.int32), unused=-1),
            threshold_words=placed(splits, to_words(nodes.threshold[splits])),
            categories=placed(splits, _sets(nodes, splits, columns)),
            missing_left=placed(splits, nodes.missing_left[splits]),
            children=placed(splits, np.where(is_leaf[children], ~slot[children], slot[children]), unused=~0),
            gain=placed(splits, nodes.gain[splits]),
            cover=placed(splits, nodes.cover[splits]),
        )

    levels = tuple(map(level, splits_by_depth))
    return Tree(levels, placed(leaves, nodes.values[leaves]), placed(leaves, nodes.cover[leaves]), columns)


def _sets(nodes: NodeList, splits: np.ndarray, columns: Schema) -> np.ndarray:
    """(splits, words) uint32, as in `Level.categories`."""
    sets = np.zeros((len(splits), category_words(columns)), np.uint32)
    for bits, node, feature in zip(sets, splits.tolist(), nodes.feature[splits].tolist(), strict=True):
        if not 0 <= feature < len(columns) or (node in nodes.left_sets) != (columns[feature].kind == "category"):
            raise ValueError(f"A split does not suit feature {feature}, or there is no such feature.")
        if node in nodes.left_sets:
            members = nodes.left_sets[node]
            if members.min(initial=0) < 0 or members.max(initial=-1) >= len(columns[feature].categories):
                raise ValueError(f"A split lists a category that feature {feature} does not have.")
            np.bitwise_or.at(bits, members // WORD_BITS, (1 << members % WORD_BITS).astype(np.uint32))
    return sets
