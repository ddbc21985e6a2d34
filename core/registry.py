"""Backends by name: the built-in ones, and plugins through the `xnpy.backends` entry points."""

import copyreg
import functools
import importlib
import inspect
import operator
from typing import Any, Final, TypeAlias

from xnpy.core.backend import Backend
from xnpy.core.errors import BackendUnavailableError, DTypeError, needs
from xnpy.core.interrupts import shielded
from xnpy.core.subclass_checks import check_declarations

Device: TypeAlias = Backend[Any] | str

ENTRY_POINT_GROUP: Final = "xnpy.backends"

# Named here, not as entry points, so that they work from a bare checkout and cost no scan of site-packages.
_BUILT_IN: Final = {
    "cpu": "xnpy.backends.cpu:CpuBackend",
    "cuda": "xnpy.backends.cuda:CudaBackend",
    "numpy": "xnpy.backends.numpy:NumpyBackend",
}

RESERVED_NAMES: Final = (*_BUILT_IN, "auto")
"""The names that no plugin can take."""

_by_name: dict[str, Backend[Any]] = {}
_by_device: dict[tuple[type, str], Backend[Any]] = {}


def backend(name: Device = "cpu", /) -> Backend[Any]:
    """The backend called `name`, always the same instance. A backend is returned as it is.

    A name is "cpu", "cuda", "numpy" or a plugin's, with ":N" for device N; "auto", for cuda if it works and else cpu;
    or "module:Class".
    """
    if isinstance(name, str):
        return _by_name.get(name) or _by_name.setdefault(name, _create(name))
    if not isinstance(name, Backend):
        raise DTypeError(needs("backend", "device", "an instance of a Backend subclass, or a name", repr(name)))
    return name


def backend_names() -> list[str]:
    """The names of the built-in and installed backends, without loading any."""
    return [*_BUILT_IN, *sorted(plugins().keys() - RESERVED_NAMES)]


def plugins() -> dict[str, list[str]]:
    """Each installed entry point's name, with every "module:Class" that claims it."""
    from importlib.metadata import entry_points

    claims: dict[str, set[str]] = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        # An entry point may have spaces around its colon, and extras at its end.
        claims.setdefault(entry.name, set()).add(entry.value.partition("[")[0].replace(" ", ""))
    return {name: sorted(targets) for name, targets in claims.items()}


def _plugin_target(name: str) -> str | None:
    targets = plugins().get(name, [])
    if len(targets) > 1:
        raise BackendUnavailableError(f"backend {name!r} is claimed by {' and '.join(targets)}; name the one you mean")
    return targets[0] if targets else None


def _create(name: str) -> Backend[Any]:
    if name == "auto":
        try:
            return backend("cuda")
        except BackendUnavailableError:
            return backend("cpu")
    family, _, suffix = name.rpartition(":")
    family, ordinal = (family, (int(suffix),)) if family and suffix.isdecimal() else (name, ())
    target = family if ":" in family else _BUILT_IN.get(family) or _plugin_target(family)
    if target is None:
        raise BackendUnavailableError(f"there is no backend {name!r}; the known ones are {', '.join(backend_names())}")
    try:
        instance = _instantiate(name, target, ordinal)
        copyreg.pickle(type(instance), _reduced)
        # Two spellings of one device, such as "cuda" and "cuda:0", share an instance.
        return _by_device.setdefault((type(instance), instance.name), instance)
    except BackendUnavailableError:
        raise
    except (Exception, SystemExit) as error:
        raise BackendUnavailableError(f"backend {name!r} failed to load: {type(error).__name__}: {error}") from error


def _reduced(instance: Backend[Any]) -> Any:
    """A shared instance is pickled as its name, so that it arrives as the backend of its tensors."""
    names = [name for name, each in list(_by_name.items()) if each is instance and name != "auto"]
    return (backend, (names[0],)) if names else instance.__reduce_ex__(2)


def _instantiate(name: str, target: str, ordinal: tuple[int, ...]) -> Backend[Any]:
    module, _, class_name = target.partition(":")
    if not module or not class_name:
        raise BackendUnavailableError(f"backend {name!r} must name a class as module:Class, got {target!r}")
    # Ctrl-C must still be able to end a plugin's import, which may hang in its driver.
    load = functools.partial(importlib.import_module, module)
    cls = operator.attrgetter(class_name)(shielded(load) if target in _BUILT_IN.values() else load())
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise BackendUnavailableError(f"backend {name!r} must name a subclass of Backend, got {cls!r}")
    if ordinal and not inspect.signature(cls).parameters:
        raise BackendUnavailableError(f"backend {name!r}: {class_name} has one device and takes no ordinal")
    # The constructor goes first because it can say why the backend is missing.
    instance: Backend[Any] = cls(*ordinal)
    check_declarations(instance)
    if not instance.is_available():
        raise BackendUnavailableError(f"backend {name!r} is not available on this machine")
    return instance
