"""Why a function runs uncompiled."""

from typing import Final, NamedTuple


class Doubt(NamedTuple):
    """A reason, which reads "it `what` at `line`; `remedy`"."""

    what: str
    line: str
    remedy: str

    def __str__(self) -> str:
        return f"it {self.what} at {self.line}; {self.remedy}" if self.line else f"it {self.what}"


NO_OPS: Final = Doubt("has no ops", "", "")
"""There is nothing to gain, and so nothing to warn of."""


class DoubtError(Exception):
    """Ends the work on a recording. It never reaches the user's function."""

    def __init__(self, what: str, line: str, remedy: str) -> None:
        self.doubt = Doubt(what, line, remedy)
