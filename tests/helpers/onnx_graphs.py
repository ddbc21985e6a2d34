"""Small models in ONNX's text form, and what other implementations make of them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import xnpy
import xnpy.onnx


def parsed(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def by_reference(proto, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(proto).run(None, inputs)


def by_onnxruntime(model, inputs, *, optimizes=True):
    onnxruntime = pytest.importorskip("onnxruntime", reason='comparing with onnxruntime needs the "peers" extra')
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, inputs)


def tensors(inputs, device):
    return {name: xnpy.asarray(x, device=device) for name, x in inputs.items()}


def assert_outputs(results, expected, tolerance=1e-5):
    """The tolerance is relative to the largest value."""
    for result, wanted in zip(results.values(), expected, strict=True):
        largest = np.abs(wanted.astype(float)).max(initial=0)
        np.testing.assert_allclose(result.numpy(), wanted, rtol=0, atol=tolerance * largest, strict=True)


def calls_of(model, inputs):
    with xnpy.profile() as profile:
        model(inputs)
    return profile.calls


def nodes_of(model):
    return [node.operator.name for node in model._plan.graph.nodes]
