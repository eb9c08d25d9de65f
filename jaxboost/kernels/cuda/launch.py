"""Launching shipped PTX from inside an XLA program."""

import functools
from collections.abc import Sequence
from importlib import resources

import jax
import numpy as np

from jaxboost.kernels.layout import Array

TARGET = "__gpu$xla.gpu.ptx"  # internal to XLA, which is one reason why "auto" checks the kernels
MAX_GRID = 65535  # blocks along y or z
WORD_BYTES = 4  # kernels count memory in int32 words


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
    update: jax.Array | None = None,
    results: Sequence[jax.ShapeDtypeStruct] = (),
) -> Sequence[jax.Array]:
    """Run a kernel of `source.py` on pointers to `dims`, the operands, `update` twice, and the results.

    Returns `update` as the kernel left it, if there is one, and then the results, which start with any contents.
    """
    dims_words = np.array(dims, np.int64).view(np.int32)  # JAX may not have int64
    operands = (dims_words, *operands)
    aliases = {}
    if update is not None:
        aliases = {len(operands): 0}
        operands = (*operands, update)
        results = (jax.ShapeDtypeStruct(update.shape, update.dtype), *results)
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
        list(results),
        custom_call_api_version=2,
        legacy_backend_config=config,
        input_output_aliases=aliases,
        vmap_method="sequential",
    )(*operands)
