"""The files of a new backend package, as templates for `string.Template`.

backend.py.in is the NumPy backend with notes, and a test holds the two to the same code. Where a long name could
overfill a line, the line is split with a trailing comma, which ruff's formatter then keeps for a name of any length.
"""

import string
from importlib import resources
from typing import Final

import xnpy
from xnpy.core.dtypes import BY_WIDTH

_TEMPLATES: Final = {
    ".gitignore": "gitignore.in",
    "README.md": "README.md.in",
    "expected_failures.txt": "expected_failures.txt.in",
    "pyproject.toml": "pyproject.toml.in",
    "src/$package/__init__.py": "init.py.in",
    "src/$package/backend.py": "backend.py.in",
    "tests/test_backend.py": "test_backend.py.in",
    "tests/test_conformance.py": "test_conformance.py.in",
}


def package_of(name: str) -> str:
    """The import name. Its prefix keeps a backend called `jax` from hiding the library that it is built on."""
    return "xnpy_" + name.lower().replace("-", "_").removeprefix("xnpy_")


def render(name: str) -> dict[str, str]:
    """The text of each file, by its path within the new folder."""
    package = package_of(name)
    fields = {
        "name": name,
        "package": package,
        "distribution": package.replace("_", "-"),
        "stem": "".join(word[0].upper() + word[1:] for word in name.replace("-", "_").split("_")),
        "version": xnpy.__version__,
        "release": ".".join(xnpy.__version__.split(".")[:2]),
        # Spelt out, so that a later xnpy with more dtypes does not send the backend one that it never had.
        "dtypes": "\n".join(f"            DType.{dtype}," for dtype in BY_WIDTH),
    }

    def filled(text: str) -> str:
        return string.Template(text).substitute(fields)

    files = {filled(path): filled(_read(template)) for path, template in _TEMPLATES.items()}
    return {**files, f"src/{package}/py.typed": ""}


def _read(template: str) -> str:
    return resources.files(__name__).joinpath(template).read_text(encoding="utf-8")
