"""The cases have usable ids, and cover every op, dtype, kind and format."""

import collections
import hashlib
import itertools
import shlex

import pytest
from support import output_of

from xnpy import Backend
from xnpy.conformance import select_cases
from xnpy.conformance.case import Call
from xnpy.conformance.cases.choices import main_dtype
from xnpy.core import dtypes, kinds
from xnpy.core.formats import PACKABLE_FORMATS, QUANT_FORMATS
from xnpy.core.programs.program import STEP_KINDS
from xnpy.core.rules import OPS


def test_ids_are_unique_begin_with_the_op_and_need_no_quotes():
    cases = select_cases(large=True)
    assert [id for id, count in collections.Counter(each.id for each in cases).items() if count > 1] == []
    assert [each.id for each in cases if not each.id.startswith(f"{each.op}/{each.dtype}/")] == []
    assert [each.id for each in cases if shlex.quote(each.id) != each.id] == []


@pytest.mark.slow
def test_cases_are_the_same_in_another_process_which_imports_no_torch():
    script = """
import hashlib, sys
from xnpy import backend, conformance
cases = conformance.select_cases(large=True)
assert conformance.run_case(backend("numpy"), conformance.select_cases("gemm/bfloat16")[0]).outcome == "passed"
assert not {"torch", "pytest", "gguf"} & set(sys.modules)
print(hashlib.sha256(repr([(each.id, each.describe()) for each in cases]).encode()).hexdigest())
"""
    ours = repr([(each.id, each.describe()) for each in select_cases(large=True)])
    assert output_of(script, PYTHONHASHSEED=12345) == hashlib.sha256(ours.encode()).hexdigest()


def test_newer_products_do_not_displace_the_one_that_the_refusals_break():
    (case,) = select_cases("quantized_gemm/float32/refuses-read-only-dst")
    assert case.options == {"format": "q4_0", "m": 1, "n": 67, "k": 96}


FLOAT_OPS = {
    "rand_uniform", "randn", "gemm", "quantize", "dequantize", "quantized_gemm", "softmax", "rms_norm", "layer_norm",
    "rope", "rope_i", "apply_causality_mask", "attention", "reduce_mean", "conv1d", "conv2d", "conv_transpose1d",
    "conv_transpose2d", "avg_pool2d", "max_pool2d", "add_rms_norm", "gated_activation", "rope_and_cache",
    "scaled_gemm", "fused_product", "resample", "extended_attention", "expert_gemm", "sample",
}  # fmt: skip
NUMBER_OPS = {"unary", "inplace_unary", "scale_add", "scatter_add", "index_add"}
MOVING_OPS = {
    "alloc_uninit", "slice", "upload", "from_numpy", "cst", "to_numpy", "storage_len", "storage_is_empty", "fill",
    "copy", "to_dtype", "where", "copy_strided", "transpose", "copy2d", "gather", "index_select", "scatter_set",
    "upsample_nearest1d", "upsample_nearest2d", "run_program", "gather_strided", "scatter_strided", "assemble",
}  # fmt: skip


def test_every_op_has_cases_in_every_dtype_that_it_takes():
    found = collections.defaultdict(set)
    for each in select_cases():
        if not getattr(each, "raises", None):
            found[each.op].add(each.dtype)
    assert set(found) >= Backend.__abstractmethods__ | set(OPS)
    wanted = dict.fromkeys(OPS, dtypes.COMPUTABLE) | {"nonzero": {dtypes.bool_}}
    for ops, taken in (FLOAT_OPS, dtypes.FLOATS), (NUMBER_OPS, dtypes.NUMBERS), (MOVING_OPS, dtypes.ALL):
        wanted |= dict.fromkeys(ops, taken)
    assert {op: found[op] for op in OPS} == wanted


def test_every_op_that_computes_has_a_past_in_some_cases():
    computing = {name for name, op in OPS.items() if op.writes != 0} - {"upload"}
    for story in ("repeated", "replayed", "overwritten", "on-threads", "frees", "rewritten", "reallocated"):
        without_inputs = {"fill"} if story in ("rewritten", "reallocated") else set()
        found = {each.op for each in select_cases(f"/{story},typical") if each.dtype is main_dtype(each.op)}
        assert found == computing - without_inputs


def test_every_optional_member_has_cases():
    assert {each.op for each in select_cases()} >= {"lend", "borrow", "adopt", "memory_stats", "release_memory"}


def test_every_op_has_refusals():
    assert {each.op for each in select_cases("/refuses-")} == set(OPS)


@pytest.mark.parametrize(
    ("op", "option", "values"),
    [
        ("unary", "kind", kinds.UNARY_KINDS),
        ("inplace_unary", "kind", kinds.UNARY_KINDS),
        ("binary", "kind", kinds.BINARY_KINDS),
        ("bin_assign", "kind", kinds.BINARY_KINDS),
        ("broadcast_binary", "kind", kinds.BINARY_KINDS),
        ("compare", "kind", kinds.COMPARE_KINDS),
        ("reduce", "kind", kinds.REDUCE_KINDS),
        ("arg_reduce", "kind", kinds.ARG_REDUCE_KINDS),
        ("quantize", "format", PACKABLE_FORMATS),
        *((op, "format", QUANT_FORMATS) for op in ("dequantize", "quantized_gemm")),
    ],
)
def test_every_kind_and_format_has_cases_in_every_float(op, option, values):
    calls = [each for each in select_cases() if each.op == op and isinstance(each, Call)]
    assert {(each.dtype, each.options[option]) for each in calls} >= set(itertools.product(dtypes.FLOATS, values))


def test_few_programs_hold_every_kind_of_step():
    programs = {program for each in select_cases() if isinstance(each, Call) for program in each.programs}
    for dtype in (dtypes.float32, dtypes.float64):
        assert {kind for each in programs if dtype in each.sources for kind in each.kinds} >= set(STEP_KINDS) - {
            "max",
            "min",
            *kinds.BIT_STEP_KINDS,
        }
    assert {kind for each in programs for kind in each.kinds} == set(STEP_KINDS)
    assert len(programs) <= 85


def test_large_cases_come_only_on_request():
    assert not any(each.large for each in select_cases())
    assert len(select_cases(large=True)) > len(select_cases())
