"""The losses of zoo.py, with their tables. `auto` was developed on `FIRST`; `LATER` was written to test it."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import tables
from jax.nn import relu, sigmoid, softplus
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score, matthews_corrcoef, roc_auc_score

ROWS = 7000


@dataclasses.dataclass
class Case:
    """A table, a loss, `change(X, y, rng)` for the target, and `measure(raw, y)`, which is lower when better."""

    name: str
    change: Callable | None
    loss: Callable
    measure: Callable | None = None  # the loss itself

    @property
    def couples_rows(self):
        return "where" in inspect.signature(self.loss).parameters

    def table(self, folder):
        X, whole, entry = tables.load(folder, self.name)
        X = tables.as_codes(X.sample(frac=1, random_state=0)[:ROWS]).astype(float)
        y = whole[entry["target"]].sample(frac=1, random_state=0)[:ROWS]
        y = (y.astype("category").cat.codes if entry["task"] == "binary" else y).to_numpy(float)
        return X, y if self.change is None else self.change(X, y, np.random.default_rng(1))


# Targets


def standard(X, y, rng=None):
    return (y - y.mean()) / y.std()


def flipped(X, y, rng):
    return np.where(rng.random(len(y)) < 0.2, 1 - y, y)


def returns(X, y, rng):
    return standard(X, y) + 0.3 + rng.standard_t(4, len(y))


def sales(X, y, rng):
    return np.exp(2 * standard(X, np.log(y)))


def angles(X, y, rng):
    return (2 * standard(X, y) + 2 * np.pi) % (2 * np.pi) - np.pi


def by_age(X, y, rng):
    return np.c_[y, np.digitize(X[:, 0], [30, 45])]


def outlying(X, y, rng):
    return standard(X, y) + np.where(rng.random(len(y)) < 0.25, 8, 0)


def contaminated(X, y, rng):
    return np.where(rng.random(len(y)) < 0.15, y + 6 * y.std() * rng.exponential(size=len(y)), y)


def few_labelled(X, y, rng):
    """The label that the loss sees, on three positives in ten, and the true one."""
    return np.c_[y * (rng.random(len(y)) < 0.3), y]


def with_group(X, y, rng):
    return np.c_[standard(X, y), X[:, 0] > np.nanmedian(X[:, 0])]


def logged_bandit(X, y, rng):
    """The action that a coin chose, and its reward. Action 1 pays where y is high."""
    action = rng.integers(0, 2, len(y))
    return np.c_[action, (action - 0.5) * (standard(X, y) + 0.2) + 0.5 * rng.normal(size=len(y))]


def censored(X, y, rng):
    return np.maximum(standard(X, y) + 0.3, 0)


# Measures


def minus_auc(raw, y):
    return -roc_auc_score(y.reshape(len(y), -1)[:, -1], raw)


def error_rate(raw, y):
    return np.mean((raw > 0) != y)


def minus_f1(raw, y):
    return -2 * np.sum((raw > 0) * y) / np.sum((raw > 0) + y)


def minus_correlation(raw, y):
    return -np.corrcoef(raw, y)[0, 1] if np.ptp(raw) else 0.0


def minus_rank_correlation(raw, y):
    return -spearmanr(raw, y).statistic if np.ptp(raw) else 0.0


# Parts of losses


def mean(x, where):
    return jnp.sum(x, where=where) / where.sum()


def covariance(a, b, where):
    return mean((a - mean(a, where)) * (b - mean(b, where)), where)


def margin(raw, y):
    return (2 * y - 1) * raw


def log_loss(raw, y):
    return softplus(raw) - y * raw


def over_pairs(pair_loss, raw, y, where):
    """The mean over each row and its eight predecessors of a loss of how far the lower target's score is ahead."""
    total = 0
    for shift in range(1, 9):
        counts = where & jnp.roll(where, shift) & (y > jnp.roll(y, shift))
        total += jnp.sum(pair_loss(jnp.roll(raw, shift) - raw), where=counts)
    return total / where.sum()


