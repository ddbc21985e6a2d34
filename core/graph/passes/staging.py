"""Copying a small input or result through a temporary, where that lets the backend capture more of the nodes."""

import collections
from collections.abc import Collection, Container
from typing import Final

from xnpy.core.graph.graph import Buffer, Graph, Value, whole
from xnpy.core.graph.schedule import CALLS_PER_REPLAY, can_capture, stretches
from xnpy.core.storage import is_host

_HOST_BYTES_PER_CALL: Final = 32 << 10
_DEVICE_BYTES_PER_CALL: Final = 4 << 20
"""About what a processor, and what a GPU, copies in the time that Python needs for one direct call."""


def _copying_costs(graph: Graph, bytes_per_call: int) -> dict[Buffer, float]:
    """For each port, the time that staging it would add, counted in direct calls."""
    inputs = {value.buffer for value in graph.inputs}
    copies = {port: 2 if port in inputs and graph.write_counts[port] else 1 for port in graph.ports}
    return {port: count * (1 + port.bytes / bytes_per_call) for port, count in copies.items()}


def _worth_staging(graph: Graph, excluded: Container[Buffer]) -> Collection[Buffer]:
    on_host = is_host(graph.backend)
    bytes_per_call = _HOST_BYTES_PER_CALL if on_host else _DEVICE_BYTES_PER_CALL
    costs = _copying_costs(graph, bytes_per_call)
    # The uses that capturing would speed up. A GPU hides the host's time for a call behind a long kernel.
    uses = collections.Counter(
        value.buffer
        for node in graph.nodes
        for value in node.values
        if value.buffer in costs and value.buffer not in excluded
        if on_host or value.layout.size * value.buffer.dtype.itemsize <= bytes_per_call
    )

    def total_cost(staged: set[Buffer]) -> float:
        groups = stretches(graph.nodes, costs.keys() - staged)
        calls = sum(CALLS_PER_REPLAY if is_captured else len(nodes) for is_captured, nodes in groups)
        return calls + sum(costs[port] for port in staged)

    paying = {port for port, cost in costs.items() if uses[port] > cost}
    # A port that is used once saves no call by itself, but staging it may join the two stretches around that use.
    small = {port for port in costs if uses[port] and port.bytes <= bytes_per_call}
    return min([set[Buffer](), paying, paying | small], key=total_cost)


def stage_small_ports(graph: Graph, excluded: Container[Buffer] = ()) -> Graph:
    """The graph with each port that is worth it copied through a temporary, unless that port is `excluded`."""
    if not can_capture(graph.backend) or not (staged := _worth_staging(graph, excluded)):
        return graph
    stages = {port: Buffer(port.dtype, port.count, port.line) for port in graph.ports if port in staged}

    def on_stage(value: Value) -> Value:
        return value._replace(buffer=stages.get(value.buffer, value.buffer))

    inputs = [value for value in graph.inputs if value.buffer in stages]
    results = [whole(port) for port in graph.results if port in stages]
    # An input goes back through its layout, as the memory between its elements may be someone else's.
    written = [value for value in inputs if graph.write_counts[value.buffer]]
    before = [graph.copy_node(on_stage(whole(value.buffer)), whole(value.buffer)) for value in inputs]
    after = [graph.copy_node(value, on_stage(value)) for value in (*written, *results)]
    nodes = (
        node.with_values(map(on_stage, node.values)) if any(value.buffer in stages for value in node.values) else node
        for node in graph.nodes
    )
    return graph.with_nodes([*before, *nodes, *after])
