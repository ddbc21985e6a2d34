"""Progress on stderr: a bar in a terminal, and a line for each tenth in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call with the name of each finished step."""
    if sys.stderr.isatty():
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
            print(f"{done}/{total} {step}", file=sys.stderr, flush=True)

    yield advance
