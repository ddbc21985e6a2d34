"""Valid calls of every op, and the ways in which `fuzzing.py` spoils their arguments."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np

import xnpy
from xnpy import float16, float32, int8, int64, uint8
from xnpy.conformance import data
from xnpy.conformance.cases import formulas
from xnpy.conformance.data import TYPICAL, integers
from xnpy.core.formats import BLOCK_FORMATS, PACKABLE_FORMATS, QUANT_FORMATS, packed_bytes
from xnpy.plugin import (
    Assembly,
    Attention,
    Conv,
    ConvTranspose,
    ExpertGemm,
    ExtendedAttention,
    FusedProduct,
    Gemm,
    Indexing,
    Layout,
    Pool,
    ProgramPlan,
    Rope,
    RopeCache,
    ScaledGemm,
)

FAR = [2**15, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**40, 2**60, 2**61 - 1, 2**61, 2**62 - 1, 2**62, 2**63 - 1]
# No size that a machine could just about allocate.
HUGE = [2**48, 2**61, 2**62, 2**62 + 1, 2**63 - 1, 2**63, 2**64, 2**64 + 1, 10**400]
STRANGERS = [
    None, "2", "", b"2", 2.0, 0.5, math.nan, math.inf, True, 1j, (), (1,), [1, 2], (1, 1, 1), ((1,),), {}, object(),
    np.float32(2), np.True_, np.array([1, 2]), np.array(["a"]), np.str_("max"), float32, Layout((2,)), Layout(()),
    Pool((1, 1, 2, 2), 1), Rope((1, 1, 1, 2), table_rows=1), Conv(Layout((1, 1, 2)), Layout((1, 1, 1))),
]  # fmt: skip


@dataclass(frozen=True)
class Buffer:
    dtype: xnpy.DType
    count: int
    data: object = TYPICAL
    readonly: bool = False
    foreign: bool = False


@dataclass(frozen=True)
class Alias:
    """A view of the first argument."""

    offset: int


class Later:
    """A call that is made only once its arguments have been spoiled."""

    def __init__(self, function, /, *arguments, **options):
        self.function, self.parts = function, dict(enumerate(arguments)) | options

    def __repr__(self):
        return f"{getattr(self.function, '__name__', self.function)}({self.parts})"

    def slots(self):
        for key, value in self.parts.items():
            yield self.parts, key
            if isinstance(value, Later):
                yield from value.slots()

    def __call__(self):
        return apply(self.function, {key: built(value) for key, value in self.parts.items()})


def built(value):
    return value() if isinstance(value, Later) else value


def apply(function, parts):
    options = {key: value for key, value in parts.items() if isinstance(key, str)}
    return function(*(value for key, value in parts.items() if key not in options), **options)


def program_plan(*layouts, program, scalars, row_axes):
    """The shape is the first destination's, as a larger one would be a valid call that takes years."""
    return ProgramPlan(program, getattr(layouts[0], "shape", ()), layouts, scalars, row_axes=row_axes)


def assembly_plan(dst, first, second, *, corner):
    return Assembly(dst, [((0, 0), first), (corner, second)])


