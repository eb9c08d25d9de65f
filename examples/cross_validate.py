"""Cross-validation and a bootstrap interval, each as one `vmap`: a fold or a resample is a vector of row weights."""

import dataclasses

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxboost as jb

FOLDS, NOISE = 5, 0.3


def main(rows=1000, n_rates=20, picture="cross_validate.png"):
    """The rates, their cross-validated squared errors, and the share of the true curve inside the 90% interval."""
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(-3, 3, (rows, 1)), 0)
    truth = np.sin(2 * X[:, 0]) + (X[:, 0] > 1)
    y = truth + NOISE * rng.normal(size=rows)
    data = jb.dataset(X, y)

    @jax.jit
    @jax.vmap
    def predictions(rate, weight):
        config = jb.Config(n_estimators=60, max_depth=3, learning_rate=rate)
        return jb.fit("squared", dataclasses.replace(data, weight=weight), config).predict(X)

    rates = np.geomspace(0.02, 1, n_rates)
    held_out = np.tile(rng.permutation(rows) % FOLDS == np.arange(FOLDS)[:, None], (n_rates, 1))
    squares = (np.asarray(predictions(rates.repeat(FOLDS), 1.0 - held_out)) - y) ** 2
    errors = (squares * held_out).reshape(n_rates, -1).sum(1) / rows
    best = rates[errors.argmin()]

    # As many resamples as there were fits above, so that the compiled program serves again.
    counts = rng.multinomial(rows, np.full(rows, 1 / rows), len(held_out)).astype(float)
    low, high = np.quantile(predictions(np.full(len(counts), best), counts), [0.05, 0.95], axis=0)
    coverage = np.mean((low <= truth) & (truth <= high))
    print(f"Best rate {best:.3f}, with a squared error of {errors.min():.4f}; the noise alone gives {NOISE**2:.4f}.")
    print(f"The 90% interval holds the true curve at {coverage:.0%} of the rows.")

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained", width_ratios=(2, 3))
    left.semilogx(rates, errors, ".-")
    left.set(xlabel="learning rate", ylabel="cross-validated squared error")
    right.fill_between(X[:, 0], low, high, alpha=0.5, label="90% bootstrap interval")
    right.plot(X[:, 0], truth, "k", linewidth=1, label="true curve")
    right.set(xlabel="x", ylabel="y")
    right.legend()
    figure.savefig(picture, dpi=90)
    plt.close(figure)
    return rates, errors, coverage


if __name__ == "__main__":
    main()
