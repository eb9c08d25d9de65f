"""Compile `source/`, and fail if `ptx/` differs; with `--write`, replace it. `.ci/ptx` runs this."""

import inspect
import pathlib
import re
import sys
from collections.abc import Callable

from jaxboost.kernels.cuda.device import cuda
from jaxboost.kernels.cuda.source import histograms, rows, sums

_TURING = (7, 5)  # its compute capability


def to_ptx(kernel: Callable[..., None]) -> str:
    """PTX for Turing and later, whose entry has the kernel's own name."""
    pointers = tuple(parameter.annotation for parameter in inspect.signature(kernel).parameters.values())
    ptx, _ = cuda.compile_ptx(kernel, pointers, cc=_TURING)
    (entry,) = re.findall(r"\.visible \.entry (\w+)", ptx)
    ptx = re.sub(r"//.*|\.common \.global .*NumbaEnv.*", "", ptx).replace(entry, f"jaxboost_{kernel.__name__}")
    # A driver refuses a version newer than itself. Nothing here needs more than that of CUDA 12.0.
    ptx = re.sub(r"\.version \S+", ".version 8.0", ptx)
    return "".join(" ".join(line.split()) + "\n" for line in ptx.splitlines() if line.strip())


if __name__ == "__main__":
    folder = pathlib.Path(__file__).with_name("ptx")
    kernels = (*rows.KERNELS, *histograms.KERNELS, *sums.KERNELS)
    wanted = {folder / f"{kernel.__name__}.ptx": to_ptx(kernel) for kernel in kernels}
    if sys.argv[1:] == ["--write"]:
        for path, ptx in wanted.items():
            path.write_text(ptx)
    shipped = {path: path.read_text() for path in folder.iterdir()}
    stale = sorted(path.name for path in wanted | shipped if wanted.get(path) != shipped.get(path))
    if stale:
        sys.exit(f"Stale PTX: {', '.join(stale)}. Run .ci/ptx FOLDER --write, and delete what no kernel makes.")
    print(f"The PTX of {len(wanted)} kernels is current.")
