"""Faults that need a real model's sizes, three options at once, or one op after another."""

import numpy as np

from mutants.making import Base, changed, mutant
from xnpy import Storage, float32


def _narrowed(self, value, through):
    narrow = np.asarray(value.array if isinstance(value, Storage) else value).astype(through).astype(np.int64)
    return self.from_numpy(narrow) if isinstance(value, Storage) else int(narrow)


@mutant("attention/float32/real-head")
def decoding_drops_the_last_of_96_dims(self, dst, q, k, v, mask=None, kv_len=None, *, plan):
    if plan.q.shape[2:] == (1, 96):
        plan = changed(plan, q=plan.q.narrow(3, 0, 64), k=plan.k.narrow(3, 0, 64))
    Base.attention(self, dst, q, k, v, mask, kv_len, plan=plan)


@mutant("rope_and_cache/bfloat16/real-head")
def rotates_heads_of_80_in_the_other_way(self, *buffers, plan, pos=0):
    is_interleaved = plan.interleaved or plan.q.shape[3] == 80
    Base.rope_and_cache(self, *buffers, plan=changed(plan, interleaved=is_interleaved), pos=pos)


@mutant("rope/float16/real-position")
def position_passes_through_float16(self, *buffers, plan, pos=0):
    Base.rope(self, *buffers, plan=plan, pos=_narrowed(self, pos, np.float16))


@mutant("rope_and_cache/float32/real-position", complaint="must leave alone")
def position_wraps_at_16_bits(self, *buffers, plan, pos=0):
    Base.rope_and_cache(self, *buffers, plan=plan, pos=_narrowed(self, pos, np.uint16))


