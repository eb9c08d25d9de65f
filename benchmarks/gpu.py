"""Training time on a GPU, beside XGBoost with its built-in log loss and with one written in CuPy.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --profile                                 # jaxboost's time by kernel
    python benchmarks/gpu.py --device cpu --shapes 2000x8 --trees 5    # only shows that the script runs

Each library runs in a process of its own, on a float32 table that is already on the device.
"""

import argparse
import collections
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tables import synthetic

LIBRARIES = "jaxboost", "xgboost", "xgboost-custom"
PROFILED_KERNELS = 30


class Contender(NamedTuple):
    """`binned()` gives the library's data set, `train(data)` a model, and `scores(model)` its raw scores."""

    binned: Callable
    train: Callable
    scores: Callable


def with_jaxboost(X, y, args):
    import jax

    import jaxboost as jb

    def log_loss(raw, y):
        return jax.nn.softplus(raw) - y * raw

    X, y = jax.block_until_ready(jax.device_put((X, y), jax.devices(args.device)[0]))
    settings = {"max_depth": args.depth, "learning_rate": 0.1, "reg_lambda": 1.0, "min_child_weight": 1.0}
    # A named backend cannot fall back to plain JAX unnoticed.
    config = jb.Config(n_estimators=args.trees, backend=args.device, **settings)
    return Contender(
        binned=lambda: jax.block_until_ready(jb.dataset(X, y)),
        train=lambda data: jax.block_until_ready(jb.fit(log_loss, data, config, progress=False)),
        scores=lambda model: np.asarray(model.predict_raw(X)),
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
    return Contender(
        binned=lambda: xgboost.QuantileDMatrix(X, y),
        train=lambda data: xgboost.train(settings, data, args.trees, obj=objective),
        scores=lambda model: model.predict(xgboost.DMatrix(X), output_margin=True),
    )


def table(args):
    X, signal = synthetic(*map(int, args.shapes[0].split("x")), args.kinds[0])
    return X, (np.random.default_rng(1).logistic(size=len(X)) < signal).astype(np.float32)


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return result, time.perf_counter() - start


def measure(args):
    X, y = table(args)
    contender = (with_jaxboost if args.library == "jaxboost" else with_xgboost)(X, y, args)
    seconds = []
    for _ in range(3):
        data, binning = timed(contender.binned)
        model, training = timed(contender.train, data)
        seconds.append((binning, training))
    binning, training = np.min(seconds[1:], 0)
    raw = contender.scores(model).astype(float)
    loss = np.mean(np.logaddexp(0, raw) - y * raw)
    return {"first": sum(seconds[0]), "binning": binning, "tree": 1e3 * training / args.trees, "loss": loss}


def measure_apart(shape, kind, library):
    """In a new process with nothing compiled. None if that fails."""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, *sys.argv, "--shapes", shape, "--kinds", kind, "--library", library]
    process = subprocess.run(command, env=environment | {"JAXBOOST_CACHE_DIR": ""}, stdout=subprocess.PIPE)
    return None if process.returncode else json.loads(process.stdout.splitlines()[-1])


def compare(args):
    """Returns whether every library ran."""
    print("| Table | Library | First call, s | Binning, s | Training, ms a tree | Over jaxboost | Train loss |")
    print("|---" * 7 + "|", flush=True)
    all_ran = True
    for shape in args.shapes:
        for kind in args.kinds:
            results = {}
            for library in LIBRARIES:
                own = results[library] = measure_apart(shape, kind, library)
                all_ran &= own is not None
                cells = "failed | | | |"
                if own:
                    ratio = own["tree"] / results["jaxboost"]["tree"] if results["jaxboost"] else np.nan
                    cells = "{first:.2f} | {binning:.3f} | {tree:.2f} | {0:.2f} | {loss:.4f}".format(ratio, **own)
                print(f"| {shape}, {kind} | {library} | {cells} |", flush=True)
    return all_ran


def kernel_events(trace):
    """What ran on a GPU's streams, or else XLA's operations on the CPU, where a loop includes its body."""
    lines = [(plane.name, line) for plane in trace.planes for line in plane.lines]
    streams = [line for plane, line in lines if plane.startswith("/device:GPU") and line.name.startswith("Stream")]
    if streams:
        return [event for line in streams for event in line.events]
    return [event for _, line in lines for event in line.events if "hlo_op" in dict(event.stats)]


def profile(args):
    import jax

    contender = with_jaxboost(*table(args), args)
    data = contender.binned()
    contender.train(data)
    _, seconds = timed(contender.train, data)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            contender.train(data)
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(path))
    launches = collections.Counter()
    microseconds = collections.Counter()
    for event in kernel_events(trace):
        name = re.sub(r"[._]\d+$", "", event.name)
        launches[name] += 1 / args.trees
        microseconds[name] += event.duration_ns / 1e3 / args.trees
    if not launches:
        sys.exit("The profiler recorded no kernel. On a GPU it needs CUPTI, and the right to use it.")
    print(f"{args.shapes[0]}, {args.kinds[0]}: {1e6 * seconds / args.trees:.0f} µs a tree without the profiler.\n")
    print("| Kernel | Launches a tree | µs a tree |\n|---|---|---|")
    print(f"| All | {launches.total():.1f} | {microseconds.total():.1f} |")
    for name, duration in microseconds.most_common(PROFILED_KERNELS):
        print(f"| {name} | {launches[name]:.1f} | {duration:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shapes", nargs="+", default=["1000000x28", "11000000x28", "400000x2000"])
    kinds = ["normal", "skewed", "sparse", "few-valued", "missing"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds[:3], help="of columns")
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--library", choices=LIBRARIES, help="time this one alone, on the first shape and kind")
    parser.add_argument("--profile", action="store_true", help="profile jaxboost, on the first shape and kind")
    arguments = parser.parse_args()
    if arguments.library:
        print(json.dumps(measure(arguments)))
    elif arguments.profile:
        profile(arguments)
    elif not compare(arguments):
        sys.exit("Some of the runs failed.")
