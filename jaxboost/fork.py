"""JAX's threads do not survive `os.fork`, so a child that compiles or runs a program would wait for them for ever."""

import os

from jax._src.xla_bridge import backends_are_initialized  # JAX has no public way to ask without starting them

_jax_had_started = False
_lost_threads = False


def require_unforked() -> None:
    """Raise if this process was forked from one in which JAX had started."""
    if _lost_threads:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang here. Start processes with spawn, as in "
            "multiprocessing.get_context('spawn'), or with joblib's default backend. Predicting on NumPy arrays and "
            "frames works after a fork, unless there is a temperature or the link is a function."
        )


def _before_fork() -> None:
    # The parent asks, because the question takes a lock that the child might inherit while it is held.
    global _jax_had_started
    _jax_had_started = _lost_threads or backends_are_initialized()


def _in_child() -> None:
    global _lost_threads
    _lost_threads = _jax_had_started


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
