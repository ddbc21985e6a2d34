"""Faults in the indexing ops."""

import numpy as np

from mutants.making import Base, changed, load, mutant
from xnpy import IndexRangeError, plugin


def _targets(ids, *, outer, dim, inner, id_count):
    rows = plugin.checked_ids("scatter_add", ids.dense(outer, id_count, inner), dim)
    return np.arange(outer)[:, None, None], rows, np.arange(inner)


@mutant("gather/float32", complaint="no IndexError")
def gather_has_32_bit_ids(self, dst, src, ids, **sizes):
    Base.gather(self, dst, src, self.from_numpy(ids.array.astype(np.int32)), **sizes)


@mutant("scatter_set/float32", complaint="no IndexError")
def scatter_reads_uint32_ids_as_signed(self, dst, src, ids, **sizes):
    signed = ids.array.view(np.int32) if ids.array.dtype == np.uint32 else ids.array
    Base.scatter_set(self, dst, src, self.from_numpy(signed), **sizes)


@mutant("index_select")
def index_select_reads_uint8_ids_as_signed(self, dst, src, ids, **sizes):
    signed = ids.array.view(np.int8).astype(np.int64) if ids.array.dtype == np.uint8 else ids.array
    Base.index_select(self, dst, src, self.from_numpy(signed), **sizes)


@mutant("index_select/float32", complaint="no IndexError")
def index_select_checks_only_the_first_ids(self, dst, src, ids, *, dim, **sizes):
    unchecked = ids.array.astype(np.int64)
    unchecked[65_536:] %= dim
    Base.index_select(self, dst, src, self.from_numpy(unchecked), dim=dim, **sizes)


@mutant("gather/int64", complaint="argument 2: element")
def gather_wraps_negative_ids_in_place(self, dst, src, ids, **sizes):
    Base.gather(self, dst, src, ids, **sizes)
    used = ids.dense(sizes["outer"] * sizes["id_count"] * sizes["inner"])
    if used.dtype.kind == "i":
        used[used < 0] += sizes["dim"]


@mutant("scatter_set/float32", complaint="argument 1: element")
def scatter_writes_elsewhere_for_a_bad_id(self, dst, src, ids, **sizes):
    try:
        Base.scatter_set(self, dst, src, ids, **sizes)
    except IndexRangeError:
        src.array[0] = 0
        raise


@mutant("scatter_add/int32")
def scatter_add_loses_duplicates(self, dst, src, ids, **sizes):
    outer, dim, inner, id_count = (sizes[name] for name in ("outer", "dim", "inner", "id_count"))
    dst.dense(outer, dim, inner)[_targets(ids, **sizes)] += src.dense(outer, id_count, inner)


@mutant("index_add/float16", member="scatter_add")
def index_add_accumulates_in_half(self, dst, src, ids, **sizes):
    outer, dim, inner, id_count = (sizes[name] for name in ("outer", "dim", "inner", "id_count"))
    np.add.at(dst.dense(outer, dim, inner), _targets(ids, **sizes), src.dense(outer, id_count, inner))


@mutant("index_add/int64")
def index_add_goes_through_float64(self, dst, src, ids, **sizes):
    terms = load(src, src.length).astype(np.float64).astype(np.int64)
    Base.index_add(self, dst, self.from_numpy(terms), ids, **sizes)


@mutant("scatter_set/int32", complaint="other bits")
class ScatterPicksAnotherDuplicateEachTime(Base):
    _backward = False

    def scatter_set(self, dst, src, ids, **sizes):
        self._backward = not self._backward
        shape = sizes["outer"], sizes["id_count"], sizes["inner"]
        operands = (self.from_numpy(x.dense(*shape)[:, :: -1 if self._backward else 1]) for x in (src, ids))
        super().scatter_set(dst, *operands, **sizes)


@mutant("scatter_add/bfloat16")
def scatter_add_accumulates_in_half_in_a_long_table(self, dst, src, ids, **sizes):
    outer, dim, inner, id_count = (sizes[name] for name in ("outer", "dim", "inner", "id_count"))
    if dim < 10_000:
        return Base.scatter_add(self, dst, src, ids, **sizes)
    np.add.at(dst.dense(outer, dim, inner), _targets(ids, **sizes), src.dense(outer, id_count, inner))


@mutant("gather_strided/float32")
def gather_takes_the_ids_of_the_first_line_for_all(self, dst, src, ids, *, plan):
    strides = [stride * (axis == plan.axis) for axis, stride in enumerate(plan.ids.strides)]
    Base.gather_strided(
        self, dst, src, ids, plan=changed(plan, ids=plugin.Layout(plan.ids.shape, strides, plan.ids.offset))
    )


@mutant("scatter_strided/float32", complaint="must leave alone")
def scatter_clears_the_gaps_in_its_table(self, dst, src, ids, *, plan, add):
    Base.scatter_strided(self, dst, src, ids, plan=plan, add=add)
    kept = dst.strided(plan.table).copy()
    dst.array[plan.table.start : plan.table.stop] = 0
    dst.strided(plan.table)[...] = kept


@mutant("scatter_strided/bfloat16/add,duplicates")
def scatter_rounds_after_each_256_ids(self, dst, src, ids, *, plan, add):
    count = plan.picked.shape[plan.axis]
    for start in range(0, count, 256):
        picked, part = (x.narrow(plan.axis, start, min(256, count - start)) for x in (plan.picked, plan.ids))
        Base.scatter_strided(self, dst, src, ids, plan=changed(plan, picked=picked, ids=part), add=add)
