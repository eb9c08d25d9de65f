"""A pickle names each class by its module. These are the modules that the pickles of version 0.1.0 name.

A field that such a pickle lacks takes its default, which a dataclass keeps on the class.
"""

import importlib
import sys

_MODULES = {
    "jaxboost.boosting.model": "jaxboost.model.model",
    "jaxboost.trees.tree": "jaxboost.model.tree",
}


def register_old_modules() -> None:
    for old, new in _MODULES.items():
        sys.modules[old] = importlib.import_module(new)
