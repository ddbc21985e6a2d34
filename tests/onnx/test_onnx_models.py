"""Whole models match onnxruntime, at other sizes than they were exported with."""

import functools

import numpy as np
import pytest
from compiled import no_warnings, replays
from exported_models import ARCHITECTURES, PUBLISHED, export
from onnx_graphs import assert_outputs, by_onnxruntime, calls_of, tensors

import xnpy
import xnpy.onnx

pytestmark = pytest.mark.slow

EXPORTERS = {"default": {}, "opset-23": {"opset_version": 23}, "tracing": {"dynamo": False, "opset_version": 14}}
EXPORTS = [
    *((name, "default") for name in ("bert", "gpt2", "llama", "vit", "resnet", "convnext", "whisper", "wav2vec2")),
    *((name, "tracing") for name in ("distilbert", "t5", "llama", "mobilenet")),
    ("gpt2", "opset-23"),
]
WITHOUT_ATTENTION = "resnet", "convnext", "mobilenet"


@pytest.fixture(scope="module")
def exported(transformers, tmp_path_factory):
    pytest.importorskip("onnxscript", reason='exporting needs the "peers" extra')

    @functools.cache
    def path_of(name, exporter):
        path = tmp_path_factory.mktemp("exported") / "model.onnx"
        export(name, path, is_tiny=True, **EXPORTERS[exporter])
        return path

    return path_of


@no_warnings
@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_an_export_matches_and_compiles(name, exporter, exported, tuned):
    path, architecture = exported(name, exporter), ARCHITECTURES[name]
    model = xnpy.onnx.load(path, tuned)
    for batch, size in (1, architecture.usual[1] // 2 + 1), (3, architecture.usual[1] * 3 // 4):
        inputs = architecture.inputs(batch, architecture.fixed_side or size)
        expected = by_onnxruntime(path, inputs)
        assert_outputs(model(inputs), expected, 1e-4)
    ops = {call.op for call in calls_of(model, inputs)}
    assert "softmax" not in ops
    assert ("attention" in ops) == (name not in WITHOUT_ATTENTION)
    fast, inputs = xnpy.compile(model), tensors(inputs, tuned)
    for _ in range(3):
        assert_outputs(fast(inputs), expected, 1e-4)
    assert replays(fast) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(xnpy.float16, 5e-3), (xnpy.bfloat16, 4e-2)], ids=str)
def test_a_decoder_in_a_half_type_keeps_its_positions_and_its_mask(dtype, tolerance, exported, tuned):
    """bfloat16 cannot count to 600, and float16 cannot hold the mask's lowest float32."""
    path, inputs = exported("llama", "tracing"), ARCHITECTURES["llama"].inputs(2, 600)
    model = xnpy.onnx.load(path, tuned, dtype)
    ((name, result),) = model(inputs).items()
    assert result.dtype is model.outputs[name].dtype is dtype
    assert_outputs({name: xnpy.astype(result, xnpy.float32)}, by_onnxruntime(path, inputs), tolerance)


@pytest.mark.parametrize("name", ["minilm", "piper"])
def test_a_published_model_matches(name, published, tuned):
    path = published(name)
    model = xnpy.onnx.load(path, tuned)
    for size in (1, 9), (1 if name == "piper" else 3, 37):
        inputs = PUBLISHED[name].inputs(*size)
        assert_outputs(model(inputs), by_onnxruntime(path, inputs), 1e-3 if name == "piper" else 1e-5)


def test_the_int8_model_is_as_close_to_onnxruntime_as_that_is_to_the_float_model(published, tuned):
    """A code that rounds the other way changes later scales, so no two implementations agree more closely."""
    inputs = PUBLISHED["minilm"].inputs(3, 37)
    (exact,), (theirs,) = (by_onnxruntime(published(name), inputs) for name in ("minilm", "minilm-int8"))
    (ours,) = xnpy.onnx.load(published("minilm-int8"), tuned)(inputs).values()
    assert np.linalg.norm(ours.numpy() - theirs) < np.linalg.norm(exact - theirs)
    assert np.linalg.norm(ours.numpy() - exact) < 1.1 * np.linalg.norm(theirs - exact)


def test_minilm_runs_on_the_opencl_plugin(published, opencl):
    path, inputs = published("minilm"), PUBLISHED["minilm"].inputs(2, 9)
    assert_outputs(xnpy.onnx.load(path, opencl)(inputs), by_onnxruntime(path, inputs))
