"""From a kernel's Python syntax to LLVM IR.

    entry        a kernel's declaration, and the entry point that unpacks its arguments
    helpers      a helper as a function of the module, one for each set of argument types
    statements   assignments, branches and loops
    expressions  names, calls, conditions and subscripts
    operators    arithmetic and comparisons, with the promotion of scalars
    variables    stack slots, and the checks that a variable is assigned and keeps its type
    values       what an expression can give, and its type
    source       a function's syntax tree, and errors that point into it

The language is a subset of Python: numbers, vectors, pointers, and tuples or NamedTuples of them; `if`, `while` and
`for` over a `range`; and calls. What is known while compiling is computed then, and a branch that it rules out is not
translated. A plain function runs once, even in a loop or a branch, so it must keep no state between its calls.
"""

from xnpy.kernels.cpu.frontend.entry import Translation, translate
from xnpy.kernels.cpu.frontend.source import KernelError, Source

__all__ = ["KernelError", "Source", "Translation", "translate"]
