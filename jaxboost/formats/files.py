"""Writing a file so that no reader ever sees half of it."""

import os
import pathlib
import shutil
import uuid


def write_atomically(path: str | os.PathLike, data: bytes) -> None:
    """Replace the file at `path`, or at the end of its symbolic links. If the process dies, the old file is whole."""
    target = pathlib.Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write to {os.fspath(path)!r}, which is not a regular file. Give the path of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write to {os.fspath(path)!r}, as its folder does not exist.")
    # Unlike `tempfile`, which makes private files, a plain `open` gives the permissions of any new file.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
