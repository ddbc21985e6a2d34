"""What could come out as a wrong text, or as a command to a terminal."""

import json
import re

import llama
import numpy as np
import pytest
from made_up import SIZE, overflowing_at, reciter, spelled, write_model, write_settings

import xnpy
from parts import llama_config
from parts.checkpoint import LARGEST_QUANTIZED, Checkpoint
from parts.program import ExampleError
from parts.sampling import NO_TOKEN, Sampler
from parts.settings import read_json

ABCD = spelled(b"abcd")


@pytest.fixture
def run(example):
    return lambda folder, *flags: example(llama, "--model", folder, "--prompt", "a", "--max-tokens", 3, *flags)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 2, "top_p": 0.5}])
@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.float16])
def test_unusable_logits_give_no_token(device, options, dtype):
    def choice(logits):
        return Sampler(**options)(xnpy.asarray(logits[None], dtype=dtype, device=device), 0).item()

    for place in 0, 500, 999:
        lone = np.arange(1000) == place
        assert choice(np.where(lone, np.nan, 1.0)) == choice(np.where(lone, np.inf, 1.0)) == NO_TOKEN
        assert choice(np.where(lone, 1.0, -np.inf)) == place
    assert choice(np.full(1000, np.nan)) == choice(np.full(1000, -np.inf)) == NO_TOKEN


@pytest.mark.parametrize("flags", [(), ("--temperature", 0.5)])
@pytest.mark.parametrize("step", range(3))
def test_an_overflow_at_any_step_ends_with_a_hint(run, tmp_path, flags, step):
    write_model(tmp_path, overflowing_at(ABCD[step], ABCD))
    status, text, messages = run(tmp_path, "--dtype", "float16", *flags)
    assert (status, text) == (2, ["\n", "ab\n", "abc\n"][step])
    assert f"new token {step + 1} are NaN" in messages and "--dtype float32" in messages
    assert run(tmp_path, "--dtype", "float16", "--json", *flags)[:2] == (2, "")
    assert run(tmp_path, *flags)[:2] == (0, "abcd\n")


@pytest.mark.parametrize("flags", [(), ("--quantize", "q8_0"), ("--quantize", "q4_0")])
def test_an_overflow_of_float32_does_not_advise_float32(run, tmp_path, flags):
    weights = reciter(ABCD)
    weights["model.layers.0.post_attention_layernorm.weight"][:] = 1e30
    weights["model.layers.0.mlp.gate_proj.weight"][:] = weights["model.layers.0.mlp.up_proj.weight"][:] = 1
    status, _, messages = run(write_model(tmp_path, weights), *flags)
    assert status == 2 and "NaN" in messages and "--dtype" not in messages


@pytest.mark.parametrize(
    ("value", "flags", "message"),
    [
        (7e4, ("--dtype", "float16"), "float16"), (np.nan, (), "NaN.* damaged"),
        (-np.inf, ("--dtype", "bfloat16"), "too large for bfloat16"), (-6e5, ("--quantize", "q4_0"), "600000.* q4_0"),
        (9e6, ("--quantize", "q8_0"), r"9e\+06.* q8_0"), (np.nan, ("--quantize", "q8_0"), "NaN.* q8_0"),
    ],
)  # fmt: skip
def test_a_weight_that_cannot_be_held_is_named(run, tmp_path, value, flags, message):
    weights = reciter(ABCD)
    weights["model.layers.0.mlp.up_proj.weight"][5, 7] = value
    status, _, messages = run(write_model(tmp_path, weights), *flags)
    assert status == 2 and re.search(f"model.layers.0.mlp.up_proj.weight.* holds .*{message}", messages)


@pytest.mark.parametrize(
    ("value", "format"), [(65504, None), *((value, format) for format, value in LARGEST_QUANTIZED.items())]
)
def test_the_largest_weights_that_fit_are_kept(device, value, format):
    weights = {"w": xnpy.full((64, 64), value, dtype=xnpy.float32, device=device)}
    kept = Checkpoint(weights, xnpy.float16, format).matrix("w", 64, 64)
    assert ((kept.dequantize() if format else kept).numpy() == value).all()


