"""Llama's relatives, from folders and from GGUF files, against transformers."""

import json
import re
import shutil

import llama
import numpy as np
import pytest
import safetensors.numpy
from gguf_files import kind_of, values_of, write
from support import relative_error
from tokenizers import pre_tokenizers

import xnpy
from parts import llama_config, llama_gguf, llama_model, llama_text
from parts.program import ExampleError
from parts.sampling import Sampler
from parts.settings import read_json

IDS = np.random.default_rng(0).integers(0, 288, (2, 24))
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
METADATA = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.value_length": "head_dim", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window", "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok", "expert_feed_forward_length": "moe_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "final_logit_softcapping",
}  # fmt: skip


def logits(path, device, dtype=xnpy.float32, quantize=None):
    """Two pieces of prefill and two single tokens, all of which reach past a window of 9."""
    model, _ = llama_model.load(path, device, dtype, quantize)
    state, ids = model.start(24, 2), xnpy.asarray(IDS, device=device)
    pieces = xnpy.split(ids, [15, 22, 23], axis=1)
    return xnpy.concat([model.logits(model.hidden(piece, state)) for piece in pieces], axis=1)


def as_gguf(model):
    """The tensors, metadata and architecture that llama.cpp's converter gives. The names are the gguf package's."""
    gguf, config = pytest.importorskip("gguf"), model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        values, layer = parameter.detach().numpy(), "".join(re.findall(r"layers\.(\d+)", name))
        if architecture == "llama" and re.search("[qk]_proj", name):
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma2" and name.endswith("norm.weight"):
            values = values + 1
        if name.endswith("experts.gate_up_proj"):
            tensors[f"blk.{layer}.ffn_gate_exps.weight"], tensors[f"blk.{layer}.ffn_up_exps.weight"] = np.split(
                values, 2, 1
            )
        else:
            tensors[
                names.get_name(name.replace("experts.down_proj", "experts.down_proj.weight"), [".weight", ".bias"])
            ] = values
    metadata = {key: getattr(config, name, None) for key, name in METADATA.items()}
    metadata["rope.freq_base"] = config.rope_parameters["rope_theta"]
    return tensors, {f"{architecture}.{key}": value for key, value in metadata.items() if value}, architecture


def test_a_folder_gives_the_logits_of_transformers(device, torch, relative, family):
    theirs = relative(family)
    assert relative_error(logits(theirs.folder, device), theirs.model(torch.from_numpy(IDS)).logits) < 1e-5


def test_a_gguf_file_gives_the_logits_of_transformers(tuned, torch, relative, family, tmp_path):
    model = relative(family).model
    (path,) = write(tmp_path / "model.gguf", *as_gguf(model))
    assert relative_error(logits(path, tuned), model(torch.from_numpy(IDS)).logits) < 1e-5


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 9}),
        ("gemma2", {"query_pre_attn_scalar": 20, "attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ],
)
def test_other_settings_in_the_form_of_the_hubs_files(tuned, torch, relative, family, changes, tmp_path):
    theirs = relative(family, **changes)
    settings = read_json(theirs.folder / "config.json")
    settings |= {"rope_theta": settings.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    settings.pop("layer_types", None)
    if family == "gemma2":
        del settings["tie_word_embeddings"]
    if "num_local_experts" in settings:
        settings["num_experts"] = settings.pop("num_local_experts")
    shutil.copy(theirs.folder / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    wanted = theirs.model(torch.from_numpy(IDS)).logits
    assert relative_error(logits(tmp_path, tuned), wanted) < 1e-5
    assert relative_error(logits(theirs.folder, tuned), wanted) < 1e-5


@pytest.mark.parametrize(
    ("family", "block", "parts"),
    [("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")), ("mixtral", "block_sparse_moe", ("w1", "w3", "w2"))],
)
def test_experts_in_one_tensor_and_in_one_each(tuned, torch, relative, family, block, parts, tmp_path):
    theirs = relative(family)
    whole, apart = {name: value.detach().numpy() for name, value in theirs.model.named_parameters()}, {}
    for name, values in whole.items():
        stem, _, part = name.replace(".mlp.", f".{block}.").rpartition(".")
        if not stem.endswith("experts"):
            apart[f"{stem}.{part}"] = values
            continue
        for index, expert in enumerate(values):
            own = {parts[2]: expert} if part == "down_proj" else dict(zip(parts, np.split(expert, 2), strict=False))
            apart |= {f"{stem}.{index}.{key}.weight": value for key, value in own.items()}
    shutil.copy(theirs.folder / "config.json", tmp_path)
    for weights in whole, apart:
        safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
        assert relative_error(logits(tmp_path, tuned), theirs.model(torch.from_numpy(IDS)).logits) < 1e-5


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_bfloat16_and_quantizing_while_loading(tuned, torch, relative, family):
    # With every expert in use, no rounding can pick another one.
    theirs = relative(family, **{"num_experts_per_tok": 6} if family == "qwen3_moe" else {})
    wanted = theirs.model(torch.from_numpy(IDS)).logits
    assert relative_error(logits(theirs.folder, tuned, xnpy.bfloat16), wanted) < 0.03
    assert relative_error(logits(theirs.folder, tuned, quantize="q8_0"), wanted) < 0.03


@pytest.mark.parametrize(("up", "products"), [("q8_0", 1), ("q5_0", 2)])
def test_quantized_experts_give_the_logits_of_their_values(tuned, torch, relative, up, products, tmp_path):
    tensors, *rest = as_gguf(relative("qwen3_moe", num_experts_per_tok=6).model)
    formats = {name: up if "up_exps" in name else "q8_0" for name in tensors if "_exps" in name}
    quantize = pytest.importorskip("gguf").quantize
    blocks = {name: (quantize(tensors[name], kind_of(format)), format) for name, format in formats.items()}
    (path,) = write(tmp_path / "blocks.gguf", tensors | blocks, *rest)
    (floats,) = write(tmp_path / "floats.gguf", tensors | {name: values_of(*blocks[name]) for name in blocks}, *rest)
    assert relative_error(logits(path, tuned), torch.from_numpy(logits(floats, tuned).numpy())) < 0.01
    experts = llama_model.load(path, tuned, xnpy.float32)[0].layers[0].mlp
    assert len(experts.gate_and_up) == products and experts.down.format == "q8_0"


@pytest.mark.filterwarnings("error::xnpy.CompileWarning")
def test_replayed_steps_give_the_greedy_tokens_of_transformers(tuned, torch, relative, family):
    theirs, prompt = relative(family), IDS[0, :7].tolist()
    new = list(llama.generate(llama_model.load(theirs.folder, tuned, xnpy.float32)[0], prompt, 8, Sampler(), ()))
    assert new == theirs.model(torch.tensor([prompt + new[:-1]])).logits[0, 6:].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"), ("qwen3_moe", {"decoder_sparse_step": 2}, "step"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of the model's 4"), ("mistral", {"sliding_window": 0}, "window"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma2", {"attn_logit_softcapping": "50"}, "attn_logit_softcapping"),
        ("gemma2", {"layer_types": ["full_attention"]}, "1 layer_types for 2"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, "each type of layer"),
    ],
)  # fmt: skip
def test_a_setting_that_is_not_implemented_is_refused(relative, family, change, message):
    with pytest.raises(ExampleError, match=message):
        llama_config.from_transformers(read_json(relative(family).folder / "config.json") | change)


