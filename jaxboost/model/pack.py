"""From nodes to the tables of the CPU predictor, which `kernels.cpu.predict.forest.Forest` describes."""

import numpy as np

from jaxboost.kernels.cpu.predict import top_levels
from jaxboost.kernels.cpu.predict.forest import STRIDE, TOP_LEVELS, Forest
from jaxboost.model.nodes import Nodes, unpack_sets

_GROUP = 255  # thresholds in a lane
_BITS = 7  # categorical splits in a lane; the eighth bit is the sign
_CELLS = 32  # cells of the grid for each threshold, so that few share one
# The sets of the codes above each cut come first, so that a walk treats numbers and categories alike.
_ABOVE = np.packbits(np.arange(256)[None] > np.arange(256)[:, None], -1, "little").view("<u4")


def pack(nodes: Nodes) -> Forest:
    size, n_trees = len(nodes.tree), len(nodes.output)
    order = np.argsort(nodes.tree, kind="stable")
    firsts = np.searchsorted(nodes.tree[order], np.arange(n_trees + 1))
    local = np.empty(size, np.int64)
    local[order] = np.arange(size) - np.repeat(firsts[:-1], np.diff(firsts))
    is_split = nodes.feature >= 0
    left = np.where(is_split, local[nodes.children[:, 0]], local)

    numeric = np.flatnonzero(is_split & ~nodes.categorical)
    lane, cut = np.zeros(size, np.int64), np.full(size, 255)
    group, cut[numeric], search = _group_thresholds(nodes.feature[numeric], nodes.threshold[numeric])
    lane[numeric] = 2 * group + ~nodes.missing_left[numeric]
    steps = (lane * STRIDE | ((left << 8) + 128 + 255 - cut) << 32).view(np.uint64)

    n_numeric, categorical = 2 * len(search["groups"]), np.flatnonzero(nodes.categorical)
    features, factor = np.unique(nodes.feature[categorical], return_inverse=True)
    factors = np.array([(f, len(nodes.columns[f].categories)) for f in features], np.int64).reshape(-1, 2)
    sets = _right_sets(nodes, categorical, factors[factor, 1])
    # A leaf reads the first lane against the last of `_ABOVE`, which is empty. That lane may hold any category.
    above = np.pad(_ABOVE.ravel(), (0, sets.shape[1]))
    set_steps = np.empty((0, 3), np.uint32)
    if len(categorical):
        lane[categorical], start = n_numeric + factor, cut * _ABOVE.shape[1]
        start[categorical] = above.size + np.arange(len(sets)) * sets.shape[1]
        set_steps = np.stack([lane * STRIDE, left, start], -1, dtype=np.uint32, casting="unsafe").take(order, 0)

    if (
        local.max(initial=0) >= 2**23
        or (n_numeric + len(factors) + len(sets) // _BITS) * STRIDE >= 2**31
        or max(sets.size, size) >= 2**31
    ):
        raise ValueError("The model is too large to predict with on the host. Pass X as a JAX array.")

    mask, in_top = np.full(size, -1), nodes.depth[categorical] < TOP_LEVELS
    place, packs, outcomes = _pack_sets(sets[in_top], factor[in_top], factors[:, 1], n_numeric)
    at = categorical[in_top]
    lane[at], mask[at], cut[at] = n_numeric + place // _BITS, 1 << place % _BITS, 128
    heads = order[(is_split & (nodes.depth < TOP_LEVELS) & (nodes.depth % top_levels.LEVELS == 0))[order]]
    levels, sides = [heads[:, None]], np.where(is_split[:, None], nodes.children, np.arange(size)[:, None])
    for level in range(1, top_levels.LEVELS):
        levels.append(sides[levels[-1]].reshape(-1, 2**level))
    tested = np.hstack(levels)
    tests = np.stack([lane[tested] * STRIDE, mask[tested], cut[tested] - 128, left[tested]], -1)

    trees = np.zeros((n_trees + 1, 5), np.int64)
    trees[:, 0], trees[:, 1] = firsts, np.searchsorted(nodes.tree[heads], np.arange(n_trees + 1))
    trees[:-1, 2], trees[:-1, 4] = nodes.depth[order[firsts[1:] - 1]], nodes.output
    trees[:, 3] = np.maximum(trees[:, 2] - TOP_LEVELS, 0)
    return Forest(
        **search,
        factors=factors,
        packs=packs,
        outcomes=outcomes,
        trees=trees,
        subtrees=np.column_stack([local[heads], tests.reshape(-1, 4 * top_levels.TESTS)]).astype(np.int32, order="C"),
        steps=steps.take(order, 0),
        set_steps=set_steps,
        sets=np.concatenate([above, sets.ravel()]),
        values=np.ascontiguousarray(nodes.values.take(order, 0).T),
        leaf=nodes.leaf[order].astype(np.int32),
    )


def _group_thresholds(feature: np.ndarray, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict]:
    """Each split's group and its cut in that group, and the tables that search the groups."""
    distinct, rank = np.unique(threshold, return_inverse=True)
    pairs, pair = np.unique(feature * len(distinct) + rank, return_inverse=True)
    owner, edges = pairs // len(distinct), distinct[pairs % len(distinct)]
    cut = (np.arange(len(pairs)) - np.searchsorted(owner, owner)) % _GROUP
    group, starts = np.cumsum(cut == 0) - 1, np.flatnonzero(cut == 0)
    counts = np.diff(starts, append=len(edges))

    # The kernel finds a value's cell by the same rounded steps. They are monotone, which is all that a search needs.
    last = _CELLS * counts - 1
    with np.errstate(all="ignore"):
        finite = np.where(np.isfinite(edges), edges, np.nan)
        low = np.nan_to_num(np.fmin.reduceat(finite, starts))
        scale = last / (np.fmax.reduceat(finite, starts) - low)
        scale = np.where((scale > 0) & (scale < np.inf), scale, 1)
        cell = np.clip((edges - low[group]) * scale[group], 0, last[group]).astype(np.int64)
    crowd = np.bincount(_CELLS * starts[group] + cell, minlength=_CELLS * len(edges))
    grid = np.cumsum(crowd) - crowd - np.repeat(starts, _CELLS * counts)
    half = 1 << np.log2(np.maximum.reduceat(crowd, _CELLS * starts)).astype(np.int64)

    padded = np.full(2 * len(edges), np.inf)
    padded[2 * starts[group] + cut] = edges
    groups = np.stack([owner[starts], 2 * starts, _CELLS * starts, last, half], -1)
    search = {"groups": groups, "spans": np.stack([low, scale], -1), "edges": padded, "grid": grid.astype(np.uint8)}
    return group[pair], cut[pair], search


def _right_sets(nodes: Nodes, splits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(splits, words) the bits of the codes that go right. The code after the last category is a missing value."""
    sets = np.zeros((len(splits), counts.max(initial=0) // 32 + 1), np.uint32)
    words = min(sets.shape[1], nodes.categories.shape[1])
    sets[:, :words] = ~nodes.categories[splits, :words]
    missing, bit = (np.arange(len(splits)), counts // 32), (1 << counts % 32).astype(np.uint32)
    sets[missing] = np.where(nodes.missing_left[splits], sets[missing] & ~bit, sets[missing] | bit)
    return sets


def _pack_sets(sets: np.ndarray, factor: np.ndarray, counts: np.ndarray, n_numeric: int) -> tuple[np.ndarray, ...]:
    """Each set's place among the bits of the lanes, shared by equal sets; then `packs` and `outcomes`."""
    packs: list[tuple[int, int]] = []
    place, outcomes, filled = np.zeros(len(sets), np.int64), [np.empty(0, np.int8)], 0
    for index in np.unique(factor):
        codes, at = counts[index] + 1, factor == index
        member = unpack_sets(sets[at], codes)
        _, distinct, which = np.unique(member.view(f"V{codes}")[:, 0], return_index=True, return_inverse=True)
        place[at] = _BITS * len(packs) + which
        member = np.pad(member[distinct], ((0, -len(distinct) % _BITS), (0, 0))).reshape(-1, _BITS, codes)
        packs += [((n_numeric + index) * STRIDE, filled + codes * lane) for lane in range(len(member))]
        outcomes.append(np.packbits(member, 1, "little").view(np.int8).ravel())
        filled += outcomes[-1].size
    return place, np.array(packs, np.int64).reshape(-1, 2), np.concatenate(outcomes)
