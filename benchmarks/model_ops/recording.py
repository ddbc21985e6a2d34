"""Noting the PyTorch functions that a model calls on floats. On the meta device, they compute nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: str
    """One of "float", "bool" and "ids"."""

    def __repr__(self) -> str:
        is_dense = torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()
        return ("x".join(map(str, self.shape)) or "scalar") + ("" if is_dense else "*")


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        given = [*map(repr, self.arguments), *(f"{name}={value!r}" for name, value in self.keywords)]
        return f"{self.name}({', '.join(given)})"

    def bound(self, make: Callable[[Operand], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and the keywords, with a tensor for each operand."""

        def filled(value: Any) -> Any:
            if isinstance(value, Operand):
                return make(value)
            return tuple(map(filled, value)) if isinstance(value, tuple) else value

        return filled(self.arguments), {name: filled(value) for name, value in self.keywords}


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        kind = "float" if value.is_floating_point() else "bool" if value.dtype == torch.bool else "ids"
        return Operand(tuple(value.shape), value.stride(), kind)
    return tuple(map(_described, value)) if isinstance(value, tuple | list) else value


def _is_work(result: Any, arguments: tuple[Any, ...], name: str) -> bool:
    """Views, questions about shapes and the arithmetic of positions are not."""
    result = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(result, torch.Tensor) or not arguments:
        return False
    first = arguments[0][0] if name == "cat" else arguments[0]
    if not isinstance(first, torch.Tensor) or not (first.is_floating_point() or result.is_floating_point()):
        return False
    return name.endswith("_") or result.untyped_storage()._cdata != first.untyped_storage()._cdata


class _Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Call, None] = {}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        name = function.__name__.strip("_") if function.__name__.startswith("_") else function.__name__
        if _is_work(result, arguments, name):
            described = tuple((key, _described(value)) for key, value in (keywords or {}).items())
            self.calls[Call(name, function, _described(arguments), described)] = None
        return result


def calls_of(run: Callable[[], object]) -> list[Call]:
    """Each distinct one, in order."""
    with torch.device("meta"), torch.no_grad(), _Recorder() as recorder:
        run()
    return list(recorder.calls)