def gguf_config(model, changes):
    tensors, metadata, architecture = as_gguf(model)
    metadata |= {f"{architecture}.{key}": value for key, value in changes.items()}
    weights = {name: xnpy.asarray(values, device="numpy") for name, values in tensors.items()}
    return llama_gguf.read(xnpy.Weights(weights, metadata | {"general.architecture": architecture}))[0]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [("qwen2", "attention.sliding_window", 9), ("qwen3", "pooling_type", 3), ("qwen3", "rope.scaling.type", "yarn"),
     ("qwen3_moe", "expert_weights_scale", 2.5), ("gemma2", "attention.sliding_window_pattern", 6)],
)  # fmt: skip
def test_metadata_that_is_not_implemented_is_refused(relative, family, key, value):
    with pytest.raises(ExampleError, match=key):
        gguf_config(relative(family).model, {key: value})


def test_the_largest_gemma_is_known_by_its_depth(relative):
    assert gguf_config(relative("gemma2").model, {"block_count": 46}).attention_scale == (64 / 4) ** -0.5


def test_qwens_words_in_gguf_metadata(transformers):
    merges = [("1", "2"), ("Ġ", "h"), ("Ġh", "i"), ("'", "S"), ("(", "h"), ("!", "Ċ"), ("Ċ", "Ċ"), ("Ġ", "Ġ")]
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "hi"]
    theirs = transformers.Qwen2Tokenizer(vocab={token: id for id, token in enumerate(tokens)}, merges=merges)
    settings = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": [" ".join(pair) for pair in merges]}
    ours = llama_text.from_gguf({f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    text = "hi hi 1212 IT'S (hi!\n\n\n   naïve<|endoftext|>"
    assert ours.encode(text, chat=False) == theirs.encode(text)


def test_gemmas_tokenizer_adds_no_space(transformers, tmp_path):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>", "▁", "h", "i", "hi", "▁hi"]
    vocabulary, merges = {token: id for id, token in enumerate(tokens)}, [("h", "i"), ("▁", "hi")]
    theirs = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    settings = {"model": "llama", "tokens": tokens, "add_space_prefix": False, "bos_token_id": 2, "eos_token_id": 1}
    from_file = llama_text.from_gguf({f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    for ours in from_file, llama_text.from_transformers(tmp_path):
        assert ours.encode("hi hi", chat=False) == theirs.encode("hi hi") == [2, 9, 10]
        assert "".join(ours.stream([2], [10, 9])) == " hihi"
    assert from_file.stop_ids == {1, 5}
