"""transpose as a strided copy."""

from xnpy.core.defaults.view import View
from xnpy.core.layout import Shape
from xnpy.core.storage import AnyBackend, Storage


def transpose(backend: AnyBackend, dst: Storage, src: Storage, shape: Shape, first_axis: int, second_axis: int) -> None:
    axes = list(range(len(shape)))
    axes[first_axis], axes[second_axis] = second_axis, first_axis
    swapped = View.dense(backend, src, *shape).permute(*axes)
    View.dense(backend, dst, *swapped.shape).assign(swapped)
