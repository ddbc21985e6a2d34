"""Steps that need a particular instruction of the processor, or a function from outside the kernel."""

import sys
from types import SimpleNamespace
from typing import Any, Final

from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.control import counting
from xnpy.kernels.cpu.language.pointers import Pointer, on_stack, pointer_at
from xnpy.kernels.cpu.language.vectors import Operand, Vec, as_vec, constant, joined

_LIBM_OPERANDS: Final = {
    "atan2": 2, "cos": 1, "erf": 1, "erfc": 1, "exp": 1, "expm1": 1, "fmod": 2, "log": 1, "pow": 2, "sin": 1,
}  # fmt: skip
"""The functions that kernels may call. The loader would bind a name that it cannot find to address 0."""


def libm(name: str, x: Vec, *more: Operand) -> Vec:
    """A C library function, called for one lane after another."""
    if name not in _LIBM_OPERANDS:
        raise ValueError(f"libm takes one of {', '.join(_LIBM_OPERANDS)}, got {name!r}")
    if not x.is_float or 1 + len(more) != _LIBM_OPERANDS[name]:
        raise TypeError(f"{name} takes {_LIBM_OPERANDS[name]} of float32 or float64, got {1 + len(more)} of {x.dtype}")
    lanes, others = on_stack(x), [on_stack(as_vec(other).to(x.dtype).splat(x.lanes)) for other in more]
    function = f"{name}f" if x.dtype == "float32" else name
    with counting(0, x.lanes) as index:
        lane = lanes[index]
        lanes[index] = lane.like(ir.call_external(lane.type, function, lane, *(other[index] for other in others)))
    return lanes.read(x.lanes)


def trailing_zeros(x: Vec) -> Any:
    return x.like(ir.call_external(x.type, f"llvm.cttz.i{x.bits}", x, constant(False, "mask")))


def add_pair_products(pairs: Vec, factors: Vec, total: Vec) -> Vec:
    """Each uint32 holds two bfloat16. Adds the product of the high ones, then of the low ones, flushing subnormals."""
    factors = factors.splat(pairs.lanes)
    if total.lanes > 16:
        return joined(list(map(add_pair_products, pairs.halves(), factors.halves(), total.halves())))
    names = (ir.compute(f"bitcast {each.typed} to <32 x bfloat>") for each in (pairs, factors))
    operands = (SimpleNamespace(typed=f"<32 x bfloat> {name}") for name in names)
    return total.like(ir.call_external(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *operands))


def call_entry(entry: Operand, block: Operand, start: Operand, stop: Operand, scratch: Pointer) -> None:
    """Call another kernel, given the addresses of its entry point and of its arguments."""
    ir.call("void", pointer_at(entry, "uint8").name, [pointer_at(block, "int64"), as_vec(start), as_vec(stop), scratch])


def keep_order() -> None:
    """Stop LLVM from moving loads, stores and prefetches past this point. It is no instruction."""
    ir.emit('fence syncscope("singlethread") seq_cst')


def end_streaming() -> None:
    """On x86, other threads may not see streamed stores until this."""
    if ir.target().architecture == "x86-64":
        ir.call_external("void", "llvm.x86.sse.sfence")


def spin_hint() -> None:
    """Tell the processor that this is a wait loop."""
    if ir.target().architecture == "x86-64":
        ir.call_external("void", "llvm.x86.sse2.pause")
    elif ir.target().architecture == "arm64":
        ir.call_external("void", "llvm.aarch64.hint", constant(1, "int32"))


def yield_thread() -> None:
    ir.call_external("i32", "SwitchToThread" if sys.platform == "win32" else "sched_yield")
