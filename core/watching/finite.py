"""Finding the op at which a model's numbers go wrong."""

import contextlib
import math
from collections.abc import Callable
from typing import Final

import numpy as np

from xnpy.core import hooks
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import FLOAT8S, Array
from xnpy.core.errors import NonFiniteError
from xnpy.core.hooks import Call
from xnpy.core.messages import printable
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.storage import spans_meet
from xnpy.core.watching.describing import describe
from xnpy.core.watching.operands import Operand, float_operands
from xnpy.core.watching.timing import Lap
from xnpy.core.watching.watcher import Block, Origin

_MOVES: Final = frozenset({
    "upload", "fill", "copy", "copy_strided", "copy2d", "transpose", "where", "gather", "index_select", "scatter_set",
    "gather_strided", "assemble", "upsample_nearest1d", "upsample_nearest2d", "apply_causality_mask",
})  # fmt: skip
"""These ops are not checked. They compute nothing, but place masks or move memory that may never have been written."""
_UPDATES: Final = frozenset({"inplace_unary", "bin_assign"})
_PARTIAL_UPDATES: Final = frozenset({"scatter_add", "index_add", "scatter_strided"})
_ELEMENTWISE: Final = _UPDATES | {"unary", "binary", "broadcast_binary", "scale_add", "to_dtype", "gated_activation"}


def _on_host(view: View) -> Array:
    return view.backend.to_numpy(view.copy(view.dtype.compute).storage).reshape(view.shape)


def _is_finite(view: View) -> bool:
    """Reads back only the largest and the smallest value, in which any NaN or infinity shows."""
    flat = (view.widened() if view.dtype in FLOAT8S else view).contiguous().reshape(view.layout.size)
    return all(np.isfinite(_on_host(flat.reduce(kind, 0))).all() for kind in ("max", "min"))


def _meet(first: View, second: View) -> bool:
    one, other = first.layout, second.layout
    return spans_meet(first.storage, one.start, one.stop, second.storage, other.start, other.stop)


def _scalars(call: Call) -> list[float]:
    plan = call.keywords.get("plan")
    plans = (plan.before, plan.after) if isinstance(plan, FusedProduct) else (plan,)
    numbers = [*call.arguments, *call.keywords.values()]
    numbers += [scalar for each in plans if isinstance(each, ProgramPlan) for scalar in each.scalars]
    return [each for each in numbers if isinstance(each, float)]


class _Inspection:
    """The check of one call. It is made before the call runs, to copy the inputs that the call overwrites."""

    def __init__(self, call: Call) -> None:
        op, plan, operands = call.method.op, call.keywords.get("plan"), float_operands(call)
        self._call, self._results = call, [each for each in operands if each.is_written]
        self._is_elementwise = op.name in _ELEMENTWISE or (isinstance(plan, ProgramPlan) and not plan.row_axes)
        # Nothing is known of what a host program's kernel writes.
        self._is_partial = op.name in _PARTIAL_UPDATES or not op.layouts
        # Code that deals with a NaN on purpose may first cast it, or take its abs, so those two may pass one on.
        self._may_pass_nan = op.name == "to_dtype" or call.keywords.get("kind") == "abs"
        self._inputs = [
            self._kept(each) for each in operands if not each.is_written or self._is_partial or op.name in _UPDATES
        ]

    def _kept(self, operand: Operand) -> Operand:
        is_overwritten = any(_meet(operand.view, result.view) for result in self._results)
        return operand._replace(view=operand.view.copy()) if is_overwritten else operand

    def fault(self) -> str | None:
        """What the call has done wrong, once it has run."""
        faults = (self._fault_in(result) for result in self._results if not _is_finite(result.view))
        return next(filter(None, faults), None)

    def _fault_in(self, result: Operand) -> str | None:
        values = _on_host(result.view)
        is_new = np.ones(values.shape, bool)
        reaching: list[tuple[str, Array]] = [("a scalar", np.array(each)) for each in _scalars(self._call)]
        for name, view, is_written in self._inputs:
            if _is_finite(view):
                continue
            old = _on_host(view)
            if self._is_partial and name == result.name:
                is_new = (old != values) & ~np.isnan(old)
            if not (self._is_elementwise or (is_written and name == result.name)):
                # Any value of this input may have gone into any result, so its worst one stands for all.
                old = np.abs(old).max()
            if name == result.name or not is_written:
                reaching.append((name, old))
        is_nan, is_infinite = np.isnan(values) & is_new, np.isinf(values) & is_new
        for _, old in reaching:
            is_infinite &= np.isfinite(old)
            is_nan &= ~np.isnan(old) | (not self._may_pass_nan)
        if not (wrong := is_nan if is_nan.any() else is_infinite).any():
            return None
        first = np.unravel_index(np.argmax(wrong), wrong.shape)
        causes = {name: float(np.broadcast_to(old, wrong.shape)[first]) for name, old in reaching}
        held = [f"{name} held {_spelled(value)}" for name, value in causes.items() if not math.isfinite(value)]
        if "format" in self._call.keywords and not held:
            # The scales within a block are not read here.
            verdict = "its inputs were finite, unless the packed weight was not"
        else:
            verdict = " and ".join(held) + " already" if held else "its inputs were finite"
        return (
            f"made {_spelled(values[first])} in {wrong.sum()} of the {wrong.size} values of its "
            f"{result.view.dtype} result, first at {[int(i) for i in first]}; {verdict}"
        )


def _spelled(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinity"


class _Check(Block):
    _name, _is_timing = "check_finite", False

    def _expect(self, call: Call) -> Callable[[Lap | None, Origin], None]:
        if call.method.op.name in _MOVES or call.keywords.get("add") is False or not call.writes:
            return lambda *_: None
        inspection = hooks.with_hook(Call.run, lambda: _Inspection(call))

        def check(*_: object) -> None:
            if fault := hooks.with_hook(Call.run, inspection.fault):
                culprit = describe(call)
                raise NonFiniteError(f"{self._name}: {culprit.name} at {printable(culprit.line)} {fault}")

        return check


def check_finite() -> contextlib.AbstractContextManager[object, None]:
    """A context manager that raises `NonFiniteError` at this thread's first op that computes a NaN, or an infinity from
    finite inputs. It waits for each op, and runs compiled functions uncompiled.
    """
    return _Check()
