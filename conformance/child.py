"""The process that runs the backend. It reads lists of ids, and answers each id with a result."""

import contextlib
import dataclasses
import faulthandler
import gc
import os
import pickle
import signal
import sys
from typing import IO, Any

from xnpy.conformance.cases import all_cases
from xnpy.conformance.judge import run_case
from xnpy.conformance.origins import origin
from xnpy.conformance.result import Outcome
from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import float32
from xnpy.core.errors import BackendUnavailableError


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _works(backend: Backend[Any]) -> bool:
    try:
        return len(backend.to_numpy(backend.alloc_uninit(float32, count=1))) == 1
    except Exception:
        return False


def serve() -> None:
    if sys.platform != "win32":
        # The parent sends this after a hang. The handler works even while native code holds the GIL.
        faulthandler.register(signal.SIGTERM, chain=True)
    name, ops, seed = pickle.load(sys.stdin.buffer)
    # What the backend prints goes to stderr, and stays out of the results.
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        backend = registry.backend(name)
    except BackendUnavailableError as error:
        send(pipe, error)
        return
    # Keep the many cases out of the garbage collector's sight, or every collection would walk them all.
    gc.disable()
    cases = {case.id: case for case in all_cases()}
    gc.freeze()
    gc.enable()
    send(pipe, {op: origin(backend, op) for op in ops})
    worked = _works(backend)
    with contextlib.suppress(EOFError):
        while True:
            for id in pickle.load(sys.stdin.buffer):
                result = run_case(backend, cases[id], seed=seed)
                # Some faults, such as a wild access on a GPU, ruin every later call in the process.
                is_healthy = result.outcome is not Outcome.FAILED or not worked or _works(backend)
                if not is_healthy:
                    detail = f"{result.detail}\nthe backend stopped working after this case"
                    result = dataclasses.replace(result, detail=detail)
                send(pipe, (result, is_healthy))