class Calls(random.Random):
    """Each family's method gives a call that is nearly always valid, and the options that size its work."""

    def size(self):
        return self.choice([0, *[1, 1, 1, 2, 2, 3, 3, 4, 5, 9] * 3])

    def sizes(self, names):
        return {name: self.size() for name in names.split()}

    def far(self):
        return self.choice(FAR) * self.choice([1, -1])

    def dtype(self):
        return self.choice([float32, float32, int64, uint8])

    def layout(self, *shape, written=False):
        """Permuted, flipped, gapped or broadcast, with any stride at all on an axis that never takes a step."""
        strides, step, offset = [0] * len(shape), 1, self.randrange(3)
        axes = range(len(shape))
        for axis in self.sample(axes, len(shape)) if self.random() < 0.5 else reversed(axes):
            strides[axis] = step * self.choice([1, 1, 1, 1, 1, 2, -1, 1 if written else 0])
            step = max(step, abs(strides[axis]) * shape[axis])
            offset -= min(strides[axis], 0) * max(shape[axis] - 1, 0)
            if (shape[axis] == 1 or 0 in shape) and self.random() < 0.4:
                strides[axis] = self.far()
        return Later(Layout, shape, tuple(strides), self.choice(FAR) if 0 in shape else offset)

    def strided(self, dtype, layout):
        return Buffer(dtype, layout().stop)

    def ids(self, count, low, high):
        return Buffer(int64, count, integers(low, max(low, high)))

    def storage(self, op):
        dtype, count = self.dtype(), self.size()
        buffer, array = Buffer(dtype, count), np.arange(2 * count).astype(dtype.numpy)[::-2]
        return {
            "alloc_uninit": Later(op, dtype, count=count),
            "cst": Later(op, dtype, value=3, count=count),
            "slice": Later(op, Buffer(dtype, count + 2), offset=self.randrange(3), count=count),
            "upload": Later(op, buffer, array),
            "from_numpy": Later(op, array),
        }.get(op, Later(op, buffer)), ""

    def flat(self, op):
        count = self.size() * self.size()
        x, real = Buffer(self.dtype(), count), Buffer(float32, count)
        unary = {"kind": self.choice(["neg", "exp", "elu"]), "parameter": 0.5}
        stream = {"seed": self.choice(FAR), "offset": self.choice([0, self.choice(FAR), Buffer(int64, 1)])}
        arguments, options = {
            "fill": ([x], {"value": 3}),
            "copy": ([x, x], {}),
            "to_dtype": ([x, Buffer(self.dtype(), count)], {}),
            "unary": ([real, real], unary),
            "inplace_unary": ([real], unary),
            "binary": ([x, x, x], {"kind": "div"}),
            "bin_assign": ([x, x], {"kind": "add"}),
            "scale_add": ([x, x], {"scale": 3, "add": -2}),
            "rand_uniform": ([real], {"lo": -1.0, "up": 2.0, **stream}),
            "randn": ([real], {"mean": 1.0, "std": 2.0, **stream}),
        }[op]
        return Later(op, *arguments, count=count, **options), "count"

    def elementwise(self, op):
        shape, dtype = [self.size() for _ in range(self.randrange(4))], self.dtype()
        operands, options = {
            "copy_strided": ({"dst": dtype, "src": dtype}, {}),
            "broadcast_binary": ({"dst": dtype, "lhs": dtype, "rhs": dtype}, {"kind": "add"}),
            "compare": ({"dst": xnpy.bool, "lhs": dtype, "rhs": dtype}, {"kind": "lt"}),
            "where": ({"dst": dtype, "condition": xnpy.bool, "true": dtype, "false": dtype}, {}),
        }[op]
        layouts = {f"{name}_layout": self.layout(*shape, written=name == "dst") for name in operands}
        return Later(op, *map(self.strided, operands.values(), layouts.values()), **layouts, **options), "dst_layout"

    def transpose(self, op):
        shape = tuple(self.size() for _ in range(3))
        x = Buffer(self.dtype(), math.prod(shape))
        return Later(op, x, x, shape=shape, first_axis=self.randrange(3), second_axis=self.randrange(3)), "shape"

    def copy2d(self, op):
        options, buffers, dtype = self.sizes("rows cols"), [], self.dtype()
        for name in ("dst", "src"):
            stride = self.choice([9, 11, -9]) if options["rows"] > 1 else self.far()
            options |= {f"{name}_stride": stride, f"{name}_offset": 72 if stride < 0 else 1}
            buffers.append(Buffer(dtype, 100))
        return Later(op, *buffers, **options), "rows cols"

    def assembly(self, op):
        rows, first, second, dtype = self.size(), self.size(), self.size(), self.dtype()
        layouts = self.layout(rows, first + second, written=True), self.layout(rows, first), self.layout(rows, second)
        plan = Later(assembly_plan, *layouts, corner=(0, first))
        return Later(op, *(self.strided(dtype, layout) for layout in layouts), plan=plan), "plan"

    def indexing(self, op):
        sizes, dtype = self.sizes("outer dim inner id_count"), self.dtype()
        outer, dim, inner, count = sizes.values()
        whole, picked = Buffer(dtype, outer * dim * inner), Buffer(dtype, outer * count * inner)
        ids = self.ids(count if op.startswith("index") else picked.count, -dim, dim - 1)
        buffers = (picked, whole) if op in ("gather", "index_select") else (whole, picked)
        return Later(op, *buffers, ids, **sizes), "outer id_count inner"

    def strided_indexing(self, op):
        shape, dtype = [self.size() for _ in range(self.randint(1, 3))], self.dtype()
        axis, reads = self.randrange(len(shape)), op == "gather_strided"
        other = *shape[:axis], self.size(), *shape[axis + 1 :]
        table, picked, ids = (
            self.layout(*shape, written=not reads),
            self.layout(*other, written=reads),
            self.layout(*other),
        )
        buffers = (self.strided(dtype, layout) for layout in ((picked, table) if reads else (table, picked)))
        options = {"plan": Later(Indexing, table, picked, ids, axis=axis)} | (
            {} if reads else {"add": self.random() < 0.5}
        )
        return Later(op, *buffers, self.ids(ids().stop, -shape[axis], shape[axis] - 1), **options), "plan"

    def gemm(self, op):
        batch, m, n, k = self.sizes("batch m n k").values()
        dst, lhs, rhs = self.layout(batch, m, n, written=True), self.layout(batch, m, k), self.layout(batch, k, n)
        buffers = (self.strided(float32, layout) for layout in (dst, lhs, rhs))
        return Later(op, *buffers, plan=Later(Gemm, lhs, rhs, dst)), "plan"

    def scaled(self, op):
        m, n, k = self.size(), self.size(), self.choice([self.size(), 130])
        weight, block = self.choice([int8, float16, float32]), self.choice([None, (1, 130), (2, 128)])
        buffers = Buffer(float32, m * n), Buffer(float32, m * k), Buffer(weight, n * k), Buffer(float32, 2 * n + 1)
        return Later(op, *buffers, plan=Later(ScaledGemm, m, n, k, block=block, round_input=False)), "plan"

    def quantized(self, op):
        format = self.choice(PACKABLE_FORMATS if op == "quantize" else QUANT_FORMATS)
        m, n, k = self.size(), self.size(), self.randrange(3) * BLOCK_FORMATS[format].block_values
        # Bytes under 64 make every float16 scale finite, and those near 128 make MXFP4's scales moderate.
        packed = Buffer(
            uint8, packed_bytes(format, n * k), integers(112, 143) if format == "mxfp4" else integers(0, 63)
        )
        if op == "quantized_gemm":
            return Later(
                op, Buffer(float32, m * n), Buffer(float32, m * k), packed, format=format, m=m, n=n, k=k
            ), "m n"
        buffers = (packed, Buffer(float32, n * k))[:: 1 if op == "quantize" else -1]
        return Later(op, *buffers, format=format, count=n * k), "count"

    def norm(self, op):
        sizes = self.sizes("rows cols")
        x, row = Buffer(float32, math.prod(sizes.values())), Buffer(float32, sizes["cols"])
        arguments, options = {
            "softmax": ([], {}),
            "rms_norm": ([row], {"eps": 1e-5}),
            "add_rms_norm": ([x, x, row], {"eps": 1e-5}),
            "layer_norm": ([row, row], {"eps": 1e-5, "remove_mean": self.random() < 0.5}),
        }[op]
        return Later(op, x, x, *arguments, **sizes, **options), "rows cols"

    def rope(self, op):
        batch, heads, steps, half = self.sizes("batch heads steps half").values()
        shape, rows = (batch, heads, steps, 2 * half), steps + 2
        stride = self.choice([0, rows * half] if batch > 1 else FAR)
        plan = Later(Rope, shape, table_rows=rows, table_stride=stride, table_width=self.choice([half, min(half, 1)]))
        x, table = Buffer(float32, math.prod(shape)), Buffer(float32, plan().table_size)
        return Later(op, x, x, table, table, plan=plan, pos=self.choice([0, 2, self.ids(batch, 0, 2)])), "plan"

    def gated(self, op):
        rows, cols = self.size(), self.size()
        strides = {name: self.choice([0, cols, 11] if rows > 1 else FAR) for name in ("gate_stride", "up_stride")}
        x = Buffer(float32, 100)
        return Later(op, x, x, x, kind=self.choice(["silu", "relu"]), rows=rows, cols=cols, **strides), "rows cols"

    def rope_cache(self, op):
        batch, heads, kv_heads, steps, half, value_dim = (self.size() for _ in range(6))
        shapes = (heads, steps, 2 * half), (kv_heads, steps, 2 * half), (kv_heads, steps, value_dim)
        layouts = [self.layout(batch, *shape) for shape in shapes]
        plan = Later(RopeCache, *layouts, capacity=steps + 2, table_rows=steps + 3, interleaved=self.random() < 0.5)
        written = [Buffer(float32, layout.size) for layout in (plan().q, plan().k_cache, plan().v_cache)]
        sources, table = [self.strided(float32, each) for each in layouts], Buffer(float32, plan().rope.table_size)
        pos = self.choice([0, 2, self.ids(batch, 0, 2)])
        return Later(op, *written, *sources, table, table, plan=plan, pos=pos), "plan"

    def causality(self, op):
        sizes = self.sizes("batch queries keys")
        x = Buffer(float32, math.prod(sizes.values()))
        return Later(op, x, **sizes, offset=self.choice([0, 1, -1, self.far()])), "batch queries keys"

    def attention(self, op):
        batch, queries, keys, dim, value_dim = self.sizes("batch queries keys dim value_dim").values()
        heads, kv_heads = self.choice([(1, 1), (2, 1), (4, 2)])
        shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim)
        layouts = [self.layout(batch, *shape) for shape in shapes]
        mask = self.choice([None, self.layout(queries, keys), self.layout(batch, 1, 1, keys)])
        plan = Later(Attention, *layouts, mask, causal=self.random() < 0.5, scale=self.choice([None, 0.5]))
        buffers = [Buffer(float32, plan().dst.size), *(self.strided(float32, layout) for layout in layouts)]
        mask = mask and self.strided(self.choice([float32, xnpy.bool]), mask)
        return Later(op, *buffers, mask, self.choice([None, self.ids(batch, 0, keys)]), plan=plan), "plan"

    def extended_attention(self, op):
        sequences, queries, dim, pages = self.sizes("sequences queries dim pages").values()
        is_packed, most_pages = self.random() < 0.5, self.choice([None, 1, 2])
        batch, keys = 1 if is_packed else sequences, 16 if most_pages else self.size()
        layouts = [self.layout(batch, 4, queries, dim)]
        layouts += [self.layout(pages if most_pages else batch, 2, keys, dim) for _ in "kv"]
        scoring = {"causal": self.random() < 0.5, "window": self.choice([None, 2]), "softcap": self.choice([None, 2.0])}
        division = {"packed_sequences": sequences if is_packed else None, "most_pages": most_pages}
        plan = Later(ExtendedAttention, *layouts, **scoring, **division)
        buffers = [Buffer(float32, plan().dst.size), *(self.strided(float32, layout) for layout in layouts), None]
        has_key_starts = is_packed and not most_pages
        further = (
            None if has_key_starts else self.ids(sequences, 0, plan().most_keys),
            self.choice([None, Buffer(float32, 4)]),
            self.starts(sequences, queries) if is_packed else None,
            self.starts(sequences, keys) if has_key_starts else None,
            most_pages and self.ids(sequences * most_pages, 0, pages - 1),
        )
        return Later(op, *buffers, *further, plan=plan), "plan"

    def starts(self, sequences, tokens):
        return Buffer(int64, sequences + 1, data.values(*sorted(self.randint(0, tokens) for _ in range(sequences + 1))))

    def experts(self, op):
        tokens, used, experts, n, k = self.sizes("tokens used experts n k").values()
        weight, rows = self.layout(experts, n, k), self.choice([(tokens, k), (tokens, used, k)])
        buffers = Buffer(float32, tokens * used * n), Buffer(float32, math.prod(rows)), self.strided(float32, weight)
        plan = Later(ExpertGemm, rows, (tokens, used), weight)
        return Later(op, *buffers, self.ids(tokens * used, 0, experts - 1), plan=plan), "plan"

    def sampling(self, op):
        rows, cols = self.size(), self.size() * self.size()
        options = {name: self.choice([2, self.ids(rows, 0, 5)]) for name in ("seed", "offset", "top_k")}
        shares = Buffer(float32, rows, integers(0, 1))
        options |= {name: self.choice([0.5, shares]) for name in ("temperature", "top_p", "min_p")}
        return Later(op, Buffer(int64, rows), Buffer(float32, rows * cols), rows=rows, cols=cols, **options), "rows"

    def reduction(self, op):
        sizes, dtype = self.sizes("outer dim inner"), float32 if op == "reduce_mean" else self.dtype()
        outer, dim, inner = sizes.values()
        src = Buffer(dtype, outer * dim * inner)
        if op == "top_k":
            k = self.randint(0, dim)
            values = Buffer(dtype, outer * k * inner)
            return Later(op, values, replace(values, dtype=int64), src, **sizes, k=k), "outer k inner"
        if op == "sort":
            return Later(op, replace(src), replace(src, dtype=int64), src, **sizes), "outer dim inner"
        if op.startswith("cumulative"):
            return Later(op, replace(src, dtype=dtype.summed), src, **sizes), "outer dim inner"
        result = int64 if "arg" in op else dtype.summed if op in ("reduce_sum", "reduce_prod") else dtype
        options = {"kind": self.choice(["max", "min"])} if op.endswith("reduce") else {}
        return Later(op, Buffer(result, outer * inner), src, **sizes, **options), "outer inner"

    def searching(self, op):
        count, other, dtype = self.size(), self.size(), self.dtype()
        if op == "nonzero":
            return Later(op, Buffer(int64, other), Buffer(xnpy.bool, count), count=count, found=other), "found"
        # Equal entries are in order however they are drawn.
        buffers = Buffer(int64, count), Buffer(dtype, other, integers(1, 1)), Buffer(dtype, count)
        return Later(op, *buffers, dim=other, count=count, right=self.random() < 0.5), "count"

    def resample(self, op):
        sizes = self.sizes("outer dim inner size taps")
        outer, dim, inner, size, taps = sizes.values()
        buffers = Buffer(float32, outer * size * inner), Buffer(float32, outer * dim * inner)
        return Later(op, *buffers, self.ids(size, -2, dim), Buffer(float32, taps * size), **sizes), "outer size inner"

    def convolution_axis(self, transposed):
        """A length, taps, stride, padding and dilation whose output is short, however far apart the taps are."""
        length, taps, far = self.randint(1, 6), self.randint(1, 3), self.choice(FAR)
        near = (length + 4, taps, self.randint(1, 3), self.randrange(3), self.randint(1, 2))
        if self.random() < 0.5:
            return near
        one_step = (1 if transposed else length + 2, taps, far, 0, 1)
        return self.choice([one_step, (length, 1, 1, 0, far), (length, 3, 1, far, far), (3, taps, far, far, 1)])

    def convolution(self, op):
        transposed, groups, batch = "transpose" in op, self.randint(1, 2), self.size()
        inputs, outputs = min(self.size(), 3), min(self.size(), 3)
        axes = [self.convolution_axis(transposed) for _ in range(int(op[-2]))]
        extents, taps, stride, padding, dilation = zip(*axes, strict=True)
        src = self.layout(batch, groups * inputs, *extents)
        weight = self.layout(*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *taps)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        if transposed:
            options["output_padding"] = tuple(self.randrange(min(step, 2)) for step in stride)
        plan = Later(ConvTranspose if transposed else Conv, src, weight, **options)
        buffers = Buffer(float32, plan().dst.size), self.strided(float32, src), self.strided(float32, weight)
        return Later(op, *buffers, self.choice([None, Buffer(float32, groups * outputs)]), plan=plan), "plan"

    def pool(self, op):
        shape = (self.size(), self.size(), self.randint(1, 6), self.randint(1, 6))
        window = tuple(self.choice([1, 2, 2, 3, 3, 16, self.choice(FAR)]) for _ in range(2))
        padding = tuple(each // 2 if each > 2 else self.randint(0, each // 2) for each in window)
        stride = self.choice([None, 1, 2, self.choice(FAR), (1, self.choice(FAR))])
        plan = Later(Pool, shape, window, stride=stride, padding=padding)
        return Later(op, Buffer(float32, plan().dst.size), Buffer(float32, math.prod(shape)), plan=plan), "plan"

    def upsample(self, op):
        old, new = "planes height width", "planes dst_height dst_width"
        if op.endswith("1d"):
            old, new = "rows width", "rows dst_width"
        sizes, dtype = self.sizes(f"{old} {new}"), self.dtype()
        buffers = (Buffer(dtype, math.prod(sizes[name] for name in names.split())) for names in (new, old))
        return Later(op, *buffers, **sizes), new

    def planned(self, formula, shape, *first_sources):
        program, rank = formula.program, len(shape)
        layouts = [*(self.layout(*shape, written=True) for _ in program.destinations), *first_sources]
        layouts += [self.layout(*shape[self.randrange(rank + 1) :]) for _ in program.sources[len(first_sources) :]]
        row_axes = self.randint(1, rank) if program.has_reductions else 0
        return Later(program_plan, *layouts, program=program, scalars=formula.scalars, row_axes=row_axes)

    def with_buffers(self, op, plan):
        return Later(op, *map(Buffer, plan().dtypes, [layout.stop for layout in plan().layouts]), plan=plan), "plan"

    def program(self, op):
        formula = self.choice([formulas.chain(float16), formulas.masked_softmax(float32)])
        return self.with_buffers(op, self.planned(formula, [self.size() for _ in range(self.randint(1, 3))]))

    def fused_product(self, op):
        call, _ = self.choice([self.gemm, self.convolution])(self.choice(["conv2d", "conv_transpose2d"]))
        product = call.parts["plan"]
        after = self.planned(formulas.bias_residual(float32), product().dst.shape, product().dst)
        return self.with_buffers(op, Later(FusedProduct, product, after))

    def spoiled_integer(self, value):
        kind = self.choice([np.int8, np.uint8, np.int32, np.int64, np.uint64])
        typed = kind(value if np.iinfo(kind).min <= value <= np.iinfo(kind).max else 100)
        huge = self.choice(HUGE)
        return self.choice([typed, typed, 0, -1, -value, value + 1, value - 1, huge, huge, -huge, np.int64(2**62)])

    def spoiled(self, value):
        if self.random() < 0.2:
            return self.choice(STRANGERS)
        if type(value) is int:
            return self.spoiled_integer(value)
        if type(value) is float:
            return self.choice([0.0, -value, math.nan, math.inf, -math.inf, 10**400, np.float32(0.25), 1])
        if type(value) is tuple and value and all(type(each) is int for each in value):
            axis = self.randrange(len(value))
            changed = (*value[:axis], self.spoiled_integer(value[axis]), *value[axis + 1 :])
            return self.choice([changed, changed, changed, list(value), value[1:], value * 2, value[::-1]])
        if isinstance(value, Buffer):
            wild = integers(*self.choice([(-12, 12), (-(2**63), 2**63 - 1), (2**32, 2**32 + 1)]))
            changes = [{"count": max(value.count - 1, 0)}, {"count": 0}, {"readonly": True}, {"foreign": True}]
            changes += [{"dtype": self.dtype(), "data": integers(0, 63)}]
            changes += [{"data": wild}] * 4 * (value.dtype is int64)
            return self.choice([Alias(0), Alias(self.randrange(4)), *(replace(value, **each) for each in changes)])
        return self.choice(STRANGERS)

    def call(self, op):
        call, extent = FAMILIES[op](self, op)
        for _ in range(self.choice([0, 1, 1, 1, 2, 3])):
            parts, key = self.choice(list(call.slots()))
            parts[key] = self.spoiled(parts[key])
        return call, extent.split()


FAMILIES = {
    op: family
    for family, ops in {
        Calls.storage: "alloc_uninit cst slice upload from_numpy to_numpy storage_len storage_is_empty",
        Calls.flat: "fill copy to_dtype unary inplace_unary binary bin_assign scale_add rand_uniform randn",
        Calls.elementwise: "copy_strided broadcast_binary compare where",
        Calls.transpose: "transpose",
        Calls.copy2d: "copy2d",
        Calls.assembly: "assemble",
        Calls.indexing: "gather index_select scatter_set scatter_add index_add",
        Calls.strided_indexing: "gather_strided scatter_strided",
        Calls.gemm: "gemm",
        Calls.scaled: "scaled_gemm",
        Calls.quantized: "quantize dequantize quantized_gemm",
        Calls.norm: "softmax rms_norm layer_norm add_rms_norm",
        Calls.gated: "gated_activation",
        Calls.rope_cache: "rope_and_cache",
        Calls.rope: "rope rope_i",
        Calls.causality: "apply_causality_mask",
        Calls.attention: "attention",
        Calls.extended_attention: "extended_attention",
        Calls.experts: "expert_gemm",
        Calls.sampling: "sample",
        Calls.reduction: "reduce arg_reduce reduce_sum reduce_max reduce_min reduce_argmax reduce_argmin reduce_mean "
        "reduce_prod cumulative_sum cumulative_prod top_k sort",
        Calls.searching: "nonzero search_sorted",
        Calls.resample: "resample",
        Calls.convolution: "conv1d conv2d conv_transpose1d conv_transpose2d",
        Calls.program: "run_program",
        Calls.fused_product: "fused_product",
        Calls.pool: "avg_pool2d max_pool2d",
        Calls.upsample: "upsample_nearest1d upsample_nearest2d",
    }.items()
    for op in ops.split()
}
