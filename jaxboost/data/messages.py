"""Warnings that point at the user's own line."""

import inspect
import pathlib
import traceback
import warnings

_PACKAGE = pathlib.Path(__file__).parents[1]


def warn(message: str) -> None:
    """Warn at the first caller outside this package, however deep the call is."""
    stacklevel = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not pathlib.Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
            break
        stacklevel += 1
    warnings.warn(message, stacklevel=stacklevel)
