"""What happens when a backend class is created: its overrides are checked, and each gets its op's guard."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from xnpy.core.accepting import accepted_by
from xnpy.core.dtypes import REQUIRED, DType, describe
from xnpy.core.errors import BackendDefinitionError
from xnpy.core.formats import QUANT_FORMATS
from xnpy.core.guards import guarded
from xnpy.core.hooks import Call, Method, Route
from xnpy.core.kinds import UNARY_KINDS
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.programs.program import MOST_BUFFERS, STEP_KINDS
from xnpy.core.rules import OPS
from xnpy.core.signatures import Signature, wanted_by
from xnpy.core.storage import AnyBackend, Storage

_Parameter = inspect.Parameter

_DECLARATIONS: dict[str, tuple[object, ...]] = {
    "dtypes": tuple(DType), "unary_kinds": UNARY_KINDS, "quantized_formats": QUANT_FORMATS, "step_kinds": STEP_KINDS,
}  # fmt: skip

signatures: dict[str, Signature] = {}
"""Each op's, from the time that the protocol's class exists."""


def guard_defaults(protocol: type) -> None:
    for name, op in OPS.items():
        default = vars(protocol)[name]
        signatures[name] = Signature(default)
        _install(protocol, default, guarded(op, signatures[name], default, None))


def guard_overrides(cls: type, protocol: type) -> None:
    """Put a guard in front of each op that `cls` resolves to a function without one, such as a mixin's."""
    for name, op in OPS.items():
        owner, *parents = (base for base in cls.__mro__ if name in vars(base))
        if _method_behind(override := vars(owner)[name], name):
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


def _method_behind(member: object, op: str) -> Method | None:
    """`functools.wraps` copies attributes to a decorator's function, so the mark alone does not show a guard."""
    method: Method | None = getattr(member, "_xnpy_method", None)
    return method if method and method.checked is member and method.op.name == op else None


def method_of(cls: type, op: str) -> Method:
    """The code that a backend class has for an op: its guard, or what a class decorator has put around that."""
    member = getattr(cls, op)
    return _method_behind(member, op) or Method(OPS[op], member)


def takes(backend: AnyBackend, op: str, plan: object, **typed: object) -> bool:
    """Whether a call with this plan would surely reach the backend's own code, and not the default.

    `typed` has something with a dtype for each buffer on which one of the op's options depends.
    """
    method, offered = method_of(type(backend), op), {"backend": backend, "plan": plan}

    def holds(test: Callable[..., bool] | None, known: dict[str, object] = offered) -> bool:
        return not test or (known.keys() >= {*(names := wanted_by(test))} and test(*[known[name] for name in names]))

    if not method.route or not holds(method.op.is_declared):
        return False
    options = {name for name, is_used in method.op.options.items() if holds(is_used, offered | typed)}
    while route := method.route:
        if options <= route.options and holds(route.when):
            return True
        method = route.fallback
    return False


def method_taking(call: Call) -> Method:
    """The override whose declarations and test let this call in, or else the default."""
    method, backend, arguments, keywords = call
    op = method.op
    given = {"backend": backend, **dict(zip(signatures[op.name].positional, arguments, strict=False)), **keywords}

    def holds(test: Callable[..., bool] | None) -> bool:
        return not test or test(*[given[name] for name in wanted_by(test)])

    while route := method.route:
        is_declared = all(given[name] in getattr(backend, declared) for name, declared in op.declared_in.items())
        lacks_option = any(holds(is_used) for name, is_used in op.options.items() if name not in route.options)
        if is_declared and holds(op.is_declared) and not lacks_option and holds(route.when):
            break
        method = route.fallback
    return method


def layouts_in(call: Call) -> list[tuple[int, Layout]]:
    """For each storage among a call's arguments and keywords, its position and the elements that the op may use."""
    return layouts_of(call.method.op, call.arguments, call.keywords, Storage)


def layouts_of(op: Op, arguments: tuple[Any, ...], keywords: dict[str, Any], kind: type) -> list[tuple[int, Layout]]:
    """As `layouts_in`, where the buffers are of the class `kind`."""
    operands = (*arguments, *keywords.values())
    if not op.layouts:
        return [(i, dense((each.length,))) for i, each in enumerate(operands) if isinstance(each, Storage)]
    signature = signatures[op.name]
    if signature.rest:
        return list(enumerate(keywords["plan"].layouts))
    layouts = op.layouts(*(operands[signature.names.index(name)] for name in wanted_by(op.layouts)))
    placed = zip(map(signature.names.index, signature.buffers), layouts, strict=True)
    return [(i, layout) for i, layout in placed if layout and isinstance(operands[i], kind)]


