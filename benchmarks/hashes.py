"""A hash of each of a few models: python benchmarks/hashes.py

A change that only moves or renames code must leave every line as it was. Hashes hold for one processor and one JAX.
"""

import hashlib

import jax
import numpy as np

import jaxboost as jb

rng = np.random.default_rng(0)
X = rng.normal(size=(20_000, 40)).astype(np.float32)
X[:, 3] = rng.integers(0, 90, len(X))
X[:, 4:20] = X[:, 4:20].round()
X[:, 20:][abs(X[:, 20:]) < 1.8] = 0
y = X[:, 0] * X[:, 1] + np.sin(X[:, 3]) + X[:, 5] + X[:, 25] + rng.normal(size=len(X))
X[rng.random(len(X)) < 0.1, 2] = np.nan

CASES = {
    "logistic": ("logistic", y > 0, {"subsample": 0.8, "colsample_bytree": 0.5}),
    "absolute": ("absolute", y, {"max_depth": 9, "max_leaves": 40, "monotone_constraints": {5: 1}}),
    "softmax": (jb.losses.softmax(6), np.digitize(y, [-2, -1, 0, 1, 2]), {}),
}

for name, (loss, target, settings) in CASES.items():
    model = jb.fit(loss, jb.dataset(X, target, categorical=[3]), jb.Config(n_estimators=20, **settings))
    arrays = [*jax.tree.leaves(model.trees), model.predict(X)]
    print(name, hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16])
