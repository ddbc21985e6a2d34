"""The elementwise part of a program, on one tile. `walks` says how it is called.

Each operand is adjacent along the tile's rows, or a source that has one value for each row. Other strides are left to
`tiles.move`, so a stage is a single loop and compiles quickly.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from xnpy.kernels.cpu.functions import function_named
from xnpy.kernels.cpu.language import (
    Int64s,
    Pointer,
    Rest,
    Vec,
    choose,
    constant,
    converted,
    costs,
    counting,
    joined,
    kernel,
    on_stack,
    pointer_at,
    select,
    target,
)
from xnpy.kernels.cpu.target import LANES, LINE_BYTES

Step = tuple[str, str, tuple[int, ...]]
"""A program's step, or a "prefetch", with its dtype's name. Each of the kinds below takes the next operand."""

_WITH_OPERAND = ("load", "scalar", "store", "prefetch")
_MOVE_CYCLES = 0.1


@kernel
def apply(rows: int, columns: int, scratch: Pointer, steps: Sequence[Step], strides: Int64s, addresses: Rest) -> None:
    """It `costs` for one element."""
    _emit(steps, rows, columns, strides, addresses)


def _emit(steps: Sequence[Step], rows: int, columns: int, strides: Pointer, addresses: Pointer) -> None:
    stage = _Stage(steps, strides, addresses)
    is_one_row = stage.has_no_gaps(columns)
    height, width = select(is_one_row, constant(1, "int64"), rows), select(is_one_row, rows * columns, columns)
    with counting(0, height) as row:
        stage.begin_row(row)
        with counting(0, width, stage.lanes) as column:
            stage.do_vector(column, width - column)


class _Stage:
    """Writes the code for the steps. Its dicts are by their positions."""

    def __init__(self, steps: Sequence[Step], strides: Pointer, addresses: Pointer) -> None:
        self._steps = steps
        self._functions = {i: function_named(kind) for i, (kind, _, _) in enumerate(steps) if _is_function(kind)}
        # Two registers, which halves the loop's own work and lets one chain of steps fill the other's waits.
        self.lanes = 2 * LANES if target().has("avx512f") else LANES
        operands = list(enumerate(i for i, (kind, _, _) in enumerate(steps) if kind in _WITH_OPERAND))
        self._scalars = {i: _scalar(addresses + n, steps[i][1]) for n, i in operands if steps[i][0] == "scalar"}
        self._corners = {i: pointer_at(addresses[n], steps[i][1]) for n, i in operands if i not in self._scalars}
        self._strides = {i: (strides[2 * n], strides[2 * n + 1]) for n, i in operands if i in self._corners}
        self._loads = [i for i in self._corners if steps[i][0] == "load"]
        self._rows: dict[int, Pointer] = {}
        self._is_uniform = self._costly_steps()
        self._uniform = {i: self._slot(steps[i][1]) for i in self._is_uniform}
        costs(sum(each.cycles for each in self._functions.values() if each.is_costly))
        costs(_MOVE_CYCLES * len(self._corners))

    def _slot(self, dtype: str) -> Pointer:
        return on_stack(constant(0, dtype, self.lanes))

    def _costly_steps(self) -> dict[int, Vec]:
        """Those that may have one value along a row, as a batch norm's root has, and whether they do in this call."""
        sources: list[set[int]] = []
        found = {}
        for i, (kind, _, operands) in enumerate(self._steps):
            sources.append({i} if kind == "load" else set().union(*(sources[each] for each in operands)))
            if i in self._functions and self._functions[i].is_costly and len(sources[i]) < len(self._loads):
                found[i] = sum((self._strides[each][1] for each in sorted(sources[i])), constant(0, "int64")).equals(0)
        return found

    def has_no_gaps(self, columns: int) -> Vec:
        """Whether each row of every operand goes on where the last one ended."""
        goes_on: list[Vec] = [down.equals(across * columns) for down, across in self._strides.values()]
        return reduce(lambda a, b: a & b, goes_on)

    def begin_row(self, row: Vec) -> None:
        """A source with one value for the row is spread over a vector in memory, so one load serves either kind."""
        for i, corner in self._corners.items():
            between_rows, step = self._strides[i]
            self._rows[i] = first = corner + row * between_rows
            if i in self._loads:
                address = choose(step.equals(0), partial(self._spread, first), first.address, likely=False)
                self._rows[i] = pointer_at(address, first.dtype)

    def _spread(self, value: Pointer) -> Vec:
        address: Vec = on_stack(value.read(1).splat(self.lanes)).address()
        return address

    def do_vector(self, column: Vec, count: Vec) -> None:
        at = {i: row + (column * self._strides[i][1] if i in self._loads else column) for i, row in self._rows.items()}
        loaded = {i: self._slot(at[i].compute) for i in self._loads}

        def load_whole() -> None:
            for i, slot in loaded.items():
                slot.write(at[i].load(self.lanes))

        def load_part(registers: int) -> None:
            for i, slot in loaded.items():
                parts = [(at[i] + n * LANES).load_part(count - n * LANES) for n in range(registers)]
                slot.write(joined(parts * (self.lanes // LANES // registers)))

        self._by_count(count, load_whole, load_part)
        for i, place in at.items():
            for first in range(0, self.lanes, LINE_BYTES // place.itemsize) if self._steps[i][0] == "prefetch" else ():
                (place + first).prefetch()
        results = self._compute({i: slot.read(self.lanes) for i, slot in loaded.items()}, column)

        def store_whole() -> None:
            for i, result in results.items():
                at[i].store(result)

        def store_part(registers: int) -> None:
            for i, result in results.items():
                for first in range(0, registers * LANES, LANES):
                    (at[i] + first).store_part(result.shuffle(range(first, first + LANES)), count - first)

        self._by_count(count, store_whole, store_part)

    def _by_count(self, count: Vec, whole: Callable[[], None], part: Callable[[int], None]) -> None:
        """`part` is told how many registers hold any of the `count` elements."""
        fits_one = self.lanes == LANES or count <= LANES
        choose(count >= self.lanes, whole, lambda: choose(fits_one, partial(part, 1), partial(part, 2)))

    def _compute(self, values: dict[int, Vec], column: Vec) -> dict[int, Vec]:
        """From the loads' values to the stores'."""
        values |= {i: scalar.splat(self.lanes) for i, scalar in self._scalars.items()}
        results = {}
        for i, (kind, dtype, operands) in enumerate(self._steps):
            if kind == "store":
                results[i] = values[operands[0]]
            elif kind == "cast":
                values[i] = converted(values[operands[0]], dtype)
            elif i in self._is_uniform:
                known, slot = self._is_uniform[i] & (column > 0), self._uniform[i]
                values[i] = choose(known, partial(slot.read, self.lanes), partial(self._apply, i, values), likely=False)
                slot.write(values[i])
            elif i in self._functions:
                values[i] = self._apply(i, values)
        return results

    def _apply(self, position: int, values: dict[int, Vec]) -> Vec:
        function, operands = self._functions[position], self._steps[position][2]
        vectors, scalars = operands[: function.vectors], operands[function.vectors :]
        result = function.apply(*(values[i] for i in vectors), *(self._scalars[i] for i in scalars))
        return result.to("uint8") if result.dtype == "mask" else result


def _is_function(kind: str) -> bool:
    return kind not in (*_WITH_OPERAND, "cast")


def _scalar(word: Pointer, dtype: str) -> Vec:
    """It is passed in place of an address, as a float64 or an int64."""
    return converted(word.viewed("float64" if "float" in dtype else "int64").read(1), dtype)
