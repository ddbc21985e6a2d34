"""What the onnx package knows of an operator: its types, and the function that defines it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import defs, shape_inference
from onnx.checker import ValidationError

from xnpy.onnx.binding import Lack
from xnpy.onnx.files import shown
from xnpy.onnx.graph import ABSENT


def find(op_type: str, domain: str, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    with contextlib.suppress(KeyError, TypeError, defs.SchemaError):
        return defs.get_schema(op_type, opsets[domain], domain)
    return None


def names_in(node: onnx.NodeProto) -> Iterator[str]:
    """Of its inputs, and of those in its graphs."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (each.name for each in attribute.g.output)
        for inner in attribute.g.node:
            yield from names_in(inner)


def as_called(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto], inputs: Sequence[int]) -> onnx.NodeProto:
    """A function's node, with the caller's attributes and without the inputs that the caller left out."""
    names = [name if value != ABSENT else "" for name, value in zip(node.input, inputs, strict=True)]
    called = onnx.helper.make_node(node.op_type, names, node.output, node.name, None, node.domain, node.overload)
    for attribute in node.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            called.attribute.append(source)
            called.attribute[-1].name = attribute.name
    return called


def output_types(
    schema: defs.OpSchema, node: onnx.NodeProto, types: dict[str, onnx.TypeProto], opsets: Mapping[str, int]
) -> list[onnx.TypeProto]:
    """It also checks the node. A type is empty where onnx cannot tell, and running will show what is wrong, if any."""
    imports, found = [onnx.helper.make_opsetid(*each) for each in opsets.items()], {}
    try:
        found = shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
    except ValidationError as error:
        raise Lack(f"{schema.name} that is not valid: {shown(str(error).splitlines()[0])}") from None
    except (shape_inference.InferenceError, ValueError):
        pass
    return [found.get(name, onnx.TypeProto()) for name in node.output]


def function_of(
    schema: Any, node: onnx.NodeProto, types: Sequence[onnx.TypeProto], opset: int
) -> onnx.FunctionProto | None:
    """A function brings its own opset, so one that is newer than the model will do.

    onnx's type stubs lack these members of `OpSchema`.
    """
    if not (versions := schema.all_function_opset_versions):
        return None
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        given = node.SerializeToString(), [each.SerializeToString() for each in types]
        body = schema.get_context_dependent_function_with_opset_version(version, *given)
    return onnx.FunctionProto.FromString(body) if body else None
