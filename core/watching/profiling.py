"""What a profile records, and its table and trace."""

import collections
import json
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from xnpy.core import hooks, whole_file
from xnpy.core.dtypes import DType
from xnpy.core.errors import DTypeError, needs
from xnpy.core.hooks import Call
from xnpy.core.layout import Shape
from xnpy.core.messages import printable
from xnpy.core.scalars import as_size
from xnpy.core.watching.describing import Description, describe
from xnpy.core.watching.timing import Lap
from xnpy.core.watching.watcher import Block, Origin

_MOST_PENDING: Final = 4096
"""The most calls whose time is not read yet. Each holds a device's events, and the oldest has long ended."""
_SHAPES_SHOWN: Final = 3
_WIDEST_NAME: Final = 64


class Timing(NamedTuple):
    """One call of an op or a fused kernel. The first fields are those of a `Description`."""

    op: str
    name: str
    operands: tuple[tuple[DType, Shape], ...]
    line: str
    parts: tuple[tuple[str, str], ...]
    device: str
    origin: Origin
    start: float
    seconds: float


class Profile(Block):
    """The time of each op that this thread calls within the block. `str` gives a table."""

    _name, _is_timing = "profile", True

    def __init__(self) -> None:
        self._timings: list[Timing] = []
        self._pending: collections.deque[tuple[Description, str, Origin, Lap]] = collections.deque()

    def _expect(self, call: Call) -> Callable[[Lap | None, Origin], None]:
        description, node = describe(call), hooks.this_thread.replayed
        is_in_default = bool(node and node.within)

        def record(lap: Lap | None, origin: Origin) -> None:
            assert lap
            origin = "composed" if is_in_default and origin == "own" else origin
            self._pending.append((description, call.backend.name, origin, lap))
            self._settle(_MOST_PENDING)

        return record

    def _settle(self, left: int) -> None:
        while len(self._pending) > left:
            description, device, origin, lap = self._pending[0]
            self._timings.append(Timing(*description, device, origin, lap.start, lap.seconds()))
            self._pending.popleft()

    @property
    def calls(self) -> Sequence[Timing]:
        """The calls in the order in which they were made. Waits for those that still run."""
        self._settle(0)
        return tuple(self._timings)

    @property
    def seconds(self) -> float:
        """The time of all calls together."""
        return sum(call.seconds for call in self.calls)

    def table(self, rows: int | None = 25) -> str:
        """Calls that are alike share a row, and the rows with the most time come first. With None, all are shown."""
        groups = collections.defaultdict[tuple[object, ...], list[Timing]](list)
        for call in (calls := self.calls):
            groups[call.name, call.operands, call.line, call.device, call.origin].append(call)
        if not calls:
            return "no op ran"
        ordered, total = sorted(groups.values(), key=_seconds, reverse=True), _seconds(calls)
        shown = len(ordered) if rows is None else as_size("table", "rows", rows)
        cells = [["ms", "share", "calls", "op", "default", "operands", "line"]]
        cells += [[*_figures(group, total), *_words(group[0])] for group in ordered[:shown]]
        if rest := [call for group in ordered[shown:] for call in group]:
            cells.append([*_figures(rest, total), f"{len(ordered) - shown} more", "", "", ""])
        devices = " and ".join(dict.fromkeys(printable(call.device) for call in calls))
        cells.append([*_figures(calls, total), f"all on {devices}", "", "", ""])
        return _aligned(cells)

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str], /) -> None:
        """Write a trace for Perfetto or chrome://tracing. The file appears whole or not at all."""
        if not isinstance(path, str | os.PathLike):
            raise DTypeError(needs("save", "path", "a str or a Path", type(path).__name__))
        text = json.dumps({"traceEvents": _trace_events(self.calls)})
        with whole_file.writing("save", path) as file:
            file.write(text.encode())


def profile() -> Profile:
    """A context manager that times each op or fused kernel of this thread on its device.

    with xnpy.profile() as profile:
        model(x)
    print(profile)
    profile.save("trace.json")
    """
    return Profile()


def _seconds(calls: Sequence[Timing]) -> float:
    return sum(call.seconds for call in calls)


def _figures(calls: Sequence[Timing], total: float) -> list[str]:
    return [f"{_seconds(calls) * 1e3:.3f}", f"{_seconds(calls) / (total or 1):.1%}", str(len(calls))]


def _operands(call: Timing) -> list[str]:
    return [f"{dtype}{list(shape)}" for dtype, shape in call.operands]


def _words(call: Timing) -> list[str]:
    """The cells of a row's call. A dtype is left out where it is that of the operand before."""
    distinct = list(dict.fromkeys(call.operands))
    shapes = [
        f"{'' if i and dtype is distinct[i - 1][0] else dtype}{list(shape)}"
        for i, (dtype, shape) in enumerate(distinct[:_SHAPES_SHOWN])
    ]
    operands = " ".join(shapes) + " ..." * (len(distinct) > _SHAPES_SHOWN)
    origin = "" if call.origin == "own" else call.origin
    name = textwrap.shorten(printable(call.name), _WIDEST_NAME, placeholder=" ...")
    return [name, origin, operands, printable(os.path.basename(call.line))]


def _aligned(cells: list[list[str]]) -> str:
    """Figures to the right and words to the left, without the columns that have only a heading."""
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    padded = [
        [(cell.rjust if i < 3 else cell.ljust)(width) for cell in column]
        for i, column in enumerate(columns)
        for width in [max(map(len, column))]
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _trace_events(calls: Sequence[Timing]) -> list[dict[str, Any]]:
    """A track for each device. A call begins when it was made, or when the one before it on that track has ended."""
    tracks = {device: i for i, device in enumerate(dict.fromkeys(call.device for call in calls))}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": device}} for device, i in tracks.items()
    ]
    ends = dict.fromkeys(tracks, 0.0)
    for call in calls:
        start, duration = max((call.start - calls[0].start) * 1e6, ends[call.device]), call.seconds * 1e6
        ends[call.device] = start + duration
        details = {"operands": _operands(call), "line": call.line, "origin": call.origin, "parts": call.parts}
        place = {"pid": 0, "tid": tracks[call.device], "ts": start, "dur": duration}
        events.append({"ph": "X", "name": call.name, "cat": call.op, **place, "args": details})
    return events
