"""transpose and assemble, as strided copies."""

from xnpy.core.defaults.view import View
from xnpy.core.layout import Shape
from xnpy.core.plans import Assembly
from xnpy.core.storage import AnyBackend, Storage


def transpose(backend: AnyBackend, dst: Storage, src: Storage, shape: Shape, first_axis: int, second_axis: int) -> None:
    axes = list(range(len(shape)))
    axes[first_axis], axes[second_axis] = second_axis, first_axis
    swapped = View.dense(backend, src, *shape).permute(*axes)
    View.dense(backend, dst, *swapped.shape).assign(swapped)


def assemble(backend: AnyBackend, buffers: tuple[Storage, ...], plan: Assembly) -> None:
    for i, (dst_layout, src_layout) in enumerate(plan.copies(), 1):
        backend.copy_strided(buffers[0], buffers[i], dst_layout=dst_layout, src_layout=src_layout)
