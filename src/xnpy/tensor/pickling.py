"""Pickling. A tensor travels as its dense little-endian bytes, out of band under protocol 5, and its device's name."""

from __future__ import annotations

import contextlib
import math
import pickle
from typing import Any, SupportsIndex

import numpy as np

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.errors import BackendUnavailableError
from xnpy.core.layout import Layout, Shape
from xnpy.tensor.tensor import Tensor, wrap


def reduce(x: Tensor[Any], protocol: SupportsIndex) -> tuple[Any, ...]:
    data = np.ascontiguousarray(x).reshape(x.size).view(np.uint8)
    device = x.device.name, _path_of(x.device)
    return rebuild, (
        pickle.PickleBuffer(data.data) if int(protocol) >= 5 else data.tobytes(),
        x.dtype.name,
        x.shape,
        *device,
    )


def _path_of(backend: Backend[Any]) -> str:
    return f"{type(backend).__module__}:{type(backend).__qualname__}"


def _find(name: str, class_path: str) -> Backend[Any]:
    """The backend that a pickled tensor was on.

    Its name is tried first, since a class may move between releases. Its class is used if no backend has that name, or
    if the name leads to another class, as it does for a subclass that inherited it.
    """
    by_class = class_path + "".join(name.partition(":")[1:])
    try:
        named = registry.backend(name)
    except BackendUnavailableError:
        if name.partition(":")[0] in registry.backend_names():
            raise
        return registry.backend(by_class)
    if _path_of(named) != class_path:
        with contextlib.suppress(BackendUnavailableError):
            return registry.backend(by_class)
    return named


def rebuild(data: Any, dtype: str, shape: Shape, device: str, class_path: str) -> Tensor[Any]:
    """Stored pickles call this, so its name, place and parameters never change."""
    values = np.frombuffer(data, DType[dtype].numpy, math.prod(shape))
    return wrap(_find(device, class_path).from_numpy(values), Layout(shape))
