"""Compiled kernels on disk. Every failure here is a miss, so a damaged or read-only cache only costs time."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from xnpy.backends.settings import megabytes
from xnpy.core.errors import DriverError
from xnpy.core.whole_file.drafts import drafting

_DIGEST_BYTES: Final = 32
_SUFFIX: Final = ".kernel"


def digest(parts: Iterable[str | bytes]) -> str:
    """A key for everything that a compiled result depends on."""
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


def cache_folder() -> Path | None:
    """XNPY_CACHE_DIR, else xnpy in the user's cache folder; None if the user has no home."""
    if chosen := os.environ.get("XNPY_CACHE_DIR"):
        expanded = os.path.expanduser(chosen)
        return None if expanded.startswith("~") else Path(expanded)
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("xnpy", appauthor=False, opinion=False)
    except RuntimeError:
        return None
    # Without a home, some versions leave "~" as it is, which would make a folder of that name here.
    return folder if folder.is_absolute() else None


def unwritable() -> DriverError:
    """The error for a program whose whole job is to fill the cache."""
    if (folder := cache_folder()) is None:
        return DriverError("there is no home folder for the kernel cache; set XNPY_CACHE_DIR to a full path")
    return DriverError(f"the kernel cache {folder} cannot be written, or XNPY_CACHE_LIMIT_MB is too small")


class DiskCache:
    """One backend's entries. Each is a checksum and the bytes, and appears whole or not at all."""

    def __init__(self, backend: str) -> None:
        root = cache_folder()
        self.folder = root and root / backend
        self.limit = megabytes("XNPY_CACHE_LIMIT_MB", 256)
        self._unpruned = self.limit

    def keys(self) -> list[str]:
        if self.folder is None:
            return []
        try:
            return [name.removesuffix(_SUFFIX) for name in os.listdir(self.folder) if name.endswith(_SUFFIX)]
        except OSError:
            return []

    def read(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        try:
            with open(self.folder / (key + _SUFFIX), "rb") as file:
                if not _is_trusted(os.fstat(file.fileno())):
                    return None
                checksum, payload = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        return payload if checksum == _checksum(key, payload) else None

    def write(self, key: str, payload: bytes) -> None:
        if self.folder is None:
            return
        with contextlib.suppress(OSError):
            for folder in (self.folder.parent, self.folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            with drafting(self.folder / (key + _SUFFIX), 0o600) as file:
                file.write(_checksum(key, payload) + payload)
            # Listing the folder at every write would make a cold start quadratic.
            self._unpruned += len(payload)
            if self._unpruned >= self.limit // 8:
                self._unpruned = 0
                _prune(self.folder, self.limit - self.limit // 8)

    def require_writable(self) -> None:
        """Raise unless an entry that is written can be read back."""
        key = f"probe-{os.urandom(8).hex()}"
        self.write(key, b"")
        if self.folder is None or self.read(key) is None:
            raise unwritable()
        (self.folder / (key + _SUFFIX)).unlink(missing_ok=True)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is machine code, so it must be one that only this user, or root, could have written."""
    return sys.platform == "win32" or (status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022)


def _prune(folder: Path, limit: int) -> None:
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
