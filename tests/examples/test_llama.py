import json
import shutil

import llama
import numpy as np
import pytest
from support import ROOT, python, randomise, relative_error, wide

import xnpy
from parts import llama_model, llama_text
from parts.program import ExampleError
from parts.sampling import Sampler

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
TINY = {
    "vocab_size": 320, "hidden_size": 192, "intermediate_size": 288, "num_hidden_layers": 3, "num_attention_heads": 6,
    "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 256, "initializer_range": 0.05,
}  # fmt: skip
LLAMA3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32, "rope_theta": 500.0,
}  # fmt: skip
IDS = np.random.default_rng(0).integers(0, 320, (2, 40))


def run(*arguments):
    return python(ROOT / "examples/llama.py", "--backend", "cpu", *arguments)


def run_json(*arguments):
    done = run("--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def tiny(torch, transformers, tmp_path):
    def make(**changes):
        torch.manual_seed(0)
        model = randomise(torch, transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, **changes)))
        model.save_pretrained(tmp_path, max_shard_size="1MB")
        return model, tmp_path

    return make


def logits_in_steps(model):
    """A prefill, a second piece, and then single tokens, so that the cache is used in every way."""
    state, ids = model.start(40, len(IDS)), xnpy.asarray(IDS, device=model.device)
    pieces = [ids[:, :30], ids[:, 30:37], *(ids[:, i : i + 1] for i in range(37, 40))]
    return xnpy.concat([model.logits(model.hidden(piece, state)) for piece in pieces], axis=1)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ],
    ids=["plain", "tied-with-biases", "llama3-rope", "linear-rope"],
)
def test_float32_logits_match_transformers_on_sharded_random_weights(device, torch, tiny, changes):
    theirs, folder = tiny(**changes)
    assert (folder / "model.safetensors.index.json").exists()
    ours = logits_in_steps(llama_model.load(folder, device, xnpy.float32)[0])
    assert relative_error(ours, theirs(torch.from_numpy(IDS)).logits) < 1e-5


def test_bfloat16_logits_are_as_close_to_the_truth_as_transformers(tuned, torch, transformers, tiny):
    exact, folder = tiny()
    truth = exact(torch.from_numpy(IDS)).logits
    theirs = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(torch.from_numpy(IDS)).logits
    ours = logits_in_steps(llama_model.load(folder, tuned, xnpy.bfloat16)[0])
    assert relative_error(ours, truth) < 1.1 * relative_error(theirs.detach().double().numpy(), truth)
    assert relative_error(ours, theirs) < 0.02


@pytest.mark.parametrize(("format", "tolerance"), [("q8_0", 0.03), ("q4_0", 0.35)])
def test_quantizing_while_loading(tuned, torch, tiny, format, tolerance):
    theirs, folder = tiny()
    model, _ = llama_model.load(folder, tuned, xnpy.float32, format)
    assert model.layers[0].mlp.gate_and_up.layers[0].weight.format == model.head.weight.format == format
    assert relative_error(logits_in_steps(model), theirs(torch.from_numpy(IDS)).logits) < tolerance


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma'"), ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type = 'yarn'"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"), ({"num_hidden_layers": 2}, "would ignore"),
        ({"num_hidden_layers": 4}, "lack model.layers.3"), ({"head_dim": 32}, "gives .*q_proj.weight the shape"),
        ({"num_key_value_heads": 4}, "cannot share"), ({"hidden_size": None}, "positive hidden_size"),
    ],
)  # fmt: skip
def test_a_config_that_cannot_be_honoured_is_an_error(tiny, change, message):
    _, folder = tiny()
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(ExampleError, match=message):
        llama_model.load(folder, xnpy.backend("cpu"), xnpy.float32)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, [0.1, 0.5, 0.15, 0.25]), ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]), ({"top_p": 0.8}, [0, 5 / 9, 1 / 6, 5 / 18]),
     ({"top_p": 0.0}, [0, 1, 0, 0]), ({"top_k": 99, "temperature": 0.5}, np.square([0.1, 0.5, 0.15, 0.25]) / 0.345),
     ({"min_p": 0.4}, [0, 2 / 3, 0, 1 / 3])],
)  # fmt: skip
def test_sampling_follows_the_distribution(tuned, options, wanted):
    logits, sampler = (
        xnpy.asarray(np.log([[0.1, 0.5, 0.15, 0.25]] * 2000), device=tuned),
        Sampler(**{"temperature": 1.0, **options}),
    )
    shares = np.bincount(sampler(logits, xnpy.arange(2000, device=tuned)).numpy(), minlength=4) / 2000
    np.testing.assert_allclose(shares, wanted, atol=0.035)
    assert ((shares == 0) == (np.array(wanted) == 0)).all()


def test_64_greedy_tokens_equal_transformers(torch, transformers, hub):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub(SMOLLM))
    theirs, prompt = (
        transformers.AutoModelForCausalLM.from_pretrained(hub(SMOLLM), dtype=torch.float32),
        tokenizer(PROMPT, return_tensors="pt"),
    )
    theirs.generation_config.eos_token_id = None
    wanted = theirs.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()
    ours = run_json("--prompt", PROMPT, "--max-tokens", 64, "--ignore-eos", "--dtype", "float32")
    assert ours.keys() == {"text", "token_ids", "prefill_tokens_per_s", "decode_tokens_per_s"}
    assert len(wanted) == 64 and ours["token_ids"] == wanted
    assert ours["text"] == tokenizer.decode(wanted, skip_special_tokens=True)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_dict=False
    )
    assert llama_text.from_transformers(hub(SMOLLM)).encode(PROMPT, chat=True) == chat


