"""Settings that come from the environment."""

import os

from xnpy.core.errors import ArgumentError, needs


def whole_number(variable: str, default: int, least: int = 0) -> int:
    """The variable's value, or `default` if it is unset or empty."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) < least:
        raise ArgumentError(needs("environment", variable, f"a whole number from {least} on", repr(text)))
    return int(text)


def megabytes(variable: str, default: int) -> int:
    """A size given in MiB, in bytes."""
    return whole_number(variable, default) << 20


def check(*variables: str) -> None:
    """Refuse a bad value now, when a backend starts, and not in whichever op first needs it."""
    for variable in variables:
        whole_number(variable, 0)
