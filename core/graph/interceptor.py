"""What the hooks that record have in common."""

from abc import ABC, abstractmethod
from typing import Any

from xnpy.core import hooks
from xnpy.core.backend import Backend
from xnpy.core.definition import method_of
from xnpy.core.dtypes import Array, DType
from xnpy.core.errors import captured_read_back
from xnpy.core.hooks import Call
from xnpy.core.storage import AnyBackend, Storage


class Interceptor(ABC):
    """A hook that reduces every call to allocations, slices and ops on the device. Host data becomes a constant."""

    def __init__(self) -> None:
        self.constants: set[Storage] = set()
        """The uploaded data. It is kept alive, as a backend that captures a copy from it notes only its address."""
        self._outer = hooks.current_hook()
        """The hook around this one. It gets the allocations and slices, as an outer recording must know each buffer."""

    def __call__(self, call: Call) -> Any:
        method, backend, arguments, keywords = call
        match method.op.name:
            case "to_numpy":
                self.read_back()
                return self._outer(call)
            case "cst" | "from_numpy":
                return method_of(Backend, method.op.name).run(backend, *arguments, **keywords)
            case "upload":
                constant = hooks.with_hook(Call.run, lambda: self.constant(backend, arguments[1]))
                self.constants.add(constant)
                return backend.copy(arguments[0], constant, count=constant.length)
            case "alloc_uninit":
                return hooks.with_hook(self._outer, lambda: self.allocate(backend, arguments[0], keywords["count"]))
            case "slice":
                view = hooks.with_hook(self._outer, lambda: self._outer(call))
                if view is not arguments[0]:
                    self.sliced(arguments[0], view, keywords["offset"])
                return view
            case "storage_len" | "storage_is_empty":
                return call.run()
        return self.compute(call)

    def read_back(self) -> None:
        """The function is about to look at a tensor's values."""
        raise captured_read_back()

    @abstractmethod
    def constant(self, backend: AnyBackend, array: Array) -> Storage: ...

    @abstractmethod
    def allocate(self, backend: AnyBackend, dtype: DType, count: int) -> Storage: ...

    @abstractmethod
    def sliced(self, storage: Storage, view: Storage, offset: int) -> None: ...

    @abstractmethod
    def compute(self, call: Call) -> None: ...
