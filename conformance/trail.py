"""Which of a backend's own ops a call reached."""

from typing import Any, Final

from xnpy.conformance.origins import serving_op
from xnpy.core import hooks
from xnpy.core.backend import Backend
from xnpy.core.definition import method_taking

_NO_WORK: Final = frozenset({"alloc_uninit", "slice", "storage_len", "storage_is_empty"})


class Trail:
    """A hook that follows a call through the defaults. The backend's own code runs without it, as in a program."""

    def __init__(self) -> None:
        self._outer = hooks.this_thread.hook
        self._own, self._defaults = set[str](), set[str]()

    def __call__(self, call: hooks.Call) -> Any:
        if (op := call.method.op.name) not in _NO_WORK:
            if not method_taking(call).route:
                self._defaults.add(op)
                return call.run()
            self._own.add(op)
        return hooks.with_hook(self._outer, call.run)

    def reached(self, backend: Backend[Any], op: str) -> bool | None:
        """Whether the backend's code for `op` ran, or None if the op's rule left no work for any code."""
        op = serving_op(backend, op)
        return op in self._own if op in self._own or op in self._defaults else None

    def suspects(self, op: str) -> list[str]:
        """The backend's ops that the default of `op` called, if it ran."""
        return sorted(self._own) if op in self._defaults else []
