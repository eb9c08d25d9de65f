"""A pickle names each class by its module. These are the modules that the pickles of version 0.1.0 name.

A field that such a pickle lacks takes its default, which a dataclass keeps on the class.
"""

import importlib
import sys
import types

_CLASSES_BY_MODULE = {"jaxboost.boosting.model": ("Model",), "jaxboost.trees.tree": ("Level", "Tree")}


class _OldModule(types.ModuleType):
    """Imports nothing until a pickle asks for a class."""

    def __getattr__(self, name: str) -> type:
        if name not in _CLASSES_BY_MODULE[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("jaxboost"), name)


def register_old_modules() -> None:
    for name in _CLASSES_BY_MODULE:
        sys.modules[name] = _OldModule(name)