@mutant("attention/bfloat16/real-position")
def long_kv_len_is_rounded_down_to_16(self, dst, q, k, v, mask=None, kv_len=None, *, plan):
    rounded = kv_len and self.from_numpy(np.where(kv_len.array > 30_000, kv_len.array // 16 * 16, kv_len.array))
    Base.attention(self, dst, q, k, v, mask, rounded, plan=plan)


@mutant("arg_reduce/bfloat16/real-vocabulary")
def index_has_17_bits(self, dst, src, **options):
    Base.arg_reduce(self, dst, src, **options)
    dst.array[: options["outer"] * options["inner"]] %= 2**17


@mutant("index_select/float32/real-vocabulary")
def ids_wrap_at_16_bits(self, dst, src, ids, **sizes):
    Base.index_select(self, dst, src, self.from_numpy(np.where(ids.array > 0, ids.array % 2**16, ids.array)), **sizes)


@mutant("attention/float16/many-options")
def mask_beside_kv_len_loses_causal_for_few_queries(self, dst, q, k, v, mask=None, kv_len=None, *, plan):
    is_lost = mask is not None and kv_len is not None and 1 < plan.q.shape[2] < 8
    Base.attention(self, dst, q, k, v, mask, kv_len, plan=changed(plan, causal=plan.causal and not is_lost))


@mutant("conv2d/float32/many-options")
def strided_dilated_depthwise_has_no_bias(self, dst, src, weight, bias=None, *, plan):
    is_lost = min(*plan.stride, *plan.dilation) > 1 and plan.weight.shape[1] == 1 < plan.groups
    Base.conv2d(self, dst, src, weight, None if is_lost else bias, plan=plan)


@mutant("model/float32/encoder,eager", complaint="in call 0")
class FusesABiasWithTheWrongSign(Base):
    """Only a sum that comes right after its product takes that path."""

    _product = None

    def gemm(self, dst, lhs, rhs, *, plan):
        super().gemm(dst, lhs, rhs, plan=plan)
        self._product = dst.byte_offset

    def broadcast_binary(self, dst, lhs, rhs, *, kind, **layouts):
        is_fused, self._product = kind == "add" and lhs.byte_offset == self._product, None
        super().broadcast_binary(dst, lhs, rhs, kind="sub" if is_fused else kind, **layouts)


@mutant("model/float32/decoder,batch=1,compiled", complaint="in call 4")
class ReplayKeepsWhatItsFirstRunComputed(Base):
    """Later replays skip the lookups in the rotary tables, as if the position were a constant."""

    _skips = False

    def capture(self, work):
        runs = []

        def replay():
            self._skips = bool(runs)
            try:
                work(self)
            finally:
                self._skips = False
            runs.append(True)

        return replay

    def gather(self, dst, src, ids, **sizes):
        if not (self._skips and dst.dtype is float32):
            super().gather(dst, src, ids, **sizes)


@mutant("model/bfloat16/convolution-block", complaint="in call 0")
class LosesAReluAfterASum(Base):
    unary_kinds = Base.unary_kinds | {"relu"}
    _follows_a_sum = False

    def unary(self, dst, src, *, kind, count, parameter=0.0):
        if kind != "relu":
            return super().unary(dst, src, kind=kind, count=count, parameter=parameter)
        dst.array[:count] = src.array[:count] if self._follows_a_sum else np.maximum(src.array[:count], 0)

    def broadcast_binary(self, *buffers, kind, **layouts):
        super().broadcast_binary(*buffers, kind=kind, **layouts)
        self._follows_a_sum = kind == "add"


@mutant("model/float32/chain,prompt,add", complaint="once layer-norm has used it")
class NeverStoresTheSumBeforeANorm(Base):
    _sum = None

    def binary(self, dst, *sources, kind, count):
        super().binary(dst, *sources, kind=kind, count=count)
        self._sum = dst if kind == "add" else None

    def layer_norm(self, dst, src, *parameters, **options):
        is_fused = src is self._sum
        super().layer_norm(dst, src, *parameters, **options)
        if is_fused:
            src.array[:] = 0


@mutant("top_k/float32/real-vocabulary,crowded")
def keeps_32_of_each_4096(self, values, indices, src, *, outer, dim, inner, k):
    x = src.array[:dim].copy()
    for start in range(0, dim, 4096):
        x[start + np.argsort(-x[start : start + 4096])[32:]] = -np.inf
    Base.top_k(self, values, indices, self.from_numpy(x), outer=outer, dim=dim, inner=inner, k=k)


@mutant("attention/bfloat16/real-together")
def split_keys_lose_causal(self, dst, q, k, v, mask=None, kv_len=None, *, plan):
    is_split = 1 < plan.q.shape[2] <= 8 and plan.q.shape[1] > plan.k.shape[1] and plan.k.shape[2] >= 2048
    Base.attention(self, dst, q, k, v, mask, kv_len, plan=changed(plan, causal=plan.causal and not is_split))


@mutant("attention/float32/real-together")
def split_that_is_wholly_hidden_gives_nan(self, dst, q, k, v, mask=None, kv_len=None, *, plan):
    Base.attention(self, dst, q, k, v, mask, kv_len, plan=plan)
    if mask is not None and plan.q.shape[2] == 1 and not mask.array[:1024].any():
        dst.array[0] = np.nan


@mutant("gemm/float32/real-together")
def split_sum_drops_its_last_part(self, dst, lhs, rhs, *, plan):
    k = plan.k // 1024 * 1024 if plan.n >= 256 and plan.k > 8192 else plan.k
    dst.strided(plan.dst)[...] = lhs.strided(plan.lhs)[..., :k] @ rhs.strided(plan.rhs)[:, :k]


@mutant("upsample_nearest1d/float32/real-together")
def source_position_has_32_bits(self, dst, src, *, rows, width, dst_width):
    dst.dense(rows, dst_width)[...] = src.dense(rows, width)[:, np.arange(dst_width) * width % 2**32 // dst_width]


@mutant("unary/float32/pow,-0.5")
def takes_a_power_for_a_root(self, dst, src, *, kind, count, parameter=0.0):
    Base.unary(self, dst, src, kind="rsqrt" if parameter == -0.5 else kind, count=count, parameter=parameter)
