"""The annotations of a public name as a type checker reads them: from the source, with private aliases written out."""

import ast
import copy
import functools
import importlib
import inspect


@functools.cache
def _tree(module):
    return ast.parse(inspect.getsource(importlib.import_module(module)))


def _statements(body):
    """Also those under `if TYPE_CHECKING`."""
    for node in body:
        yield from _statements(node.body) if isinstance(node, ast.If) else [node]


def _defining(body, name):
    return [
        node
        for node in _statements(body)
        if name in (getattr(node, "name", None), getattr(getattr(node, "target", None), "id", None))
    ]


def _find(module, name):
    """The module that defines a name, and its statements there."""
    for node in _statements(_tree(module).body):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("xnpy") and node.module != module:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find(node.module, alias.name)
    return module, _defining(_tree(module).body, name)


def _is_alias(node):
    return isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias"


class Declarations:
    def __init__(self, public_names):
        self._public = public_names

    def _text(self, module, annotation, open_aliases=()):
        declarations = self

        class Expand(ast.NodeTransformer):
            def visit_Subscript(self, node):
                # A generic alias is always used with its own type variable.
                generic = self.visit(node.value)
                return self.generic_visit(node) if generic is node.value else generic

            def visit_Name(self, node):
                home, found = _find(module, node.id)
                if node.id in (*declarations._public, *open_aliases) or not (found and _is_alias(found[0])):
                    return node
                return ast.Name(declarations._text(home, found[0].value, (*open_aliases, node.id)))

        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            annotation = ast.parse(annotation.value, mode="eval").body
        return ast.unparse(Expand().visit(copy.deepcopy(annotation))) if annotation else "?"

    def _function(self, module, node):
        """The names of positional-only parameters are left out, as they may change."""
        arguments, text = node.args, functools.partial(self._text, module)
        named = {"": arguments.args + arguments.kwonlyargs, "*": [arguments.vararg], "**": [arguments.kwarg]}
        parts = [text(each.annotation) for each in arguments.posonlyargs if each.annotation]
        for stars, group in named.items():
            parts += [f"{stars}{each.arg}: {text(each.annotation)}" for each in group if each and each.annotation]
        return f"{'; '.join(parts)} -> {text(node.returns)}".strip()

    def _of(self, module, nodes):
        overloads = [node for node in nodes if "overload" in map(ast.unparse, getattr(node, "decorator_list", ()))]
        for node in overloads or nodes:
            if isinstance(node, ast.FunctionDef):
                yield self._function(module, node)
            elif isinstance(node, ast.ClassDef):
                yield from (self._text(module, base) for base in node.bases if isinstance(base, ast.Subscript))
            elif not _is_alias(node):
                yield self._text(module, node.annotation)
            elif "Literal" not in (text := self._text(module, node.value)):
                # A literal's choices may grow, and have lines of their own.
                yield text

    def of_name(self, module, name):
        """A function's signatures, a class's generic bases, a constant's type, or what an alias stands for."""
        return list(self._of(*_find(module, name)))

    def of_member(self, cls, name):
        for owner in cls.__mro__:
            if owner.__module__.startswith("xnpy"):
                module, (node, *_) = _find(owner.__module__, owner.__name__)
                assigned = [
                    each
                    for each in ast.walk(node)
                    if isinstance(each, ast.AnnAssign) and ast.unparse(each.target) == f"self.{name}"
                ]
                if found := _defining(node.body, name) or assigned:
                    return list(self._of(module, found))
        return []
