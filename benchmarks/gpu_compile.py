"""What XLA's GPU compiler makes of a fit for an H100, on a machine without one: python benchmarks/gpu_compile.py

It needs `jax[cuda]`, and JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 if there is no driver. Nothing is run.
"""

import dataclasses
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
from contenders import formula
from jax.experimental import topologies

import jaxboost as jb
from jaxboost.boosting.loop import advance, start
from jaxboost.boosting.prepare import prepare
from jaxboost.kernels.dispatch import Kernels, load

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }  dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""
DEVICE = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]
Kernels.choose = lambda *_, **__: Kernels(load("cuda", "cuda"), "cuda")  # the data is on the CPU


def report(name, rows, function, *args):
    placed = jax.sharding.SingleDeviceSharding(DEVICE)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), args)
    began = time.perf_counter()
    program = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).compile()
    seconds, memory = time.perf_counter() - began, program.memory_analysis().temp_size_in_bytes / rows
    kernels = len(re.findall(r" (?:fusion|custom-call)\(", program.as_text()))
    print(f"{name:50} {seconds:6.1f} {kernels:6} {memory:8.0f}", flush=True)


def report_fit(name, data, loss="logistic", rule="newton", outputs=None, **settings):
    """The start and a round, each traced whole. A plain `fit` runs the same stages one by one."""
    method = jb.Choice("best", rule)
    problem = prepare(jb.Loss(formula(loss), n_outputs=outputs), data, jb.Config(method=method, **settings), None)
    binned = dataclasses.replace(problem.train.binned, bundled=None)  # as rows are binned for an accelerator
    problem = dataclasses.replace(problem, train=problem.train._replace(binned=binned))
    report(f"{name}: start", data.n_rows, start, problem)
    report(f"{name}: round", data.n_rows, advance, problem, jax.eval_shape(start, problem))


def table(rows, features):
    X = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    return X, (X[:, 0] > 0).astype(np.float32)


def main():
    print("program, seconds to trace and compile, kernels, bytes of temporaries for each row")
    for rows, features in (11_000_000, 28), (400_000, 2000):
        name, (X, y) = f"{rows:,} × {features}", table(rows, features)
        report(f"{name}: binning", rows, jb.dataset, X, y)
        report_fit(name, jb.dataset(X, y))
    X, y = table(1_000_000, 28)
    data = jb.dataset(X, y)
    report_fit("Absolute loss", data, "absolute", "secant")
    report_fit("Depth 12, 200 leaves", data, max_depth=12, max_leaves=200)
    report_fit("10 classes", data, "softmax", outputs=10)

    def last_loss(rate, data):
        return jb.fit(formula("logistic"), data, jb.Config(learning_rate=rate)).history["train"][-1]

    report("Gradients of four fits", len(X), jax.vmap(jax.grad(last_loss), (0, None)), jnp.full(4, 0.1), data)
    X[:, 1], X[::5, 2] = np.arange(len(X)) % 1000, np.nan
    report_fit("1,000 categories, missing values", jb.dataset(X, y, categorical=[1]))


if __name__ == "__main__":
    main()
