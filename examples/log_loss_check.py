"""Autodiff gives the textbook derivatives of log loss, g = p − y and h = p(1 − p), and so the textbook leaf."""

import jax
import numpy as np

import jaxboost as jb


def log_loss(raw, y):
    return jax.nn.softplus(raw) - y * raw


def main():
    raw, y = np.linspace(-30, 30, 601), np.arange(601) % 2
    p = 1 / (1 + np.exp(-raw))
    g, h = jb.derivatives(log_loss, raw, y)
    errors = {"g": np.abs(g - (p - y)).max(), "h": np.abs(h - p * (1 - p)).max()}

    # From a score of 0, p = ½, and a leaf is Σ(y − p) / (Σp(1 − p) + λ).
    X, y = np.repeat([[0], [1]], 5, 0), np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1])
    config = jb.Config(n_estimators=1, learning_rate=1, reg_lambda=1, min_child_weight=0, intercept=0, method="newton")
    leaves = jb.fit(log_loss, jb.dataset(X, y), config).predict([[0], [1]])
    errors["leaves"] = np.abs(leaves - (y.reshape(2, 5) - 0.5).sum(1) / (5 * 0.25 + 1)).max()
    for name, error in errors.items():
        print(f"Largest error in {name}: {error:.1e}")
    return errors


if __name__ == "__main__":
    main()
