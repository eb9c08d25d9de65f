"""What ten times the rows, features or rounds cost, and two fits at once: python benchmarks/scaling.py

Each size runs in a process of its own. Memory is the rise of the peak over the input, compiling included.
Two fits at once are two processes that each use every core, as `GridSearchCV(n_jobs=2)` may run them. With threads that
never wait in vain, each fit takes at most twice as long as alone.
"""

import json
import subprocess
import sys
import time

import speed
from contenders import CONTENDERS

STEPS = {
    "rows": [(100_000, 28, 100), (1_000_000, 28, 100)],
    "more rows": [(1_000_000, 28, 10), (10_000_000, 28, 10)],
    "features": [(100_000, 28, 100), (100_000, 280, 100)],
    "rounds": [(100_000, 28, 100), (100_000, 28, 1000)],
}
SHARING_SIZE = (100_000, 28)
SHARING_SECONDS = 5


def in_own_process(size):
    return json.loads(subprocess.check_output([sys.executable, __file__, *map(str, size)]))


def keep_fitting(library):
    """Warm up, wait for a line of input, and then print the mean time of the fits of a few seconds."""
    fit, _ = CONTENDERS[library](speed.make_job(None, SHARING_SIZE))
    fit()
    print(flush=True)
    input()
    start = time.perf_counter()
    fits = 0
    while time.perf_counter() - start < SHARING_SECONDS:
        fit()
        fits += 1
    print((time.perf_counter() - start) / fits)


def seconds_per_fit(library, count):
    """In so many processes at once."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, __file__, library], **pipes) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return sum(float(process.communicate()[0]) for process in processes) / count


if __name__ == "__main__":
    if len(sys.argv) == 2:
        keep_fitting(sys.argv[1])
    elif sys.argv[1:]:
        rows, features, rounds = map(int, sys.argv[1:])
        print(json.dumps(speed.measure(speed.make_job(None, (rows, features), rounds=rounds), "jaxboost")))
    else:
        for library in "jaxboost", "LightGBM":
            alone, together = (seconds_per_fit(library, count) for count in (1, 2))
            print(
                f"{library:10} {alone:.2f} s alone, {together:.2f} s two at once ({together / alone:.1f}x)", flush=True
            )
        for name, sizes in STEPS.items():
            small, large = map(in_own_process, sizes)
            print(
                f"{name:10} {sizes[0]} to {sizes[1]}: {small['warm']:.2f} to {large['warm']:.2f} s "
                f"({large['warm'] / small['warm']:.1f}x), {small['memory']:.0f} to {large['memory']:.0f} MiB",
                flush=True,
            )
