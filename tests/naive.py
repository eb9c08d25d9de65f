"""Newton boosting in plain float64 NumPy, as the XGBoost paper states it: the oracle for the grower."""

import heapq
import itertools

import numpy as np


def score(G, H, l2, l1):
    return np.maximum(abs(G) - l1, 0) ** 2 / (H + l2)


def candidates(x, is_category):
    """Every way to send rows left."""
    if is_category:
        x = np.nan_to_num(x, nan=-1)
        values = np.unique(x)
        return [np.isin(x, chosen) for k in range(1, len(values)) for chosen in itertools.combinations(values, k)]
    cuts = [x <= value for value in np.unique(x[~np.isnan(x)])]
    return cuts + [left | np.isnan(x) for left in cuts] if np.isnan(x).any() else cuts


def best_split(X, g, h, l2, l1, gamma, min_weight, categorical):
    best = 0.0, None
    for feature in range(X.shape[1]):
        left = np.array(candidates(X[:, feature], feature in categorical)).reshape(-1, len(X))
        sides = [(side @ g, side @ h) for side in (left, ~left)]
        with np.errstate(invalid="ignore", divide="ignore"):
            gain = (sum(score(G, H, l2, l1) for G, H in sides) - score(g.sum(), h.sum(), l2, l1)) / 2 - gamma
        gain = np.where(np.minimum(sides[0][1], sides[1][1]) >= max(min_weight, 1e-300), gain, 0)
        if len(gain) and gain.max() > best[0] * (1 + 1e-9):
            best = gain.max(), left[gain.argmax()]
    return best


def grow(X, g, h, depth, l2=1.0, l1=0.0, gamma=0.0, min_weight=1.0, max_leaves=np.inf, categorical=()):
    """Each row's leaf value, and the gains of the splits, grown best first."""
    values, gains, queue, order = np.zeros(len(X)), [], [], itertools.count()

    def add(rows, level):
        G, H = g[rows].sum(), h[rows].sum()
        values[rows] = -np.sign(G) * max(abs(G) - l1, 0) / (H + l2)
        if level < depth:
            gain, left = best_split(X[rows], g[rows], h[rows], l2, l1, gamma, min_weight, categorical)
            if left is not None:
                heapq.heappush(queue, (-gain, next(order), rows[left], rows[~left], level))

    add(np.arange(len(X)), 0)
    while queue and len(gains) + 1 < max_leaves:
        gain, _, left, right, level = heapq.heappop(queue)
        gains.append(-gain)
        add(left, level + 1)
        add(right, level + 1)
    return values, np.sort(gains)
