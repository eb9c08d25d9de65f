"""A table with every kind of per-row column, for fits on several devices and in several processes."""

import numpy as np

import jaxboost as jb

CONFIG = {"n_estimators": 6, "max_depth": 2, "learning_rate": 0.5, "early_stopping_rounds": 3}


def scaled(raw, y, scale):
    return scale * (raw - y) ** 2 / 2


def rows(seed, n):
    """Missing values and the category "d" come only in the second half."""
    rng, late = np.random.default_rng(seed), np.arange(n) >= n // 2
    a, b, kind = rng.normal(size=n), rng.normal(size=n).astype(np.float32), rng.choice(list("abc"), n)
    kind[late & (rng.random(n) < 0.3)] = "d"
    y = 2 * a + (b > 0) + 2 * (kind == "d") + 0.3 * rng.normal(size=n)
    b[late & (rng.random(n) < 0.2)] = np.nan
    weight, scale = rng.uniform(0.5, 2, (2, n))
    weight[5] = 0
    return {"a": a, "b": b, "kind": kind, "y": y, "weight": weight, "offset": rng.normal(size=n) / 4, "scale": scale}


def dataset(columns, part=slice(None), **options):
    own = {name: column[part] for name, column in columns.items()}
    X, extra = {name: own[name] for name in ("a", "b", "kind")}, {"scale": own["scale"]}
    return jb.dataset(X, own["y"], weight=own["weight"], offset=own["offset"], extra=extra, **options)


TRAIN, VALID = rows(0, 900), rows(1, 300)


def tall(n=140_000):
    """More rows than a sample: smooth, rare values, mostly zeros, a trend, and seconds that float32 merges."""
    rng, index = np.random.default_rng(2), np.arange(n)
    rare, sparse = np.where(index == n - 1, 9, index % 3), rng.normal(size=n) * (rng.random(n) < 0.004)
    return np.stack([rng.normal(size=n), rare, sparse, index / 7, 1700000000 + (index == n - 1)], 1)
