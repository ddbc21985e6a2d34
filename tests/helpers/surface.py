"""The public surface as lines of text. Run this file to record additions in surface.txt; it refuses a break."""

import argparse
import ast
import enum
import importlib
import inspect
import re
import sys
import textwrap
import typing
from pathlib import Path

from declared_types import Declarations

ROOT = Path(__file__).parents[2]
SNAPSHOT = ROOT / "tests/compatibility/surface.txt"
MODULES = (
    "xnpy", "xnpy.nn", "xnpy.plugin", "xnpy.conformance", "xnpy.backends.cpu", "xnpy.backends.cuda",
    "xnpy.backends.numpy", "xnpy.onnx",
)  # fmt: skip
PROGRAMS = {"xnpy": "xnpy.cli"} | {f"{name}.py": name for name in ("llama", "whisper", "resnet", "serve", "embed")}
MADE_BY_XNPY = {
    "Compiled", "CpuStorage", "CudaStorage", "DType", "Event", "Model", "NumpyStorage", "Outcome", "Port", "Report",
    "Result",
}  # fmt: skip
"""Their constructors are private."""
TYPED = " :: "
"""Stands between a name and its annotations."""
OF_A_CASE = ("id", "op", "dtype")
# What Python itself puts in a class, which differs between its versions.
_MACHINERY = {
    "__init__", "__new__", "__repr__", "__str__", "__init_subclass__", "__subclasshook__", "__class_getitem__",
    "__getstate__", "__setstate__", "__getnewargs__", "__setattr__", "__delattr__", "__replace__", "__del__",
    "__post_init__",
}  # fmt: skip


def _signature(function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _assigned_in(init):
    if inspect.isfunction(init) and init.__code__.co_filename.startswith(str(ROOT)):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.attr


def _members(cls, described):
    """Those of the class and of its private bases."""
    found = {}
    for owner in cls.__mro__[::-1]:
        if owner.__module__.startswith("xnpy") and not any(owner in other.__mro__ for other in described):
            found |= dict.fromkeys(vars(owner).get("__annotations__", ())) | dict(vars(owner))
            found |= dict.fromkeys(_assigned_in(vars(owner).get("__init__")))
    found |= getattr(cls, "__members__", {}) | dict.fromkeys(["name"] * issubclass(cls, enum.Enum))
    for name, member in sorted(found.items()):
        is_method = inspect.isfunction(getattr(member, "__func__", member))
        is_operator = (is_method or isinstance(member, property)) and name.endswith("__") and name not in _MACHINERY
        if (is_operator or not name.startswith("_")) and not any(hasattr(other, name) for other in described):
            yield name + (_signature(getattr(cls, name), inspect.isfunction(member)) if is_method else "")


def _class(path, cls, public, declarations):
    described = [base for base in cls.__mro__[1:] if base in public]
    has_init = inspect.isfunction(cls.__init__)
    if inspect.isabstract(cls) or cls.__name__ in MADE_BY_XNPY:
        yield path
    else:
        yield path + (_signature(cls.__init__, 1) if has_init else "()" * hasattr(cls, "synchronize"))
        yield from (f"{path}.__init__{TYPED}{each}" for each in declarations.of_member(cls, "__init__"))
    bases = [base for base in cls.__mro__[1:-1] if base in public or base.__module__ == "builtins"]
    yield from (f"{path} is a {base.__name__}" for base in bases)
    if hasattr(cls, "_fields"):
        yield f"{path} unpacks to {', '.join(cls._fields)}"
    if inspect.isabstract(cls):
        yield f"{path} requires {', '.join(sorted(cls.__abstractmethods__))}"
    for member in _members(cls, described):
        name = member.partition("(")[0]
        yield f"{path}.{member}"
        yield from (f"{path}.{name}{TYPED}{each}" for each in declarations.of_member(cls, name))


def _flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield f"$ {command} {name}"
                yield from _flags(f"{command} {name}", child)
        elif not isinstance(action, argparse._HelpAction):
            for name in action.option_strings or [action.metavar or action.dest.upper()]:
                yield f"$ {command} {name}" + " required" * (action.required and action.nargs != "*")
                yield from (f"$ {command} {name} {choice}" for choice in action.choices or ())
                if action.nargs != 0 and action.default not in (None, "", []):
                    yield f"$ {command} {name} defaults to {action.default}"


def current():
    modules = map(importlib.import_module, MODULES)
    names = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    classes = {value: path for path, value in reversed(names.items()) if inspect.isclass(value)}
    lines, declarations = [], Declarations({path.rpartition(".")[2] for path in names})
    for path, value in names.items():
        if inspect.isclass(value) and classes.get(value) == path:
            lines += _class(path, value, classes, declarations)
        else:
            lines.append(path + (_signature(value) if inspect.isfunction(inspect.unwrap(value)) else ""))
            if typing.get_origin(value) is typing.Literal:
                lines += [f"{path} allows {choice}" for choice in typing.get_args(value)]
        lines += [f"{path}{TYPED}{each}" for each in declarations.of_name(*path.rsplit(".", 1))]
    kinds = typing.get_args(names["xnpy.conformance.Case"])
    shared = [name for name in OF_A_CASE if all(name in kind.__annotations__ for kind in kinds)]
    lines += [f"xnpy.conformance.Case.{name}" for name in shared]
    for command, module in PROGRAMS.items():
        lines += _flags(command, importlib.import_module(module).arguments())
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "backends").rglob("*.py"))
    return lines + [f"$ {name}=" for name in sorted(set(re.findall(r'"(XNPY_\w+)"', sources)))]


