"""Writing a user's file so that it appears whole or not at all, and is open to the same people as before."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xnpy.core.errors import FileWriteError
from xnpy.core.whole_file.access import copy_access
from xnpy.core.whole_file.drafts import drafting


def check_replaceable(op: str, path: str | os.PathLike[str]) -> None:
    """Raise `FileWriteError` if something is at `path` that must stay."""
    with _reported(op, path):
        try:
            mode = os.stat(path).st_mode
        except FileNotFoundError:
            return
        if not stat.S_ISREG(mode):
            raise OSError("it is a folder, pipe or device, and not a file")
        # A rename ignores the file's permissions, and root passes every test of access.
        if not mode & 0o222 or not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            raise OSError("it is write-protected")


@contextlib.contextmanager
def writing(op: str, path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An empty file that takes the place of `path` if the block ends well. A failure is a `FileWriteError`."""
    check_replaceable(op, path)
    with _reported(op, path):
        # Through a link, the file that it names is replaced and the link stays.
        target = Path(os.path.realpath(path))
        with drafting(target, 0o600 if target.exists() else 0o666) as file:
            yield file
            file.flush()
            copy_access(target, file.fileno())
            os.fsync(file.fileno())


@contextlib.contextmanager
def _reported(op: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileWriteError(f"{op}: {path} was not written: {error.strerror or error}") from error
