"""Why a function runs uncompiled."""

from typing import NamedTuple


class Doubt(NamedTuple):
    """Completes "the function ... at `line`"."""

    what: str
    line: str
    remedy: str

    def __str__(self) -> str:
        return f"it {self.what} at {self.line}; {self.remedy}"


class DoubtError(Exception):
    """Ends the work on a recording. It never reaches the user's function."""

    def __init__(self, what: str, line: str, remedy: str) -> None:
        self.doubt = Doubt(what, line, remedy)
