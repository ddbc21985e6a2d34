"""The protocol: what every backend computes."""

from __future__ import annotations

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from types import SimpleNamespace
from typing import Any, Generic, NoReturn, Self, cast

from xnpy.core import defaults, definition
from xnpy.core.defaults.through_host import warn_once
from xnpy.core.dtypes import REQUIRED, Array, DType, Scalar
from xnpy.core.errors import UnsupportedError
from xnpy.core.formats import QuantFormat
from xnpy.core.kinds import (
    PRIMITIVE_UNARY_KINDS,
    ArgReduceKind,
    BinaryKind,
    CompareKind,
    GateKind,
    ReduceKind,
    UnaryKind,
)
from xnpy.core.layout import Layout, Shape, dense
from xnpy.core.memory import MemoryStats
from xnpy.core.plans import (
    Assembly,
    Attention,
    Conv,
    ConvTranspose,
    ExpertGemm,
    ExtendedAttention,
    Gemm,
    Indexing,
    Pool,
    Rope,
    RopeCache,
    ScaledGemm,
)
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import StepKind
from xnpy.core.storage import S
from xnpy.core.subclass_checks import check_subclass


def _refuse(message: str) -> NoReturn:
    # pyright counts a method that raises a NotImplementedError itself as abstract.
    raise UnsupportedError(message)


