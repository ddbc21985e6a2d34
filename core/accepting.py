"""How an override says which calls it takes."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from xnpy.core.errors import BackendDefinitionError
from xnpy.core.kinds import Option
from xnpy.core.op import Op
from xnpy.core.signatures import Signature, wanted_by

Override = TypeVar("Override", bound=Callable[..., Any])


class Accepted(NamedTuple):
    options: frozenset[str] = frozenset()
    when: Callable[..., bool] | None = None


def accepts(
    *, options: Iterable[Option] = (), when: Callable[..., bool] | None = None
) -> Callable[[Override], Override]:
    """Say which calls reach an op's override. The others go to the code that it overrides.

    A call that uses one of the op's options reaches it only if that is among `options`. With `when`, it must also pass
    that test, a function whose parameters are any of the op's own by name, and `backend`.
    """

    def mark(override: Override) -> Override:
        vars(override)["_xnpy_accepted"] = Accepted(frozenset([options] if isinstance(options, str) else options), when)
        return override

    return mark


def accepted_by(override: Callable[..., Any], op: Op, signature: Signature, where: str) -> Accepted:
    """What an override `accepts`, once that is checked. `where` names the override in errors."""
    accepted: Accepted = getattr(override, "_xnpy_accepted", Accepted())
    if unknown := accepted.options - op.options.keys():
        known = ", ".join(map(repr, op.options)) or "none"
        raise BackendDefinitionError(f"{where} accepts {', '.join(map(repr, unknown))}; the op's options are: {known}")
    if (when := accepted.when) is not None:
        # A test cannot ask for `*buffers`, so that `takes` can run it before any buffer exists.
        offered = ("backend", *signature.names)
        is_plain = inspect.isfunction(when) and wanted_by(when) == tuple(inspect.signature(when).parameters)
        if not is_plain or not set(wanted_by(when)) <= set(offered):
            raise BackendDefinitionError(
                f"{where}: `when` must be a plain function whose parameters are among {', '.join(offered)}"
            )
    return accepted
