"""Pickling. A tensor travels as its dense little-endian bytes, out of band under protocol 5, and its device's name."""

from __future__ import annotations

import math
import pickle
from typing import Any

import numpy as np

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.errors import BackendUnavailableError
from xnpy.core.layout import Layout, Shape
from xnpy.tensor.tensor import Tensor, wrap


def reduce(x: Tensor[Any], protocol: int) -> tuple[Any, ...]:
    data = np.ascontiguousarray(x).reshape(x.size).view(np.uint8)
    cls = type(x.device)
    device = x.device.name, f"{cls.__module__}:{cls.__qualname__}"
    return rebuild, (
        pickle.PickleBuffer(data.data) if protocol >= 5 else data.tobytes(),
        x.dtype.name,
        x.shape,
        *device,
    )


def _find(name: str, class_path: str) -> Backend[Any]:
    try:
        return registry.backend(name)
    except BackendUnavailableError:
        if name.partition(":")[0] in registry.backend_names():
            raise
    # A backend that has no entry point.
    return registry.backend(class_path + "".join(name.partition(":")[1:]))


def rebuild(data: Any, dtype: str, shape: Shape, device: str, class_path: str) -> Tensor[Any]:
    """Stored pickles call this, so its name, place and parameters never change."""
    values = np.frombuffer(data, DType[dtype].numpy, math.prod(shape))
    return wrap(_find(device, class_path).from_numpy(values), Layout(shape))
