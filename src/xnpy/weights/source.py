"""A file that is being loaded, and must stay one version until the load ends.

It is read and never mapped: touching a mapped page that another program has cut off kills the process.
"""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from xnpy.core.dtypes import Array
from xnpy.core.errors import FileFormatError
from xnpy.core.messages import shown

READERS: Final = 3 if hasattr(os, "preadv") else 1
"""How many threads may read a file at once. Without `preadv`, they would move each other's position in it."""
_LONGEST_READ: Final = 16 << 20
"""Ctrl-C takes effect only between reads."""


class Source:
    """Reads happen inside `opened()`, and all see the version that was opened first."""

    file: io.BufferedReader
    size: int

    def __init__(self, path: Path) -> None:
        self.path = path
        self._first: os.stat_result | None = None
        self._is_open = False

    def __str__(self) -> str:
        return shown(self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the file open, and check at the end that nobody wrote to it. A nested block shares the handle."""
        if self._is_open:
            yield
            return
        with open(self.path, "rb", opener=_open_without_waiting) as self.file:
            status = os.fstat(self.file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise FileFormatError(f"{self} is a pipe or device, and not a file")
            if self._first is None:
                self._first, self.size = status, status.st_size
                _wait_for_running_write(self.file.fileno())
            self._check(self._first)
            self._is_open = True
            try:
                yield
            finally:
                self._is_open = False
            self._check(self._first)

    def check_still_in_place(self) -> None:
        """Raise unless the path still leads to the version that was read."""
        if self._first is None or not self._is_in_place(self._first):
            raise self._changed()
        with self.opened():
            pass

    def read(self, offset: int, count: int) -> bytes:
        self.file.seek(offset)
        if len(data := self.file.read(count)) < count:
            raise self._changed()
        return data

    def read_into(self, offset: int, array: Array) -> None:
        """Fill a flat array of bytes. Up to `READERS` threads may do so at once."""
        done = 0
        while done < array.size:
            piece = array[done : done + _LONGEST_READ].data
            if READERS > 1:
                count = os.preadv(self.file.fileno(), [piece], offset + done)
            else:
                self.file.seek(offset + done)
                count = self.file.readinto(piece)
            if not count:
                raise self._changed()
            done += count

    def _check(self, first: os.stat_result) -> None:
        now = os.fstat(self.file.fileno())
        if not os.path.samestat(first, now) or (first.st_size, first.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise self._changed()
        # A writer may put the old mtime back, but not the ctime. So a new ctime shows a write, unless a rename, a link
        # or a chmod explains it.
        if first.st_ctime_ns != now.st_ctime_ns and _bookkeeping(first) == _bookkeeping(now) and self._is_in_place(now):
            raise self._changed()

    def _is_in_place(self, status: os.stat_result) -> bool:
        try:
            return os.path.samestat(status, self.path.stat())
        except FileNotFoundError:
            return False

    def _changed(self) -> FileFormatError:
        return FileFormatError(f"{self} changed while it was being loaded: load it again once it is written")


def _bookkeeping(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _open_without_waiting(path: str, flags: int) -> int:
    # Opening a named pipe would wait for a writer. Files ignore the flag.
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _wait_for_running_write(descriptor: int) -> None:
    # A write sets the mtime as it starts, so one that is under way would go unseen. On Linux this seek waits for it.
    if hasattr(os, "SEEK_DATA"):
        with contextlib.suppress(OSError):
            os.lseek(descriptor, 0, os.SEEK_DATA)
        os.lseek(descriptor, 0, os.SEEK_SET)
