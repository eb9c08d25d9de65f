"""Launching shipped PTX from inside an XLA program."""

import functools
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jax
import numpy as np

TARGET = "__gpu$xla.gpu.ptx"  # internal to XLA, which is one reason why "auto" checks the kernels
MAX_GRID = 65535  # blocks along y or z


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
    *operands: Any,
    update: Any = None,
    results: Sequence[jax.ShapeDtypeStruct] = (),
) -> Sequence[jax.Array]:
    """Run a kernel of `source.py` on pointers to `dims`, the operands, `update` twice, and the results.

    Returns `update` as the kernel left it, if there is one, and then the results, which start with any contents.
    """
    operands = (np.array(dims, np.int64).view(np.int32), *operands)
    aliases = {}
    if update is not None:
        aliases = {len(operands): 0}
        operands, results = (*operands, update), (jax.ShapeDtypeStruct(update.shape, update.dtype), *results)
    keys = "grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared_mem_bytes"
    sizes = zip(keys, (*grid, threads, 1, 1, 4 * shared_words), strict=True)
    config = (
        f'{{name = "jaxboost_{name}", kernel_type = "ptx", kernel_data = "{_quoted(name)}", '
        + "".join(f"{key} = {size} : i32, " for key, size in sizes)
        + f"output_indices = {list(range(len(operands), len(operands) + len(results)))}}}"
    )
    return jax.ffi.ffi_call(
        TARGET,
        list(results),
        custom_call_api_version=2,
        legacy_backend_config=config,
        input_output_aliases=aliases,
        vmap_method="sequential",
    )(*operands)
