"""The table of operators. A function's signature is all that it supports, and says where each input must be.

Its positional parameters are the inputs, and any attributes that another opset has as inputs. Its keywords are the
other attributes, with a `Literal` where not every value is supported. It may also ask for `device`, and for the
number of `outputs`. It returns a tuple for several outputs, and never writes to an input.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Final, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from xnpy import DType, Tensor
from xnpy.onnx.values import Host, Place

NEWEST_OPSET: Final = 29
"""An operator that has changed since then is refused, unless it comes with a function."""

Function = TypeVar("Function", bound=Callable[..., Any])
Refusal: TypeAlias = Callable[[dict[str, Any]], str | None]
"""Names options that are supported, but not together."""

_ON_THE_HOST: Final[dict[Any, Callable[[Any], Any]]] = {
    int: lambda x: int(x.item()),
    float: lambda x: float(x.item()),
    bool: lambda x: bool(x.item()),
    list[int]: lambda x: x.tolist() if x.ndim == 1 else x.ravel().tolist(),
    list[float]: lambda x: x.ravel().tolist(),
    Host: lambda x: x.numpy() if isinstance(x, Tensor) else np.asarray(x),
}


class Parameter(NamedTuple):
    name: str
    default: Any
    place: Place | None = None
    read: Callable[[Any], Any] | None = None
    """For an input that the function takes on the host: what makes that of a tensor or an array."""
    choices: tuple[Any, ...] | None = None
    is_dtype: bool = False

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


def is_group(annotation: Any) -> bool:
    """Whether it is a NamedTuple, which stands for an input for each of its fields."""
    return hasattr(annotation, "_fields")


def _parameters_of(function: Callable[..., Any], prefix: str = "") -> Iterator[tuple[Any, Parameter]]:
    hints = typing.get_type_hints(function, include_extras=True)
    for name, each in inspect.signature(function).parameters.items():
        if is_group(hints[name]):
            yield from _parameters_of(hints[name], f"{name}.")
        else:
            yield each.kind, _annotated(Parameter(prefix + name, each.default), hints[name])


def _annotated(found: Parameter, annotation: Any) -> Parameter:
    if typing.get_origin(annotation) in (UnionType, typing.Union):
        annotation = next(each for each in typing.get_args(annotation) if each is not NoneType)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return found._replace(choices=arguments, read=lambda x: x.item())
    if origin is Annotated:
        return found._replace(place=arguments[1])
    if Tensor in (origin, annotation):
        return found._replace(place=Place.DEVICE)
    return found._replace(read=_ON_THE_HOST.get(annotation), is_dtype=annotation is DType)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    function: Callable[..., Any]
    since: int = 1
    """The first opset in which it has this meaning."""
    most_outputs: int | None = 1
    is_random: bool = False
    refuses: Refusal | None = None

    @functools.cached_property
    def _parameters(self) -> list[tuple[Any, Parameter]]:
        return list(_parameters_of(self.function))

    @functools.cached_property
    def attributes(self) -> dict[str, Parameter]:
        return {each.name: each for kind, each in self._parameters if kind is inspect.Parameter.KEYWORD_ONLY}

    def inputs(self, count: int = 0) -> list[Parameter]:
        """A parameter that takes any number of inputs is repeated, up to `count` in all."""
        fixed = [each for kind, each in self._parameters if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
        rest = [each for kind, each in self._parameters if kind is inspect.Parameter.VAR_POSITIONAL]
        return fixed + rest * (count - len(fixed))

    @functools.cached_property
    def runs_on_host(self) -> bool:
        """Whether NumPy can run it, given that all its inputs are on the host."""
        return not any(each.place in (Place.DEVICE, Place.EXACT) for _, each in self._parameters)


OPERATORS: Final[dict[str, list[Operator]]] = {}


def operator(
    *names: str, since: int = 1, most_outputs: int | None = 1, is_random: bool = False, refuses: Refusal | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            OPERATORS.setdefault(name, []).append(Operator(name, function, since, most_outputs, is_random, refuses))
        return function

    return register


def find(name: str, version: int) -> Operator | None:
    """`version` is the opset in which the operator last changed."""
    known = [each for each in OPERATORS.get(name, ()) if each.since <= version <= NEWEST_OPSET]
    return max(known, key=lambda each: each.since, default=None)
