"""What ten times the rows, features or rounds cost: python benchmarks/scaling.py

Each size runs in a process of its own. Memory is the rise of the peak over the input, compiling included.
"""

import json
import subprocess
import sys

import speed

STEPS = {
    "rows": [(100_000, 28, 100), (1_000_000, 28, 100)],
    "more rows": [(1_000_000, 28, 10), (10_000_000, 28, 10)],
    "features": [(100_000, 28, 100), (100_000, 280, 100)],
    "rounds": [(100_000, 28, 100), (100_000, 28, 1000)],
}


def in_own_process(size):
    return json.loads(subprocess.check_output([sys.executable, __file__, *map(str, size)]))


if __name__ == "__main__":
    if sys.argv[1:]:
        rows, features, rounds = map(int, sys.argv[1:])
        print(json.dumps(speed.measure(speed.make_job(None, (rows, features), rounds=rounds), "jaxboost")))
    else:
        for name, sizes in STEPS.items():
            small, large = map(in_own_process, sizes)
            print(
                f"{name:10} {sizes[0]} to {sizes[1]}: {small['warm']:.2f} to {large['warm']:.2f} s "
                f"({large['warm'] / small['warm']:.1f}x), {small['memory']:.0f} to {large['memory']:.0f} MiB",
                flush=True,
            )
