"""The ops of a backend class: putting their guards in place, and asking which code and elements a call would use."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from xnpy.core.accepting import accepted_by
from xnpy.core.errors import BackendDefinitionError
from xnpy.core.guards import guarded
from xnpy.core.hooks import Call, Method, Route
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.rules import OPS
from xnpy.core.signatures import Signature, wanted_by
from xnpy.core.storage import AnyBackend, Storage

signatures: dict[str, Signature] = {}
"""The signature of each op. `guard_defaults` fills this in, as soon as `Backend` exists."""


def guard_defaults(protocol: type) -> None:
    for name, op in OPS.items():
        default = vars(protocol)[name]
        signatures[name] = Signature(default)
        _install(protocol, default, guarded(op, signatures[name], default, None))


def guard_overrides(cls: type, protocol: type) -> None:
    """Put a guard in front of each op that `cls` resolves to a function without one, such as a mixin's."""
    for name, op in OPS.items():
        owner, *parents = (base for base in cls.__mro__ if name in vars(base))
        if method_behind(override := vars(owner)[name], name):
            continue
        where = f"{cls.__name__}.{name}"
        accepted = accepted_by(override, op, signatures[name], where)
        fallback = method_of(next(base for base in parents if protocol in base.__mro__), name)
        if accepted.when and (op.guard or getattr(fallback.checked, "__isabstractmethod__", False)):
            raise BackendDefinitionError(f"{where} cannot decline calls, as there is no default to take them")
        _install(cls, override, guarded(op, signatures[name], override, Route(fallback, *accepted)))


def _install(cls: type, function: Callable[..., Any], method: Method) -> None:
    attributes = vars(functools.update_wrapper(method.checked, function))
    # An override that is made with `functools.wraps` of this one must not inherit its declaration.
    attributes.pop("_xnpy_accepted", None)
    attributes["_xnpy_method"] = method
    setattr(cls, method.op.name, method.checked)


def method_behind(member: object, op: str) -> Method | None:
    """The method whose guard a class member is, if it is one."""
    method: Method | None = getattr(member, "_xnpy_method", None)
    # `functools.wraps` copies this attribute to a decorator's function, so having it does not prove a guard.
    return method if method and method.checked is member and method.op.name == op else None


def method_of(cls: type, op: str) -> Method:
    """The code that a backend class has for an op: its guard, or what a class decorator has put around that."""
    member = getattr(cls, op)
    return method_behind(member, op) or Method(OPS[op], member)


def _holds(test: Callable[..., bool], known: Mapping[str, object]) -> bool:
    """A test that wants an argument which is not known counts as failed."""
    names = wanted_by(test)
    return known.keys() >= set(names) and test(*[known[name] for name in names])


def _routed(method: Method, known: Mapping[str, Any], for_options: Mapping[str, object]) -> Method:
    """Follow the overrides to the first that takes a call, as their guards would. `known` includes the backend."""
    op, backend = method.op, known["backend"]
    while route := method.route:
        if (
            all(known[name] in getattr(backend, declared) for name, declared in op.declared_in.items())
            and (not op.is_declared or _holds(op.is_declared, known))
            and not any(_holds(uses, for_options) for name, uses in op.options.items() if name not in route.options)
            and (not route.when or _holds(route.when, known))
        ):
            break
        method = route.fallback
    return method


def takes(backend: AnyBackend, op: str, plan: object, **typed: object) -> bool:
    """Whether a call with this plan would surely reach the backend's own code, and not the default.

    `typed` has something with a dtype for each buffer on which one of the op's options depends.
    """
    known = {"backend": backend, "plan": plan}
    return _routed(method_of(type(backend), op), known, known | typed).route is not None


def method_taking(call: Call) -> Method:
    """The override whose declarations and test let this call in, or else the default."""
    method, backend, arguments, keywords = call
    positional = dict(zip(signatures[method.op.name].positional, arguments, strict=False))
    known = {"backend": backend, **positional, **keywords}
    return _routed(method, known, known)


def layouts_in(call: Call) -> list[tuple[int, Layout]]:
    """For each storage among a call's arguments and keywords, its position and the elements that the op may use."""
    return layouts_of(call.method.op, call.arguments, call.keywords, Storage)


def layouts_of(op: Op, arguments: tuple[Any, ...], keywords: dict[str, Any], kind: type) -> list[tuple[int, Layout]]:
    """As `layouts_in`, for a call whose buffers are instances of `kind`, such as a graph's values."""
    operands = (*arguments, *keywords.values())
    if not op.layouts:
        return [(i, dense((each.length,))) for i, each in enumerate(operands) if isinstance(each, Storage)]
    signature = signatures[op.name]
    if signature.rest:
        return list(enumerate(keywords["plan"].layouts))
    layouts = op.layouts(*(operands[signature.names.index(name)] for name in wanted_by(op.layouts)))
    placed = zip(map(signature.names.index, signature.buffers), layouts, strict=True)
    return [(i, layout) for i, layout in placed if layout and isinstance(operands[i], kind)]
