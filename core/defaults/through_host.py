"""The way to the host and back, for the few defaults that cannot be composed on the device."""

import math
import warnings
import weakref

from xnpy.core import host
from xnpy.core.dtypes import Array
from xnpy.core.errors import HostFallbackWarning
from xnpy.core.storage import AnyBackend, Storage

_warned: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


def warn_once(backend: AnyBackend, op: str) -> None:
    """Say, once for each backend class and op, that the op runs on the host."""
    ops = _warned.setdefault(type(backend), set())
    if op not in ops:
        ops.add(op)
        message = f"{op} runs on the host because {type(backend).__name__} has no {op} of its own"
        warnings.warn(message, HostFallbackWarning, stacklevel=5)


def fetch(backend: AnyBackend, storage: Storage, *shape: int) -> Array:
    """The first elements of `storage` as an array of `shape`, in the compute type."""
    return host.widen(backend.to_numpy(backend.slice(storage, offset=0, count=math.prod(shape)))).reshape(shape)


def send(backend: AnyBackend, dst: Storage, values: Array) -> None:
    """Round `values` to dst's dtype and write them to its start."""
    backend.upload(dst, host.cast(values, dst.dtype))