@pytest.mark.parametrize("stored", [lambda x: x, lambda x: xnpy.quantize(x, "q8_0")], ids=["floats", "quantized"])
def test_a_weight_that_was_loaded_as_stored_is_checked_when_cast(device, stored):
    checkpoint = Checkpoint({"gain": stored(xnpy.full(32, -7e4, dtype=xnpy.float32, device=device))}, xnpy.float16)
    with pytest.raises(ExampleError, match=r"gain holds .*too large for float16; try --dtype float32"):
        checkpoint.tensor("gain", 32)


def test_a_matrix_that_is_not_whole_blocks_is_named():
    with pytest.raises(ExampleError, match=r"q8_0 cannot store odd.* multiple of 32"):
        Checkpoint({"odd": xnpy.ones((2, 40))}, xnpy.float32, "q8_0").matrix("odd", 2, 40)


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_table_under_either_name(run, tmp_path, dropped):
    weights = reciter([]) | {"lm_head.weight": np.eye(SIZE, dtype=np.float32)}
    del weights[dropped]
    assert run(write_model(tmp_path, weights, config={"tie_word_embeddings": True}))[:2] == (0, "aaaa\n")
    status, _, messages = run(write_settings(tmp_path))
    assert status == 2 and f"lack {dropped}" in messages


def test_a_tokenizer_with_more_tokens_than_the_model(run, tmp_path):
    write_model(tmp_path, reciter(ABCD), added_tokens={f"<{id}>": id for id in range(265, 300)})
    status, _, messages = run(tmp_path, "--prompt", "<299>")
    assert status == 2 and "token 299, but the model has only 288" in messages


def test_text_names_and_arguments_cannot_drive_a_terminal(run, tmp_path):
    weights = reciter(spelled("a\x1b\r\x9b\x7f\t\n".encode()))
    flags = "--prompt", "\x07a", "--max-tokens", 7
    assert run(write_model(tmp_path, weights), *flags)[:2] == (0, r"\x07a\x1b\x0d\x9b\x7f" + "\t\n\n")
    output = run(tmp_path, *flags, "--json")[1]
    assert output.rstrip().isprintable() and json.loads(output)["text"] == "\x1b\r\x9b\x7f\t\n"
    assert r"\x1b[H" in run(tmp_path, "\x1b[H")[2]
    assert r"\x1b]0;\x07" in run(write_model(tmp_path, weights | {"\x1b]0;\x07": np.ones(1, np.float32)}))[2]


@pytest.mark.parametrize(
    "key",
    ["hidden_size", "head_dim", "num_attention_heads", "rms_norm_eps", "rope_theta", "rope_scaling", "rope_parameters",
     "tie_word_embeddings", "mlp_bias", "hidden_act", "max_position_embeddings"],
)  # fmt: skip
def test_a_config_value_of_the_wrong_type_is_named(tmp_path, key):
    settings = read_json(write_settings(tmp_path) / "config.json")
    for value in "false", [], [1], -1, 10**400, float("nan"):
        with pytest.raises(ExampleError, match=key):
            llama_config.from_transformers(settings | {key: value})


def test_a_huge_head_is_refused_before_it_takes_memory(run, tmp_path):
    status, _, messages = run(write_model(tmp_path, reciter([]), config={"head_dim": 2**40}))
    assert status == 2 and "impossible size" in messages


@pytest.mark.parametrize("dtype", [xnpy.int8, xnpy.float8_e4m3fn, xnpy.float8_e5m2])
def test_codes_are_never_taken_for_weights(dtype):
    with pytest.raises(ExampleError, match=f"w is {dtype}"):
        Checkpoint({"w": xnpy.astype(xnpy.ones((2, 32)), dtype)}, xnpy.float32).matrix("w", 2, 32)
