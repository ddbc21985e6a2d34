"""Rules for the strided copies."""

from xnpy.core.dtypes import ALL
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, Shape
from xnpy.core.rules.checks import AnyBackend, Method, Rule, separate, strided_separate, strided_target, target
from xnpy.core.scalars import as_int, as_ints, as_size
from xnpy.core.storage import Storage


def copy_strided(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, dst_layout: Layout, src_layout: Layout) -> None:
        op = "copy_strided"
        dtype = strided_target(op, backend, dst, ALL, dst_layout)
        strided_separate(op, "src", backend, src, (dtype,), src_layout, dst, dst_layout)
        if src_layout.shape != dst_layout.shape:
            raise ArgumentError(needs(op, "src's layout", f"of dst's shape {dst_layout.shape}", src_layout.shape))
        if dst_layout.size:
            run(backend, dst, src, dst_layout=dst_layout, src_layout=src_layout)

    return checked


def transpose(run: Method) -> Method:
    def checked(
        backend: AnyBackend, dst: Storage, src: Storage, /, *, shape: Shape, first_axis: int, second_axis: int
    ) -> None:
        op = "transpose"
        shape = as_ints(op, "shape", shape, 0)
        count = Layout(shape).size
        first_axis = as_int(op, "first_axis", first_axis, 0, len(shape) - 1)
        second_axis = as_int(op, "second_axis", second_axis, 0, len(shape) - 1)
        separate(op, "src", backend, src, (target(op, "dst", backend, dst, ALL, count),), count, dst, count)
        if count:
            run(backend, dst, src, shape=shape, first_axis=first_axis, second_axis=second_axis)

    return checked


def copy2d(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        src: Storage,
        /,
        *,
        rows: int,
        cols: int,
        dst_stride: int,
        src_stride: int,
        dst_offset: int = 0,
        src_offset: int = 0,
    ) -> None:
        op = "copy2d"
        rows, cols = as_size(op, "rows", rows), as_size(op, "cols", cols)
        dst_stride, src_stride = as_int(op, "dst_stride", dst_stride), as_int(op, "src_stride", src_stride)
        dst_offset, src_offset = as_size(op, "dst_offset", dst_offset), as_size(op, "src_offset", src_offset)
        written = Layout((rows, cols), (dst_stride, 1), dst_offset)
        dtype = strided_target(op, backend, dst, ALL, written)
        read = Layout((rows, cols), (src_stride, 1), src_offset)
        strided_separate(op, "src", backend, src, (dtype,), read, dst, written)
        if written.size:
            run(
                backend,
                dst,
                src,
                rows=rows,
                cols=cols,
                dst_stride=written.strides[0],
                src_stride=read.strides[0],
                dst_offset=dst_offset,
                src_offset=src_offset,
            )

    return checked


RULES: dict[str, Rule] = {"copy_strided": copy_strided, "transpose": transpose, "copy2d": copy2d}
