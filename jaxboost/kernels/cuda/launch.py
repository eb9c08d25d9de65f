"""Launching shipped PTX from inside an XLA program."""

import functools
import math
from collections.abc import Sequence
from importlib import resources

import jax
import numpy as np

from jaxboost.kernels.cuda.geometry import TILE
from jaxboost.kernels.layout import Array

TARGET = "__gpu$xla.gpu.ptx"  # internal to XLA, which is one reason why "auto" checks the kernels
MAX_GRID = 65535  # blocks along y or z
WORD_BYTES = 4  # kernels count memory in int32 words
HELD = 2000  # leaves or slots in shared memory. At eight digits each, they fit the 64 KB that Turing has
UNUSED = np.zeros(1, np.int32)  # an operand that the kernel does not read


def tiles(rows: int) -> int:
    return math.ceil(rows / TILE)


@functools.cache
def _quoted(name: str) -> str:
    ptx = resources.files(__package__).joinpath("ptx", f"{name}.ptx").read_text()
    return ptx.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def launch(
    name: str,
    grid: tuple[int, int, int],
    threads: int,
    shared_words: int,
    dims: Sequence[int],
    *operands: Array,
    updates: Sequence[jax.Array] = (),
    results: Sequence[jax.ShapeDtypeStruct] = (),
) -> Sequence[jax.Array]:
    """Run a kernel of `source/` on pointers to `dims`, the operands, the updates, the updates again, and the results.

    Returns the updates as the kernel left them, and then the results, which start with any contents.
    """
    dims_words = np.array(dims, np.int64).view(np.int32)  # JAX may not have int64
    aliases = {1 + len(operands) + position: position for position in range(len(updates))}
    operands = (dims_words, *operands, *updates)
    results = [*(jax.ShapeDtypeStruct(update.shape, update.dtype) for update in updates), *results]
    sizes = {
        "grid_x": grid[0],
        "grid_y": grid[1],
        "grid_z": grid[2],
        "block_x": threads,
        "block_y": 1,
        "block_z": 1,
        "shared_mem_bytes": WORD_BYTES * shared_words,
    }
    output_indices = list(range(len(operands), len(operands) + len(results)))
    config = (
        f'{{name = "jaxboost_{name}", kernel_type = "ptx", kernel_data = "{_quoted(name)}", '
        + "".join(f"{key} = {size} : i32, " for key, size in sizes.items())
        + f"output_indices = {output_indices}}}"
    )
    return jax.ffi.ffi_call(
        TARGET,
        results,
        custom_call_api_version=2,
        legacy_backend_config=config,
        input_output_aliases=aliases,
        vmap_method="sequential",
    )(*operands)
