"""Find flipped labels: giving such a row more weight raises the validation loss, and one gradient asks every row.

python examples/find_bad_labels.py                          # scikit-learn's digits, odd or even
python examples/find_bad_labels.py table.parquet target     # any table whose target has two values
"""

import dataclasses
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import train_test_split

import jaxboost as jb

log_loss = optax.sigmoid_binary_cross_entropy


def load(path, target):
    if path is None:
        X, digit = load_digits(return_X_y=True)
        return X, digit % 2
    table = pd.read_parquet(path)
    return table.drop(columns=target), pd.factorize(table[target])[0]


def main(path=None, target=None, rounds=100, picture="find_bad_labels.png"):
    """The AUC with which each score ranks the flipped training rows first."""
    rng = np.random.default_rng(0)
    X, X_valid, y, y_valid = train_test_split(*load(path, target), test_size=0.3, random_state=0)
    flipped, flipped_valid = rng.random(len(y)) < 0.1, rng.random(len(y_valid)) < 0.1
    train = jb.dataset(X, y ^ flipped)
    valid = jb.dataset(X_valid, y_valid, like=train)

    def validation_loss(weight, train, valid):
        config = jb.Config(n_estimators=rounds, max_depth=4)
        model = jb.fit(log_loss, dataclasses.replace(train, weight=weight), config, valid=valid)
        return model.history["valid"][-1], model

    harm = jax.jit(jax.grad(validation_loss, has_aux=True))
    by_clean, model = harm(np.ones(len(y)), train, valid)
    by_noisy, _ = harm(np.ones(len(y)), train, jb.dataset(X_valid, y_valid ^ flipped_valid, like=train))
    scores = {
        "gradient, clean validation labels": by_clean,
        "gradient, 10% of those flipped too": by_noisy,
        "training loss": log_loss(model.predict_raw(X).astype(np.float32), y ^ flipped),
    }
    aucs = {name: roc_auc_score(flipped, score) for name, score in scores.items()}

    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for name, score in scores.items():
        print(f"AUC of {name}: {aucs[name]:.3f}")
        axes.plot(*roc_curve(flipped, score)[:2], label=f"{name}: AUC {aucs[name]:.3f}")
    axes.set(xlabel="share of the sound labels suspected", ylabel="share of the flipped labels found")
    axes.legend()
    figure.savefig(picture, dpi=90)
    plt.close(figure)
    return aucs


if __name__ == "__main__":
    main(*sys.argv[1:3])
