"""The strided copies."""

from xnpy.core.dtypes import ALL
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, Shape, dense
from xnpy.core.op import Op
from xnpy.core.plans import Assembly
from xnpy.core.rules.checks import separate, strided_separate, strided_target, target, wrong_buffer_count
from xnpy.core.scalars import as_int, as_ints
from xnpy.core.storage import AnyBackend, Storage


def _copy_strided(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, dst_layout: Layout, src_layout: Layout
) -> bool:
    dtype = strided_target(op, backend, dst, ALL, dst_layout)
    strided_separate(op, "src", backend, src, (dtype,), src_layout, dst, dst_layout)
    if src_layout.shape != dst_layout.shape:
        raise ArgumentError(needs(op, "src's layout", f"of dst's shape {dst_layout.shape}", src_layout.shape))
    return dst_layout.size > 0


def _transpose(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, shape: Shape, first_axis: int, second_axis: int
) -> tuple[Shape] | None:
    shape = as_ints(op, "shape", shape, 0)
    count = Layout(shape).size
    as_int(op, "first_axis", first_axis, 0, len(shape) - 1)
    as_int(op, "second_axis", second_axis, 0, len(shape) - 1)
    separate(op, "src", backend, src, (target(op, "dst", backend, dst, ALL, count),), count, dst, count)
    return (shape,) if count else None


def _transpose_layouts(shape: Shape, first_axis: int, second_axis: int) -> list[Layout]:
    swapped = list(shape)
    swapped[first_axis], swapped[second_axis] = shape[second_axis], shape[first_axis]
    return [dense(tuple(swapped)), dense(shape)]


def _copy2d_layouts(
    rows: int, cols: int, dst_stride: int, src_stride: int, dst_offset: int, src_offset: int
) -> list[Layout]:
    return [Layout((rows, cols), (dst_stride, 1), dst_offset), Layout((rows, cols), (src_stride, 1), src_offset)]


def _copy2d(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    rows: int,
    cols: int,
    dst_stride: int,
    src_stride: int,
    dst_offset: int,
    src_offset: int,
) -> tuple[int, int] | None:
    dst_stride, src_stride = as_int(op, "dst_stride", dst_stride), as_int(op, "src_stride", src_stride)
    written, read = _copy2d_layouts(rows, cols, dst_stride, src_stride, dst_offset, src_offset)
    return (written.strides[0], read.strides[0]) if _copy_strided(op, backend, dst, src, written, read) else None


def _assemble(op: str, backend: AnyBackend, buffers: tuple[Storage, ...], plan: Assembly) -> bool:
    layouts = plan.layouts
    if len(buffers) != len(layouts):
        raise wrong_buffer_count(op, len(layouts), len(buffers))
    dst, written, has_work = buffers[0], layouts[0], False
    dtype = strided_target(op, backend, dst, ALL, written)
    for i in range(1, len(buffers)):
        strided_separate(op, f"buffer {i}", backend, buffers[i], (dtype,), layouts[i], dst, written)
        has_work = has_work or layouts[i].size > 0
    return has_work


OPS = (
    Op("copy_strided", _copy_strided, lambda dst_layout, src_layout: [dst_layout, src_layout]),
    Op("transpose", _transpose, _transpose_layouts, converts=("shape",), hands_to="copy_strided"),
    Op("copy2d", _copy2d, _copy2d_layouts, converts=("dst_stride", "src_stride"), hands_to="copy_strided"),
    Op("assemble", _assemble, lambda plan: plan.layouts, writes=None, hands_to="copy_strided"),
)
