"""A wrapper that follows its object into a copy or a pickle."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Self, final


def is_copied(function: Callable[..., Any]) -> bool:
    """Whether it is an object or bound to one. A deep copy makes another of those, where it shares a plain function."""
    return isinstance(function, MethodType | functools.partial) or not hasattr(type(function), "__get__")


@final
class Wrapper(functools.partial[Any]):
    """What `wrap` has made of a method or an object. A copy of it is `wrap` of a copy of that.

    It is a partial, as that is called without any Python code.
    """

    __wrapped__: Callable[..., Any]
    _wrap: Callable[[Any], Any]

    @classmethod
    def around(cls, wrapped: Callable[..., Any], wrap: Callable[[Any], Any]) -> Self:
        """`wrapped` is the plain function that `wrap` has made, with the original as its `__wrapped__`."""
        wrapper = cls(wrapped)
        functools.update_wrapper(wrapper, wrapped)
        vars(wrapper).update(vars(wrapped), _wrap=wrap)
        return wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """As a class's attribute it takes no `self`, like the original."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._wrap, (self.__wrapped__,)