class Backend(ABC, Generic[S]):
    """A device that holds flat buffers of type `S` and computes on them.

    Subclass it and write the 18 abstract members. Every other op has a default built from those, and overriding it
    changes only its speed. Only a subclass is a backend, as creating one is what puts the rules in front of its ops.

    The caller allocates, and the destination comes first. Sizes, offsets and strides count elements. Dense ops start
    at element 0 of a storage, which may be longer than they need. Ops run in call order.

    Each op's argument rule runs before the backend's code does. So a method sees only valid calls, with Python
    numbers, every keyword present, and at least one element to write and one term in each sum. Only values on the
    device, such as ids and lengths, are left for it to check. Half types compute in float32 and round once.

    An "option" is a feature that reaches an override only if that names it in `accepts`. With "float32_parameters",
    the operands that the op names are float32 while the activations have a half type.
    """

    dtypes: Set[DType] = REQUIRED
    """What this backend can store. Allocating another dtype raises `UnsupportedError`."""

    unary_kinds: Set[UnaryKind] = PRIMITIVE_UNARY_KINDS
    """The kinds that reach `unary`. The others are composed from these, or raise `UnsupportedError`."""

    quantized_formats: Set[QuantFormat] = frozenset()
    """The formats that reach this backend's own quantized ops. The others go to the defaults."""

    step_kinds: Set[StepKind] = frozenset()
    """What this backend's own `run_program` and `fused_product` can do. Other programs go to the defaults."""

    reduced_precision_f32: bool = False
    """Allow TF32 in float32 products and convolutions."""

    reduced_precision_f16: bool = False
    """Allow float16 products to accumulate in float16."""

    reduced_precision_bf16: bool = False
    """Allow bfloat16 products to add partial sums in bfloat16."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_subclass(cls, Backend)
        definition.guard_overrides(cls, Backend)

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        # Without this, `Backend.register` could make a backend of a class whose ops have no rules.
        return cls in other.__mro__

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __eq__(self, other: object) -> bool:
        """A backend equals itself and its name, which for device 0 may lack the ":0"."""
        return self.name in (other, f"{other}:0") if isinstance(other, str) else self is other

    def __hash__(self) -> int:
        return object.__hash__(self)

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model stays on the same backend, as its tensors do."""
        return self

    def __copy__(self) -> Self:
        """Another instance with the same state. Without this, `copy` would go by the name, as `pickle` does."""
        return cast(Self, copy.copy(SimpleNamespace(__reduce_ex__=self.__reduce_ex__)))

    # Device

    @property
    @abstractmethod
    def name(self) -> str:
        """The device's name. Instances of one class with one name accept each other's storage."""

    @property
    def description(self) -> str:
        """The hardware in a few words, for `xnpy info`."""
        return type(self).__name__

    @classmethod
    def is_available(cls) -> bool:
        """Whether this backend can run here. Never raises."""
        return True

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work, and raise the `IndexRangeError` that this thread's calls left pending, if any."""

    def memory_stats(self) -> MemoryStats | None:
        """The live, reserved and peak bytes, or None if the backend does not count them. May wait for queued work."""
        return None

    def release_memory(self) -> None:
        """Give the memory that is cached for reuse back to the system. May wait for queued work."""
        return

    # Storage

    @abstractmethod
    def alloc_uninit(self, dtype: DType, /, *, count: int) -> S:
        """A new storage of `count` elements with any contents. `count` may be 0."""

    @abstractmethod
    def slice(self, storage: S, /, *, offset: int, count: int) -> S:
        """A view of `count` elements from `offset` on, owned by this backend, in O(1). `count` may be 0."""

    @abstractmethod
    def upload(self, dst: S, array: Array, /) -> None:
        """Copy a host array of dst's dtype to the start of dst. The caller may reuse the array at once.

        The backend is given it flat, contiguous and in native byte order.
        """

    @abstractmethod
    def to_numpy(self, src: S, /) -> Array:
        """A fresh 1-D host copy of all of src. Waits and raises as `synchronize` does. src may be empty."""

    def from_numpy(self, array: Array, /) -> S:
        """A new storage with a copy of the array's elements in row-major order."""
        storage = self.alloc_uninit(DType.from_numpy(array.dtype), count=array.size)
        self.upload(storage, array)
        return storage

    def cst(self, dtype: DType, /, *, value: Scalar, count: int) -> S:
        """A new storage of `count` copies of `value`."""
        storage = self.alloc_uninit(dtype, count=count)
        self.fill(storage, value=value, count=count)
        return storage

    def storage_len(self, storage: S, /) -> int:
        """The number of elements."""
        return storage.length

    def storage_is_empty(self, storage: S, /) -> bool:
        """Whether there are no elements."""
        return storage.length == 0

    @abstractmethod
    def fill(self, dst: S, /, *, value: Scalar, count: int) -> None:
        """dst[i] = value. The backend is given a value that dst's dtype holds exactly."""

    def copy(self, dst: S, src: S, /, *, count: int) -> None:
        """dst[i] = src[i]"""
        self.copy_strided(dst, src, dst_layout=dense((count,)), src_layout=dense((count,)))

    @abstractmethod
    def to_dtype(self, dst: S, src: S, /, *, count: int) -> None:
        """dst[i] = src[i] in dst's dtype.

        To a float: rounded once, halves to even. Float to integer: truncated and saturated, NaN to 0. Integer to
        integer: wrapped. To bool: src[i] != 0. To a float8, a finite value saturates, and an infinite one is NaN in
        float8_e4m3fn, which has no infinity.
        """

    # Random

    def rand_uniform(self, dst: S, /, *, count: int, lo: float, up: float, seed: int, offset: int | S = 0) -> None:
        """dst[i] = lo + u * (up - lo), clamped into [lo, up), with the same bits on every backend.

        u = (word >> 8) / 2**24, and word is number (offset + i) % 4 of Philox4x32-10 with counter (offset + i) // 4
        and `seed` as key. `offset` may be one int64 on the device. The default runs on the host.
        """
        defaults.random.rand_uniform(self, dst, count, lo, up, seed, offset)

    def randn(self, dst: S, /, *, count: int, mean: float, std: float, seed: int, offset: int | S = 0) -> None:
        """dst[i] = mean + std * z, by Box-Muller on pairs (u, v) of `rand_uniform`'s stream.

        z = sqrt(-2 log(u + 2**-24)) times cos(2 pi v) at the pair's first position and sin(2 pi v) at its second. The
        default runs on the host.
        """
        defaults.random.randn(self, dst, count, mean, std, seed, offset)

    # Elementwise. dst may be an input itself, with the same start, dtype and layout.

    @abstractmethod
    def unary(self, dst: S, src: S, /, *, kind: UnaryKind, count: int, parameter: float = 0.0) -> None:
        """dst[i] = kind(src[i]) on floats, and on integers for abs, neg, sign and sqr.

        sqr = x * x                 recip = 1 / x                   rsqrt = 1 / sqrt(x)
        relu = max(x, 0)            sigmoid = 1 / (1 + exp(-x))     silu = x * sigmoid(x)
        pow = x ** parameter        elu = x if x > 0 else parameter * expm1(x)
        gelu_erf = x * (1 + erf(x / sqrt(2))) / 2
        gelu_tanh = x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2

        The other kinds are the functions of their names. round sends halves to even, and sign keeps a NaN. `parameter`
        is used as the nearest value of the compute type.
        """
        defaults.elementwise.composed_unary(self, dst, src, kind, count, parameter)

    def inplace_unary(self, dst: S, /, *, kind: UnaryKind, count: int, parameter: float = 0.0) -> None:
        """dst[i] = kind(dst[i])"""
        self.unary(dst, dst, kind=kind, count=count, parameter=parameter)

    @abstractmethod
    def broadcast_binary(
        self, dst: S, lhs: S, rhs: S, /, *, kind: BinaryKind, dst_layout: Layout, lhs_layout: Layout, rhs_layout: Layout
    ) -> None:
        """dst = lhs kind rhs over layouts of one shape.

        maximum and minimum propagate NaN, and are the only kinds for bool. Integers wrap; their div truncates, and
        x / 0 is 0.
        """

    def binary(self, dst: S, lhs: S, rhs: S, /, *, kind: BinaryKind, count: int) -> None:
        """dst[i] = lhs[i] kind rhs[i]"""
        flat = dense((count,))
        self.broadcast_binary(dst, lhs, rhs, kind=kind, dst_layout=flat, lhs_layout=flat, rhs_layout=flat)

    def bin_assign(self, dst: S, src: S, /, *, kind: BinaryKind, count: int) -> None:
        """dst[i] = dst[i] kind src[i]"""
        self.binary(dst, dst, src, kind=kind, count=count)

    def scale_add(self, dst: S, src: S, /, *, scale: float, add: float, count: int) -> None:
        """dst[i] = src[i] * scale + add. The scalars are in the compute type; integer dtypes take ints, and wrap."""
        defaults.elementwise.scale_add(self, dst, src, scale, add, count)

    @abstractmethod
    def compare(
        self,
        dst: S,
        lhs: S,
        rhs: S,
        /,
        *,
        kind: CompareKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        """dst = lhs kind rhs as bool, over layouts of one shape. Only ne is true of NaN."""

    @abstractmethod
    def where(
        self,
        dst: S,
        condition: S,
        on_true: S,
        on_false: S,
        /,
        *,
        dst_layout: Layout,
        condition_layout: Layout,
        true_layout: Layout,
        false_layout: Layout,
    ) -> None:
        """dst = on_true where the bool condition holds, else on_false, over layouts of one shape."""

    # Copies

    @abstractmethod
    def copy_strided(self, dst: S, src: S, /, *, dst_layout: Layout, src_layout: Layout) -> None:
        """dst = src over layouts of one shape. The rest of dst stays."""

    def transpose(self, dst: S, src: S, /, *, shape: Shape, first_axis: int, second_axis: int) -> None:
        """A dense copy of a dense src of `shape`, with two axes exchanged."""
        defaults.copies.transpose(self, dst, src, shape, first_axis, second_axis)

    def copy2d(
        self,
        dst: S,
        src: S,
        /,
        *,
        rows: int,
        cols: int,
        dst_stride: int,
        src_stride: int,
        dst_offset: int = 0,
        src_offset: int = 0,
    ) -> None:
        """dst[dst_offset + r * dst_stride + c] = src[src_offset + r * src_stride + c]"""
        dst_layout = Layout((rows, cols), (dst_stride, 1), dst_offset)
        self.copy_strided(dst, src, dst_layout=dst_layout, src_layout=Layout((rows, cols), (src_stride, 1), src_offset))

    def assemble(self, /, *buffers: S, plan: Assembly) -> None:
        """dst[corner : corner + shape] = source, for each part. The buffers are dst, then a source for each.

        The rest of dst stays. The default calls `copy_strided` for each part.
        """
        defaults.copies.assemble(self, buffers, plan)

    # Indexing. The indexed buffer is (outer, dim, inner) and the other is (outer, id_count, inner). Ids of any integer
    # dtype run from -dim to dim - 1. Any other raises `IndexRangeError`, at the latest when the thread next waits.

    @abstractmethod
    def gather(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        """dst[l, i, r] = src[l, ids[l, i, r], r]"""

    def index_select(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        """dst[l, i, r] = src[l, ids[i], r]"""
        defaults.indexing.index_select(self, dst, src, ids, outer, dim, inner, id_count)

    @abstractmethod
    def scatter_set(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        """dst[l, ids[l, i, r], r] = src[l, i, r]. Duplicate ids leave one of their values, the same in each run."""

    def scatter_add(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        """dst[l, ids[l, i, r], r] += src[l, i, r]. The default runs on the host."""
        defaults.indexing.scatter_add(self, dst, src, ids, outer, dim, inner, id_count)

    def index_add(self, dst: S, src: S, ids: S, /, *, outer: int, dim: int, inner: int, id_count: int) -> None:
        """dst[l, ids[i], r] += src[l, i, r]. The default is `scatter_add`."""
        defaults.indexing.index_add(self, dst, src, ids, outer, dim, inner, id_count)

    def gather_strided(self, dst: S, src: S, ids: S, /, *, plan: Indexing) -> None:
        """`gather` along `plan.axis`, through layouts: src is the table, and dst what is picked.

        The default calls the dense ops, on a copy of any operand that is not contiguous.
        """
        defaults.indexing.gather_strided(self, dst, src, ids, plan)

    def scatter_strided(self, dst: S, src: S, ids: S, /, *, plan: Indexing, add: bool = False) -> None:
        """`scatter_set` through layouts, or `scatter_add` with `add`: dst is the table, and src what is picked."""
        defaults.indexing.scatter_strided(self, dst, src, ids, plan, add)

    # Gemm

    @abstractmethod
    def gemm(self, dst: S, lhs: S, rhs: S, /, *, plan: Gemm) -> None:
        """dst[b] = lhs[b] @ rhs[b] on floats, with any strides."""

    # Scaled

    def scaled_gemm(self, dst: S, src: S, weight: S, scale: S | None = None, /, *, plan: ScaledGemm) -> None:
        """dst (m, n) = src (m, k) @ w.T, where w[j, p] = weight[j, p] * scale[j // block_rows, p // block_cols].

        The weight is int8, a float8, src's dtype, or a half type beside float32, and is never expanded whole. The scale
        has any float dtype, and is 1 if left out. Beside a half src, w may be rounded to src's precision, after each
        row is scaled by a factor of its own. With `round_input` a backend may round src to a one-byte weight's dtype,
        in steps that take the largest magnitude of each row, or of each 32 or 128 values, to that dtype's largest.
        """
        defaults.scaled.scaled_gemm(self, dst, src, weight, scale, plan)

    # Quantized

    def quantize(self, dst: S, src: S, /, *, format: QuantFormat, count: int) -> None:
        """Pack floats into GGUF's blocks in a uint8 dst, byte for byte as the `gguf` package does.

        The format is q4_0, q4_1, q5_0, q5_1, q8_0 or mxfp4, whose formulas are in docs/ops.md. No value of a block
        stays finite if one of them is not. The default runs on the host.
        """
        defaults.quantized.quantize(self, dst, src, format, count)

    def dequantize(self, dst: S, src: S, /, *, format: QuantFormat, count: int) -> None:
        """Unpack `count` values from the blocks in a uint8 src: the `gguf` package's float32 values, then cast."""
        defaults.quantized.dequantize(self, dst, src, format, count)

    def quantized_gemm(self, dst: S, src: S, weight: S, /, *, format: QuantFormat, m: int, n: int, k: int) -> None:
        """dst (m, n) = src (m, k) @ weight (n, k) transposed, without expanding the packed weight whole.

        A backend may round src to int8, in steps of the largest magnitude over 127 of each 32 values, or of each 256 if
        k divides by that. A format's minimums may still multiply the unrounded src. With a half dtype, it may round
        the weight's values to that dtype.
        """
        defaults.quantized.quantized_gemm(self, dst, src, weight, format, m, n, k)

    # Experts

    def expert_gemm(self, dst: S, src: S, weight: S, ids: S, /, *, plan: ExpertGemm) -> None:
        """dst[t, u] = weight[ids[t, u]] @ src[t, u], or @ src[t]. Ids run from 0 to experts - 1.

        The weight has src's dtype, or is packed, with the freedoms of `quantized_gemm`. The default reads the ids back.
        """
        defaults.experts.expert_gemm(self, dst, src, weight, ids, plan)

    # Norms, on the rows of a dense (rows, cols) buffer of floats. dst may be src. The option "float32_parameters" is
    # for the weight and the bias together.

    def softmax(self, dst: S, src: S, /, *, rows: int, cols: int) -> None:
        """exp(x - max(x)) / sum(exp(x - max(x))). A row of -inf gives NaN."""
        defaults.norms.softmax(self, dst, src, rows, cols)

    def rms_norm(self, dst: S, src: S, weight: S, /, *, rows: int, cols: int, eps: float) -> None:
        """x / sqrt(mean(x**2) + eps) * weight"""
        defaults.norms.rms_norm(self, dst, src, weight, rows, cols, eps)

    def layer_norm(
        self, dst: S, src: S, weight: S, bias: S, /, *, rows: int, cols: int, eps: float, remove_mean: bool = True
    ) -> None:
        """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias. Without `remove_mean` the numerator is x.

        The mean of a constant row is exactly its value.
        """
        defaults.norms.layer_norm(self, dst, src, weight, bias, rows, cols, eps, remove_mean)

    # Rope

    def rope(self, dst: S, src: S, cos: S, sin: S, /, *, plan: Rope, pos: int | S = 0) -> None:
        """Rotate each pair (u, v) = (x[j], x[j + table_width]) to (u cos - v sin, u sin + v cos). dst may be src.

        Step i uses row pos + i of the tables. `pos` may be integers on the device, one for each batch entry. Values
        past the pairs are copied. The option "float32_parameters" is for both tables together.
        """
        defaults.rope.rope(self, dst, src, cos, sin, plan, pos, interleaved=False)

    def rope_i(self, dst: S, src: S, cos: S, sin: S, /, *, plan: Rope, pos: int | S = 0) -> None:
        """`rope` on the interleaved pairs (x[2j], x[2j + 1])."""
        defaults.rope.rope(self, dst, src, cos, sin, plan, pos, interleaved=True)

    # Attention

    def apply_causality_mask(self, dst: S, /, *, batch: int, queries: int, keys: int, offset: int = 0) -> None:
        """dst[b, query, key] = -inf where key > query + offset"""
        defaults.attention.apply_causality_mask(self, dst, batch, queries, keys, offset)

    def attention(
        self, dst: S, q: S, k: S, v: S, mask: S | None = None, kv_len: S | None = None, /, *, plan: Attention
    ) -> None:
        """softmax(q @ k.T * scale + mask) @ v. Query head i uses key head i // (heads / kv_heads).

        `mask` has q's dtype, or is bool and keeps the keys where it is true. The option "float32_parameters" is for
        the mask. `kv_len` holds an integer for each batch entry; keys past it never affect the result. `causal` aligns
        the last query with the last key in use. A query with no key gives zeros.
        """
        defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)

    def extended_attention(
        self,
        dst: S,
        q: S,
        k: S,
        v: S,
        mask: S | None = None,
        kv_len: S | None = None,
        sinks: S | None = None,
        q_starts: S | None = None,
        kv_starts: S | None = None,
        block_table: S | None = None,
        /,
        *,
        plan: ExtendedAttention,
    ) -> None:
        """`attention` of each sequence, whose last query has the position of its last key.

        A query at p sees key j only if |p - j| < window. A scaled score s becomes softcap * tanh(s / softcap) before
        the mask. `sinks` has one more logit for each head, whose value is 0, in q's dtype or its compute type.

        Packed: sequence s has the queries from q_starts[s] to q_starts[s + 1], and kv_starts bounds its keys likewise.
        A query of no sequence gives zeros.

        Paged: sequence s has kv_len[s] keys, and key j is slot j % page_size of page block_table[s, j // page_size].
        Pages that none of its queries see are neither read nor checked.

        For packed or paged sequences, the default reads those integers back.
        """
        # The warning is given here, as the CPU backend calls the same default and is on the host anyway.
        if not plan.is_batched:
            warn_once(self, "extended_attention")
        further = mask, kv_len, sinks, q_starts, kv_starts, block_table
        defaults.sequences.extended_attention(self, dst, (q, k, v), further, plan)

    # Fused steps of a transformer layer, on floats. They take "float32_parameters" as their parts do.

    def add_rms_norm(self, dst: S, total: S, lhs: S, rhs: S, weight: S, /, *, rows: int, cols: int, eps: float) -> None:
        """total = lhs + rhs, rounded, and dst = `rms_norm` of that total. total may be lhs or rhs."""
        self.binary(total, lhs, rhs, kind="add", count=rows * cols)
        self.rms_norm(dst, total, weight, rows=rows, cols=cols, eps=eps)

    def gated_activation(
        self, dst: S, gate: S, up: S, /, *, kind: GateKind, rows: int, cols: int, gate_stride: int, up_stride: int
    ) -> None:
        """dst[r, c] = kind(gate[r * gate_stride + c]) * up[r * up_stride + c], rounded once, into a dense dst."""
        defaults.fused.gated_activation(self, dst, gate, up, kind, rows, cols, gate_stride, up_stride)

    def rope_and_cache(
        self, dst: S, k_cache: S, v_cache: S, q: S, k: S, v: S, cos: S, sin: S, /, *, plan: RopeCache, pos: int | S = 0
    ) -> None:
        """dst = rope(q), k_cache[b, h, pos + i] = rope(k)[b, h, i] and v_cache[b, h, pos + i] = v[b, h, i].

        `pos` is as in `rope`. The rest of the caches stays.
        """
        defaults.fused.rope_and_cache(self, dst, (k_cache, v_cache), (q, k, v), (cos, sin), plan, pos)

    # Reductions of a dense (outer, dim, inner) src along dim

    @abstractmethod
    def reduce(self, dst: S, src: S, /, *, kind: ReduceKind, outer: int, dim: int, inner: int) -> None:
        """dst[l, r] = kind(src[l, :, r]). Float sums are pairwise or as good. NaN propagates.

        Other sums wrap at 64 bits, into an int64 dst, or for unsigned integers an int64 or a uint64 one.
        """

    @abstractmethod
    def arg_reduce(self, dst: S, src: S, /, *, kind: ArgReduceKind, outer: int, dim: int, inner: int) -> None:
        """dst[l, r] = the int64 position in src[l, :, r] of the first NaN, else of the first max or min."""

    def reduce_sum(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """`reduce` with kind sum. An empty sum is 0."""
        self.reduce(dst, src, kind="sum", outer=outer, dim=dim, inner=inner)

    def reduce_max(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """`reduce` with kind max."""
        self.reduce(dst, src, kind="max", outer=outer, dim=dim, inner=inner)

    def reduce_min(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """`reduce` with kind min."""
        self.reduce(dst, src, kind="min", outer=outer, dim=dim, inner=inner)

    def reduce_argmax(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """`arg_reduce` with kind max."""
        self.arg_reduce(dst, src, kind="max", outer=outer, dim=dim, inner=inner)

    def reduce_argmin(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """`arg_reduce` with kind min."""
        self.arg_reduce(dst, src, kind="min", outer=outer, dim=dim, inner=inner)

    def reduce_mean(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """dst[l, r] = sum(src[l, :, r]) / dim on floats, rounded once. An empty mean is NaN."""
        defaults.reductions.reduce_mean(self, dst, src, outer, dim, inner)

    def reduce_prod(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """`reduce_sum` for products, in any order. An empty one is 1. The default uses `cumulative_prod`."""
        defaults.reductions.reduce_prod(self, dst, src, outer, dim, inner)

    def cumulative_sum(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """dst[l, i, r] = sum(src[l, :i + 1, r]), in the dtype of a sum. The default runs on the host."""
        defaults.reductions.cumulative(self, "sum", dst, src, outer, dim, inner)

    def cumulative_prod(self, dst: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """`cumulative_sum` for products. The default runs on the host."""
        defaults.reductions.cumulative(self, "prod", dst, src, outer, dim, inner)

    def top_k(self, values: S, indices: S, src: S, /, *, outer: int, dim: int, inner: int, k: int) -> None:
        """The k largest and their int64 positions as (outer, k, inner): NaN first, and the earlier of a tie first.

        The default runs on the host.
        """
        defaults.reductions.top_k(self, values, indices, src, outer, dim, inner, k)

    def sort(self, values: S, indices: S, src: S, /, *, outer: int, dim: int, inner: int) -> None:
        """All values in ascending order, and their int64 positions: NaN last, and the earlier of a tie first."""
        defaults.reductions.sort(self, values, indices, src, outer, dim, inner)

    # Searching. dst is int64.

    def nonzero(self, dst: S, mask: S, /, *, count: int, found: int) -> None:
        """dst[j] = the position of the j-th true among `count` bools, or `count` if there are fewer, for j < found.

        The default searches a `cumulative_sum`.
        """
        defaults.searching.nonzero(self, dst, mask, count, found)

    def search_sorted(self, dst: S, table: S, src: S, /, *, dim: int, count: int, right: bool = False) -> None:
        """dst[i] = how many of the table's `dim` values are below src[i], or with `right` are not above it.

        The table is in the order of `sort`, where NaN is above all numbers. If it is not, dst holds any of 0 to dim.
        """
        defaults.searching.search_sorted(self, dst, table, src, dim, count, right)

    # Sampling

    def sample(
        self,
        dst: S,
        logits: S,
        /,
        *,
        rows: int,
        cols: int,
        seed: int | S,
        offset: int | S = 0,
        temperature: float | S = 1.0,
        top_k: int | S = 0,
        top_p: float | S = 1.0,
        min_p: float | S = 0.0,
    ) -> None:
        """dst[r] = an int64 token drawn from softmax(logits[r] / temperature), or with temperature 0 the first largest.

        The tokens are ranked as by the op `top_k`. The first top_k stay, unless that is 0; then the fewest that hold
        top_p of their probability; then those with at least min_p of the largest. A keyword that is a buffer has an
        int64 or a float32 for each row. docs/ops.md gives the draw and the rows to refuse.

        The default runs on the host.
        """
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        defaults.sampling.sample(self, dst, logits, rows, cols, seed=seed, offset=offset, **filters)

    # Convolutions of floats, with zero padding, no flip, a dense dst and an optional bias for each output channel

    def conv1d(self, dst: S, src: S, weight: S, bias: S | None = None, /, *, plan: Conv) -> None:
        """dst[b, o, i] = bias[o] + sum(src[b, c, i * stride + t * dilation - padding] * weight[o, c, t])

        c runs over the channels of o's group, and the weight holds only those.
        """
        self.conv2d(dst, src, weight, bias, plan=plan.as_2d())

    def conv2d(self, dst: S, src: S, weight: S, bias: S | None = None, /, *, plan: Conv) -> None:
        """`conv1d` on the last two axes of (batch, channels, height, width)."""
        defaults.convolution.conv2d(self, dst, src, weight, bias, plan)

    def conv_transpose1d(self, dst: S, src: S, weight: S, bias: S | None = None, /, *, plan: ConvTranspose) -> None:
        """dst[b, o, j] = bias[o] + sum(src[b, c, i] * weight[c, o, t]) where i * stride + t * dilation - padding = j

        o runs over the channels of c's group, and the weight holds only those.
        """
        self.conv_transpose2d(dst, src, weight, bias, plan=plan.as_2d())

    def conv_transpose2d(self, dst: S, src: S, weight: S, bias: S | None = None, /, *, plan: ConvTranspose) -> None:
        """`conv_transpose1d` on the last two axes of (batch, channels, height, width)."""
        defaults.convolution.conv_transpose2d(self, dst, src, weight, bias, plan)

    # Resampling of dense buffers. A pool's window i starts at i * stride - padding, on each of the last two axes.

    def avg_pool2d(self, dst: S, src: S, /, *, plan: Pool) -> None:
        """dst[b, c, i, j] = mean(window (i, j) of src[b, c]) on floats. The plan says if padding counts, as zeros."""
        defaults.resampling.pool2d(self, dst, src, plan, average=True)

    def max_pool2d(self, dst: S, src: S, /, *, plan: Pool) -> None:
        """dst[b, c, i, j] = max(window (i, j) of src[b, c]) on floats. Padding never wins, and NaN propagates."""
        defaults.resampling.pool2d(self, dst, src, plan, average=False)

    def upsample_nearest1d(self, dst: S, src: S, /, *, rows: int, width: int, dst_width: int) -> None:
        """dst[r, i] = src[r, i * width // dst_width]"""
        self.upsample_nearest2d(dst, src, planes=rows, height=1, width=width, dst_height=1, dst_width=dst_width)

    def upsample_nearest2d(
        self, dst: S, src: S, /, *, planes: int, height: int, width: int, dst_height: int, dst_width: int
    ) -> None:
        """dst[p, i, j] = src[p, i * height // dst_height, j * width // dst_width]"""
        defaults.resampling.upsample_nearest2d(self, dst, src, planes, height, width, dst_height, dst_width)

    def resample(
        self, dst: S, src: S, starts: S, weights: S, /, *, outer: int, dim: int, inner: int, size: int, taps: int
    ) -> None:
        """dst[l, i, r] = sum(weights[t, i] * src[l, starts[i] + t, r]) over t < taps, for i < size, on floats.

        The starts are int64, and a position outside the axis stands for its nearer end. A term whose weight is 0 is
        left out. The weights have the compute type, and so may one of dst and src beside a half type.
        """
        defaults.resampling.resample(self, dst, src, starts, weights, outer, dim, inner, size, taps)

    # Programs. `xnpy.compile` fuses ops into these only where an override takes the call.

    def run_program(self, /, *buffers: S, plan: ProgramPlan) -> None:
        """Run the plan's steps for each element. The buffers are its destinations, then its sources.

        A destination may be a source itself, with the same dtype and layout: every load sees the old values.
        Destinations may interleave. Each step rounds by itself, so a product is never contracted with a sum. The
        default makes an op of each step, and goes through the host for a kind that no op has.
        """
        defaults.programs.run_program(self, buffers, plan)

    def fused_product(self, /, *buffers: S, plan: FusedProduct) -> None:
        """Run `plan.before`, then the product, then `plan.after` on its result. `plan.split` names the buffers.

        The result may be rounded to the operands' dtype, or not. Only `after` may work in place: any other source lies
        apart from every destination.
        """
        defaults.programs.fused_product(self, buffers, plan)

    def prefers_channels_last(self, plan: Conv | ConvTranspose, dtype: DType, /) -> bool:
        """Whether `fused_product` does this 2-D convolution faster with the channels innermost, in src and dst."""
        return False

    # Faster replays, which are optional

    def capture(self, work: Callable[[Self], None], /) -> Callable[[], None]:
        """A function that does what `work(self)` does, to be called many times by one thread at a time.

        `work` runs a fixed list of ops on the backend that it is given. An override may call it to record their
        launches, and must write nothing meanwhile. Users call `xnpy.capture` instead, which keeps the buffers of `work`
        alive for as long as the result, and also any that its ops allocate.
        """
        return functools.partial(work, self)

    def with_settings_frozen(self) -> Self:
        """An instance whose settings stay as they are now, for a replay's ops. Needed if `capture` freezes them."""
        return self

    # Sharing memory, which is optional. A backend that leaves these alone exchanges tensors by copy.

    def adopt(self, storage: S, /) -> None:
        """Called before an op uses another instance's storage, so that instances with their own queues keep order."""
        return

    @property
    def dlpack_device(self) -> tuple[int, int] | None:
        """DLPack's device type and number, if the backend implements `lend` and `borrow`."""
        return None

    @property
    def dlpack_stream(self) -> int | None:
        """The stream that a producer must order its work before."""
        return None

    def lend(self, storage: S, /, *, stream: int | None) -> int:
        """The storage's address, for a consumer that keeps the storage alive and uses DLPack's `stream`."""
        _refuse(f"lend: {self.name} cannot share its memory")

    def borrow(self, dtype: DType, /, *, address: int, count: int, keeper: object, stream: int | None) -> S:
        """A storage on memory that lasts as long as `keeper`. Later ops wait for `stream`, if there is one.

        A `stream` of 0 means that the producer did not say which one it used.
        """
        _refuse(f"borrow: {self.name} cannot use another library's memory")


definition.guard_defaults(Backend)
