"""Work that Ctrl-C must not stop half way."""

import sys
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def shielded(work: Callable[[], Result]) -> Result:
    """Run `work` out of the reach of signal handlers, which Python runs on the main thread alone.

    An import or a compile that is stopped half way can leave a library broken for good. With this, Ctrl-C ends only
    the wait, and the work is finished in the background.
    """
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return work()
    results, errors = list[Result](), list[BaseException]()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="xnpy-loading", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        # The process is at its limit of threads, or is ending.
        return work()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]
