"""The method that callers get for an op, written from the op's signature and record.

A wrapper with `*args` and `**kwargs` would add a tenth to the time of a small op, so each is generated. For a
backend's `unary`, it comes to this:

    def unary(backend, dst, src, /, *, kind, count, parameter=0.0):
        if not (type(kind) is str and kind in kind_choices and type(count) is int and ...):
            kind, count, parameter = convert(kind, count, parameter)
        if rule("unary", backend, dst, src, kind, count):
            if this_thread.hook or watchers and (dst._accounted_at < era[0] or src._is_pending):
                return dispatch(method, backend, (dst, src), {"kind": kind, "count": count, "parameter": parameter})
            run = own if kind in backend.unary_kinds else fallback
            return run(backend, dst, src, kind=kind, count=count, parameter=parameter)
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from xnpy.core import bystanders, hooks
from xnpy.core.generating import Names, at_first_call, define
from xnpy.core.hooks import Method, Route
from xnpy.core.op import Op
from xnpy.core.scalars import SMALL
from xnpy.core.signatures import Signature, wanted_by


class _Writer:
    """Writes a function with one op's signature, and puts the objects that it refers to in `names`."""

    def __init__(self, op: Op, signature: Signature, names: Names) -> None:
        self._op, self._signature, self.names = op, signature, names

    def function(self, body: list[str]) -> FunctionType:
        signature, declared = self._signature, self._signature.declared
        keywords = [f"*{signature.rest or ''}", *signature.keywords] if signature.keywords else []
        parameters = ", ".join(["backend", *signature.positional, "/", *keywords])
        function = define(parameters, body, self.names, name=self._op.name)
        function.__defaults__, function.__kwdefaults__ = declared.__defaults__, declared.__kwdefaults__
        return function

    def _call(self, name: str, function: Callable[..., Any] | None) -> str:
        self.names[name] = function
        return f"{name}({', '.join(wanted_by(function))})"

    def conversion(self) -> list[str]:
        """One quick test for keywords that are fine as they are, and else each one's full check."""
        op, signature = self._op, self._signature
        keywords = {name: signature.keyword(name) for name in signature.keywords if name not in op.converts}
        if not keywords:
            return []
        tests = []
        for name, keyword in keywords.items():
            self.names[f"{name}_type"], self.names[f"{name}_choices"] = keyword.usual_type, keyword.choices
            tests.append(f"type({name}) is {name}_type" + f" and {name} in {name}_choices" * bool(keyword.choices))
        if sizes := [name for name, keyword in keywords.items() if keyword.usual_type is int]:
            tests.append(f"0 <= {' | '.join(sizes)} <= {SMALL}")

        def convert(*values: Any) -> list[Any]:
            return [each.convert(op.name, name, x) for (name, each), x in zip(keywords.items(), values, strict=True)]

        self.names["convert"], listed = convert, ", ".join(keywords)
        return [f"if not ({' and '.join(tests)}): {listed}, = convert({listed})"]

    def rule(self) -> list[str]:
        self.names["op"] = self._op.name
        call = self._call("rule", self._op.rule)
        if not self._op.converts:
            return [f"if not {call}: return"]
        return [f"if not (converted := {call}): return", f"{', '.join(self._op.converts)}, = converted"]

    def hook(self, method: Method) -> list[str]:
        self.names |= {"method": method, "this_thread": hooks.this_thread, "dispatch": hooks.dispatch}
        self.names |= {"watchers": bystanders.watchers, "era": bystanders.era}
        signature, writes = self._signature, self._op.writes
        # The two marks by which a call may concern another thread's recording: see `bystanders`.
        concerns = [f"{name}._accounted_at < era[0]" for name in signature.buffers[:writes]]
        for name in signature.buffers[writes:]:
            concerns += [f"getattr({name}, '_is_pending', 0)" if signature.is_optional(name) else f"{name}._is_pending"]
        is_watched = f" or watchers and ({' or '.join(concerns)})" if concerns else ""
        if signature.rest:
            is_watched = " or watchers"
        arguments = "".join(f"{name}, " for name in signature.passed)
        keywords = ", ".join(f"{name!r}: {name}" for name in signature.keywords)
        return [f"if this_thread.hook{is_watched}: return dispatch(method, backend, ({arguments}), {{{keywords}}})"]

    def _conditions(self, route: Route) -> list[str]:
        """What must hold for a call to reach the override. `when` comes last, so it sees only declared features."""
        self.names["fallback"] = route.fallback.run
        tests = [f"{name} in backend.{declared}" for name, declared in self._op.declared_in.items()]
        tests += [self._call("is_declared", self._op.is_declared)] if self._op.is_declared else []
        undeclared = {name: is_used for name, is_used in self._op.options.items() if name not in route.options}
        tests += [f"not {self._call(f'uses_{name}', is_used)}" for name, is_used in undeclared.items()]
        return [*tests, self._call("when", route.when)] if route.when else tests

    def run(self, own: Callable[..., Any], route: Route | None) -> list[str]:
        self.names["own"], signature = own, self._signature
        arguments = ", ".join(["backend", *signature.passed, *(f"{name}={name}" for name in signature.keywords)])
        conditions = self._conditions(route) if route else []
        chosen = f"(own if {' and '.join(conditions)} else fallback)" if conditions else "own"
        return [f"return {chosen}({arguments})"]


def guarded(op: Op, signature: Signature, own: Callable[..., Any], route: Route | None) -> Method:
    """`own` behind the op's rule. Without a route it is the default, which takes every call.

    Compiling all the guards would add a third to the time of importing xnpy, so each waits for its first call.
    """

    def routing(names: Names) -> FunctionType:
        writer = _Writer(op, signature, names)
        return writer.function(writer.run(own, route))

    def guard(names: Names) -> FunctionType:
        writer = _Writer(op, signature, names)
        return writer.function([*writer.conversion(), *writer.rule(), *writer.hook(method), *writer.run(own, route)])

    may_decline = route and (op.declared_in or op.is_declared or op.options.keys() - route.options or route.when)
    method = Method(op, at_first_call(routing) if may_decline else own, route)
    method.checked = op.guard(method) if op.guard else at_first_call(guard)
    return method
