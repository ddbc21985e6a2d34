"""The files of a new backend package.

Its backend is made from the NumPy backend's source, so that the starting point cannot drift from tested code.
"""

import ast
import re
import string
import textwrap
import tomllib
from importlib import resources
from typing import Final

import xnpy
from xnpy import plugin

_LINE_LENGTH: Final = 120

_TEMPLATES: Final = {
    ".gitignore": "gitignore.in",
    "README.md": "README.md.in",
    "expected_failures.txt": "expected_failures.txt.in",
    "pyproject.toml": "pyproject.toml.in",
    "src/$package/__init__.py": "init.py.in",
    "tests/test_backend.py": "test_backend.py.in",
    "tests/test_conformance.py": "test_conformance.py.in",
}


def package_of(name: str) -> str:
    """The import name. Its prefix keeps a backend called `jax` from hiding the library that it is built on."""
    return "xnpy_" + name.lower().replace("-", "_").removeprefix("xnpy_")


def render(name: str) -> dict[str, str]:
    """The text of each file, by its path within the new folder."""
    package = package_of(name)
    stem = "".join(word[0].upper() + word[1:] for word in re.split("[-_]", name))
    fields = {"name": name, "package": package, "distribution": package.replace("_", "-"), "stem": stem}

    def filled(text: str) -> str:
        return string.Template(text).substitute(fields, version=xnpy.__version__)

    files = {filled(path): filled(_read(template)) for path, template in _TEMPLATES.items()}
    return {**files, f"src/{package}/py.typed": "", f"src/{package}/backend.py": _backend(name, stem)}


def _read(template: str) -> str:
    return resources.files(__name__).joinpath(template).read_text(encoding="utf-8")


def _backend(name: str, stem: str) -> str:
    source = resources.files("xnpy.backends.numpy").joinpath("__init__.py").read_text(encoding="utf-8")
    source = _on_public_names(_with_notes(source))
    source = re.sub(r"\bNumpy(?=Backend\b|Storage\b)", stem, source).replace('return "numpy"', f'return "{name}"')
    summary = f'"""The {name} backend. It starts as plain NumPy; each TODO marks a part to replace."""'
    return _rewrapped(re.sub(r'\A""".*?"""', summary, source, count=1, flags=re.DOTALL))


def _with_notes(source: str) -> str:
    notes, lines = tomllib.loads(_read("notes.toml")), source.splitlines()
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    # From the bottom up, so that the line numbers stay true.
    for cls in reversed(classes):
        for member in reversed(cls.body):
            if isinstance(member, ast.FunctionDef):
                member_name = member.name
                first = min((each.lineno for each in member.decorator_list), default=member.lineno)
            elif isinstance(member, ast.Assign):
                member_name, first = ast.unparse(member.targets[0]), member.lineno
            else:
                continue
            if note := notes.get(cls.name, {}).get(member_name):
                wrapped = textwrap.wrap(f"TODO: {' '.join(note.split())}", _LINE_LENGTH - len("    # "))
                lines[first - 1 : first - 1] = [f"    # {line}" for line in wrapped]
    return "\n".join([*lines, ""])


def _on_public_names(source: str) -> str:
    source = re.sub(r"\bhost\.(?=\w+\()", "", source)
    spelt_out = "".join(f"            DType.{dtype},\n" for dtype in plugin.DType)
    source = source.replace("dtypes.ALL", f"frozenset(\n        {{\n{spelt_out}        }}\n    )")
    used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    names = "".join(f"    {name},\n" for name in plugin.__all__ if name in used)
    return re.sub(r"\n(\nfrom xnpy\..*)+", f"\nfrom xnpy.plugin import (\n{names})", source)


def _rewrapped(source: str) -> str:
    """Lay out calls and signatures as ruff does, now that the names in them have other lengths."""

    def wrap(match: re.Match[str]) -> str:
        indent, opening, items, closing = match.groups()
        if len(indent + opening + items + closing) <= _LINE_LENGTH:
            return indent + opening + items + closing
        inner = indent + "    "
        rows = [items] if len(inner + items) <= _LINE_LENGTH else [f"{item}," for item in items.split(", ")]
        return "\n".join([indent + opening, *(inner + row for row in rows), indent + closing])

    for pattern in (r"^( +)(.*\()\n +(.*[^,\n])\n\1(\).*)$", r"^( +)(def \w+\()(.+)(\) -> .*)$"):
        source = re.sub(pattern, wrap, source, flags=re.MULTILINE)
    return source
