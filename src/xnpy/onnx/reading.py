"""From the file's graph to ours. A node that the table does not take is replaced by its function, or else refused."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Final, NamedTuple

import onnx
from onnx import defs

from xnpy import UnsupportedError, XnpyError
from xnpy.onnx import schemas, table
from xnpy.onnx.binding import Binder, Lack, Target, as_tensor
from xnpy.onnx.files import Source, shown
from xnpy.onnx.graph import ABSENT, Graph, Node, Port

MOST_NODES: Final = 250_000
MOST_NESTING: Final = 48
"""Of functions and graphs within each other. Both limits count what functions expand to."""

_CONSTANT_FORMS: Final = "value", "value_float", "value_floats", "value_int", "value_ints"


class Reading(NamedTuple):
    graph: Graph
    constants: dict[int, onnx.TensorProto]
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class _Scope(NamedTuple):
    values: MutableMapping[str, int]
    opsets: dict[str, int]
    nodes: list[Node]
    attributes: Mapping[str, onnx.AttributeProto] | None = None
    """Those that the enclosing function was called with."""
    depth: int = 0
    caller: str | None = None
    """The label of the node in the file that is being expanded."""


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Reader:
    def __init__(self, source: Source, target: Target) -> None:
        self._source, self._target, self._binder = source, target, Binder(target, self._constant, self._numbers_of)
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in source.model.functions}
        self._numbers, self._nodes_left = itertools.count(ABSENT + 1), MOST_NODES
        self._types = collections.defaultdict[int, onnx.TypeProto](onnx.TypeProto)
        self._constants: dict[int, onnx.TensorProto] = {}
        self._lacks = collections.Counter[str]()

    def read(self) -> Reading:
        proto, opsets = self._source.model.graph, _opsets(self._source.model.opset_import)
        if opsets.get("", 0) > (newest := defs.onnx_opset_version()):
            self._lacks[f"opset {opsets['']}, as the installed onnx package ends at {newest}"] += 1
        self._count(proto.node, {})
        graph, inputs, outputs = self._graph(proto, _Scope({}, opsets, [])), {}, {}
        for names in [each.name for each in _fed(proto)], [each.name for each in proto.output]:
            if len(set(names)) < len(names):
                raise self._source.damaged(f"it lists a name twice in {names}")
        for declared, value in zip(_fed(proto), graph.inputs, strict=True):
            with self._noting_lacks():
                inputs[declared.name] = self._target.port(self._types[value])
        for declared, value in zip(proto.output, graph.outputs, strict=True):
            with self._noting_lacks():
                outputs[declared.name] = self._target.port(self._type_of(declared, value))
        if self._lacks:
            lines = (f"\n  {lack}{f' ({count} times)' * (count > 1)}" for lack, count in sorted(self._lacks.items()))
            raise UnsupportedError(f"{self._source} needs what xnpy.onnx lacks:{''.join(lines)}")
        return Reading(graph, self._constants, inputs, outputs)

    @contextlib.contextmanager
    def _noting_lacks(self) -> Iterator[None]:
        try:
            yield
        except Lack as lack:
            self._lacks[str(lack)] += 1

    def _type_of(self, declared: onnx.ValueInfoProto, value: int) -> onnx.TypeProto:
        return declared.type if declared.type.tensor_type.elem_type else self._types.get(value, declared.type)

    def _constant(self, tensor: onnx.TensorProto) -> int:
        with self._noting_lacks():
            self._target.dtype_for(tensor.data_type)
        self._constants[value := next(self._numbers)] = tensor
        self._types[value] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        return value

    def _numbers_of(self, value: int) -> Any:
        tensor = self._constants.get(value)
        return self._source.array(tensor).item() if tensor and math.prod(tensor.dims) == 1 else None

    def _look_up(self, scope: _Scope, name: str) -> int:
        if name and name not in scope.values:
            raise self._source.damaged(f"it uses the value {name!r} before any node makes it")
        return scope.values[name] if name else ABSENT

    def _graph(self, proto: onnx.GraphProto, outer: _Scope) -> Graph:
        scope = outer._replace(values=collections.ChainMap({}, outer.values), nodes=[], depth=outer.depth + 1)
        scope.values.update((tensor.name, self._constant(tensor)) for tensor in proto.initializer)
        for sparse in proto.sparse_initializer:
            self._lacks["a sparse initializer"] += 1
            scope.values[sparse.values.name] = next(self._numbers)
        inputs = [next(self._numbers) for _ in _fed(proto)]
        for declared, value in zip(_fed(proto), inputs, strict=True):
            scope.values[declared.name], self._types[value] = value, declared.type
        self._nodes(proto.node, scope)
        outputs, ports = [self._look_up(scope, each.name) for each in proto.output], list[Port | None]()
        if ABSENT in outputs:
            raise self._source.damaged("a graph has an output that nothing makes")
        for declared, value in zip(proto.output, outputs, strict=True):
            ports.append(None)
            with contextlib.suppress(Lack):
                ports[-1] = self._target.port(self._type_of(declared, value))
        return Graph(tuple(inputs), tuple(scope.nodes), tuple(outputs), tuple(ports))

    def _check_limits(self, nodes_left: int, depth: int) -> None:
        if nodes_left < 0 or depth > MOST_NESTING:
            limit = f"more than {MOST_NODES:,} nodes" if nodes_left < 0 else f"over {MOST_NESTING} levels of nesting"
            raise UnsupportedError(f"{self._source} has {limit}, with its functions expanded")

    def _count(self, protos: Sequence[onnx.NodeProto], of_functions: dict[Any, int], depth: int = 1) -> int:
        """How many nodes these would become with the model's own functions expanded, without expanding them."""
        self._check_limits(MOST_NODES - (count := len(protos)), depth)
        for proto in protos:
            if function := self._functions.get(key := (_domain(proto.domain), proto.op_type, proto.overload)):
                if key not in of_functions:
                    of_functions[key] = self._count(function.node, of_functions, depth + 1)
                count += of_functions[key]
            count += sum(self._count(x.g.node, of_functions, depth + 1) for x in proto.attribute if x.HasField("g"))
            self._check_limits(MOST_NODES - count, depth)
        return count

    def _nodes(self, protos: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        self._nodes_left -= len(protos)
        self._check_limits(self._nodes_left, scope.depth)
        for proto in protos:
            inputs, outputs = [self._look_up(scope, name) for name in proto.input], list[int]()
            if scope.attributes is not None:
                proto = schemas.as_called(proto, scope.attributes, inputs)
            with self._noting_lacks():
                outputs = self._node(proto, inputs, scope)
            outputs += [next(self._numbers) for _ in proto.output[len(outputs) :]]
            scope.values.update(zip(proto.output, outputs, strict=False))

    def _node(self, proto: onnx.NodeProto, inputs: list[int], scope: _Scope) -> list[int]:
        """The values of its outputs."""
        domain, attributes = _domain(proto.domain), {each.name: each for each in proto.attribute}
        name = shown(f"{domain}.{proto.op_type}" if domain else proto.op_type)
        if function := self._functions.get((domain, proto.op_type, proto.overload)):
            return self._expand(function, inputs, attributes, scope)
        if not (schema := schemas.find(proto.op_type, domain, scope.opsets)):
            self._bodies(attributes, scope)
            raise Lack(name)
        if unknown := sorted(attributes.keys() - schema.attributes.keys()):
            raise Lack(f"{name} with the attribute {shown(' and '.join(unknown))}")
        known = {each: scope.values[each] for each in schemas.names_in(proto) if each in scope.values}
        types = schemas.output_types(
            schema, proto, {key: self._types[each] for key, each in known.items()}, scope.opsets
        )
        if name == "Constant":
            if len(attributes) != 1 or proto.attribute[0].name not in _CONSTANT_FORMS:
                raise Lack(f"Constant with {' and '.join(attributes) or 'no value'}")
            return [self._constant(as_tensor(onnx.helper.get_attribute_value(proto.attribute[0])))]
        if name in ("Identity", "Cast", "CastLike") and (to := types[0].tensor_type.elem_type):
            # What is left of these must not hide a constant or a pattern.
            if to == self._types[inputs[0]].tensor_type.elem_type:
                return inputs[:1]
            name, inputs, attributes["to"] = "Cast", inputs[:1], onnx.helper.make_attribute("to", to)
        label = scope.caller or f"{name} {shown(repr(proto.name or next(iter(proto.output), '')))}"
        try:
            if not (operator := table.find(name, schema.since_version)):
                self._bodies(attributes, scope)
                raise Lack(f"{name} of opset {schema.since_version}" if name in table.OPERATORS else name)
            count = max((i + 1 for i, each in enumerate(proto.output) if each), default=1)
            inputs, options = self._binder.bind(operator, inputs, attributes, count)
        except Lack:
            given = [self._types[each] for each in inputs]
            if not (function := schemas.function_of(schema, proto, given, scope.opsets[domain])):
                raise
            defaults = {key: each.default_value for key, each in schema.attributes.items() if each.default_value.type}
            return self._expand(function, inputs, defaults | attributes, scope._replace(caller=label))
        bodies, outputs = self._bodies(attributes, scope), [next(self._numbers) for _ in range(count)]
        options = {key: value for key, value in options.items() if key not in bodies}
        scope.nodes.append(Node(operator, label, tuple(inputs), tuple(outputs), options, bodies))
        self._types.update(zip(outputs, types, strict=False))
        return outputs

    def _bodies(self, attributes: Mapping[str, onnx.AttributeProto], scope: _Scope) -> dict[str, Graph]:
        return {name: self._graph(each.g, scope) for name, each in attributes.items() if each.HasField("g")}

    def _expand(
        self, function: onnx.FunctionProto, inputs: list[int], given: dict[str, onnx.AttributeProto], outer: _Scope
    ) -> list[int]:
        scope = outer._replace(
            values=dict(zip(function.input, itertools.chain(inputs, itertools.repeat(ABSENT)), strict=False)),
            opsets=outer.opsets | _opsets(function.opset_import),
            attributes={each.name: each for each in function.attribute_proto} | given,
            depth=outer.depth + 1,
        )
        self._nodes(function.node, scope)
        # A function may leave out an optional output that its caller has not asked for.
        return [scope.values.get(name, ABSENT) for name in function.output]


def _fed(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def read(source: Source, target: Target) -> Reading:
    """Raises one `UnsupportedError` for all that the table or the backend lacks. No weight has been read by then."""
    try:
        return _Reader(source, target).read()
    except XnpyError:
        raise
    except (TypeError, ValueError) as error:
        # The onnx package raises these for a malformed field, such as a name that is not UTF-8.
        raise source.damaged(error) from error
