"""What XLA's GPU compiler makes of a fit for an H100, on a machine without one. Nothing is run.

    python benchmarks/gpu_compile.py            # the launches and bytes of a Newton round, stage by stage
    python benchmarks/gpu_compile.py --all      # and whether other kinds of fit compile

It needs `jax[cuda]`, and JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 if there is no driver.

A *launch* is an instruction of a compiled program that runs on the device: a fusion, a kernel or a copy. Its *bytes*
are the sizes of the arrays by row that it reads and writes. Two kinds of launch read only part of an array, and are
counted so: a split reads one code of each row, and below the root at most half of the rows are listed and summed.
"""

import argparse
import collections
import dataclasses
import math
import os
import pathlib
import re
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from contenders import formula
from jax.experimental import topologies

import jaxboost as jb
from jaxboost.boosting import loop
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.run import flow, stage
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
FEATURES = 28
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}  # instructions that launch nothing
INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)")


class Launch(NamedTuple):
    """`arrays` has the bytes for each row of every operand and result that has rows."""

    name: str
    arrays: list[float]


def launches(program, rows):
    """Those of a compiled program without loops."""
    text = program.as_text()
    sizes = {}
    for line in text[text.index("\nENTRY ") :].splitlines():
        if not (match := INSTRUCTION.match(line)):
            continue
        name, shape, operation, operands = match.groups()
        assert operation not in ("while", "conditional", "call"), line
        sizes[name] = bytes_by_row(shape, rows)
        if operation not in FREE:
            kernel = re.search(r"jaxboost_(\w+)", line) if operation == "custom-call" else None
            read = [size for operand in set(re.findall(r"%[\w.-]+", operands)) for size in sizes[operand]]
            yield Launch(kernel[1] if kernel else "XLA", read + sizes[name])


def bytes_by_row(shape, rows):
    sizes = []
    for dtype, axes in re.findall(r"(\w+)\[([\d,]+)\]", shape):
        elements = math.prod(map(int, axes.split(",")))
        if elements % rows == 0:
            sizes.append(elements // rows * (1 if dtype == "pred" else int(re.search(r"\d+", dtype)[0]) // 8))
    return sizes


def traffic(launch, is_root):
    """Bytes for each row."""
    arrays = [1 if size == FEATURES else size for size in launch.arrays]  # the codes by column
    order = 4  # the list of rows, which the root does without
    if launch.name == "accumulate":
        return sum(arrays) - order if is_root else sum(arrays) / 2
    if launch.name == "bucket":
        return 0 if is_root else sum(arrays) - order / 2
    return sum(arrays)


def problem_of(data, loss="logistic", rule="newton", outputs=None, **settings):
    config = jb.Config(method=jb.Choice("best", rule), **settings)
    problem = prepare(jb.Loss(formula(loss), n_outputs=outputs), data, config, None)
    binned = dataclasses.replace(problem.train.binned, bundled=None)  # as rows are binned for an accelerator
    return dataclasses.replace(problem, train=problem.train._replace(binned=binned))


def stages_of_round(problem, device):
    """The programs that a plain fit calls for a Newton round whose steps stand, in order."""
    programs = []

    def execute(program, pool, arrays):
        programs.append(program.executable)
        return [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in program.executable.out_info]

    state = jax.eval_shape(loop.start, problem)
    newton = problem.with_rule(dataclasses.replace(problem.plan.rule, active=0))
    backend = problem.plan.kernels.backend
    with mock.patch.object(stage, "_execute", execute), stage.running_on(device, backend), flow.guessing():
        loop.advance(newton, state)
    return programs


def count_round(device, rows, folder):
    problem = problem_of(jb.dataset(*table(rows, FEATURES)), max_depth=6)
    counts = collections.Counter()
    sizes = collections.Counter()
    for program in stages_of_round(problem, device):
        name = re.match(r"HloModule jit_+(\w+)", program.as_text())[1]
        if folder:
            (folder / f"{name}.hlo").write_text(program.as_text())
        for launch in launches(program, problem.plan.limits.rows):
            sizes[name, launch.name] += traffic(launch, is_root=not counts[name, launch.name])
            counts[name, launch.name] += 1
    print(f"A Newton round of depth 6 on {rows:,} × {FEATURES}, with log loss\n")
    print("| Stage | Kernel | Launches | Bytes for each row |\n|---|---|---|---|")
    for key, count in counts.items():
        print(f"| {' | '.join(key)} | {count} | {sizes[key]:g} |")
    print(f"| All | | {counts.total()} | {sizes.total():g} |\n", flush=True)


def compile_whole(device, name, rows, function, *args):
    placed = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed), args)
    program = jax.jit(function).lower(*args).compile()
    print(f"| {name} | {program.memory_analysis().temp_size_in_bytes / rows:.0f} |", flush=True)


def compile_others(device, rows):
    def start_and_round(problem):
        return loop.advance(problem, loop.start(problem))

    def compile_fit(name, data, *args, **settings):
        compile_whole(device, name, rows, start_and_round, problem_of(data, *args, **settings))

    def last_loss(rate, data):
        config = jb.Config(learning_rate=rate, method="newton", max_depth=2)
        return jb.fit(formula("logistic"), data, config).history["train"][-1]

    print("| Traced whole | Bytes of temporaries for each row |\n|---|---|")
    X, y = table(rows, FEATURES)
    data = jb.dataset(X, y)
    compile_whole(device, "Binning", rows, jb.dataset, X, y)
    compile_fit("Absolute loss", data, "absolute", "secant", max_depth=2)
    compile_fit("Depth 12", data, max_depth=12)
    compile_fit("10 classes, 6 leaves", data, "softmax", outputs=10, max_depth=3, max_leaves=6)
    batched_gradient = jax.vmap(jax.grad(last_loss), (0, None))
    compile_whole(device, "Gradients of four fits", rows, batched_gradient, jnp.full(4, 0.1), data)
    X[:, 1] = np.arange(rows) % 1000
    X[::5, 2] = np.nan
    with jax.enable_x64(True):
        compile_fit("1,000 categories, missing values, float64", jb.dataset(X, y, categorical=[1]), max_depth=2)


def table(rows, features):
    X = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    return X, (X[:, 0] > 0).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--all", action="store_true", help="compile other kinds of fit too")
    parser.add_argument("--hlo", type=pathlib.Path, help="a folder to write the round's programs to")
    args = parser.parse_args()
    os.environ["JAXBOOST_CACHE_DIR"] = ""  # programs for a device that is not here cannot be loaded
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    with mock.patch.object(Kernels, "choose", return_value=Kernels(load("cuda", "cuda"), "cuda")):
        count_round(device, args.rows, args.hlo)
        if args.all:
            compile_others(device, args.rows)


if __name__ == "__main__":
    main()
