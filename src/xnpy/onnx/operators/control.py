"""Branches and loops. A condition that follows from shapes is on the host, and any other is read back."""

import itertools
from typing import Any

import numpy as np

import xnpy
from xnpy import Backend, Tensor
from xnpy.onnx.graph import Body
from xnpy.onnx.table import operator
from xnpy.onnx.values import Array, Value, on_device


@operator("If", most_outputs=None)
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if condition else else_branch)())


def _stacks(body: Body, first: int, rounds: list[list[Value]], device: Backend[Any]) -> list[Array]:
    """Each round has the body's outputs from `first` on."""
    if not rounds:
        return body.no_results()[first:]
    columns = zip(*rounds, strict=True)
    return [
        xnpy.stack([on_device(x, device) for x in each]) if Tensor in map(type, each) else np.stack(each)
        for each in columns
    ]


@operator("Loop", most_outputs=None)
def loop(
    most: int | None = None, condition: bool | None = None, *carried: Value, body: Body, device: Backend[Any]
) -> tuple[Value, ...]:
    state, rounds, goes_on = list(carried), [], condition is not False
    for number in itertools.count() if most is None else range(most):
        if not goes_on:
            break
        results = body(np.array(number, np.int64), np.array(True), *state)
        state = results[1 : 1 + len(state)]
        # As onnxruntime does, it heeds the body's condition even if it was given none.
        goes_on = bool(results[0].item())
        rounds.append(results[1 + len(state) :])
    return *state, *_stacks(body, 1 + len(state), rounds, device)


@operator("Scan", since=9, most_outputs=None)
def scan(
    *inputs: Tensor[Any],
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    device: Backend[Any],
) -> tuple[Value, ...]:
    def ways(axes: list[int] | None, directions: list[int] | None) -> Any:
        return zip(axes or itertools.repeat(0), directions or itertools.repeat(0), strict=False)

    state, rounds = list(inputs[: len(inputs) - num_scan_inputs]), []
    scanned = zip(inputs[len(state) :], ways(scan_input_axes, scan_input_directions), strict=False)
    for entries in zip(*(xnpy.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, (axis, back) in scanned), strict=True):
        results = body(*state, *entries)
        state = results[: len(state)]
        rounds.append(results[len(state) :])
    stacks = zip(
        _stacks(body, len(state), rounds, device), ways(scan_output_axes, scan_output_directions), strict=False
    )
    return *state, *(xnpy.moveaxis(on_device(x, device)[:: -1 if back else 1], 0, axis) for x, (axis, back) in stacks)
