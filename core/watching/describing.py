"""A call in the words of the program that made it."""

import collections
import sys
from types import FrameType
from typing import Final, NamedTuple

from xnpy.core import hooks
from xnpy.core.definition import layouts_in
from xnpy.core.dtypes import DType
from xnpy.core.graph.tracing import users_line
from xnpy.core.hooks import Call
from xnpy.core.layout import Shape, dense

_PACKAGES: Final = ("xnpy", "xnpy.nn")


class Description(NamedTuple):
    op: str
    """The protocol's name for it."""
    name: str
    """With its kind, and with the function that called it or the ops that were fused into it."""
    operands: tuple[tuple[DType, Shape], ...]
    """Destinations first. The dense ops know only how many elements they have."""
    line: str
    parts: tuple[tuple[str, str], ...]
    """For a fused kernel, the op and the line of each call that it stands for."""


def _public_function() -> str | None:
    """The function of `xnpy` or `xnpy.nn` that the program called."""
    packages = [vars(module) for name in _PACKAGES if (module := sys.modules.get(name))]
    found: str | None = None
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("xnpy."):
        name = frame.f_code.co_name
        if any(getattr(package.get(name), "__code__", None) is frame.f_code for package in packages):
            found = name
        frame = frame.f_back
    return found


def _name(call: Call, parts: tuple[tuple[str, str], ...]) -> str:
    if parts:
        counts = collections.Counter(op for op, _ in parts)
        return "fused " + " + ".join(op if count == 1 else f"{count} {op}" for op, count in counts.items())
    variants = (call.keywords[keyword] for keyword in ("kind", "format") if keyword in call.keywords)
    words, function = [call.method.op.name, *variants], _public_function()
    return " ".join(words) if function in (None, *words) else f"{function}: {' '.join(words)}"


def describe(call: Call) -> Description:
    """Describe a call. This reads the stack, so call it from the hook. A replayed call keeps its recorded line."""
    node, given = hooks.this_thread.replayed, (*call.arguments, *call.keywords.values())
    layouts = [(0, dense((given[1].size,)))] if call.method.op.name == "upload" else layouts_in(call)
    operands = tuple((given[i].dtype, layout.shape) for i, layout in layouts)
    line, parts = (node.line, node.parts) if node else (users_line(), ())
    name = node.name if node and node.within else _name(call, parts)
    return Description(call.method.op.name, name, operands, line, parts)
