"""One call of NVRTC. A child process imports this file, so it imports next to nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xnpy.backends.cuda import driver
from xnpy.core.errors import DriverError


class Compiled(NamedTuple):
    cubin: bytes
    """For a virtual architecture such as compute_75, its PTX."""
    symbols: list[str]
    """The mangled name of each instance."""


def call(function: str, *arguments: object) -> Any:
    status, *results = getattr(driver.module("bindings.nvrtc"), function)(*arguments)
    if status:
        raise DriverError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(call(f"nvrtcGet{what}Size", program))
    call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def compile(
    file: str, source: bytes, headers: dict[bytes, bytes], instances: Sequence[str], options: list[bytes], target: str
) -> Compiled:
    program = call("nvrtcCreateProgram", source, file.encode(), len(headers), [*headers.values()], [*headers])
    try:
        for instance in instances:
            call("nvrtcAddNameExpression", program, instance.encode())
        try:
            call("nvrtcCompileProgram", program, len(options), options)
        except DriverError as error:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DriverError(f"{file} did not compile for {target}: {error}\n{log}") from None
        symbols = [call("nvrtcGetLoweredName", program, instance.encode()).decode() for instance in instances]
        return Compiled(_fetch(program, "PTX" if target.startswith("compute_") else "CUBIN"), symbols)
    finally:
        call("nvrtcDestroyProgram", program)
