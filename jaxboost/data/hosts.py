"""What processes tell each other outside compiled programs. All of them must make the same calls in the same order."""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from jaxboost.kernels.layout import padded

Value = TypeVar("Value")
_LEAST_MESSAGE_BYTES = 4096  # each length of message compiles, so lengths are rounded up to a power of two


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This process alone, or all those of `jax.distributed`."""

    count: int = 1

    @property
    def index(self) -> int:
        return jax.process_index() if self.count > 1 else 0

    def gather(self, value: Value) -> list[Value]:
        """Each process's value, in the order of processes."""
        if self.count == 1:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        message = np.frombuffer(pickle.dumps(value), np.uint8)
        with jax.core.eval_context():
            longest = int(process_allgather(np.int32(len(message))).max())
            length = padded(longest, _LEAST_MESSAGE_BYTES, 1)
            messages = process_allgather(np.pad(message, (0, length - len(message))))
        return [pickle.loads(message.tobytes()) for message in messages]

    def require_same(self, **values: object) -> None:
        first, *others = self.gather(values)
        for process, other in enumerate(others, 1):
            for name in values:
                if other[name] != first[name]:
                    raise ValueError(
                        f"All processes must have the same {name}, but process 0 has {first[name]} and process "
                        f"{process} has {other[name]}."
                    )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that fails on all processes if it fails on one, which the others would else wait for.

        Processes cannot talk to each other within it.
        """
        if self.count == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        for process, error_there in enumerate(self.gather(_portable(failure))):
            if error_there is not None:
                raise type(error_there)(f"Process {process}: {error_there}") from failure


def _portable(error: Exception | None) -> Exception | None:
    """The error as one of a built-in type, since a user's own type may not be known in another process."""
    if error is None:
        return None
    message = str(error) or repr(error)
    for kind in (ValueError, TypeError):
        if isinstance(error, kind):
            return kind(message)
    return RuntimeError(message)


ALONE = Hosts()
