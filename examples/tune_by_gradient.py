"""Tune a loss's parameter, the rate and λ by gradient descent, beside a random search with the same CPU time."""

import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import make_friedman1

import jaxboost as jb

LOW, HIGH = np.log([0.1, 0.01, 0.1]), np.log([100, 1, 1000])  # of δ, the rate and λ


def errors(point, train, held_out):
    """The mean absolute errors on the validation and test rows, at a point of the unit cube of settings."""
    delta, rate, l2 = jnp.exp(LOW + point * (HIGH - LOW))
    config = jb.Config(n_estimators=60, max_depth=3, learning_rate=rate, reg_lambda=l2)
    X, y = held_out
    valid, test = abs(jb.fit(jb.losses.pseudo_huber(delta), train, config).predict(X) - y).reshape(2, -1).mean(1)
    return valid, test


def descend(evaluate, point, steps):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps), b1=0.5)
    state, seen = optimiser.init(point), []
    for _ in range(steps):
        found, gradient = evaluate(point)
        change, state = optimiser.update(gradient, state)
        point = np.clip(point + np.asarray(change), 0, 1)
        seen.append(found)
    return np.array(seen)


def search(evaluate, rng, seconds):
    end, seen = time.process_time() + seconds, []
    while not seen or time.process_time() < end:
        seen.append(np.array(evaluate(rng.random(3, np.float32))))
    return np.array(seen)


def main(rows=2000, steps=15, starts=20, picture="tune_by_gradient.png"):
    """For each method and start, the (evaluations, 2) validation and test errors."""
    rng = np.random.default_rng(0)
    X, y = make_friedman1(3 * rows, random_state=0)
    y += rng.standard_t(2, len(y))
    data = jax.device_put((jb.dataset(X[:rows], y[:rows]), (X[rows:], y[rows:])))
    with_gradient, plain = jax.jit(jax.value_and_grad(errors, has_aux=True)), jax.jit(errors)
    descend(lambda point: with_gradient(point, *data), np.zeros(3, np.float32), 2)  # compiling is not timed
    search(lambda point: plain(point, *data), rng, 0)

    runs = {"gradient descent": [], "random search": []}
    for start in rng.random((starts, 3), np.float32):
        began = time.process_time()
        runs["gradient descent"].append(descend(lambda point: with_gradient(point, *data), start, steps))
        runs["random search"].append(search(lambda point: plain(point, *data), rng, time.process_time() - began))

    chosen = {name: np.array([seen[seen[:, 0].argmin(), 1] for seen in run]) for name, run in runs.items()}
    for name, test in chosen.items():
        count = np.median([len(seen) for seen in runs[name]])
        print(f"{name}: {count:.0f} evaluations, test error {np.median(test):.3f} (median), {test.max():.3f} (worst)")
    print(f"Descent wins {np.less(*chosen.values()).sum()} of {starts}.")
    draw(runs, picture)
    return runs


def draw(runs, picture):
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for colour, (name, run) in zip(("C0", "C1"), runs.items(), strict=True):
        for seen in run:
            spent = np.arange(1, len(seen) + 1) / len(seen)
            (line,) = axes.plot(spent, np.minimum.accumulate(seen[:, 0]), colour, alpha=0.5, linewidth=1)
        line.set_label(name)
    best = min(seen[:, 0].min() for run in runs.values() for seen in run)
    axes.set(xlabel="share of the CPU time", ylabel="best validation error so far", ylim=(0.99 * best, 1.25 * best))
    axes.legend()
    figure.savefig(picture, dpi=90)
    plt.close(figure)


if __name__ == "__main__":
    main()
