"""The vector language that CPU kernels are written in.

A function marked `@kernel` or `@helper` is translated by the front end, so its loops and branches run when the kernel
does. Any other function that it calls runs once, as plain Python, while the kernel compiles, and each operation on a
`Vec` or a `Pointer` there emits an instruction in place. So a loop in a plain function unrolls, and an `if` on a dtype
or a kind costs nothing at run time.
"""

from xnpy.kernels.cpu.language.byte_vectors import ByteDots, look_up, wants_signed_codes
from xnpy.kernels.cpu.language.control import choose, counting
from xnpy.kernels.cpu.language.declarations import Chosen, Data, Int64s, Parameters, Rest, Result, costs, helper, kernel
from xnpy.kernels.cpu.language.encodings import converted
from xnpy.kernels.cpu.language.instructions import (
    add_pair_products,
    call_entry,
    end_streaming,
    keep_order,
    libm,
    spin_hint,
    trailing_zeros,
    yield_thread,
)
from xnpy.kernels.cpu.language.ir import target
from xnpy.kernels.cpu.language.pointers import Pointer, on_stack, pointer_at, stack_words
from xnpy.kernels.cpu.language.vectors import (
    Operand,
    Vec,
    any_lane,
    as_vec,
    constant,
    extreme,
    joined,
    lane_numbers,
    listed,
    select,
)

__all__ = [
    "ByteDots", "Chosen", "Data", "Int64s", "Operand", "Parameters", "Pointer", "Rest", "Result", "Vec",
    "add_pair_products", "any_lane", "as_vec", "call_entry", "choose", "constant", "converted", "costs", "counting",
    "end_streaming", "extreme", "helper", "joined", "keep_order", "kernel", "lane_numbers", "libm", "listed", "look_up",
    "on_stack", "pointer_at", "select", "spin_hint", "stack_words", "target", "trailing_zeros", "wants_signed_codes",
    "yield_thread",
]  # fmt: skip
