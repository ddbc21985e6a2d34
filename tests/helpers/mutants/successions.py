"""Faults in which a call uses what a similar one left behind, and those of long or many captures."""

import itertools

import numpy as np

from mutants.making import Base, load, mutant, override, store


@mutant("softmax/float32/after-a-larger-call", complaint="after softmax")
def pads_its_rows_only_once(self, dst, src, *, rows, cols):
    shape = rows, -(-cols // 64) * 64
    padded = vars(self).setdefault("_workspaces", {}).setdefault(shape, np.full(shape, -np.inf, np.float32))
    padded[:, :cols] = load(src, rows, cols)
    powers = np.exp(padded - padded.max(axis=1, keepdims=True))
    store(dst, (powers / powers.sum(axis=1, keepdims=True))[:, :cols])


@mutant("gemm/float32/after-a-larger-call", complaint="on inf")
def clears_the_padding_of_one_operand(self, dst, lhs, rhs, *, plan):
    padded = vars(self).setdefault("_workspace", np.zeros((64, 128), np.float32))
    padded[: plan.m, : plan.k] = lhs.strided(plan.lhs)[0]
    dst.strided(plan.dst)[0] = padded[: plan.m] @ np.pad(rhs.strided(plan.rhs)[0], ((0, 128 - plan.k), (0, 0)))


@mutant("attention/bfloat16/decoding", complaint="with 8 keys")
def packs_only_the_new_key(self, dst, q, k, v, mask=None, kv_len=None, *, plan):
    used, (before, packed) = plan.k.shape[2], vars(self).get("_keys", (None, None))
    keys = self.from_numpy(k.array)
    if before == used - 1:
        keys.strided(plan.k)[:, :, :-1] = packed.strided(plan.k)[:, :, :-1]
    self._keys = used, keys
    Base.attention(self, dst, q, keys, v, mask, kv_len, plan=plan)


def keeps_its_activations_for_the_next_weight(self, dst, src, weight, **options):
    last_src, last_weight, kept = vars(self).get("_last", (None, None, None))
    kept = kept if last_src is src and last_weight is not weight else self.from_numpy(src.array)
    self._last = src, weight, kept
    Base.quantized_gemm(self, dst, kept, weight, **options)


override("quantized_gemm", "quantized_gemm/float32/after-another-weight", keeps_its_activations_for_the_next_weight)


@mutant("rms_norm/float32/edited-before-a-product", complaint="gemm after a strided copy")
class NormPacksForTheNextProduct(Base):
    _packed = None, None

    def rms_norm(self, dst, *sources, **options):
        super().rms_norm(dst, *sources, **options)
        self._packed = dst, self.from_numpy(dst.array)

    def upload(self, dst, array):
        self._packed = None, None
        super().upload(dst, array)

    def copy(self, dst, src, *, count):
        self._packed = None, None
        super().copy(dst, src, count=count)

    def gemm(self, dst, lhs, rhs, *, plan):
        super().gemm(dst, self._packed[1] if self._packed[0] is lhs else lhs, rhs, plan=plan)


@mutant("add_rms_norm/float32/repeated,typical-in-place", complaint="call 10")
def tunes_by_running_twice(self, *buffers, **options):
    for _ in range(2 if next(vars(self).setdefault("_calls", itertools.count(1))) == 10 else 1):
        Base.add_rms_norm(self, *buffers, **options)


@mutant("layer_norm/float32/with-one-other-input", complaint="another argument 3")
def finds_the_bias_by_the_weight(self, dst, src, weight, bias, **options):
    Base.layer_norm(self, dst, src, weight, vars(self).setdefault("_biases", {}).setdefault(weight, bias), **options)


@mutant("transpose/float32/lookalike", complaint="after transpose")
def two_transposes_always_cancel(self, dst, src, **options):
    last_dst, last_src = vars(self).get("_last", (None, None))
    self._last = dst, src
    if src is last_dst:
        Base.copy(self, dst, last_src, count=dst.length)
    else:
        Base.transpose(self, dst, src, **options)


@mutant("index_add/float32/after-zeros", complaint="after a fill")
class StoresIntoWhatWasJustZeroed(Base):
    _zeroed = None

    def fill(self, dst, *, value, count):
        self._zeroed = None if value else dst
        super().fill(dst, value=value, count=count)

    def index_add(self, dst, src, ids, *, outer, dim, inner, id_count):
        if dst is self._zeroed:
            dst.dense(outer, dim, inner)[:, ids.array[:id_count]] = src.dense(outer, id_count, inner)
        else:
            super().index_add(dst, src, ids, outer=outer, dim=dim, inner=inner, id_count=id_count)


class Tapes(Base):
    """Records products and elementwise ops in a list. This is no fault."""

    _tape = None

    def capture(self, work):
        self._tape = tape = []
        work(self)
        self._tape = None
        return self._replay_of(tape)

    def _replay_of(self, tape):
        return lambda: [getattr(Base, op)(self, *buffers, **options) for op, buffers, options in tape]

    def _record(self, op, *buffers, **options):
        if self._tape is None:
            getattr(Base, op)(self, *buffers, **options)
        else:
            self._tape.append((op, buffers, options))

    def gemm(self, dst, lhs, rhs, *, plan):
        self._record("gemm", dst, lhs, rhs, plan=plan)

    def unary(self, dst, src, **options):
        self._record("unary", dst, src, **options)

    def scale_add(self, dst, src, **options):
        self._record("scale_add", dst, src, **options)


@mutant("gemm/float32/replayed-with-a-reader", complaint="with tanh after it")
class ReplayNeverStoresAFusedProduct(Tapes):
    def _replay_of(self, tape):
        (_, (dst, *sources), plan), (_, (final, _), activation) = tape
        own = self.alloc_uninit(dst.dtype, count=dst.length)
        return super()._replay_of([("gemm", (own, *sources), plan), ("unary", (final, own), activation)])


@mutant("capture/float32/long-replay", complaint="ops ran")
class LongTapeLosesAnOpBetweenItsChunks(Tapes):
    def _replay_of(self, tape):
        return super()._replay_of([call for number, call in enumerate(tape, 1) if number % 4096])


@mutant("capture/float32/many-replays", complaint="another's work")
class ReplaysShareARingOfSlots(Tapes):
    def _replay_of(self, tape):
        ring, slot = vars(self).setdefault("_ring", {}), next(vars(self).setdefault("_count", itertools.count())) % 256
        ring[slot] = super()._replay_of(tape)
        return lambda: ring[slot]()


@mutant("scale_add/float32/replayed-with-other-options", complaint="capture 2")
class GraphsAreFoundByTheirOpsAndBuffers(Tapes):
    def _replay_of(self, tape):
        key = tuple((op, buffers) for op, buffers, _ in tape)
        return vars(self).setdefault("_graphs", {}).setdefault(key, super()._replay_of(tape))
