"""Compiled code on disk, so that later processes need not compile it again.

An entry is one file: a checksum, and then its bytes. Files appear by renaming, so racing processes see whole entries
or none. A cache that is damaged, full or read-only is the same as an empty one: it costs time, never a call.

Entries are run as code, so only a folder that no other user can write to is used.
"""

import contextlib
import functools
import hashlib
import os
import pathlib
import stat
import tempfile

import platformdirs

MAX_BYTES = 2**28  # beyond this, the entries that were used longest ago are deleted
_SUFFIX = ".jaxboost-cache"  # the folder may be the user's own, so no other file in it is ever touched
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def source_digest(subpackage: str = "") -> str:
    """A hash of the source of the package, or of one of its folders."""
    root = pathlib.Path(__file__).parent / subpackage
    digest = hashlib.sha256()
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.ptx")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def read(key: str) -> bytes | None:
    """The bytes that were written under this key, or None."""
    try:
        path = _path(key)
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(key, content):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return content


def write(key: str, content: bytes) -> None:
    """Keep `content` if the disk allows it. The key must spell out all that the content depends on."""
    with contextlib.suppress(OSError):
        path = _path(key)
        descriptor, unfinished = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(unfinished, path)
        finally:
            pathlib.Path(unfinished).unlink(missing_ok=True)
        _trim(path.parent)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _path(key: str) -> pathlib.Path:
    """Raises OSError if there is no folder to use."""
    name = os.environ.get("JAXBOOST_CACHE_DIR", platformdirs.user_cache_dir("jaxboost"))
    if not name:
        raise FileNotFoundError("The cache is turned off.")
    folder = pathlib.Path(name)
    folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    if not _is_private(folder):
        raise PermissionError("Other users can write to the cache.")
    return folder / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


def _is_private(folder: pathlib.Path) -> bool:
    if os.name != "posix":  # Windows has no such bits, and keeps a user's folders private by itself
        return True
    status = folder.stat()
    is_trusted_owner = status.st_uid in (os.geteuid(), 0)
    return is_trusted_owner and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trim(folder: pathlib.Path) -> None:
    entries = [entry for entry in os.scandir(folder) if entry.name.endswith(_SUFFIX)]
    kept_bytes = 0
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True):
        kept_bytes += entry.stat().st_size
        if kept_bytes > MAX_BYTES:
            os.unlink(entry.path)
