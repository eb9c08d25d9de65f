"""What processes tell each other outside compiled programs. All of them must make the same calls in the same order."""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxboost.kernels.layout import padded


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This process alone, or all those of `jax.distributed`."""

    count: int = 1

    @property
    def index(self) -> int:
        return jax.process_index() if self.count > 1 else 0

    def gather(self, value: Any) -> list:
        """Each process's value, in the order of processes."""
        if self.count == 1:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        message = np.frombuffer(pickle.dumps(value), np.uint8)
        with jax.core.eval_context():
            longest = int(process_allgather(np.int32(len(message))).max())
            messages = process_allgather(np.pad(message, (0, padded(longest, 4096, 1) - len(message))))
        return [pickle.loads(message.tobytes()) for message in messages]

    def require_same(self, **values: Any) -> None:
        first, *others = self.gather(values)
        for process, other in enumerate(others, 1):
            for name in (name for name in values if other[name] != first[name]):
                raise ValueError(
                    f"All processes must have the same {name}, but process 0 has {first[name]} and process {process} "
                    f"has {other[name]}."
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
        # Any exception but these two is passed on as a RuntimeError: a user's own may not be known elsewhere.
        kind = next((kind for kind in (ValueError, TypeError) if isinstance(failure, kind)), RuntimeError)
        for process, found in enumerate(self.gather(failure and (kind, str(failure) or repr(failure)))):
            if found:
                raise found[0](f"Process {process}: {found[1]}") from failure


ALONE = Hosts()
