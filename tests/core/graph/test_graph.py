"""What a traced graph knows, and what each pass does to it."""

import pytest

import xnpy
from xnpy import Layout
from xnpy.core.graph import passes
from xnpy.core.graph.memory_plan import plan_memory
from xnpy.core.graph.passes.pruning import pruned
from xnpy.core.graph.passes.staging import stage_small_ports
from xnpy.tensor.capture.recording import record


def traced(function, *examples):
    return record(function, examples)[0].graph


def ops(graph):
    return [node.method.op.name for node in graph.nodes]


def test_values_have_layouts_and_versions():
    def function(x):
        y = x.mT + x
        y[1] *= 2
        return xnpy.sum(y, axis=0)

    graph = traced(function, xnpy.ones((3, 3)))
    add, scale, total = graph.nodes
    assert [value.layout for value in add.reads] == [Layout((3, 3), (1, 3)), Layout((3, 3))]
    assert (scale.writes[0].offset, scale.writes[0].layout.size, total.reads[0].layout.shape) == (3, 3, (1, 3, 3))
    assert [[value.version for value in node.values] for node in graph.nodes] == [[1, 0, 0], [2, 1], [1, 2]]
    assert (graph.needs(total), graph.writer(graph.outputs[0])) == ([scale], total)


def test_outside_storages_that_overlap_share_their_versions():
    whole = xnpy.zeros(6)
    first, second, apart = (xnpy.from_dlpack(whole.storage.array[i:j]) for i, j in ((0, 3), (2, 4), (4, 6)))
    write, read, other = (graph := traced(lambda: (first.__iadd__(1).ndim, second * 2, apart * 2))).nodes
    assert (graph.needs(read), graph.needs(other)) == ([write], [])


def test_pruning_keeps_what_a_buffer_depends_on():
    graph = traced(lambda x: (xnpy.exp(x) * 2, x + x), xnpy.ones(2))
    assert [ops(pruned(graph, [value.buffer])) for value in graph.outputs] == [["unary", "scale_add"], ["binary"]]


def test_small_constants_are_worked_out_once_and_large_ones_take_no_memory():
    graph = traced(lambda x: x / 2 + xnpy.exp(xnpy.ones(1)) + xnpy.ones(4096), xnpy.ones(4096))
    assert (ops(graph).count("fill"), ops(prepared := passes.prepared(graph)).count("fill")) == (3, 1)
    assert "unary" not in ops(prepared)


def chain(x):
    for _ in range(5):
        x = x * 2
    return x


def residual(x):
    y = x
    for _ in range(5):
        y = y * 2 + x
    return y


@pytest.mark.parametrize(("function", "size", "copies"), [(chain, 4, 0), (residual, 4, 1), (residual, 1 << 20, 0)])
def test_only_a_small_argument_that_many_ops_use_is_staged(function, size, copies):
    graph = stage_small_ports(passes.prepared(traced(function, xnpy.ones(size))))
    assert ops(graph).count("copy") == copies


def test_a_chain_needs_two_buffers():
    graph = passes.prepared(traced(chain, xnpy.ones(4)))
    memory = plan_memory(graph, graph.ports)
    assert (len(memory), len(set(memory.values()))) == (4, 2)
