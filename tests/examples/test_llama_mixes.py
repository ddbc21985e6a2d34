"""GGUF files whose matrices differ in format, as llama.cpp's mixes do."""

import itertools

import numpy as np
import pytest
from gguf_files import seeded_blocks, values_of, write

import xnpy
from parts import llama_model

WIDTH, HIDDEN = 256, 512
SHAPES = {
    "attn_q": (WIDTH, WIDTH), "attn_k": (64, WIDTH), "attn_v": (64, WIDTH), "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN),
}  # fmt: skip
LAYERS = (
    ("q4_k", "q4_k", "q6_k", "q5_0", "q3_k", "q3_k", "iq4_xs"),
    ("q2_k", "q5_k", "q5_k", "q5_1", "iq4_nl", "mxfp4", "q4_1"),
)
SETTINGS = {
    "embedding_length": WIDTH, "feed_forward_length": HIDDEN, "block_count": len(LAYERS), "context_length": 64,
    "attention.head_count": 4, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5,
}  # fmt: skip


def matrix(format, shape, seed):
    """Blocks whose values are about 0.03."""
    spread = values_of(seeded_blocks(format, *shape, seed), format).std()
    return seeded_blocks(format, *shape, seed, scale=0.01 * 0.03 / spread), format


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a mix in three parts, and one file with the same values in float32."""
    seeds = itertools.count()
    mixed = {"token_embd.weight": matrix("q6_k", (100, WIDTH), next(seeds))}
    plain = {"output_norm.weight": np.ones(WIDTH, np.float32)}
    for layer, formats in enumerate(LAYERS):
        plain |= {f"blk.{layer}.{name}_norm.weight": np.ones(WIDTH, np.float32) for name in ("attn", "ffn")}
        for (name, shape), format in zip(SHAPES.items(), formats, strict=True):
            mixed[f"blk.{layer}.{name}.weight"] = matrix(format, shape, next(seeds))
    settings, folder = {f"llama.{key}": value for key, value in SETTINGS.items()}, tmp_path_factory.mktemp("mix")
    write(folder / "mix.gguf", plain | mixed, settings, "llama", split_max_tensors=8)
    (folder / "config.json").write_text("{}")
    floats = plain | {name: values_of(*blocks) for name, blocks in mixed.items()}
    return folder, *write(tmp_path_factory.mktemp("floats") / "floats.gguf", floats, settings, "llama")


def test_a_split_mix_gives_the_logits_of_its_values(files, device):
    ids = xnpy.asarray([[5, 99, 0, 42, 7]], device=device)
    mixed, floats = (llama_model.load(path, device, xnpy.float32)[0] for path in files)
    logits = [model.logits(model.hidden(ids, model.start(5))).numpy() for model in (mixed, floats)]
    assert np.linalg.norm(logits[0] - logits[1]) < 0.03 * np.linalg.norm(logits[1])
    assert [[each.weight.shape[0] for each in layer.qkv.layers] for layer in mixed.layers] == [[320, 64], [256, 128]]
