"""LLVM IR, written as text. Instructions go to the end of the current block of the function that is being written."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Final, Protocol

from xnpy.kernels.cpu.target import Target

LIKELY: Final = "!prof !0"
PAST_THE_CACHE: Final = "!nontemporal !1"
_METADATA: Final = ('!0 = !{!"branch_weights", i32 99, i32 1}', "!1 = !{i32 1}")


class Typed(Protocol):
    @property
    def typed(self) -> str:
        """The value as an instruction's operand, such as "i64 %v3"."""


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.cycles = 0.0
        self.function_numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *self.definitions, *_METADATA])


class Block:
    """Instructions that run from first to last. The last one jumps or returns."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.lines: list[str] = []


class Function:
    """A function's body. Its first block holds only stack slots, where LLVM can turn them into registers."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._prefix, self._numbers = f"%v{next(module.function_numbers)}.", itertools.count()
        self._blocks: list[Block] = []
        self._slots = self.new_block()
        self._first = self.block = self.new_block()

    def new_name(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def append(self, instruction: str) -> None:
        # Each value's name says which function it belongs to.
        if instruction.count("%v") != instruction.count(self._prefix):
            raise TypeError("this uses a run-time value of another kernel or helper: pass it as an argument or result")
        self.block.lines.append(instruction)

    def new_block(self) -> Block:
        self._blocks.append(Block(f"b{next(self._numbers)}"))
        return self._blocks[-1]

    def new_slot(self, type: str) -> str:
        name = self.new_name()
        self._slots.lines.append(f"{name} = alloca {type}")
        return name

    def size(self) -> int:
        return sum(len(block.lines) for block in self._blocks)

    def define(self, head: str) -> None:
        """Add the finished function to its module. `head` is like "void @name(i64 %v2)"."""
        self._slots.lines.append(f"br label %{self._first.label}")
        # A block stays empty if no jump leads to it, as after an `if` whose branches both return.
        blocks = ["\n  ".join([f"{block.label}:", *block.lines]) for block in self._blocks if block.lines]
        self.module.definitions.append("\n".join([f"define {head} nounwind {{", *blocks, "}"]))


_current: Final[ContextVar[Function]] = ContextVar("function")
current: Final = _current.get


@contextlib.contextmanager
def writing(module: Module) -> Iterator[Function]:
    """Send instructions to a new function of `module`."""
    function = Function(module)
    token = _current.set(function)
    try:
        yield function
    finally:
        _current.reset(token)


def is_writing() -> bool:
    return _current.get(None) is not None


def target() -> Target:
    """The processor that the kernel is being compiled for."""
    return current().module.target


def emit(instruction: str) -> None:
    current().append(instruction)


def compute(instruction: str) -> str:
    """Emit an instruction that has a result, and return the result's name."""
    function = current()
    name = function.new_name()
    function.append(f"{name} = {instruction}")
    return name


def call(result_type: str, callee: str, arguments: Sequence[Typed]) -> str:
    """The name of the result, which is empty for "void"."""
    instruction = f"call {result_type} {callee}({', '.join(argument.typed for argument in arguments)})"
    if result_type != "void":
        return compute(instruction)
    emit(instruction)
    return ""


def call_external(result_type: str, name: str, *arguments: Typed) -> str:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    declarations = current().module.declarations
    if name not in declarations:
        types = ", ".join(_type_part(argument.typed) for argument in arguments)
        declarations[name] = f"declare {result_type} @{name}({types})"
    return call(result_type, f"@{name}", arguments)


def _type_part(operand: str) -> str:
    return operand[: operand.index(">") + 1] if operand.startswith("<") else operand.split()[0]


def new_block() -> Block:
    return current().new_block()


def continue_in(block: Block) -> None:
    current().block = block


def jump(block: Block) -> None:
    emit(f"br label %{block.label}")


def branch(condition: Typed, on_true: Block, on_false: Block, *, likely: bool = False) -> None:
    weights = f", {LIKELY}" if likely else ""
    emit(f"br {condition.typed}, label %{on_true.label}, label %{on_false.label}{weights}")


def merge(type: str, arrivals: Sequence[tuple[str, Block]]) -> str:
    """The value that belongs to whichever block jumped to the current one."""
    return compute(f"phi {type} " + ", ".join(f"[{value}, %{block.label}]" for value, block in arrivals))