# Losses of all rows


def smooth_auc(raw, y, where):
    return over_pairs(sigmoid, raw, y, where)


def soft_f1(raw, y, where):
    return 1 - 2 * mean(sigmoid(raw) * y, where) / mean(sigmoid(raw) + y, where)


def pearson(raw, y, where):
    return -covariance(raw, y, where) / jnp.sqrt(covariance(raw, raw, where) * covariance(y, y, where) + 1e-8)


def sharpe(raw, y, where):
    return -mean(raw * y, where) / jnp.sqrt(covariance(raw * y, raw * y, where) + 1e-8)


def worst_group(raw, y, where):
    return jnp.stack([mean(log_loss(raw, y[:, 0]), where & (y[:, 1] == group)) for group in range(3)]).max()


def parity(raw, y, where):
    young, old = (mean(sigmoid(raw), where & (y[:, 1] == group)) for group in (0, 2))
    return mean(log_loss(raw, y[:, 0]), where) + abs(young - old)


def tail_risk(raw, y, where):
    """The mean of the worst fifth of the squared errors."""
    errors = (raw - y) ** 2
    cut = jax.lax.stop_gradient(jnp.nanquantile(jnp.where(where, errors, jnp.nan), 0.8))
    return cut + 5 * mean(relu(errors - cut), where)


def soft_matthews(raw, y, where):
    p = sigmoid(raw)
    share = mean(p, where)
    return -covariance(p, y, where) / jnp.sqrt(share * (1 - share) * covariance(y, y, where) + 1e-9)


def tversky(raw, y, where):
    p = sigmoid(raw)
    return 1 - mean(p * y, where) / mean(p * y + 0.3 * p * (1 - y) + 0.7 * (1 - p) * y, where)


def concordance(raw, y, where):
    """Lin's concordance correlation."""
    shift = mean(raw - y, where)
    return 1 - 2 * covariance(raw, y, where) / (covariance(raw, raw, where) + covariance(y, y, where) + shift**2)


def kling_gupta(raw, y, where):
    raw_sd = jnp.sqrt(covariance(raw, raw, where) + 1e-8)
    y_sd = jnp.sqrt(covariance(y, y, where))
    parts = jnp.stack([covariance(raw, y, where) / (raw_sd * y_sd), raw_sd / y_sd, mean(raw, where) / mean(y, where)])
    return jnp.sqrt(((parts - 1) ** 2).sum())


def cosine(raw, y, where):
    return -mean(raw * y, where) / jnp.sqrt((mean(raw**2, where) + 1e-12) * mean(y**2, where))


def sortino(raw, y, where):
    gain = jnp.tanh(raw) * y
    return -mean(gain, where) / jnp.sqrt(mean(relu(-gain) ** 2, where) + 1e-6)


def non_negative_pu(raw, y, where):
    """Kiryo and others' risk for positive and unlabelled rows, with the sigmoid loss."""
    prior = 0.3
    is_labelled = where & (y[:, 0] > 0)
    of_negatives = mean(sigmoid(raw), where) - prior * mean(sigmoid(raw), is_labelled)
    return prior * mean(sigmoid(-raw), is_labelled) + relu(of_negatives)


def pairwise_ramp(raw, y, where):
    return over_pairs(lambda lead: jnp.clip(1 + lead, 0, 2), raw, y, where)


def error_gap(raw, y, where):
    errors = (raw - y[:, 0]) ** 2
    return mean(errors, where) + 2 * abs(mean(errors, where & (y[:, 1] > 0)) - mean(errors, where & (y[:, 1] == 0)))


def self_normalised_policy(raw, y, where):
    chance = sigmoid(margin(raw, y[:, 0]))
    return -mean(chance * y[:, 1], where) / mean(chance, where)


def tukey(raw, y, width=10.0):
    return 1 - (1 - jnp.minimum(((raw - y) / width) ** 2, 1)) ** 3


