"""An uplift criterion, as a `gain`: split where a treatment's effect differs, not where the outcome does.

A row has two targets, its outcome without and with the treatment, and one of them is always missing.
"""

import jax.numpy as jnp
import numpy as np

import jaxboost as jb


def uplift_gain(G_left, H_left, G_right, H_right):
    """The squared difference of the two sides' effects, over its variance. Each argument is (untreated, treated)."""
    untreated, treated = G_left / H_left - G_right / H_right
    return (treated - untreated) ** 2 / jnp.sum(1 / H_left + 1 / H_right)


def trial(rng, rows):
    """Features, targets and true effects. The outcome depends on much, and the effect on little."""
    X = rng.normal(size=(rows, 8))
    effect = 1.0 * (X[:, 0] > 0) + (X[:, 1] > 1)
    is_treated = rng.random(rows) < 0.5
    y = np.sin(2 * X[:, 2:]).sum(1) + is_treated * effect + rng.normal(size=rows)
    return X, np.where(is_treated[:, None] == [False, True], y[:, None], np.nan), effect


def main(rows=8000):
    X, y, _ = trial(np.random.default_rng(0), rows)
    X_test, _, effect = trial(np.random.default_rng(1), rows)
    errors = {}
    for name, gain in {"the usual gain": None, "the uplift gain": uplift_gain}.items():
        model = jb.fit(jb.losses.multi_target(2), jb.dataset(X, y), jb.Config(max_depth=2, gain=gain))
        effects = (np.diff(model.predict(X_test, n_rounds=rounds))[:, 0] for rounds in range(10, 101, 10))
        errors[name] = min(np.sqrt(np.mean((found - effect) ** 2)) for found in effects)
    return errors


if __name__ == "__main__":
    for name, error in main().items():
        print(f"Error of the effect with {name}, at its best round: {error:.3f}")
