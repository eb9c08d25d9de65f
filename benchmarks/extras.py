"""Times of what has no place in the fit matrix: python benchmarks/extras.py

Importing, SHAP values, a vmapped sweep and a gradient. Each library runs in a process of its own.
"""

import dataclasses
import subprocess
import sys
import time

import numpy as np
import tables
from speed import best_of

X, SIGNAL = tables.synthetic(100_000, 28)
Y = (SIGNAL + np.random.default_rng(1).logistic(size=len(X)) > 0).astype(np.float32)
RATES = np.linspace(0.05, 0.2, 16, dtype=np.float32)


def report(name, run):
    run()
    print(f"{name:45} {best_of(run, 1, 3):8.3f} s", flush=True)


def jaxboost():
    import jax

    start = time.perf_counter()
    import jaxboost as jb

    print(f"{'jaxboost: import, after JAX':45} {time.perf_counter() - start:8.3f} s")
    small, large = jb.dataset(X[:10_000], Y[:10_000]), jb.dataset(X, Y)
    model = jb.fit("logistic", small)
    for rows in 1000, 100_000:
        report(f"jaxboost: SHAP of {rows} rows", lambda rows=rows: jb.shap_values(model, X[:rows]))

    def last_loss(rate, data=small):
        return jb.fit("logistic", data, jb.Config(learning_rate=rate)).history["train"][-1]

    report("jaxboost: 16 rates on 10k rows, in a loop", lambda: [last_loss(rate) for rate in RATES])
    report("jaxboost: 16 rates on 10k rows, by vmap", lambda: jax.vmap(last_loss)(RATES).block_until_ready())
    gradient = jax.jit(
        jax.grad(lambda rate, weight, data: last_loss(rate, dataclasses.replace(data, weight=weight)), (0, 1))
    )
    report("jaxboost: a fit on 100k rows", lambda: last_loss(0.1, large))
    report(
        "jaxboost: its gradient in rate and weights",
        lambda: jax.block_until_ready(gradient(0.1, np.ones_like(Y), large)),
    )


def xgboost():
    import xgboost as xgb

    data = xgb.QuantileDMatrix(X[:10_000], Y[:10_000])

    def fit(rate):
        return xgb.train({"objective": "binary:logistic", "eta": rate}, data, 100)

    model = fit(0.1)
    report("XGBoost: SHAP of 1000 rows", lambda: model.predict(xgb.DMatrix(X[:1000]), pred_contribs=True))
    for name, run in (
        ("SHAP of 100000 rows", lambda: model.predict(xgb.DMatrix(X), pred_contribs=True)),
        ("16 rates on 10k rows", lambda: [fit(rate) for rate in RATES]),
    ):
        print(f"{'XGBoost: ' + name:45} {best_of(run, 0, 1):8.3f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"jaxboost": jaxboost, "xgboost": xgboost}[sys.argv[1]]()
    else:
        for library in "jaxboost", "xgboost":
            subprocess.run([sys.executable, __file__, library], check=True)
