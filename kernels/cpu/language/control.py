"""Branches and loops at run time, for plain functions, whose own `if` and `for` run while the kernel compiles."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.vectors import Operand, Vec, as_vec

Outcome = TypeVar("Outcome", bound=Vec | None)


def choose(
    condition: Vec | bool, usual: Callable[[], Outcome], rare: Callable[[], Outcome], *, likely: bool = True
) -> Outcome:
    """`usual() if condition else rare()`, on a scalar condition. If that is `likely`, LLVM favours the first."""
    if isinstance(condition, bool):
        return usual() if condition else rare()
    usual_block, rare_block, after = ir.new_block(), ir.new_block(), ir.new_block()
    ir.branch(condition, usual_block, rare_block, likely=likely)

    def run(block: ir.Block, body: Callable[[], Outcome]) -> tuple[Outcome, ir.Block]:
        ir.continue_in(block)
        outcome = body()
        ir.jump(after)
        return outcome, ir.current().block

    first, first_end = run(usual_block, usual)
    second, second_end = run(rare_block, rare)
    ir.continue_in(after)
    if first is None or second is None:
        return first
    if (first.dtype, first.lanes) != (second.dtype, second.lanes):
        raise TypeError(f"one branch gives {first}, and the other {second}")
    return cast(Outcome, first.like(ir.merge(first.type, [(first.name, first_end), (second.name, second_end)])))


@contextlib.contextmanager
def counting(start: Operand, stop: Operand, step: int = 1) -> Iterator[Vec]:
    """Repeat the body of the `with` for each int64 from `start` up to `stop`."""
    before, following = ir.current().block, ir.current().new_name()
    test, body, advance, after = ir.new_block(), ir.new_block(), ir.new_block(), ir.new_block()
    ir.jump(test)
    ir.continue_in(test)
    index = Vec(ir.merge("i64", [(as_vec(start).name, before), (following, advance)]), "int64")
    ir.branch(index < stop, body, after)
    ir.continue_in(body)
    yield index
    ir.jump(advance)
    ir.continue_in(advance)
    ir.emit(f"{following} = add nsw {index.typed}, {step}")
    ir.jump(test)
    ir.continue_in(after)