FIRST = {
    "generalized_ce": Case("higgs7k", None, lambda raw, y: (1 - sigmoid(margin(raw, y)) ** 0.7) / 0.7, minus_auc),
    "sigmoid": Case("adult", flipped, lambda raw, y: sigmoid(-margin(raw, y)), minus_auc),
    "ramp": Case("adult", flipped, lambda raw, y: jnp.clip(1 - margin(raw, y), 0, 2), error_rate),
    "savage": Case("adult", flipped, lambda raw, y: sigmoid(-2 * margin(raw, y)) ** 2, minus_auc),
    "exponential": Case("higgs7k", None, lambda raw, y: jnp.exp(-margin(raw, y)), minus_auc),
    "smooth_auc": Case("adult", None, smooth_auc, minus_auc),
    "soft_f1": Case("adult", None, soft_f1, minus_f1),
    "worst_group": Case("adult", by_age, worst_group),
    "parity": Case("adult", by_age, parity),
    "pearson": Case("california", None, pearson, minus_correlation),
    "sharpe": Case("california", returns, sharpe),
    "policy_value": Case(
        "california", returns, lambda raw, y: -y * sigmoid(raw), lambda raw, y: -np.mean(y * (raw > 0))
    ),
    "smape": Case("california", sales, lambda raw, y: 2 * abs(raw - y) / (abs(raw) + abs(y))),
    "welsch": Case("california", outlying, lambda raw, y: 1 - jnp.exp(-((raw - y) ** 2))),
    "angle": Case("california", angles, lambda raw, y: 1 - jnp.cos(raw - y)),
    "tail_risk": Case("california", standard, tail_risk),
}

LATER = {
    "tukey": Case("power", contaminated, tukey),
    "geman_mcclure": Case("kin8nm", outlying, lambda raw, y: (raw - y) ** 2 / (1 + (raw - y) ** 2)),
    "capped_absolute": Case("kc_house", None, lambda raw, y: jnp.minimum(abs(raw - y), 1e5)),
    "root_absolute": Case("diamonds", None, lambda raw, y: (abs(raw - y) + 1) ** 0.5),
    "arctangent_percent": Case("abalone", None, lambda raw, y: jnp.arctan(abs(raw - y) / y)),
    "censored_absolute": Case("elevators", censored, lambda raw, y: abs(jnp.maximum(raw, 0) - y)),
    "tangent": Case("phoneme", flipped, lambda raw, y: (2 * jnp.arctan(margin(raw, y)) - 1) ** 2, minus_auc),
    "brier": Case("bank_marketing", None, lambda raw, y: (sigmoid(raw) - y) ** 2),
    "symmetric_ce": Case(
        "heloc", flipped, lambda raw, y: 0.1 * log_loss(raw, y) + 4 * sigmoid(-margin(raw, y)), minus_auc
    ),
    "missed_profit": Case(
        "churn", None, lambda raw, y: sigmoid(raw) * (1 - 5 * y), lambda raw, y: np.mean((raw > 0) * (1 - 5 * y))
    ),
    "soft_matthews": Case("hr_job_change", None, soft_matthews, lambda raw, y: -matthews_corrcoef(y, raw > 0)),
    "tversky": Case("bank_marketing", None, tversky, lambda raw, y: -average_precision_score(y, raw)),
    "concordance": Case("pol", None, concordance),
    "kling_gupta": Case("power", None, kling_gupta),
    "cosine": Case("kin8nm", standard, cosine),
    "sortino": Case("elevators", returns, sortino),
    "non_negative_pu": Case("phoneme", few_labelled, non_negative_pu, minus_auc),
    "pairwise_ramp": Case("kc_house", None, pairwise_ramp, minus_rank_correlation),
    "error_gap": Case("maize_yield", with_group, error_gap),
    "self_normalised_policy": Case("kin8nm", logged_bandit, self_normalised_policy),
}
