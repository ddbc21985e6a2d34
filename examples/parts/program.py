"""What the example programs share: options, finding a model, and errors that end the program with one line."""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import xnpy
from parts import compile_progress


class ExampleError(Exception):
    """An input that the program cannot honour."""


FAILURES = ExampleError, xnpy.XnpyError, ModuleNotFoundError, MemoryError, OSError
"""The errors that are no bug of the program, and so get a message in place of a traceback."""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a model cannot send commands to a terminal."""
    return text.translate(_CONTROLS)


def as_text(argument: str, name: str) -> str:
    """Python keeps the bytes of an argument that it cannot decode as surrogates, which no tokenizer takes."""
    if any("\ud800" <= character <= "\udfff" for character in argument):
        raise ExampleError(f"{name} holds bytes that are not text in this terminal's encoding")
    return argument


class _Parser(argparse.ArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        super().exit(status, message and printable(message))


def parser_for(description: str | None, default_model: str) -> argparse.ArgumentParser:
    parser = _Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=default_model, help="a hub id or a local path (default: %(default)s)")
    parser.add_argument("--backend", default="auto", help="cpu, cuda, a plugin's name, ... (default: cuda if it works)")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"])
    parser.add_argument("--json", action="store_true", help="print only a JSON object")
    return parser


def in_range(kind: Callable[[str], float], low: float, high: float = 2**63) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(
                f"must be {f'from {low} to {high}' if high < 2**63 else f'at least {low}'}"
            )
        return value

    return number


def explain(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f'{error}; install the examples\' needs with pip install ".[examples]"'
    return str(error) or type(error).__name__


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parser.parse_args()
    try:
        with contextlib.nullcontext() if options.json else compile_progress.shown():
            main(options)
    except BrokenPipeError:
        # The reader has gone. Point stdout at the null device, or the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except FAILURES as error:
        parser.exit(2, f"{parser.prog}: {explain(error)}\n")
    except KeyboardInterrupt:
        sys.exit(130)


@contextlib.contextmanager
def on_failure(message: str) -> Iterator[None]:
    """Wraps a library's work on a user's input: whatever it raises becomes `message`, followed by the reason."""
    try:
        yield
    except (ExampleError, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in tokenizers is not an Exception.
        raise ExampleError(f"{message}: {' '.join(explain(error).split())}") from error


def locate(model: str, patterns: tuple[str, ...] = ("*.json", "*.safetensors", "*.jinja")) -> Path:
    """The local path `model`, or else the folder that the hub's model of that name is downloaded to."""
    if os.path.exists(local := os.path.expanduser(model)):
        return Path(local)
    if model.startswith((".", "/", "~")) or model.endswith((".gguf", ".safetensors")):
        raise ExampleError(f"{model} does not exist")
    import huggingface_hub

    if not (sys.stderr and sys.stderr.isatty()):
        importlib.import_module("huggingface_hub.utils").disable_progress_bars()
    # Subfolders mostly hold the weights again in other forms, and so does the consolidated file of a Mistral.
    ignored = ["consolidated*", *([] if any("/" in pattern for pattern in patterns) else ["*/*"])]
    with on_failure(f"{model} is not a local path, and the hub did not provide it"):
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns), ignore_patterns=ignored))
