"""A program as a CUDA struct, in the form that program.cuh describes."""

import itertools
from collections.abc import Iterator
from typing import Final

from xnpy.core.dtypes import float64
from xnpy.core.kinds import MIRRORED
from xnpy.core.programs.program import Program

_MERGES: Final = {"sum": "add", "max": "maximum", "min": "minimum"}


def _statements(program: Program) -> Iterator[str]:
    destination, source = itertools.count(), itertools.count(len(program.destinations))
    scalar, total = itertools.count(), itertools.count()
    for position, (kind, dtype, operands) in enumerate(program.steps):
        values = ", ".join(f"v{i}" for i in operands)
        if kind == "store":
            yield f"io.template store<{next(destination)}>({values});"
            continue
        if kind == "load":
            value = f"io.template load<{next(source)}>()"
        elif kind == "scalar":
            value = f"io.template scalar<{next(scalar)}, Compute<{dtype}>>()"
        elif kind == "cast":
            value = f"widen(convert<{dtype}>({values}))"
        elif kind in _MERGES:
            value = f"io.template total<{next(total)}>({values})"
        elif kind in MIRRORED:
            value = f"Op::{MIRRORED[kind]}::of(v{operands[1]}, v{operands[0]})"
        else:
            value = f"Op::{kind}::of({values})"
        yield f"const Compute<{dtype}> v{position} = {value};"


def _reduced_buffers(program: Program) -> int:
    """A bit for each buffer that a reduction depends on."""
    source, needs, found = itertools.count(len(program.destinations)), list[int](), 0
    for kind, _, operands in program.steps:
        needs.append(1 << next(source) if kind == "load" else 0)
        for i in operands:
            needs[-1] |= needs[i]
        found |= needs[-1] if kind in _MERGES else 0
    return found


def source_of(program: Program, name: str) -> str:
    reductions = [step for step in program.steps if step.kind in _MERGES]
    lines = [
        f"using Buffers = Types<{', '.join(map(str, program.destinations + program.sources))}>;",
        f"using Total = {'float64' if any(step.dtype is float64 for step in reductions) else 'float32'};",
        f"using Reductions = Types<{', '.join(f'Op::{_MERGES[step.kind]}' for step in reductions)}>;",
        f"static constexpr int WRITES = {len(program.destinations)}, REDUCED = {_reduced_buffers(program):#b};",
        "template <typename Io> static INLINE void apply(Io& io) {",
        *(f"    {statement}" for statement in _statements(program)),
        "}",
    ]
    return "\n    ".join([f"struct {name} {{", *lines]) + "\n};\n"
