"""The kernels' check, the GPU tests, the benchmark and a profile by kernel, in under ten minutes, as one report.

    python benchmarks/gpu_report.py                 # writes gpu_report.md
    python benchmarks/gpu_report.py --device cpu    # on small tables and simulated kernels: shows that it all runs

It needs the `cuda` and `test` extras, XGBoost's GPU build and CuPy. Each step runs in a process of its own. One that
fails, crashes or runs out of time is reported with what it printed, and the next one starts.
"""

import argparse
import os
import pathlib
import signal
import subprocess
import sys
import time
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parent.parent
LAST_LINES = 150  # of a step's output
MACHINE = """
import importlib.metadata, jax
jax.print_environment_info()
for package in importlib.metadata.distributions():
    if package.name.startswith(("cupy", "torch", "xgboost")):
        print(package.name, package.version)
"""
CHECK = "from jaxboost.kernels.cuda.check import check; check(); print('The kernels agree with plain JAX.')"


class Step(NamedTuple):
    """`arguments` are Python's. The step may take its `share` of the time that it and the later ones have left."""

    name: str
    share: int
    arguments: list[str]


def steps_for(device):
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "tests/kernels"]
    if device == "cuda":
        check = ["-c", CHECK]
        tests = [*pytest, "-m", "gpu", "-n", "4"]  # workers also outlive each other's crashes
        shapes = ["11000000x28", "1000000x28"]
        trees = "200"
    else:
        check = [*pytest, "-k", "test_the_check_launches_every_kernel"]
        tests = [*pytest, "-k", "simulated and leaf_sums"]
        shapes = ["20000x28"]
        trees = "10"
    benchmark = ["benchmarks/gpu.py", "--device", device, "--kinds", "normal", "--trees", trees, "--shapes", *shapes]
    return [
        Step("Machine", 1, ["-c", MACHINE]),
        Step("Check of the kernels", 2, check),
        Step("Profile by kernel", 3, [*benchmark, "--profile"]),
        Step("Tests", 6, tests),
        Step("Benchmark", 7, benchmark),
    ]


def run(step, seconds):
    """How the step ended, and what it printed."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    command = [sys.executable, *step.arguments]
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
    try:
        output, _ = process.communicate(timeout=seconds)
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
        os.killpg(process.pid, signal.SIGKILL)  # with the processes that it has started
        output, _ = process.communicate()
        return "interrupted" if isinstance(reason, KeyboardInterrupt) else "ran out of time", output
    return f"failed with status {process.returncode}" if process.returncode else "passed", output


def report(steps, path, seconds):
    """Write the report anew after each step. Returns whether all passed."""
    deadline = time.monotonic() + seconds
    summary = ["| Step | Result | Seconds |", "|---|---|---|"]
    sections = []
    all_passed = True
    for position, step in enumerate(steps):
        began = time.monotonic()
        result, output = run(step, (deadline - began) * step.share / sum(later.share for later in steps[position:]))
        all_passed &= result == "passed"
        summary.append(f"| {step.name} | {result} | {time.monotonic() - began:.0f} |")
        sections += ["", f"## {step.name}", "", "```text", *output.splitlines()[-LAST_LINES:], "```"]
        path.write_text("\n".join(["# jaxboost on a GPU", "", *summary, *sections, ""]), encoding="utf-8")
        print(summary[-1], flush=True)
        if result == "interrupted":
            break
    return all_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=pathlib.Path, default="gpu_report.md")
    parser.add_argument("--seconds", type=float, default=570, help="for all steps together")
    args = parser.parse_args()
    sys.exit(0 if report(steps_for(args.device), args.output, args.seconds) else f"Not all passed: see {args.output}.")