def check_subclass(cls: type, protocol: type) -> None:
    """Refuse a misspelt or wrongly declared member, which would otherwise be ignored or fail at its first call."""
    for name, declared in vars(protocol).items():
        if not name.startswith("_"):
            _check_member(cls, name, declared, protocol)
    # Bases that are backends were checked when they were created. Plain mixins were not.
    for owner in (cls, *(base for base in cls.__mro__ if protocol not in base.__mro__)):
        for name, member in vars(owner).items():
            others = (protocol, *owner.__mro__[1:], *cls.__mro__[cls.__mro__.index(owner) + 1 :])
            if not name.startswith("_") and not any(hasattr(other, name) for other in others):
                _check_new_member(owner, name, member, protocol)
    check_declarations(cls)


def _check_member(cls: type, name: str, declared: object, protocol: type) -> None:
    member = inspect.getattr_static(cls, name)
    if member is declared:
        for hidden in cls.__mro__[cls.__mro__.index(protocol) + 1 :]:
            if name in OPS and name in vars(hidden):
                raise BackendDefinitionError(
                    f"{hidden.__name__}.{name} would never run; put {hidden.__name__} before Backend in the bases of "
                    f"{cls.__name__}"
                )
    elif inspect.isfunction(declared):
        if not _method_behind(member, name):
            _check_override(cls, name, member, declared)
    elif isinstance(declared, property) and inspect.isfunction(member):
        raise BackendDefinitionError(f"{cls.__name__}.{name} must be a property, got a method; add @property")
    elif isinstance(declared, classmethod) and not isinstance(member, classmethod | staticmethod):
        raise BackendDefinitionError(f"{cls.__name__}.{name} must be a classmethod, got a {type(member).__name__}")


def _check_override(cls: type, op: str, method: object, declared: Callable[..., object]) -> None:
    if not inspect.isfunction(method):
        got = f"a {type(method).__name__}"
    elif inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
        got = "an async function"
    elif inspect.isgeneratorfunction(method):
        got = "a generator function"
    elif not _accepts_calls_to(method, declared):
        got = _outline(method)
    else:
        return
    wanted = _outline(declared)
    raise BackendDefinitionError(f"{cls.__name__}.{op} must be a plain method that takes {wanted}, got {got}")


def _accepts_calls_to(method: Callable[..., object], declared: Callable[..., object]) -> bool:
    parameters = inspect.signature(declared).parameters.values()
    positional = [each.name for each in parameters if each.kind is not _Parameter.KEYWORD_ONLY]
    keywords = {each.name: None for each in parameters if each.kind is _Parameter.KEYWORD_ONLY}
    further = [None] * 2 * MOST_BUFFERS if any(each.kind is _Parameter.VAR_POSITIONAL for each in parameters) else []
    try:
        inspect.signature(method).bind(*positional, **keywords)
        inspect.signature(method).bind(*positional, *further, **keywords)
    except TypeError:
        return False
    return True


def _outline(method: Callable[..., object]) -> str:
    parameters = inspect.signature(method).parameters.values()
    return str(inspect.Signature([each.replace(annotation=_Parameter.empty) for each in parameters]))


def _check_new_member(cls: type, name: str, member: object, protocol: type) -> None:
    """A name that the protocol lacks is the backend's own business, unless it was plainly meant as an override."""
    import difflib

    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    inherited = [known for known in dir(protocol) if not known.startswith("_") and known not in vars(cls)]
    if getattr(function, "__override__", False):
        meant = difflib.get_close_matches(name, inherited, n=1)
    else:
        near = difflib.get_close_matches(name, inherited, cutoff=0.85)
        near = [known for known in near if not _has_prefix(name, known)]
        meant = [known for known in near if _could_replace(member, getattr(protocol, known))]
        if not meant:
            return
    hint = f"; did you mean {meant[0]}?" if meant else "."
    raise BackendDefinitionError(
        f"{cls.__name__}.{name} overrides nothing in Backend{hint} Start a helper's name with an underscore."
    )


def _has_prefix(name: str, known: str) -> bool:
    """Whether dropping the first word of `name` brings it closer to `known`, as with `cl_unary_kinds`."""
    import difflib

    whole, rest = (difflib.SequenceMatcher(None, each, known).ratio() for each in (name, name.partition("_")[2]))
    return rest > whole


def _could_replace(member: object, declared: object) -> bool:
    if inspect.isfunction(member) and inspect.isfunction(declared):
        return _accepts_calls_to(member, declared)
    return isinstance(member, set | frozenset) and isinstance(declared, frozenset)


def check_declarations(backend: object) -> None:
    """Check a class, or an instance, which may have declared what its own device can do."""
    cls = backend if isinstance(backend, type) else type(backend)
    for name, known in _DECLARATIONS.items():
        declared = getattr(backend, name)
        if isinstance(declared, property):
            continue
        if not isinstance(declared, set | frozenset) or not declared <= set(known):
            choices = ", ".join(map(repr, known))
            raise BackendDefinitionError(f"{cls.__name__}.{name} must be a set drawn from {choices}, got {declared!r}")
        if name == "dtypes" and not declared >= REQUIRED:
            raise BackendDefinitionError(f"{cls.__name__}.dtypes must not lack {describe(REQUIRED - declared)}")
