"""Half activations with float32 parameters, through the backend's float32 version of the op, which may be tuned."""

from collections.abc import Callable

from xnpy.core.defaults.view import View
from xnpy.core.storage import AnyBackend, Storage


def in_float32(
    backend: AnyBackend, dst: Storage, src: Storage, count: int, in_place: Callable[[Storage], None]
) -> None:
    """dst = what `in_place` makes of a float32 copy of src."""
    x = View.dense(backend, src, count).widened()
    in_place(x.storage)
    View.dense(backend, dst, count).assign(x)
