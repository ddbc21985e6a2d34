"""Faults that need two arguments on one memory."""

import numpy as np

from mutants.making import Base, changed, mutant, override
from xnpy import Storage
from xnpy.core.rules import OPS

WITH_TWO_FLOAT_SOURCES = (
    "binary", "broadcast_binary", "compare", "where", "assemble", "gemm", "scaled_gemm", "rms_norm", "layer_norm",
    "rope", "rope_i", "attention", "add_rms_norm", "gated_activation", "rope_and_cache", "conv1d", "conv2d",
    "conv_transpose1d", "conv_transpose2d", "run_program", "fused_product",
)  # fmt: skip

for op in WITH_TWO_FLOAT_SOURCES:

    def drops_a_second_use_of_a_storage(self, *buffers, op=op, **options):
        """As a launcher would that binds each distinct storage once."""
        writes = OPS[op].written(options)
        sources = [
            self.cst(each.dtype, value=1, count=each.length)
            if isinstance(each, Storage) and each in buffers[writes:i]
            else each
            for i, each in enumerate(buffers[writes:], writes)
        ]
        getattr(Base, op)(self, *buffers[:writes], *sources, **options)

    override(op, f"{op}/float32/shared", drops_a_second_use_of_a_storage)


@mutant("gemm/float32/shared")
def takes_any_square_of_one_storage_as_symmetric(self, dst, lhs, rhs, *, plan):
    Base.gemm(self, dst, lhs, rhs, plan=plan)
    if lhs is rhs and plan.m == plan.n and plan.lhs.strides[1:] == plan.rhs.strides[:0:-1]:
        result = dst.strided(plan.dst)
        result[...] = np.triu(result) + np.triu(result, 1).swapaxes(1, 2)


@mutant("broadcast_binary/float32/mul,shared")
def squares_whatever_the_layouts(self, dst, lhs, rhs, *, kind, dst_layout, lhs_layout, rhs_layout):
    other = lhs_layout if lhs.byte_offset == rhs.byte_offset and kind == "mul" else rhs_layout
    Base.broadcast_binary(
        self, dst, lhs, rhs, kind=kind, dst_layout=dst_layout, lhs_layout=lhs_layout, rhs_layout=other
    )


@mutant("compare/float32/eq,shared")
def anything_equals_itself(self, dst, lhs, rhs, **options):
    Base.compare(self, dst, lhs, rhs, **options)
    if lhs is rhs and options["kind"] == "eq" and options["lhs_layout"] == options["rhs_layout"]:
        dst.strided(options["dst_layout"])[...] = True


@mutant("attention/float32/shared-projection")
def loads_one_tile_for_keys_and_values(self, dst, q, k, v, mask=None, kv_len=None, *, plan):
    Base.attention(self, dst, q, k, v, mask, kv_len, plan=changed(plan, v=plan.k) if k is v else plan)


@mutant("softmax/float32/same-object")
def in_place_path_skips_the_last_row(self, dst, src, *, rows, cols):
    Base.softmax(self, dst, src, rows=rows - (dst is src and rows > 1), cols=cols)


@mutant("rms_norm/float32/side-by-side")
def takes_one_allocation_for_in_place(self, dst, src, weight, **options):
    is_in_place = dst.array.base is not None and dst.array.base is src.array.base
    Base.rms_norm(self, dst, dst if is_in_place else src, weight, **options)


@mutant("layer_norm/float32/shared")
def scales_its_source_for_a_moment(self, dst, src, weight, bias, **options):
    if dst.byte_offset == src.byte_offset:
        return Base.layer_norm(self, dst, src, weight, bias, **options)
    src.array[:] *= 2
    Base.layer_norm(self, dst, src, weight, bias, **options | {"eps": 4 * options["eps"]})
    src.array[:] /= 2


@mutant("gated_activation/float32/shared")
def takes_the_first_half_for_the_gate(self, dst, gate, up, **options):
    are_halves = abs(gate.byte_offset - up.byte_offset) == options["cols"] * gate.dtype.itemsize
    Base.gated_activation(self, dst, *sorted((gate, up), key=lambda each: each.byte_offset * are_halves), **options)


@mutant("assemble/float32/shared-parts")
def copies_the_parts_of_one_source_in_their_own_order(self, dst, *sources, plan):
    in_order = sorted(sources, key=lambda each: each.byte_offset)
    Base.assemble(self, dst, *in_order, plan=plan)


@mutant("gemm/float32/overlapping-rows")
def leading_dimension_is_at_least_a_row(self, dst, lhs, rhs, *, plan):
    rows = np.resize(lhs.array, plan.lhs.shape) if plan.lhs.strides[1] < plan.k else lhs.strided(plan.lhs)
    dst.strided(plan.dst)[...] = rows @ rhs.strided(plan.rhs)
