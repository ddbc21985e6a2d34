"""The node cases in the onnx package whose inputs and outputs are tensors of NumPy's own number types."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import xnpy
import xnpy.onnx

_PLAIN = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bBhHiIlLefd"}


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [
        case
        for case in cases
        if all(
            each.type.tensor_type.elem_type in _PLAIN for each in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _with_constant_inputs(model, inputs):
    folded = onnx.ModelProto()
    folded.CopyFrom(model)
    folded.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in inputs.items())
    return folded


def passes(case, device, *, folded=False):
    """False if `load` refuses it. It raises for any other outcome than the expected outputs."""
    for inputs, outputs in case.data_sets:
        inputs = {each.name: _array(value) for each, value in zip(case.model.graph.input, inputs, strict=False)}
        try:
            model = xnpy.onnx.load(_with_constant_inputs(case.model, inputs) if folded else case.model, device)
        except xnpy.UnsupportedError:
            return False
        results = model({name: xnpy.asarray(inputs[name], device=device) for name in model.inputs})
        for result, expected in zip(results.values(), outputs, strict=True):
            if result.dtype.is_float:
                np.testing.assert_allclose(result.numpy(), _array(expected), case.rtol, case.atol, strict=True)
            else:
                np.testing.assert_array_equal(result.numpy(), _array(expected), strict=True)
    return True
