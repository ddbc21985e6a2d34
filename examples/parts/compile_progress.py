"""One line on stderr that says why a first run is slow: it compiles its kernels."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

_NOTICE = "compiling kernels, which later runs will find in the cache"


class _Line(logging.Handler):
    """On a terminal the line counts the kernels, until the program prints something. In a log it is written once."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._count = stream, 0
        self._is_counting = self._follows_text = False

    def emit(self, record: logging.LogRecord) -> None:
        self._count += 1
        if not self._stream.isatty():
            if self._count == 1:
                self._write(f"{_NOTICE}\n")
        elif self._count == 1 or self._is_counting:
            # Counting rewrites the cursor's line, so that must not hold any of the program's text.
            self._write(("\n" if self._follows_text else "\r") + f"{_NOTICE}: {self._count}")
            self._is_counting, self._follows_text = True, False

    def make_way(self, text: str) -> None:
        """The program is about to print `text` on the terminal."""
        if text:
            self.end()
            self._follows_text = not text.endswith("\n")

    def end(self) -> None:
        if self._is_counting:
            self._is_counting = False
            self._write("\n")

    def _write(self, text: str) -> None:
        try:
            print(text, end="", file=self._stream, flush=True)
        except OSError:
            # Go on without the line. Point the stream at the null device, or the flush at exit would fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


class _Watched:
    """A stream that reports each text before it writes it."""

    def __init__(self, stream: TextIO, report: Callable[[str], None]) -> None:
        self._stream, self._report = stream, report

    def write(self, text: str) -> int:
        self._report(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    if sys.stderr is None:
        yield
        return
    logger, line = logging.getLogger("xnpy.compile"), _Line(sys.stderr)
    logger.addHandler(line)
    logger.setLevel(logging.INFO)
    with contextlib.ExitStack() as stack:
        stack.callback(logger.removeHandler, line)
        stack.callback(line.end)
        if sys.stderr.isatty():
            stack.enter_context(contextlib.redirect_stderr(cast(TextIO, _Watched(sys.stderr, line.make_way))))
            # Even a piped stdout may reach the same terminal, as through `tee`.
            if sys.stdout is not None:
                stack.enter_context(contextlib.redirect_stdout(cast(TextIO, _Watched(sys.stdout, line.make_way))))
        yield
