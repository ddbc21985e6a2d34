"""Faults in the ops that find positions."""

import numpy as np

from mutants.making import Base, load, mutant, store


@mutant("nonzero/bool")
def nonzero_leaves_the_rest_of_dst(self, dst, mask, *, count, found):
    store(dst, np.flatnonzero(mask.dense(count))[:found])


@mutant("nonzero/bool", complaint="")
def nonzero_writes_every_position(self, dst, mask, *, count, found):
    Base.nonzero(self, dst, mask, count=count, found=found)
    positions = np.flatnonzero(mask.dense(count))[: found + 1]
    np.lib.stride_tricks.as_strided(dst.array, positions.shape)[:] = positions


@mutant("nonzero/bool")
def nonzero_counts_each_part_from_zero(self, dst, mask, *, count, found):
    store(dst, np.concatenate([np.flatnonzero(mask.dense(count)) % 65_536, np.full(found, count)])[:found])


@mutant("search_sorted/float32")
def search_puts_nan_first(self, dst, table, src, *, dim, count, right):
    x = load(src, count)
    store(dst, np.where(np.isnan(x), 0, np.searchsorted(load(table, dim), x, "right" if right else "left")))


@mutant("search_sorted/int32")
def search_ignores_its_side(self, dst, table, src, *, dim, count, right):
    store(dst, np.searchsorted(load(table, dim), load(src, count)))


@mutant("search_sorted/int64")
def search_goes_through_float64(self, dst, table, src, *, dim, count, right):
    store(dst, np.searchsorted(load(table, dim).astype(float), load(src, count), "right" if right else "left"))
