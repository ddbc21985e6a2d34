"""A call's signature, as one walk has found it."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import field
from typing import Any

from xnpy.core.layout import Layout
from xnpy.core.storage import Storage
from xnpy.tensor.compile import steps
from xnpy.tensor.compile.coverage import Coverage
from xnpy.tensor.compile.forms import Overlaps
from xnpy.tensor.compile.hazards import Hazard
from xnpy.tensor.compile.steps import Step
from xnpy.tensor.reflection import location
from xnpy.tensor.tensor import Tensor


@dataclasses.dataclass(eq=False)
class Snapshot:
    """The steps are the signature's structure. With the forms of their leaves and the overlaps, they are all of it.

    It holds the user's objects, so it must not outlive the call. Its dicts go by the numbers of steps.
    """

    function: Callable[..., Any]
    coverage: Coverage
    most_work: int
    work: int = 0
    """What checking all this takes, counted in steps."""
    steps: list[Step] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    forms: dict[int, Hashable] = field(default_factory=dict)
    tensors: dict[int, Tensor[Any]] = field(default_factory=dict)
    views: dict[int, tuple[int, Layout]] = field(default_factory=dict)
    """The id of each tensor's storage, and its layout. Either can be assigned to."""
    constants: dict[int, Any] = field(default_factory=dict)
    hazards: dict[int, Hazard] = field(default_factory=dict)
    overlaps: Overlaps = frozenset()
    step_of: dict[int, int] = field(default_factory=dict)
    """By an object's id, the first step that reached it."""
    tables: list[Storage] = field(default_factory=list)
    """Memory behind an `lru_cache` or a capture. No name leads to it, so nothing can rebind it."""

    def name(self, i: int) -> str:
        return steps.name(self.steps, i)

    def words(self, i: int) -> list[str]:
        return steps.words(self.steps, i)

    def line(self, i: int, coverage: Coverage, *, is_changed: bool = False) -> str:
        """The line that most likely uses or changes what a step reaches."""
        arguments = [self.steps[j].label for j in steps.route(self.steps, i) if self.steps[j].parent in (0, 1)]
        return coverage.line_of([*self.words(i), *arguments], is_changed=is_changed) or location(self.function)

    def first_change(self, later: "Snapshot") -> "tuple[Snapshot, int] | None":
        """A step of either snapshot that shows a change of state."""
        before, after = self._states(), later._states()
        for snapshot, states, others in ((self, before, after), (later, after, before)):
            for route, (i, state) in states.items():
                if route not in others or others[route][1] != state:
                    return snapshot, i
        return None

    def _states(self) -> dict[int, tuple[int, object]]:
        """For each route, as a hash, its step and what it has found."""
        routes: list[int] = []
        states: dict[int, tuple[int, object]] = {}
        for i, step in enumerate(self.steps):
            routes.append(hash((routes[step.parent] if step.parent >= 0 else None, step.access, step.key)))
            # A namespace's size and names are not compared, as Python itself adds some, such as the caches in a class.
            expected = None if step.test in (steps.SIZE, steps.SPELT, steps.SAME) else step.expected
            is_remade = step.access in (steps.KEYS, steps.VALUES, steps.ITEMS) or step.test == steps.PLAIN
            is_remade = is_remade or step.access in (steps.ATTRIBUTE, steps.CONSTANT, steps.CACHED)
            identity = None if is_remade else id(self.values[i])
            states[routes[i]] = i, (expected, self.forms.get(i), self.views.get(i), identity)
        return states
