"""Choosing a backend, and the one door through which boosting reaches kernels and other devices."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.cuda import check as cuda
from jaxboost.kernels.cuda.growth import Cuda
from jaxboost.kernels.layout import Binned, Layout
from jaxboost.kernels.ops import Backend, BestSplits, Scoring
from jaxboost.kernels.xla.binning import with_columns
from jaxboost.kernels.xla.entries import XlaOnEntries
from jaxboost.kernels.xla.growth import Xla, add_exactly
from jaxboost.kernels.xla.one_hot import OneHot


class GradientSums(NamedTuple):
    """Sums over rows, each (channels,): of h, of |g|, of g², of |g| where h is 0, and of 1 where it is not."""

    h: jax.Array
    size: jax.Array
    squares: jax.Array
    unmet: jax.Array
    rows: jax.Array


def load(name: str, platform: str, n_jobs: int | None = None) -> Backend:
    """The backend of this name, for a platform."""
    if name == "xla":
        return OneHot() if platform == "tpu" else Xla(loops_are_cheap=platform == "cpu")
    if name == "cuda":
        return Cuda()
    from jaxboost.kernels.cpu.backend import Cpu
    from jaxboost.kernels.cpu.runtime.threads import thread_count

    return Cpu(thread_count(n_jobs))


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The backend for the platform that the data is on, and the mesh axis that rows are sharded over, if any.

    Attributes:
        platform: As JAX names it when lowering: "cuda" or "rocm", never "gpu".
        portable: Whether the program may be lowered for other platforms too, which then get plain JAX.
    """

    backend: Backend
    platform: str
    portable: bool = False
    axis: str | None = None

    @classmethod
    def choose(cls, name: str, platform: str, n_jobs: int | None, *, portable: bool) -> "Kernels":
        """A named backend never falls back. "auto" takes the platform's tuned one if it passes a check."""
        platform = _gpu_platform() if platform == "gpu" else platform
        if name == "auto":
            name = platform if platform in _CHECKS and _works(platform) else "xla"
        elif name != "xla":
            if name != platform:
                raise ValueError(
                    f"backend={name!r} cannot run on a {platform!r} device, where the data is. Use 'auto'."
                )
            portable = False
        return cls(load(name, platform, n_jobs), platform, portable)

    def on_platform(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(kernels, *args)`, with the kernels of whichever platform it is lowered for."""
        if not self.portable:
            return function(self, *args)
        # Every branch is traced, so all other platforms share one, and it does not unroll the levels. It suits the
        # likeliest: an accelerator seen from a CPU, and a CPU seen from an accelerator.
        other = "tpu" if self.platform == "cpu" else "cpu"
        plain = dataclasses.replace(self, backend=load("xla", other), platform=other, portable=False)
        here = {self.platform: functools.partial(function, dataclasses.replace(self, portable=False))}
        return lax.platform_dependent(*args, default=functools.partial(function, plain), **here)

    def for_codes(self, binned: Binned) -> tuple["Kernels", Binned]:
        """Kernels that can grow or follow a tree on these codes, and the codes in a form that they read.

        Only the CPU's own kernels read every form.
        """
        if not isinstance(self.backend, Xla):
            return self, binned
        if binned.entries is not None:
            return dataclasses.replace(self, backend=XlaOnEntries(self.backend.loops_are_cheap)), binned
        return self, with_columns(binned)

    def psum(self, sums: jax.Array) -> jax.Array:
        return sums if self.axis is None else lax.psum(sums, self.axis)

    def best_splits(self, layout: Layout, sums: jax.Array, first_slot: Any, count: Any, scoring: Scoring) -> BestSplits:
        """From the sums of all devices."""
        if self.axis is not None:
            sums, first_slot = self.psum(lax.dynamic_slice_in_dim(sums, first_slot, scoring.nodes)), np.int32(0)
        return self.backend.best_splits(layout, sums, first_slot, count, scoring)

    def leaf_sums(self, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> list[jax.Array]:
        """Each (columns, rows) -> (columns, leaves) over all devices, whatever the order of rows. Differentiable."""
        ends = np.cumsum([len(part) for part in values])
        return jnp.split(_leaf_sums(self, tuple(values), leaf, leaves), ends[:-1])

    def total(self, *values: jax.Array) -> jax.Array:
        """Sums over the last axis, the rows, of arrays of one shape; stacked."""
        terms = (self.backend.partial_sums(value.reshape(-1, value.shape[-1])) for value in values)
        return self._add_terms(*terms).reshape(len(values), *values[0].shape[:-1])

    def gradient_sums(self, h: jax.Array, g: jax.Array) -> GradientSums:
        """Of (channels, rows) h ≥ 0 and g, over all devices. Differentiable."""
        return GradientSums(*self._add_terms(_moments(self, h, g)).reshape(-1, len(h)))

    def _add_terms(self, *terms: jax.Array) -> jax.Array:
        """The flat sums over the last axes."""
        count = terms[0].shape[-1]
        return _leaf_sums(self, tuple(part.reshape(-1, count) for part in terms), jnp.zeros(count, jnp.int32), 1)[:, 0]

    def exact_total(self, values: jax.Array) -> jax.Array:
        """The sum of (rows,), rounded once: if it falls in every leaf, it does not rise here."""
        return self._add_terms(values)[0]

    def skipping(self, takes_all: jax.Array, draw: Callable[[], jax.Array]) -> jax.Array:
        """`draw()`, a mask that is all true if `takes_all`. Where branches are cheap, it is then not run."""
        if not self.backend.loops_are_cheap:
            return draw()
        return lax.cond(takes_all, lambda: jnp.ones(jax.eval_shape(draw).shape, bool), draw)

    def row_index(self, rows: int) -> jax.Array:
        """The global index of each of this device's rows."""
        return jnp.arange(rows, dtype=np.int32) + (0 if self.axis is None else rows * lax.axis_index(self.axis))

    def highest(self, value: jax.Array) -> jax.Array:
        return value if self.axis is None else lax.pmax(value, self.axis)


@functools.partial(jax.jit, static_argnums=(0, 3))  # a fit asks for a few shapes many times, and traces each once
def _leaf_parts(kernels: Kernels, values: tuple[jax.Array, ...], leaf: jax.Array, leaves: int) -> jax.Array:
    return kernels.on_platform(lambda here, *args: here.backend.leaf_sums(*args, leaves), values, leaf)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def _leaf_sums(kernels: Kernels, values: tuple[jax.Array, ...], leaf: jax.Array, leaves: int) -> jax.Array:
    parts = _leaf_parts(kernels, values, leaf, leaves)
    if kernels.axis is not None:
        parts = add_exactly(lax.all_gather(parts, kernels.axis, tiled=True))
    return parts[0]


@_leaf_sums.defjvp
def _leaf_sums_jvp(kernels: Kernels, leaves: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    tangent = jnp.concatenate([jax.ops.segment_sum(part.T, primals[1], leaves).T for part in tangents[0]])
    return _leaf_sums(kernels, *primals, leaves), kernels.psum(tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _moments(kernels: Kernels, h: jax.Array, g: jax.Array) -> jax.Array:
    return kernels.on_platform(lambda here, *args: here.backend.gradient_sums(*args), h, g)


_moments.defjvp(lambda kernels, primals, tangents: jax.jvp(Xla().gradient_sums, primals, tangents))


def _gpu_platform() -> str:
    """JAX's devices call themselves "gpu" whoever made them."""
    try:
        jax.devices("cuda")
    except RuntimeError:
        return "rocm"
    return "cuda"


def _check_cpu() -> None:
    from jaxboost.kernels.cpu.check import check

    check(load("cpu", "cpu"))


_CHECKS = {"cpu": _check_cpu, "cuda": cuda.check}


@functools.cache
def _works(platform: str) -> bool:
    """Whether a platform's tuned backend passes its check, with a warning if not.

    A lack of memory says nothing about the kernels. It is raised, so that the next call checks again.
    """

    def check() -> None:
        with jax.default_device(jax.local_devices(backend=platform)[0]):
            _CHECKS[platform]()

    try:
        # A new thread is outside the caller's transforms, mesh and precision, all of which JAX keeps by thread.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check).result()
    except Exception as error:
        if _is_out_of_memory(error):
            raise
        message = f"The {platform} kernels do not work here, so a much slower plain JAX backend runs: {error}"
        warnings.warn(message, stacklevel=2)
        return False
    return True


def _is_out_of_memory(error: Exception) -> bool:
    """XLA has one class for all its errors, and its own and the drivers' messages differ."""
    text = str(error).lower().replace("_", " ")
    return isinstance(error, MemoryError) or "resource exhausted" in text or "out of memory" in text
