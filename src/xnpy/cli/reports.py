"""Where a command's reports go: to a file, which appears whole or not at all, or for "-" to standard output."""

import os
import sys
from pathlib import Path
from typing import TextIO

from xnpy.core import whole_file
from xnpy.core.errors import ArgumentError, needs


def prepare(command: str, *names: str | None) -> TextIO:
    """Check the destinations before the work starts, and return the stream that is left for the command's text."""
    given = [os.path.expanduser(name) for name in names if name is not None]
    for path in map(Path, set(given) - {"-"}):
        if path.is_dir() or not path.parent.is_dir():
            raise ArgumentError(needs(command, "a report's path", "a file in a folder that exists", path))
        if path.is_file():
            whole_file.check_replaceable(command, path)
    if len({name if name == "-" else os.path.realpath(name) for name in given}) < len(given):
        raise ArgumentError(needs(command, "each report", "in a place of its own", " and ".join(given)))
    return sys.stderr if "-" in given else sys.stdout


def discard(stream: TextIO) -> None:
    """Point a stream that cannot be written at the null device. Otherwise the flush at exit would fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write(name: str, text: str) -> None:
    path = Path(os.path.expanduser(name))
    if name == "-":
        sys.stdout.write(text)
    elif path.exists() and not path.is_file():
        # A pipe or a device must be written to, and not replaced.
        path.write_text(text, encoding="utf-8")
    else:
        with whole_file.writing("report", path) as file:
            file.write(text.encode())
