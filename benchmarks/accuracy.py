"""Test loss beside other libraries' built-in objectives: python benchmarks/accuracy.py DATA_FOLDER

Every loss that XGBoost, LightGBM or scikit-learn has built in meets the same formula as a bare function, at depth 6,
rate 0.1 and 100 rounds, with categories as codes.
A ratio is our mean test loss over the best other library's.
"""

import argparse
import typing

import jax
import jax.numpy as jnp
import numpy as np
import tables
from jax.scipy.special import log_ndtr
from scipy.special import logit

REGRESSION = ["yacht", "energy", "concrete", "wine_red", "kin8nm", "power", "california", "diamonds", "flights"]
POSITIVE = [name for name in REGRESSION if name != "flights"]


class Task(typing.NamedTuple):
    """A formula, the tables it suits, and each library's own objective. `score` turns their predictions into ours."""

    formula: typing.Callable
    tables: list
    xgboost: dict | None = None
    lightgbm: dict | None = None
    sklearn: dict | None = None
    score: typing.Callable = lambda prediction: prediction


def log_or_zero(y):
    return jnp.log(jnp.where(y > 0, y, 1))


def pinball(alpha):
    peers = {"objective": "reg:quantileerror", "quantile_alpha": alpha}, {"objective": "quantile", "alpha": alpha}
    loss = {"loss": "quantile", "quantile": alpha}
    return Task(lambda f, y: jnp.maximum(alpha * (y - f), (1 - alpha) * (f - y)), REGRESSION, *peers, loss)


def aft(f, y):
    """A negative y is a time that is right-censored."""
    z = jnp.log(abs(y)) - f
    return jnp.where(y > 0, z * z / 2 + 0.919, -log_ndtr(-z))


# fmt: off
TASKS = {
    "squared": Task(lambda f, y: (f - y) ** 2, REGRESSION, {}, {"objective": "l2"}, {}),
    "absolute": Task(lambda f, y: abs(f - y), REGRESSION,
                     {"objective": "reg:absoluteerror"}, {"objective": "l1"}, {"loss": "absolute_error"}),
    "quantile 0.1": pinball(0.1),
    "quantile 0.9": pinball(0.9),
    "expectile 0.8": Task(lambda f, y: jnp.where(y > f, 0.8, 0.2) * (f - y) ** 2, REGRESSION,
                          {"objective": "reg:expectileerror", "expectile_alpha": 0.8}),
    "Huber": Task(lambda f, y: jnp.where(abs(f - y) < 1, (f - y) ** 2 / 2, abs(f - y) - 0.5), REGRESSION,
                  lightgbm={"objective": "huber", "alpha": 1}),
    "pseudo-Huber": Task(lambda f, y: jnp.sqrt(1 + (f - y) ** 2) - 1, REGRESSION,
                         {"objective": "reg:pseudohubererror"}),
    "fair": Task(lambda f, y: abs(f - y) - jnp.log1p(abs(f - y)), REGRESSION, lightgbm={"objective": "fair"}),
    "MAPE": Task(lambda f, y: abs(f - y) / jnp.maximum(1, abs(y)), REGRESSION, lightgbm={"objective": "mape"}),
    "squared log": Task(lambda f, y: (jnp.log1p(f) - jnp.log1p(y)) ** 2, POSITIVE,
                        {"objective": "reg:squaredlogerror"}),
    "Poisson": Task(lambda f, y: jnp.exp(f) - y - y * (f - log_or_zero(y)), [*POSITIVE, "datacar"],
                    {"objective": "count:poisson"}, {"objective": "poisson"}, {"loss": "poisson"}, np.log),
    "gamma": Task(lambda f, y: y * jnp.exp(-f) - 1 + f - jnp.log(y), [*POSITIVE, "datacar claims"],
                  {"objective": "reg:gamma"}, {"objective": "gamma"}, {"loss": "gamma"}, np.log),
    "Tweedie": Task(lambda f, y: (jnp.exp(f / 4) - jnp.sqrt(y) * jnp.exp(-f / 4)) ** 2, [*POSITIVE, "datacar cost"],
                    {"objective": "reg:tweedie"}, {"objective": "tweedie"}, None, np.log),
    "logistic": Task(lambda f, y: jax.nn.softplus(f) - y * f, ["higgs7k", "adult", "datacar any"],
                     {"objective": "binary:logistic"}, {"objective": "binary"}, {"loss": "log_loss"}, logit),
    "hinge": Task(lambda f, y: jnp.maximum(0, 1 - (2 * y - 1) * f), ["higgs7k", "adult"],
                  {"objective": "binary:hinge"}),
    "AFT": Task(aft, ["flchain"], {"objective": "survival:aft"}, score=np.log),
}
# fmt: on


