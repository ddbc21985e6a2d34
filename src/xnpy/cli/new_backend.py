"""Make the folder NAME with an installable backend that already passes the conformance suite."""

import argparse
import keyword
import os
import re
import shutil
from pathlib import Path
from typing import Final

from xnpy.core.errors import ArgumentError, FileWriteError, needs
from xnpy.core.registry import RESERVED_NAMES

_LONGEST_NAME: Final = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="what users will pass to xnpy.backend, such as my-device")


def _check(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        needed = "words of ASCII letters and digits, joined by - or _, with a letter first"
    elif len(name) > _LONGEST_NAME:
        needed = f"at most {_LONGEST_NAME} characters long"
    elif keyword.iskeyword(name) or keyword.iskeyword(name.lower()):
        needed = "other than a Python keyword"
    elif name.lower() in RESERVED_NAMES:
        needed = f"other than the built-in names ({', '.join(RESERVED_NAMES)})"
    elif os.path.lexists(name):
        raise ArgumentError(f"new-backend: {name} exists already; choose another name, or move it away")
    else:
        return
    raise ArgumentError(needs("new-backend", "NAME", needed, repr(name)))


def _write(folder: Path, files: dict[str, str]) -> None:
    """Fill a hidden folder and rename it, so that a failure leaves nothing behind."""
    draft = folder.with_name(f".{folder.name}.{os.getpid()}.draft")
    try:
        for path, text in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text, encoding="utf-8")
        draft.rename(folder)
    except OSError as error:
        raise FileWriteError(f"new-backend: cannot make {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def run(options: argparse.Namespace) -> int:
    from xnpy.cli import template

    name = options.name
    _check(name)
    _write(Path(name), template.render(name))
    print(f"Made {name}. Next:\n")
    print(f'    cd {name}\n    pip install -e ".[dev]"\n    xnpy conformance {name}\n')
    print(f"Then follow the TODO notes in src/{template.package_of(name)}/backend.py.")
    return 0
