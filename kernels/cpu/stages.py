"""The elementwise part of a program, on one tile. `walks` says how it is called.

Each operand is adjacent along the tile's rows, or a source that has one value for each row. Other strides are left to
`tiles.move`, so a stage is little more than one loop, and compiles quickly.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from xnpy.kernels.cpu.functions import function_named
from xnpy.kernels.cpu.lanes import minimum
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
    """The cost that it reports is for one element."""
    _emit(steps, rows, columns, strides, addresses)


def _emit(steps: Sequence[Step], rows: int, columns: int, strides: Pointer, addresses: Pointer) -> None:
    stage = _Stage(steps, strides, addresses)
    is_one_row = stage.has_no_gaps(columns)
    height, width = select(is_one_row, constant(1, "int64"), rows), select(is_one_row, rows * columns, columns)
    # A last vector that steps back over the one before it is faster than a partial one.
    steps_back = stage.may_repeat & (width >= stage.lanes)

    def with_fixed_parameters() -> None:
        with counting(0, height) as row:
            stage.do_row_of_one_stream(row, width)

    def in_general() -> None:
        with counting(0, height) as row:
            stage.begin_row(row)
            first = stage.unaligned_columns(width)
            last = select(steps_back, width, width - ((width - first) & stage.lanes - 1))
            with counting(first, last, stage.lanes) as column:
                stage.do_whole(minimum(column, width - stage.lanes), column > first)
            choose(steps_back, lambda: None, partial(stage.do_ends, first, last, width), likely=False)

    is_one_stream = stage.has_parameters and (steps_back | (width < stage.lanes)) & stage.has_one_stream()
    choose(is_one_stream, with_fixed_parameters, in_general, likely=False)


class _Stage:
    """Emits the code for the steps. Its dicts are keyed by a step's position."""

    def __init__(self, steps: Sequence[Step], strides: Pointer, addresses: Pointer) -> None:
        self._steps = steps
        self._functions = {i: function_named(kind) for i, (kind, _, _) in enumerate(steps) if _is_function(kind)}
        # Two registers at a time halve the loop's own work, and let one chain of steps fill the other's waits.
        self.lanes = 2 * LANES if target().has("avx512f") else LANES
        operands = list(enumerate(i for i, (kind, _, _) in enumerate(steps) if kind in _WITH_OPERAND))
        self._scalars = {i: _scalar(addresses + n, steps[i][1]) for n, i in operands if steps[i][0] == "scalar"}
        self._corners = {i: pointer_at(addresses[n], steps[i][1]) for n, i in operands if i not in self._scalars}
        self._strides = {i: (strides[2 * n], strides[2 * n + 1]) for n, i in operands if i in self._corners}
        self._loads = [i for i in self._corners if steps[i][0] == "load"]
        self._stores = [i for i in self._corners if steps[i][0] == "store"]
        are_apart = self._are_apart()
        self._streams = are_apart & self._may_stream(strides[2 * len(operands)].differs(0))
        self.may_repeat = select(self._streams, constant(False, "mask"), are_apart)
        """Whether an element may be done twice."""
        self._rows: dict[int, Pointer] = {}
        self._sources: list[set[int]] = []
        """The loads that each step depends on."""
        for i, (kind, _, inputs) in enumerate(steps):
            self._sources.append({i} if kind == "load" else set().union(*(self._sources[each] for each in inputs)))
        self.has_parameters = len(self._loads) > 2
        """Whether a loop of its own is worth compiling, for rows along which only the first load moves."""
        self._is_uniform = self._costly_steps()
        self._uniform = {i: self._slot(steps[i][1]) for i in self._is_uniform}
        costs(sum(each.cycles for each in self._functions.values() if each.is_costly))
        costs(_MOVE_CYCLES * len(self._corners))

    def _are_apart(self) -> Vec:
        """Whether no destination is also a source."""
        pairs = [(self._corners[i].address(), self._corners[j].address()) for i in self._stores for j in self._loads]
        return reduce(Vec.__and__, [dst.differs(src) for dst, src in pairs], constant(True, "mask"))

    def _may_stream(self, is_wanted: Vec) -> Vec:
        """Streaming needs aligned vectors. So there must be one destination, aligned to its elements."""
        dst, *others = (self._corners[i] for i in self._stores)
        return constant(False, "mask") if others else is_wanted & (dst.address() & dst.itemsize - 1).equals(0)

    def unaligned_columns(self, width: Vec) -> Vec:
        """How many columns come before the row's first aligned vector, if the stage streams, and else 0."""
        dst = self._rows[self._stores[0]]
        count = -(dst.address() >> dst.itemsize.bit_length() - 1) & self.lanes - 1
        return select(self._streams, minimum(count, width), 0)

    def _slot(self, dtype: str) -> Pointer:
        return on_stack(constant(0, dtype, self.lanes))

    def _costly_steps(self) -> dict[int, Vec]:
        """The costly steps that may have one value along a row, as a batch norm's root has, and whether each does."""
        return {
            i: self._are_fixed(self._sources[i])
            for i, function in self._functions.items()
            if function.is_costly and len(self._sources[i]) < len(self._loads)
        }

    def _are_fixed(self, loads: Iterable[int]) -> Vec:
        return sum((self._strides[each][1] for each in sorted(loads)), constant(0, "int64")).equals(0)

    def has_one_stream(self) -> Vec:
        moves: Vec = self._strides[self._loads[0]][1].equals(1)
        return moves & self._are_fixed(self._loads[1:])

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

    def _at(self, column: Vec) -> dict[int, Pointer]:
        """Each operand's address at this column. A source's step is 1 or 0, so a mask spares the multiplication."""
        masks = {i: -self._strides[i][1] for i in self._loads}
        return {i: row + (column & masks[i] if i in masks else column) for i, row in self._rows.items()}

    def _prefetch(self, at: dict[int, Pointer]) -> None:
        for i, place in at.items():
            for first in range(0, self.lanes, LINE_BYTES // place.itemsize) if self._steps[i][0] == "prefetch" else ():
                (place + first).prefetch()

    def do_row_of_one_stream(self, row: Vec, width: Vec) -> None:
        """A row along which only the first load moves. What depends only on the others is computed once."""
        stream, *others = self._loads
        starts = {i: corner + row * self._strides[i][0] for i, corner in self._corners.items()}
        fixed = {i: starts[i].load(1).splat() for i in others}
        self._compute(fixed, LANES, None, without=stream)

        def results(values: Vec) -> dict[int, Vec]:
            # With only one lane in use, LLVM makes scalars of the fixed steps.
            known = {i: each.shuffle([0]).splat(values.lanes) for i, each in fixed.items()}
            return self._compute(known | {stream: values}, values.lanes, None)

        def in_whole_vectors() -> None:
            with counting(0, width, self.lanes) as column:
                at = {i: start + minimum(column, width - self.lanes) for i, start in starts.items()}
                self._prefetch(at)
                for i, result in results(at[stream].load(self.lanes)).items():
                    at[i].store(result)

        def in_parts() -> None:
            with counting(0, width, LANES) as column:
                for i, result in results((starts[stream] + column).load_part(width - column)).items():
                    (starts[i] + column).store_part(width - column, result)

        choose(width >= self.lanes, in_whole_vectors, in_parts)

    def do_whole(self, column: Vec, follows: Vec) -> None:
        """One whole vector. If it `follows` another in its row, it reuses the costly values that are fixed there."""
        at = self._at(column)
        self._prefetch(at)
        for i, result in self._compute({i: at[i].load(self.lanes) for i in self._loads}, self.lanes, follows).items():
            at[i].store_or_stream(result, self._streams)

    def do_ends(self, first: Vec, last: Vec, width: Vec) -> None:
        """The columns before `first` and from `last` on, which fill no vector."""
        with counting(0, 2) as side:
            begin, end = select(side > 0, last, 0), select(side > 0, width, first)
            with counting(begin, end, LANES) as column:
                at, count = self._at(column), end - column
                for i, result in self._compute({i: at[i].load_part(count) for i in self._loads}, LANES, None).items():
                    at[i].store_part(count, result)

    def _compute(
        self, values: dict[int, Vec], lanes: int, follows: Vec | None, without: int | None = None
    ) -> dict[int, Vec]:
        """Add the missing steps to `values`, except those that need the load `without`. Gives each store's value."""
        values |= {i: scalar.splat(lanes) for i, scalar in self._scalars.items()}
        results = {}
        for i, (kind, dtype, operands) in enumerate(self._steps):
            if i in values or without in self._sources[i]:
                continue
            if kind == "store":
                results[i] = values[operands[0]]
            elif kind == "cast":
                values[i] = converted(values[operands[0]], dtype)
            elif i in self._is_uniform and follows is not None:
                known, slot = self._is_uniform[i] & follows, self._uniform[i]
                values[i] = choose(known, partial(slot.read, lanes), partial(self._apply, i, values), likely=False)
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
    """A scalar operand, which is passed in place of an address, as a float64 or an int64."""
    return converted(word.viewed("float64" if "float" in dtype else "int64").read(1), dtype)
