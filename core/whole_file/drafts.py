"""Drafts: files that get their real name only once they are finished.

On Linux a draft has no name while it is written, so it vanishes with a killed process. Elsewhere, and for the instant
before a rename, it has a hidden name and its writer holds a lock on it. A hidden draft without a lock is therefore
abandoned, and the next writer of the same file removes it.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Final

if sys.platform != "win32":
    import fcntl

_OPEN_FILES: Final = "/proc/self/fd"
_MOST_WRITERS: Final = 10_000
_ALWAYS_SEARCHED: Final = 16
"""So many numbers are searched even past a free one, as writers finish in any order and leave gaps."""


@contextlib.contextmanager
def drafting(target: Path, mode: int) -> Iterator[BinaryIO]:
    """An empty file, created with `mode`, that is renamed to `target` if the block ends well."""
    _remove_abandoned(target)
    file, name = _create_unnamed(target.parent, mode), None
    if file is None:
        file, name = _create_hidden(target, mode)
    try:
        yield file
        file.flush()
        if name is None:
            if _link(file, str(target)):
                return
            # A link cannot replace a file, and a rename needs a name to start from.
            name = next(hidden for hidden in _hidden_names(target) if _link(file, hidden))
        if not _is_at(name, file.fileno()):
            raise OSError("another program removed its draft")
        if sys.platform == "win32":
            file.close()
        os.replace(name, target)
    except BaseException:
        if name is not None:
            _discard(file, name)
        raise
    finally:
        file.close()


def _hidden_names(target: Path) -> Iterator[str]:
    """Names for a draft: numbered, to be found without listing the folder, and short, as the target's may be long."""
    stem = os.path.join(target.parent, f".{target.name[:24]}.{zlib.crc32(os.fsencode(target.name)):08x}")
    for number in range(_MOST_WRITERS):
        yield f"{stem}.{number}.draft"
    raise OSError(f"{_MOST_WRITERS} of its drafts are in the way")


def _create_unnamed(folder: Path, mode: int) -> BinaryIO | None:
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir(_OPEN_FILES):
        return None
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    except OSError:
        return None
    _lock(descriptor)
    return open(descriptor, "wb")


def _create_hidden(target: Path, mode: int) -> tuple[BinaryIO, str]:
    names = _hidden_names(target)
    while True:
        with contextlib.suppress(FileExistsError):
            file = open(name := next(names), "xb", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
            _lock(file.fileno())
            # Until it was locked, another writer could take it for abandoned.
            if _is_at(name, file.fileno()):
                return file, name
            file.close()


def _link(unnamed: BinaryIO, name: str) -> bool:
    """Give the file a name, unless that name is taken."""
    try:
        # Before Python 3.13, os.link follows the entry in /proc only if it is given some src_dir_fd.
        os.link(f"{_OPEN_FILES}/{unnamed.fileno()}", name, src_dir_fd=unnamed.fileno(), follow_symlinks=True)
    except FileExistsError:
        return False
    return True


def _lock(descriptor: int) -> None:
    # Where a file system has no locks, no other writer gets one either, and so none removes this draft.
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _is_at(name: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.lstat(name), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _discard(file: BinaryIO, name: str) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            try:
                file.close()
            finally:
                os.unlink(name)
        elif _is_at(name, file.fileno()):
            os.unlink(name)


def _remove_abandoned(target: Path) -> None:
    for number, name in enumerate(_hidden_names(target)):
        if os.access(name, os.F_OK):
            with contextlib.suppress(OSError):
                _remove_unless_locked(name)
        elif number >= _ALWAYS_SEARCHED:
            return


def _remove_unless_locked(name: str) -> None:
    if sys.platform == "win32":
        # Windows refuses to remove a file that is open.
        os.unlink(name)
    else:
        descriptor = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(name, descriptor):
                os.unlink(name)
        finally:
            os.close(descriptor)
