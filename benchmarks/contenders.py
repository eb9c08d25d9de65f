"""Each library's way from raw input to a model, at equal depth, rate and rounds.

A contender takes a `Job` and returns `(fit, predict)`: `fit()` gives a model, and `predict(model, X)` raw scores.
It returns None for a job that it cannot do.
"""

import dataclasses
import functools
import typing

import numpy as np


@dataclasses.dataclass
class Job:
    X: typing.Any
    y: np.ndarray
    X_test: typing.Any
    y_test: np.ndarray
    loss: str
    depth: int = 6
    rounds: int = 100
    sample: float = 1.0
    validate: bool = False

    @property
    def is_frame(self):
        return not isinstance(self.X, np.ndarray)

    @property
    def classes(self):
        return int(self.y.max()) + 1


def formula(loss):
    """jaxboost always gets a bare function."""
    import jax
    import jax.numpy as jnp

    return {
        "logistic": lambda f, y: jax.nn.softplus(f) - y * f,
        "squared": lambda f, y: (f - y) ** 2 / 2,
        "absolute": lambda f, y: abs(f - y),
        "quantile": lambda f, y: jnp.maximum(0.9 * (y - f), 0.1 * (f - y)),
        "softmax": lambda f, y: jax.nn.logsumexp(f) - jnp.where(jnp.arange(len(f)) == y, f, 0).sum(),
    }[loss]


def jaxboost(job):
    import jaxboost as jb

    loss = jb.Loss(formula(job.loss), n_outputs=job.classes if job.loss == "softmax" else None)
    settings = {
        "max_depth": job.depth,
        "n_estimators": job.rounds,
        "subsample": job.sample,
        "colsample_bytree": job.sample,
    }
    if job.is_frame:
        estimator = jb.JaxBoostClassifier if job.loss == "logistic" else jb.JaxBoostRegressor
        return lambda: estimator(loss=loss.fn, **settings).fit(job.X, job.y).model_, jb.Model.predict_raw

    def fit():
        data = jb.dataset(job.X, job.y)
        valid = jb.dataset(job.X_test, job.y_test, like=data) if job.validate else None
        return jb.fit(loss, data, jb.Config(**settings), valid=valid)

    return fit, jb.Model.predict_raw


def xgboost_settings(job):
    objective = {
        "logistic": {"objective": "binary:logistic"},
        "squared": {"objective": "reg:squarederror"},
        "absolute": {"objective": "reg:absoluteerror"},
        "quantile": {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        "softmax": {"objective": "multi:softprob", "num_class": job.classes},
    }[job.loss]
    return {"max_depth": job.depth, "eta": 0.1, "subsample": job.sample, "colsample_bytree": job.sample, **objective}


def xgboost(job):
    import xgboost as xgb

    def fit():
        data = xgb.QuantileDMatrix(job.X, job.y, enable_categorical=True)
        valid = [(xgb.QuantileDMatrix(job.X_test, job.y_test, ref=data), "valid")] if job.validate else []
        return xgb.train(xgboost_settings(job), data, job.rounds, evals=valid, verbose_eval=False)

    return fit, lambda model, X: model.inplace_predict(X, predict_type="margin")


def hessboost(job):
    import hessboost as hb

    def fit():
        valid = (
            {"evals": [(hb.DMatrix(job.X_test, job.y_test), "valid")], "verbose_eval": False} if job.validate else {}
        )
        return hb.train(xgboost_settings(job), hb.DMatrix(job.X, job.y), job.rounds, **valid)

    return fit, lambda model, X: model.predict(X, output_margin=True)


def lightgbm(job, quantized=False):
    import lightgbm as lgb

    objective = {
        "logistic": {"objective": "binary"},
        "squared": {"objective": "l2"},
        "absolute": {"objective": "l1"},
        "quantile": {"objective": "quantile", "alpha": 0.9},
        "softmax": {"objective": "multiclass", "num_class": job.classes},
    }[job.loss]
    sampling = {"bagging_fraction": job.sample, "bagging_freq": 1, "feature_fraction": job.sample}
    settings = {"max_depth": job.depth, "num_leaves": 2**job.depth, "use_quantized_grad": quantized, "verbose": -1}

    def fit():
        data = lgb.Dataset(job.X, job.y)
        valid = [lgb.Dataset(job.X_test, job.y_test, reference=data)] if job.validate else None
        return lgb.train({**settings, **sampling, **objective}, data, job.rounds, valid_sets=valid)

    return fit, lambda model, X: model.predict(X, raw_score=True)


def catboost(job):
    import catboost as cb

    if job.is_frame or job.validate or job.sample < 1 or job.loss not in ("logistic", "squared"):
        return None
    objective = {"logistic": "Logloss", "squared": "RMSE"}[job.loss]
    settings = {"iterations": job.rounds, "depth": job.depth, "learning_rate": 0.1, "loss_function": objective}
    quiet = {"verbose": 0, "allow_writing_files": False}
    return lambda: cb.CatBoost({**settings, **quiet}).fit(job.X, job.y), cb.CatBoost.predict


CONTENDERS = {
    "jaxboost": jaxboost,
    "XGBoost": xgboost,
    "LightGBM": lightgbm,
    "CatBoost": catboost,
    "LightGBM quantized": functools.partial(lightgbm, quantized=True),
    "hessboost": hessboost,
}
