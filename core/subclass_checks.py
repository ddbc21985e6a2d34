"""Refusing a backend class that does not fit the protocol, with an error that says how to mend it."""

import inspect
from collections.abc import Callable

from xnpy.core.definition import method_behind
from xnpy.core.dtypes import REQUIRED, DType, describe
from xnpy.core.errors import BackendDefinitionError
from xnpy.core.formats import QUANT_FORMATS
from xnpy.core.kinds import UNARY_KINDS
from xnpy.core.programs.program import MOST_BUFFERS, STEP_KINDS
from xnpy.core.rules import OPS

_Parameter = inspect.Parameter

_DECLARATIONS: dict[str, tuple[object, ...]] = {
    "dtypes": tuple(DType), "unary_kinds": UNARY_KINDS, "quantized_formats": QUANT_FORMATS, "step_kinds": STEP_KINDS,
}  # fmt: skip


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
        if not method_behind(member, name):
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
    """Refuse a name that the protocol lacks only if it was plainly meant as an override."""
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
    """Check the sets that a backend declares. It may be an instance, whose sets can depend on its device."""
    cls = backend if isinstance(backend, type) else type(backend)
    for name, known in _DECLARATIONS.items():
        declared = getattr(backend, name)
        if isinstance(declared, property):
            continue
        if not isinstance(declared, set | frozenset):
            raise BackendDefinitionError(f"{cls.__name__}.{name} must be a set, got a {type(declared).__name__}")
        if unknown := declared - set(known):
            choices, got = (", ".join(map(repr, each)) for each in (known, unknown))
            raise BackendDefinitionError(f"{cls.__name__}.{name} must be a set drawn from {choices}, got {got}")
        if name == "dtypes" and not declared >= REQUIRED:
            raise BackendDefinitionError(f"{cls.__name__}.dtypes must not lack {describe(REQUIRED - declared)}")
