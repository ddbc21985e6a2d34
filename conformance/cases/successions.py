"""Stories in which a call follows a similar one, whose padding, packed inputs or cached keys it must not use."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, label, story
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.choices import MODEL_DTYPES
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.fused import add_rms_norm
from xnpy.conformance.cases.fused_products import fused
from xnpy.conformance.cases.gemm import gemm_plan, product
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.programs import program_call
from xnpy.conformance.cases.quantized import packed_product
from xnpy.conformance.cases.reductions import along_axis
from xnpy.conformance.cases.scaled import scaled_product
from xnpy.conformance.cases.stories import WITH_A_WEIGHT, in_turn, inputs_of, is_quick, new_inputs, warm
from xnpy.conformance.cases.writers import WRITERS, by_copy, by_upload
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, bfloat16, float32, int8, int64
from xnpy.core.plans import Attention

_ALONG_AN_AXIS: Final[dict[str, dict[str, Any]]] = {
    "reduce_sum": {}, "reduce_max": {}, "reduce_argmax": {}, "cumulative_sum": {}, "sort": {}, "top_k": {"k": 5},
    "reduce": {"kind": "sum"}, "arg_reduce": {"kind": "max"},
}  # fmt: skip
_ON_ROWS: Final = ("softmax", "rms_norm", "layer_norm", "add_rms_norm", "gated_activation")
_STEPS: Final = 5


def _nearly_round(dtype: DType, fewer: int, shorter: int) -> Iterator[Call]:
    """Calls with `fewer` rows or channels than a round number, and rows that are `shorter`. Both may be padded."""
    for rows, cols in ((8 - fewer, 32 - shorter), (6 - fewer, 1088 - shorter)):
        for op in ("softmax", "rms_norm", "layer_norm"):
            yield row_op(op, dtype, label((rows, cols)), rows, cols, data.TYPICAL)
        yield add_rms_norm(dtype, (rows, cols), "apart", (0, 0, 0))
        yield program_call(formulas.masked_softmax(dtype), "", (rows, cols))
        for (op, options), sizes in itertools.product(_ALONG_AN_AXIS.items(), ((rows, cols, 1), (1, cols, rows))):
            yield along_axis(op, dtype, label(sizes), sizes, data.TYPICAL, **options)
    n, k = 64 - fewer, 128 - shorter
    for m in (1, 8 - fewer, 64 - fewer):
        yield from (product(dtype, (1, m, n, k), "dense", rhs) for rhs in ("dense", "transposed"))
        yield scaled_product(dtype, int8, (m, n, k), "rows")
        yield packed_product("q8_0", dtype, "{}", (m, n, 256 - 32 * shorter))
        yield fused(label((m, n, k)), gemm_plan((1, m, n, k)), formulas.bias_residual(dtype))
    for queries, keys in itertools.product((1, 32 - fewer), (32 - shorter, 1088 - shorter)):
        yield from (attend(dtype, (1, 2, 1, queries, keys, dim, dim)) for dim in (32, 64 - 8 * fewer))
    for op, groups in itertools.product(("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"), (1, 16 - fewer)):
        # The padded image keeps its size, so its border lies where the larger one had values.
        rank, channels = int(op[-2]), (16 - fewer, 16 - fewer, groups)
        shape: dict[str, Any] = {"size": (16 - 2 * shorter,) * rank, "kernel": (3,) * rank, "padding": shorter}
        yield convolve(op, dtype, label(channels), channels=channels, **shape)


def _after_a_larger_call(backend: Backend[Any], case: Call, random: Random, *larger: Call) -> None:
    """A slightly larger call goes first, on infinities or on NaNs, which even a factor of 0 does not hide."""
    operands = Operands(backend, case, draw(case, random))
    for earlier, value in itertools.product(larger, (math.inf, math.nan)):
        contents = draw(earlier, random)
        for each in contents.values():
            if each is not None and each.dtype == case.dtype.numpy:
                each.fill(value)
        Operands(backend, earlier, contents).call()
        operands.check(f"after {earlier.describe()} on {value}")


def _edited_before_a_product(backend: Backend[Any], case: Call, random: Random) -> None:
    """The result is written to before a product reads it, so no copy that was packed along the way may serve."""
    reading = product(case.dtype, (1, case.options["rows"], 64, case.options["cols"]), "dense", "transposed")
    operands, reader = Operands(backend, case, draw(case, random)), Operands(backend, reading, draw(reading, random))
    reader.placed[1] = operands.placed[0]
    for way, writer in WRITERS.items():
        operands.check("alone")
        in_turn(operands.call, new_inputs(reader, random, writer, [1]))
        reader.check(f"gemm after {way}")


def _after_another_weight(backend: Backend[Any], case: Call, random: Random) -> None:
    """One input meets two weights in turn, as for queries and keys, and is written to in between."""
    first, second = (Operands(backend, case, draw(case, random)) for _ in range(2))
    second.placed[1] = first.placed[1]
    for way, writer in WRITERS.items():
        in_turn(first.call, new_inputs(second, random, writer, [1]))
        second.check(f"after {way}")


def _with_one_other_input(backend: Backend[Any], case: Call, random: Random) -> None:
    """The call is made a few times, and again with another buffer for one input, while the first stays alive."""
    first, second = (Operands(backend, case, draw(case, random)) for _ in range(2))
    others = second.placed
    for key in inputs_of(case):
        warm(first)
        second.placed = first.placed | {key: others[key]}
        second.forget_arguments()
        second.check(f"with another argument {key}")


def _decoding(backend: Backend[Any], case: Call, random: Random) -> None:
    """The keys in use grow by one at each step, while the earlier ones change too, as when beams change places."""
    operands, whole = Operands(backend, case, draw(case, random), is_bare=True), case.options["plan"]
    batch, _, room, _ = whole.k.shape
    for used in range(room - _STEPS, room):
        new_inputs(operands, random, by_copy, (1, 2, 3))()
        if lengths := operands.placed.get(5):
            by_upload(backend, lengths, np.full(batch, used, np.int64))()
        plan = whole if lengths else Attention(whole.q, whole.k.narrow(2, 0, used), whole.v.narrow(2, 0, used))
        operands.check(f"with {used} keys", options={"plan": plan})


def cases(typical: Sequence[Call]) -> Iterator[Case]:
    for dtype in (float32, bfloat16):
        for case, *larger in zip(*(_nearly_round(dtype, *each) for each in ((3, 3), (1, 3), (3, 1))), strict=True):
            yield story(_after_a_larger_call, case, *larger)
    yield from (story(_edited_before_a_product, x) for x in typical if x.op in _ON_ROWS and x.id.endswith("typical"))
    yield from (story(_after_another_weight, x) for x in typical if x.op in WITH_A_WEIGHT and is_quick(x))
    yield from (story(_with_one_other_input, x) for x in typical if len(inputs_of(x)) > 1 and is_quick(x))
    for dtype, room in itertools.product(MODEL_DTYPES, (12, 260)):
        yield from (story(_decoding, attend(dtype, (2, 4, 2, 1, room, 64, 64), kv_len=x)) for x in (None, int64))
