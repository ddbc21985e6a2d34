"""What the handlers of a capture have in common."""

import functools
import inspect
from abc import ABC, abstractmethod
from typing import Any

from xnpy.core import diversion
from xnpy.core.backend import Backend
from xnpy.core.diversion import Op
from xnpy.core.dtypes import DType
from xnpy.core.errors import captured_read_back
from xnpy.core.rules.checks import AnyBackend
from xnpy.core.storage import Storage


class Interceptor(ABC):
    """Reduces everything to allocations, slices and ops on the device. Host data is frozen into a constant."""

    def __init__(self) -> None:
        self._constants: set[Storage] = set()
        """Kept alive, as a backend that captures a copy from one notes only its address."""
        self._outer = diversion.this_thread.handler
        """The capture that this one is nested in, which must know of every buffer that the function makes."""

    def __call__(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if op.name == "to_numpy":
            raise captured_read_back()
        if op.name in ("cst", "from_numpy"):
            return inspect.unwrap(getattr(Backend, op.name))(backend, *arguments, **options)
        if op.name == "upload":
            self._constants.add(constant := diversion.diverted(None, lambda: self.constant(backend, arguments[1])))
            return backend.copy(arguments[0], constant, count=constant.length)
        if op.name == "alloc_uninit":
            return diversion.diverted(self._outer, lambda: self.allocate(backend, arguments[0], options["count"]))
        if op.name not in ("slice", "storage_len", "storage_is_empty"):
            return self.compute(op, backend, arguments, options)
        result = diversion.diverted(self._outer, functools.partial(op.checked, backend, *arguments, **options))
        if op.name == "slice" and result is not arguments[0]:
            self.sliced(arguments[0], result, options["offset"])
        return result

    @abstractmethod
    def constant(self, backend: AnyBackend, array: Any) -> Storage: ...

    @abstractmethod
    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage: ...

    @abstractmethod
    def sliced(self, storage: Storage, view: Storage, offset: int) -> None: ...

    @abstractmethod
    def compute(self, op: Op, backend: AnyBackend, arguments: tuple[Any, ...], options: dict[str, Any]) -> None: ...
