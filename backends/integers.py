"""Positions and lengths on the device."""

from typing import cast

from xnpy.core.backend import Backend
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import int64
from xnpy.core.storage import S


def as_int64(backend: Backend[S], integers: S, count: int) -> S:
    """The integers as int64, so that a large kernel is not compiled again for each of their dtypes."""
    return integers if integers.dtype is int64 else cast(S, View.dense(backend, integers, count).astype(int64).storage)
