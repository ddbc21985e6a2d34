"""Progress on stderr: a bar in a terminal, and a line for each tenth in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from xnpy.cli import reports


def _log(line: str) -> None:
    """The work goes on even if stderr is closed or cannot be written."""
    if sys.stderr is None:
        return
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:
        reports.discard(sys.stderr)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call with the name of each finished step."""
    if sys.stderr is not None and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("starting", total=total)
            yield lambda step: bar.update(task, advance=1, description=f"{step[:20]:20}")
        return
    done = 0

    def advance(step: str) -> None:
        nonlocal done
        done += 1
        if total >= 100 and done * 10 // total > (done - 1) * 10 // total:
            _log(f"{done}/{total} {step}")

    yield advance