def test_a_chat_is_streamed_and_stops_at_its_end(hub):
    arguments = "--model", hub(SMOLLM), "--chat", "--prompt", "What is the capital of France? Answer in one sentence."
    answer = run_json(*arguments)
    assert "Paris" in answer["text"] and answer["token_ids"][-1] == 2 and len(answer["token_ids"]) < 128
    assert run(*arguments).stdout == answer["text"] + "\n"


def test_streaming_never_splits_a_character(hub):
    text = llama_text.from_transformers(hub(SMOLLM))
    pieces = list(text.stream(text.encode("Say", chat=False), text.encode(" 🦙 naïve 漢字", chat=False)))
    assert "".join(pieces) == " 🦙 naïve 漢字" and "" in pieces


def test_a_long_prompt_in_pieces_gives_the_same_tokens(tiny, monkeypatch):
    model, _ = llama_model.load(tiny()[1], xnpy.backend("cpu"), xnpy.float32)
    whole = list(llama.generate(model, IDS[0].tolist(), 5, Sampler(), ()))
    monkeypatch.setattr(llama, "PREFILL_STEPS", 7)
    assert list(llama.generate(model, IDS[0].tolist(), 5, Sampler(), ())) == whole


@pytest.mark.filterwarnings("error::xnpy.CompileWarning")
@pytest.mark.parametrize("steps", [1, 3, 16])
def test_replayed_steps_give_the_same_tokens_however_far_they_run_ahead(device, tiny, monkeypatch, steps):
    model, _ = llama_model.load(tiny()[1], device, xnpy.float32)
    prompt, sampler = IDS[0].tolist(), Sampler(temperature=1.0)
    plain = list(llama.generate(model, prompt, 9, sampler, (), compile=False))
    monkeypatch.setattr(llama, "STEPS_PER_READ", steps)
    assert len(plain) == 9 and list(llama.generate(model, prompt, 9, sampler, ())) == plain
    assert list(llama.generate(model, prompt, 9, sampler, {plain[4]})) == plain[: plain.index(plain[4]) + 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--prompt", ""], "the prompt is empty"), (["--max-tokens", 9000], "context of 8192"),
     (["--temperature", -1], "at least 0"),
     (["--model", "./nowhere"], "does not exist"), (["--backend", "tpu"], "no backend 'tpu'")],
)  # fmt: skip
def test_bad_arguments_end_with_a_message(hub, arguments, message):
    done = run("--model", hub(SMOLLM), *arguments)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr and "Traceback" not in done.stderr


def test_a_gguf_file_gives_the_same_text_as_the_folder(hub, tmp_path):
    convert = pytest.importorskip("to_gguf").convert
    arguments = "--chat", "--prompt", "Name 12 colours, naïvely.", "--max-tokens", 16
    path = convert(hub(SMOLLM), tmp_path / "bf16.gguf", "BF16")
    from_file, from_folder = run_json("--model", path, *arguments), run_json("--model", hub(SMOLLM), *arguments)
    assert (from_file["text"], from_file["token_ids"]) == (from_folder["text"], from_folder["token_ids"])
    path = convert(hub(SMOLLM), tmp_path / "q8_0.gguf", "Q8_0")
    assert "Paris" in run_json("--model", path, "--prompt", PROMPT, "--max-tokens", 4)["text"]
    # The two order their rotary pairs differently, which a backend that rounds activations to int8 would magnify.
    exact, ids = xnpy.backend("numpy"), xnpy.asarray(IDS[:1, :12], device="numpy")
    models = (llama_model.load(each, exact, xnpy.float32, "q8_0")[0] for each in (path, hub(SMOLLM)))
    np.testing.assert_allclose(*(wide(model.logits(model.hidden(ids, model.start(12)))) for model in models), atol=2e-3)
    shutil.rmtree(tmp_path)


def test_a_sentencepiece_vocabulary_in_gguf_metadata(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        input=str(ROOT / "core/backend.py"),
        model_prefix=str(tmp_path / "m"),
        vocab_size=700,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "m.model"))
    ids = range(theirs.vocab_size())
    settings = {
        "model": "llama", "tokens": [theirs.id_to_piece(i) for i in ids], "scores": [theirs.get_score(i) for i in ids],
        "token_type": [2 if i == 0 else 3 if i < 3 else 6 if theirs.is_byte(i) else 1 for i in ids], "bos_token_id": 1,
    }  # fmt: skip
    text = llama_text.from_gguf({f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    sentence = "Every  other op has a default, naïvely 🦙\nand the destination comes first."
    encoded = text.encode(sentence, chat=False)
    assert encoded == theirs.encode(sentence, add_bos=True)
    assert "".join(text.stream(encoded[:1], encoded[1:])) == " " + sentence
    with pytest.raises(ExampleError, match="pre = 'tekken'"):
        llama_text.from_gguf(
            {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "tekken", "tokenizer.ggml.tokens": []}
        )
