"""A function's syntax tree, and errors that point into it."""

import ast
import functools
import linecache
import traceback
from pathlib import Path
from types import FunctionType
from typing import Final, NamedTuple

_OWN_FOLDERS: Final = (Path(__file__).parent, Path(__file__).parent.with_name("language"))


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {text}'


class KernelError(Exception):
    """A kernel that cannot be compiled. `places` runs from the kernel, through each call, to the line at fault."""

    def __init__(self, problem: str, places: list[Place]) -> None:
        super().__init__(problem, places)
        self.problem, self.places = problem, places

    def __str__(self) -> str:
        return "\n".join([self.problem, *map(str, self.places)])


class Source:
    """The definition of a kernel or helper."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.file, line = function.__code__.co_filename, function.__code__.co_firstlineno
        definitions = _definitions("".join(linecache.getlines(self.file, function.__globals__)))
        place = Place(self.file, line, function.__name__)
        if function.__code__.co_name == "<lambda>":
            raise KernelError("a kernel or helper must be a `def`", [place])
        if line not in definitions or definitions[line].name != function.__code__.co_name:
            raise KernelError("a kernel is compiled from its source file, which is missing or has changed", [place])
        self.tree = definitions[line]

    def refusal(self, problem: str) -> KernelError:
        """An error about the function as a whole, which points at its `def`."""
        return KernelError(problem, [Place(self.file, self.tree.lineno, self.function.__name__)])

    def locate(self, error: Exception, node: ast.stmt | ast.expr) -> KernelError:
        """`error`, which came from translating `node`, with that line at the start of its places."""
        place = Place(self.file, node.lineno, self.function.__name__)
        if not isinstance(error, KernelError):
            located = KernelError(_problem(error), [place, *_plain_functions(error)])
            located.__cause__ = error
            return located
        # The nodes around the one at fault see the error too, and the innermost is the most exact.
        first = error.places[0]
        if (first.file, first.function) != (place.file, place.function):
            error.places.insert(0, place)
        return error


@functools.cache
def _definitions(text: str) -> dict[int, ast.FunctionDef]:
    """A file's functions by the line that they start on, which is that of their first decorator."""
    found = {}
    nodes: list[ast.AST] = [ast.parse(text)]
    while nodes:
        node = nodes.pop()
        # Expressions are most of a file, and hold no `def`.
        nodes += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        if isinstance(node, ast.FunctionDef):
            found[node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
    return found


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "a kernel cannot use recursion that depends on run-time values"
    return f"there is no entry {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__


def _plain_functions(error: Exception) -> list[Place]:
    """The lines of the plain functions that were running when `error` was raised, each once."""
    places = (
        Place(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    return [place for place in dict.fromkeys(places) if Path(place.file).parent not in _OWN_FOLDERS]
