"""One of the two processes of test_hosts.py. Arguments: its rank, the coordinator's port, and a folder to write to."""

import dataclasses
import json
import os
import pathlib
import sys

import jax
import numpy as np

import jaxboost as jb
from examples.many_hosts import connect
from jaxboost.data.precision import strains_float32
from tests.boosting.mesh_tables import CONFIG, TRAIN, VALID, dataset, scaled, tall

rank, port, folder = int(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
connect(rank, port, heartbeat_seconds=20)
mesh = jax.sharding.Mesh(np.array(jax.devices())[[2, 0, 3, 1]], ("data",))


def own(first):
    return slice(first, None) if rank else slice(first)


def error_of(function, *args, **named):
    try:
        function(*args, **named)
    except (ValueError, TypeError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


train = dataset(TRAIN, own(200), mesh=mesh)
valid, config = dataset(VALID, own(250), like=train), jb.Config(**CONFIG)


def fit(data=train, config=config, **named):
    return jb.fit(scaled, data, config, valid=valid, **named)


def table(X, **named):
    return jb.dataset(X, np.zeros(len(X)), mesh=mesh, **named)


jb.save(fit(), folder / f"model{rank}")
long, big = dataclasses.replace(config, n_estimators=100, learning_rate=0.01), table(tall()[own(40_000)])
np.save(folder / f"edges{rank}", big.edges)
spoilt, row = dataclasses.replace(train, y=np.where(rank, np.nan, train.y)), np.arange(train.n_rows)
knows_m = jb.Model.from_trees([jb.Tree.split(0, {"m"}, 0.0, 1.0)])
found = {
    "fits_float32": big.fits_float32,
    "stopped early": fit(config=dataclasses.replace(config, n_estimators=500, learning_rate=1.0)).n_rounds,
    "stopped by one": fit(config=long, callback=(lambda model: True) if rank else None).n_rounds,
    "metric": fit(metrics="mae").history["valid_mae"][-1],
    "automatic": fit(config=dataclasses.replace(config, n_estimators="auto", early_stopping_rounds=None)).n_rounds,
    "float64": strains_float32(dataclasses.replace(train, y=train.y + 1e12 * rank), 2**10, 2**30),
    "nulls": table(np.array([["x" if rank else None]])).columns[0].categories,
    "learned": table(np.array([["b" if rank else "a"]]), like=knows_m).columns[0].categories,
    "buckets": [bucket.shape for bucket in table(np.zeros((10, 1)), groups=np.arange(10) // (2, 10)[rank]).groups],
    "bad X": error_of(table, np.zeros((3, 1) if rank else 3)),
    "other kinds": error_of(table, np.array([["x" if rank else 1]], object)),
    "other columns": error_of(table, np.zeros((3, 1 + rank))),
    "bad y": error_of(fit, spoilt),
    "bad loss": error_of(fit, dataclasses.replace(train, extra={"scale": np.where(row == 600, np.inf, 1)})),
    "other config": error_of(fit, config=dataclasses.replace(config, random_state=rank)),
    "bad callback": error_of(fit, callback=lambda model: 1 / rank),
    "traced": error_of(jax.grad(lambda y: fit(dataclasses.replace(train, y=y)).intercept), train.y),
}
(folder / f"found{rank}").write_text(json.dumps(found))
fit(config=long, callback=lambda model: rank and os._exit(9))
