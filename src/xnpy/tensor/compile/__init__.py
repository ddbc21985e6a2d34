"""Run a plainly written function as fused kernels, with the results that it gives uncompiled."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

from xnpy.core.bystanders import watchers
from xnpy.core.errors import DTypeError, needs
from xnpy.core.hooks import this_thread
from xnpy.tensor.compile.cache import Cache
from xnpy.tensor.wrapper import Wrapper, is_copied

Parameters = ParamSpec("Parameters")
Rest = ParamSpec("Rest")
Result = TypeVar("Result", covariant=True)


class Compiled(Protocol[Parameters, Result]):
    """What `compile` returns: a function with the signature of the one that it was given."""

    __name__: str

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def explain(self) -> str:
        """For each signature: its calls, its kernels with their ops and source lines, or why it runs uncompiled."""

    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(
        self: "Compiled[Concatenate[Any, Rest], Result]", instance: object, owner: type | None = None, /
    ) -> "Compiled[Rest, Result]": ...


def compile(function: Callable[Parameters, Result], /) -> Compiled[Parameters, Result]:
    """A function that gives what `function` gives, writes included, in fewer and fused kernels. Also a decorator.

    Calls are told apart by their signature: the dtypes, shapes and strides of the tensors that the function can reach,
    and the Python values. The first call with a signature just runs, the second is recorded while it runs, and later
    ones replay without the function's Python.

    What a replay could not repeat runs uncompiled, with one `CompileWarning`. The result's `explain()` gives a text
    with each signature's kernels, or the reason why it runs uncompiled.

    A compiled method or object is copied and pickled with its object, and without its recordings.
    """
    if isinstance(function, staticmethod | classmethod):
        return cast(Compiled[Parameters, Result], type(function)(compile(function.__func__)))
    if not callable(function):
        raise DTypeError(needs("compile", "function", "callable", type(function).__name__))
    cache = Cache(function)

    # A plain function is quicker to call than an object, and binds, copies and pickles as the user's own does.
    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if cache.rest > 0:
            cache.rest -= 1
            return function(*args, **kwargs)
        if this_thread.hook or watchers:
            return cache.call_while_watched(args, kwargs)
        readings = []
        for family in cache.families:
            if reading := family.read(args, kwargs):
                if replay := family.replays.get(reading[0]):
                    return replay.run(args, kwargs, reading[1])
                readings.append((family, reading[0]))
        return cache.call_without_replay(args, kwargs, readings)

    vars(compiled)["explain"] = cache.explain
    return cast(Compiled[Parameters, Result], Wrapper.around(compiled, compile) if is_copied(function) else compiled)
