"""Losses from papers and practice, each judged by the measure that its author cares about.

    python benchmarks/zoo.py DATA_FOLDER [--losses NAME ...] [--references FILE]

A *share* is how much of the way from the best constant to a tuned reference a default fit gets, on test rows. The
reference is LightGBM on the same gradient, normalised, with a constant Hessian. Its start, step and round are chosen on
validation rows. jaxboost gets a bare function and default settings, and only its round is chosen on those rows.
`--references` keeps the scores of the constants and the reference in a file, for later runs.
"""

import argparse
import json
import pathlib
import time

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
from zoo_losses import FIRST, LATER

import jaxboost as jb

ROUNDS = 100
CHECKPOINTS = (10, 20, 35, 50, 75, 100)
STEPS = (0.03, 0.1, 0.3, 1.0)
SHUFFLES = 3


def mean_loss(case):
    if case.couples_rows:
        return lambda raw, y: case.loss(raw, y, jnp.ones(len(raw), bool))
    return lambda raw, y: jax.vmap(case.loss)(raw, y).mean()


def first_column(y):
    return y.reshape(len(y), -1)[:, 0]


def constants(case, X, y, X_other):
    levels = [*np.linspace(-3, 3, 61), *np.quantile(first_column(y), np.linspace(0, 1, 41))]
    return [np.full(len(X_other), level) for level in levels]


def reference(case, X, y, X_other):
    gradient = jax.jit(jax.grad(mean_loss(case)))
    target = first_column(y)
    starts = [(0.0, 1.0)]
    if not set(target) <= {0, 1}:
        starts.append((np.median(target), np.median(abs(target - np.median(target))) or 1.0))
    options = {"max_depth": 6, "num_leaves": 64, "verbose": -1, "num_threads": 1}
    rows = lightgbm.Dataset(X, params=options)
    for start, unit in starts:

        def objective(raw, _, start=start):
            g = np.nan_to_num(np.asarray(gradient(start + raw, y), float))
            return g / (abs(g).mean() or 1), np.ones(len(g))

        for step in STEPS:
            model = lightgbm.train(options | {"objective": objective, "learning_rate": step * unit}, rows, ROUNDS)
            yield from (start + model.predict(X_other, num_iteration=rounds) for rounds in CHECKPOINTS)


def jaxboost(case, X, y, X_other, choices):
    loss = jb.Loss(case.loss, over="dataset") if case.couples_rows else case.loss
    model = jb.fit(loss, jb.dataset(X, y), jb.Config(n_estimators=ROUNDS))
    choice = model.choice
    choices.append(f"{choice.start} {'>'.join(choice.rules)}" + (f" {choice.step:.2g}" if choice.step else ""))
    return [model.predict_raw(X_other, n_rounds=min(rounds, model.n_rounds)) for rounds in CHECKPOINTS]


def test_measure(case, table, contender, *more):
    """Train on half the rows, choose among the contender's scores on a fifth, and measure on the rest."""
    measure = case.measure or jax.jit(mean_loss(case))
    train = len(table[1]) // 2
    valid = len(table[1]) // 5
    results = []
    for seed in range(SHUFFLES):
        order = np.random.default_rng(seed).permutation(len(table[1]))
        X, y = (part[order] for part in table)
        scores = [np.nan_to_num(raw) for raw in contender(case, X[:train], y[:train], X[train:], *more)]
        y = y[train:]
        on_valid = np.nan_to_num([float(measure(raw[:valid], y[:valid])) for raw in scores], nan=np.inf)
        results.append(np.nan_to_num(float(measure(scores[on_valid.argmin()][valid:], y[valid:]))))
    return float(np.mean(results))


def main():
    cases = FIRST | LATER
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--losses", nargs="*", default=list(cases), choices=list(cases), metavar="NAME")
    parser.add_argument("--references", type=pathlib.Path)
    options = parser.parse_args()
    is_kept = options.references and options.references.exists()
    known = json.loads(options.references.read_text()) if is_kept else {}
    shares = {}
    print("loss, best constant, reference, jaxboost, share, seconds, what was chosen")
    for name in options.losses:
        case = cases[name]
        table = case.table(options.folder)
        if name not in known:
            known[name] = test_measure(case, table, constants), test_measure(case, table, reference)
            if options.references:
                options.references.write_text(json.dumps(known))
        constant, tuned = known[name]
        choices = []
        began = time.perf_counter()
        try:
            ours = test_measure(case, table, jaxboost, choices)
        except ValueError as error:
            ours = constant
            choices.append(f"refused: {error}")
        seconds = time.perf_counter() - began
        shares[name] = (constant - ours) / (constant - tuned)
        line = f"{name:22} {constant:10.4g} {tuned:10.4g} {ours:10.4g} {shares[name]:6.3f} {seconds:5.1f}"
        print(line, "; ".join(choices), flush=True)
    for title, names in ("first", FIRST), ("later", LATER):
        if found := [shares[name] for name in names if name in shares]:
            print(f"The {len(found)} {title} losses: mean share {np.mean(found):.3f}, least {min(found):.3f}")


if __name__ == "__main__":
    main()