def load(folder, name):
    X, table, entry = tables.load(folder, name.split()[0])
    y = table[entry["target"]].to_numpy(float)
    if name == "flchain":
        y = np.maximum(y, 1) * (2.0 * table["death"].to_numpy() - 1)
    elif name == "datacar any":
        y = np.sign(y)
    elif name.startswith("datacar c"):
        y = table["claimcst0"].to_numpy(float)
    return (X[y > 0], y[y > 0]) if name == "datacar claims" else (X, y)


def predict(library, task, X, y, X_test):
    """Raw scores for the test rows."""
    if library == "jaxboost":
        import jaxboost as jb

        return jb.fit(task.formula, jb.dataset(X, y)).predict(X_test)
    if library == "xgboost":
        import xgboost

        bounds = {"label_lower_bound": abs(y), "label_upper_bound": np.where(y > 0, y, np.inf)}
        data = xgboost.DMatrix(X, enable_categorical=True, **(bounds if task.formula is aft else {"label": y}))
        model = xgboost.train({"eta": 0.1, **task.xgboost}, data, 100)
        kind = "margin" if task.xgboost.get("objective") == "binary:hinge" else "value"
        return task.score(model.inplace_predict(X_test, predict_type=kind).astype(float))
    if library == "lightgbm":
        import lightgbm

        size = {"max_depth": 6, "num_leaves": 64}
        return task.score(
            lightgbm.train({"verbose": -1, **size, **task.lightgbm}, lightgbm.Dataset(X, y)).predict(X_test)
        )
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    size = {"max_depth": 6, "max_leaf_nodes": None, "early_stopping": False}
    if task.score is logit:
        return HistGradientBoostingClassifier(**size).fit(X, y).decision_function(X_test)
    return task.score(HistGradientBoostingRegressor(**size, **task.sklearn).fit(X, y).predict(X_test))


def splits(rows, most):
    """More splits for smaller tables, whose test losses are noisier."""
    return [tables.split(rows, seed, most) for seed in range(10 if rows < 2000 else 3)]


def mean_loss(library, task, X, y, most):
    scores = [(predict(library, task, X[a], y[a], X[b]), y[b]) for a, b in splits(len(y), most)]
    with jax.enable_x64(True):
        return np.nan_to_num(np.mean([np.mean(task.formula(f, y)) for f, y in scores]), nan=np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rows", type=int, help="the most training rows")
    parser.add_argument("--losses", nargs="*", default=list(TASKS))
    options, ratios = parser.parse_args(), {}
    for loss in options.losses:
        task = TASKS[loss]
        peers = [library for library in ("xgboost", "lightgbm", "sklearn") if getattr(task, library) is not None]
        for name in task.tables:
            X, y = load(options.folder, name)
            X = tables.as_codes(X)
            found = {each: mean_loss(each, task, X, y, options.rows) for each in ["jaxboost", *peers]}
            ratios[loss, name] = found["jaxboost"] / min(found[peer] for peer in peers)
            print(
                f"{loss:14} {name:15} {ratios[loss, name]:6.3f} ",
                *(f" {k} {v:.5g}" for k, v in found.items()),
                flush=True,
            )
    values = np.array(list(ratios.values()))
    # Where a rival diverges or barely moves, the ratio says little about us, and would swamp the mean.
    for title, kept in ("All", values), ("Those above 0.5", values[values > 0.5]):
        summary = f"geometric mean {np.exp(np.log(kept).mean()):.3f}, median {np.median(kept):.3f}"
        print(f"{title}: {len(kept)} ratios, {summary}, worst {kept.max():.3f}, {(kept > 1.03).sum()} above 1.03")


if __name__ == "__main__":
    main()
