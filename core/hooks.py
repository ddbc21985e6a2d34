"""Each thread's hook, which gets that thread's calls on every backend after their rules have passed them."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias, TypeVar

from xnpy.core import bystanders
from xnpy.core.op import Op
from xnpy.core.storage import AnyBackend, Storage

if TYPE_CHECKING:
    from xnpy.core.graph.graph import Node

Result = TypeVar("Result")


class Method:
    """An op on one backend class. `checked` and `run` take the backend first, and then the op's arguments."""

    __slots__ = ("checked", "op", "route", "run")

    checked: Callable[..., Any]
    """What callers get: the guard, which applies the rule and then calls the hook or `run`."""

    def __init__(self, op: Op, run: Callable[..., Any], route: "Route | None" = None) -> None:
        """`run` does the work of a call that has passed its rule. Only an override has a route."""
        self.op, self.run, self.checked, self.route = op, run, run, route


class Route(NamedTuple):
    """Which calls an override takes, and what takes the others."""

    fallback: Method
    options: frozenset[str]
    when: Callable[..., bool] | None


class Call(NamedTuple):
    """What a hook is given: a call that has passed its rule."""

    method: Method
    backend: AnyBackend
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def writes(self) -> int:
        """How many of the first arguments are destinations."""
        return self.method.op.written(self.keywords)

    def run(self) -> Any:
        """Do the call. If it is composed of other ops, the hook gets each of those too."""
        return self.method.run(self.backend, *self.arguments, **self.keywords)


Hook: TypeAlias = Callable[[Call], Any]


class _ThisThread(threading.local):
    hook: Hook | None = None
    replayed: "Node | None" = None
    """While a graph is run call by call, the node whose call the hook gets."""


this_thread: Final = _ThisThread()


def with_hook(hook: Hook | None, work: Callable[[], Result]) -> Result:
    """Call `work` with this thread's ops going to `hook`. With `Call.run` as the hook, they run as usual.

    This is no context manager, as Ctrl-C could stop one's `__exit__` before it had put the old hook back.
    """
    previous = this_thread.hook
    try:
        this_thread.hook = hook
        return work()
    finally:
        this_thread.hook = previous


def current_hook() -> Hook:
    """This thread's hook, or else one that runs each call. A new hook can pass calls on to it."""
    return this_thread.hook or Call.run


def dispatch(method: Method, backend: AnyBackend, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Give a call that has passed its rule to this thread's hook, or run it if there is none."""
    hook = this_thread.hook
    if bystanders.watchers:
        for i, each in enumerate((*arguments, *keywords.values())):
            if isinstance(each, Storage):
                bystanders.report_use(each, is_written=i < method.op.written(keywords) and not hook)
    return hook(Call(method, backend, arguments, keywords)) if hook else method.run(backend, *arguments, **keywords)


def perform(op: Op, run: Callable[..., None], backend: AnyBackend, /, *arguments: Any) -> None:
    """Do work that is no op of the protocol, such as a host program's kernel, so that a hook sees it too."""
    if this_thread.hook or bystanders.watchers:
        method = Method(op, run)
        method.checked = functools.partial(perform, op, run)
        dispatch(method, backend, arguments, {})
    else:
        run(backend, *arguments)