def _parameters(signature):
    """The positional parameters in order and the keywords by name, each with its default."""
    found = ast.parse(f"def f({signature}: pass").body[0].args
    ordered = [*[None] * len(found.posonlyargs), *(each.arg for each in found.args)]
    defaults = [*[None] * (len(ordered) - len(found.defaults)), *map(ast.unparse, found.defaults)]
    keywords = {
        each.arg: value and ast.unparse(value) for each, value in zip(found.kwonlyargs, found.kw_defaults, strict=True)
    }
    return list(zip(ordered, defaults, strict=True)), keywords | {"*": found.vararg and "*", "**": found.kwarg and "**"}


def _only_adds_options(old, new):
    (was, had), (ordered, keywords) = _parameters(old), _parameters(new)
    added = [default for _, default in ordered[len(was) :]] + [keywords[name] for name in keywords.keys() - had.keys()]
    return ordered[: len(was)] == was and had.items() <= keywords.items() and None not in added


def _only_adds_types(old, new):
    (was, returned), (now, returns) = (line.partition(TYPED)[2].rpartition("-> ")[::2] for line in (old, new))
    remaining = iter(now.strip().split("; "))
    return returns == returned and all(each in remaining for each in was.strip().split("; ") if each)


def breaks(old, new):
    """The lines of `old` that `new` does not keep, and what it newly demands."""
    signatures = dict(line.split("(", 1) for line in new if "(" in line and TYPED not in line)

    def is_kept(line):
        if TYPED in line:
            start = line.partition(TYPED)[0] + TYPED
            return any(_only_adds_types(line, each) for each in new if each.startswith(start))
        path, _, signature = line.partition("(")
        # Plugins override the protocol's methods, so those cannot even gain an option.
        may_grow = signature and path in signatures and not path.startswith("xnpy.Backend.")
        return line in new or (may_grow and _only_adds_options(signature, signatures[path]))

    def is_new_demand(line):
        command = line.rsplit(" ", 2)[0]
        return line.endswith(" required") and line not in old and any(each.startswith(command) for each in old)

    return [line for line in old if not is_kept(line)] + list(filter(is_new_demand, new))


def recorded():
    return SNAPSHOT.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    sys.path[:0] = [str(ROOT / "src"), str(ROOT / "examples")]
    if broken := breaks(recorded(), lines := current()):
        sys.exit("\n".join(["This would break programs that use:", *broken]))
    SNAPSHOT.write_text("\n".join(lines) + "\n", encoding="utf-8")
