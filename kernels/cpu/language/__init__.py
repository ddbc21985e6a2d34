"""The vector language that CPU kernels are written in.

A function marked `@kernel` or `@helper` is translated by the front end, so its loops and branches run when the kernel
does. Any other function that it calls runs once, as plain Python, while the kernel compiles, and each operation on a
`Vec` or a `Pointer` there emits an instruction in place. So a loop in a plain function unrolls, and an `if` on a dtype
or a kind costs nothing at run time.
"""

from xnpy.kernels.cpu.language.control import choose
from xnpy.kernels.cpu.language.declarations import Chosen, Data, Int64s, Rest, Result, costs, helper, kernel
from xnpy.kernels.cpu.language.instructions import (
    byte_products,
    call_entry,
    end_streaming,
    libm,
    spin_hint,
    times_sign,
    yield_thread,
)
from xnpy.kernels.cpu.language.ir import target
from xnpy.kernels.cpu.language.pointers import Pointer
from xnpy.kernels.cpu.language.vectors import Operand, Vec, any_lane, as_vec, constant, extreme, lane_numbers, select

__all__ = [
    "Chosen", "Data", "Int64s", "Operand", "Pointer", "Rest", "Result", "Vec", "any_lane", "as_vec", "byte_products",
    "call_entry", "choose", "constant", "costs", "end_streaming", "extreme", "helper", "kernel", "lane_numbers", "libm",
    "select", "spin_hint", "target", "times_sign", "yield_thread",
]  # fmt: skip
