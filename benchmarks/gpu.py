"""Training time on a GPU, binning included, beside XGBoost with its built-in log loss and with one written in CuPy.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --shapes 2000x8 --trees 5    # only shows that the script runs

Each library runs in a process of its own, on a float32 table that is already on the device.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import numpy as np
from tables import synthetic

LIBRARIES = "jaxboost", "xgboost", "xgboost-custom"


def with_jaxboost(X, y, args):
    """A function that bins and trains, and one that gives a model's raw scores."""
    import jax

    import jaxboost as jb

    def log_loss(raw, y):
        return jax.nn.softplus(raw) - y * raw

    X, y = jax.block_until_ready(jax.device_put((X, y), jax.devices(args.device)[0]))
    settings = {"max_depth": args.depth, "learning_rate": 0.1, "reg_lambda": 1.0, "min_child_weight": 1.0}
    # A named backend cannot fall back to plain JAX unnoticed.
    config = jb.Config(n_estimators=args.trees, backend=args.device, **settings)
    return (
        lambda: jax.block_until_ready(jb.fit(log_loss, jb.dataset(X, y), config, progress=False)),
        lambda model: np.asarray(model.predict_raw(X)),
    )


def with_xgboost(X, y, args):
    import xgboost

    if args.device == "cuda":
        import cupy as xp
    else:
        xp = np
    X, y = xp.asarray(X), xp.asarray(y)
    settings = {"device": args.device, "max_depth": args.depth, "eta": 0.1, "objective": "binary:logistic"}

    def by_hand(margin, _):
        p = 1 / (1 + xp.exp(-xp.asarray(margin)))
        return p - y, p * (1 - p)

    objective = by_hand if args.library == "xgboost-custom" else None
    return (
        lambda: xgboost.train(settings, xgboost.QuantileDMatrix(X, y), args.trees, obj=objective),
        lambda model: model.predict(xgboost.DMatrix(X), output_margin=True),
    )


def measure(args):
    X, signal = synthetic(*map(int, args.shapes[0].split("x")), args.kinds[0])
    y = (np.random.default_rng(1).logistic(size=len(X)) < signal).astype(np.float32)
    train, predict = (with_jaxboost if args.library == "jaxboost" else with_xgboost)(X, y, args)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        model = train()
        seconds.append(time.perf_counter() - start)
    raw = predict(model).astype(float)
    return {"first": seconds[0], "warm": min(seconds[1:]), "loss": np.mean(np.logaddexp(0, raw) - y * raw)}


def compare(args):
    print("| Rows x features | Columns | Library | First call, s | Warm, s | ms a tree | Over jaxboost | Train loss |")
    print("|---" * 8 + "|")
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    for shape in args.shapes:
        for kind in args.kinds:
            found = {}
            for library in LIBRARIES:
                command = [sys.executable, *sys.argv, "--shapes", shape, "--kinds", kind, "--library", library]
                own = found[library] = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
                times = (
                    own["first"],
                    own["warm"],
                    1e3 * own["warm"] / args.trees,
                    own["warm"] / found["jaxboost"]["warm"],
                )
                cells = shape, kind, library, *(f"{value:.2f}" for value in times), f"{own['loss']:.4f}"
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shapes", nargs="+", default=["1000000x28", "11000000x28", "400000x2000"])
    kinds = ["normal", "skewed", "sparse", "few-valued", "missing"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds[:3], help="of columns")
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--library", choices=LIBRARIES, help="time this one alone, on the first shape and kind")
    arguments = parser.parse_args()
    if arguments.library:
        print(json.dumps(measure(arguments)))
    else:
        compare(arguments)
