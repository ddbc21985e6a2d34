"""The record that holds all that xnpy knows of an op, besides the signature, formula and default in `Backend`."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from xnpy.core.errors import out_of_range
from xnpy.core.layout import Layout


class Op(NamedTuple):
    """An op's record.

    Its rule, layouts and tests name only the parameters that they need: any of the op's own, `backend`, and `op` for
    the op's name.

    Before the rule runs, each keyword has been checked against its annotation in `Backend`: an `int` is a size, and
    NumPy's numbers have become Python's.
    """

    name: str

    rule: Callable[..., Any] | None = None
    """Refuses a bad call, and itself writes the result of one with no terms. Returns whether work is left."""

    layouts: Callable[..., Sequence[Layout | None]] | None = None
    """Gives the elements that a call may use of each buffer, in the signature's order. Without it, it may use all."""

    writes: int | None = 1
    """How many of its first arguments the op writes. With None it takes any number of buffers, and its plan says."""

    converts: tuple[str, ...] = ()
    """Arguments that the rule checks in place of their annotations. If there is work, it returns their new values."""

    declared_in: Mapping[str, str] = MappingProxyType({})
    """Maps a keyword to a backend's set, such as `unary_kinds`. Only the values in that set reach an override."""

    is_declared: Callable[..., bool] | None = None
    """In place of `declared_in`, for a plan: whether the backend's sets hold all that the call uses."""

    options: Mapping[str, Callable[..., bool]] = MappingProxyType({})
    """Features that reach only an override that `accepts` them, each with the test of whether a call uses it."""

    checks_on_device: tuple[str, ...] = ()
    """The arguments whose values no rule can see, so that the backend has to check them."""

    error_for: Callable[[str, str, int, int, int], Exception] = out_of_range
    """Makes the error for a failed check from the op's name, the argument's, and a kernel's number and two bounds."""

    runs_on_host: bool = False
    """Whether the default moves the data through NumPy, or reads back what decides its calls."""

    visits_host: Callable[[Any], bool] | None = None
    """For a default that runs on the host only for some plans: whether it does for this plan."""

    hands_to: str | None = None
    """If the default does nothing but pass the call on to another op, that op."""

    builds_on: str | None = None
    """An op that the default needs, and that may itself run on the host."""

    guard: Callable[..., Callable[..., Any]] | None = None
    """For an op that has to look at the backend's result: makes the whole guard, which is otherwise generated."""

    def written(self, keywords: Mapping[str, Any]) -> int:
        """How many of its first arguments a call with these keywords writes."""
        count: int = keywords["plan"].writes if self.writes is None else self.writes
        return count
