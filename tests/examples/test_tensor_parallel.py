import json
import shutil
import sys

import pytest
from made_up import overflowing_at, spelled, write_model
from support import ROOT, python, randomise, run_on_checkout

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = ROOT / "examples/tensor_parallel.py"


@pytest.fixture(scope="module")
def mpiexec(mpi_variables):
    return lambda *arguments: run_on_checkout(["mpiexec", *arguments], **mpi_variables)


def ranks(count, *arguments):
    return "-n", count, sys.executable, EXAMPLE, *arguments


def assert_same_tokens(mpiexec, count, *arguments):
    arguments = *arguments, "--json", "--max-tokens", 8, "--ignore-eos"
    runs = python(ROOT / "examples/llama.py", *arguments), mpiexec(*ranks(count, *arguments))
    assert [done.returncode for done in runs] == [0, 0], [done.stderr for done in runs]
    alone, split = (json.loads(done.stdout) for done in runs)
    assert split.keys() == alone.keys() and len(split["token_ids"]) == 8
    assert (split["token_ids"], split["text"]) == (alone["token_ids"], alone["text"])


def test_three_ranks_give_the_tokens_of_one_process(mpiexec, hub, tuned):
    assert_same_tokens(mpiexec, 3, "--model", hub(SMOLLM), "--backend", tuned.name)


def test_an_uneven_split_of_quantized_weights(mpiexec, hub):
    # Rounding activations to int8 magnifies the order of a sum, so the text must hold no close tie.
    flags = "--backend", "cpu", "--quantize", "q8_0", "--prompt", "January, February, March, April,"
    assert_same_tokens(mpiexec, 2, "--model", hub(SMOLLM), *flags)


def test_biases_odd_columns_and_sampling_through_the_host(mpiexec, hub, torch, transformers, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=49152, hidden_size=48, intermediate_size=37, num_hidden_layers=2, num_attention_heads=6,
        num_key_value_heads=3, attention_bias=True, mlp_bias=True, initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(0)
    randomise(torch, transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    for path in hub(SMOLLM).glob("tokenizer*.json"):
        shutil.copy(path, tmp_path)
    assert_same_tokens(mpiexec, 2, "--model", tmp_path, "--backend", "numpy", "--temperature", 0.8, "--top-k", 20)


def test_a_gemma_is_split_and_experts_are_refused(mpiexec, relative):
    assert_same_tokens(mpiexec, 2, "--model", relative("gemma2").folder, "--backend", "numpy")
    done = mpiexec(*ranks(1, "--model", relative("qwen3_moe").folder, "--backend", "numpy"))
    assert done.returncode == 2 and "does not split a mixture of experts" in done.stderr


def test_too_many_ranks_is_an_error_on_each(mpiexec, hub):
    done = mpiexec(*ranks(4, "--model", hub(SMOLLM), "--backend", "cpu", "--dtype", "bfloat16"))
    assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr
    assert done.stderr.count("3 ranks at most, not 4") == 4


def test_one_rank_that_cannot_load_ends_them_all(mpiexec, hub):
    done = mpiexec(*ranks(1, "--model", hub(SMOLLM), "--backend", "cpu"), ":", *ranks(1, "--model", "./nowhere"))
    assert done.returncode == 2 and done.stderr.count("./nowhere does not exist") == 2


def test_logits_that_overflow_end_every_rank(mpiexec, tmp_path):
    recited = spelled(b"abcd")
    flags = "--model", write_model(tmp_path, overflowing_at(recited[1], recited)), "--prompt", "a", "--dtype", "float16"
    done = mpiexec(*ranks(2, "--backend", "cpu", *flags))
    assert (done.returncode, done.stdout) == (2, "ab\n") and "Traceback" not in done.stderr
    assert done.stderr.count("new token 2 are NaN") == 2
