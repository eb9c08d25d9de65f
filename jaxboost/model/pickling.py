"""Pickling the user's functions by value, so that a lambda or a function of a notebook reaches another process."""

import copy
import dataclasses
import pickle
from collections.abc import Callable
from typing import NoReturn


@dataclasses.dataclass(frozen=True, repr=False)
class Unsaved:
    """Stands for a function or an object that could not be saved or restored. Only what needs it fails."""

    description: str

    def __repr__(self) -> str:
        return f"<not restored: {self.description}>"

    def __call__(self, *args: object, **named: object) -> NoReturn:
        raise ValueError(f"This needs a setting that was not restored: {self.description}. Give it with set_params.")


def described(value: object) -> str:
    """A short text for messages. A function's has no address, so that one model gives one file."""
    name = getattr(getattr(value, "fn", value), "__name__", None)
    return f"the function {name}" if isinstance(name, str) else f"a {type(value).__name__}"


@dataclasses.dataclass(frozen=True)
class ByValue:
    """Wraps an entry of `__getstate__`, which `__setstate__` must pass to `unwrapped`."""

    value: object

    def __reduce__(self) -> tuple[Callable, tuple]:
        import cloudpickle

        try:
            return restore, (cloudpickle.dumps(self.value), described(self.value))
        except (pickle.PicklingError, TypeError, NotImplementedError) as error:
            return Unsaved, (f"{described(self.value)}, which could not be pickled ({error})",)

    def __deepcopy__(self, memo: dict) -> object:
        return copy.deepcopy(self.value, memo)


def unwrapped(entry: object) -> object:
    return entry.value if isinstance(entry, ByValue) else entry


def restore(pickled: bytes, description: str) -> object:
    """Pickles name this function. The process that serves a model may lack the modules that its loss came from."""
    try:
        return pickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        return Unsaved(f"{description}, which could not be unpickled ({error})")
