import json
import shutil

import embed
import numpy as np
import pytest
from made_up import SIZE, sentencepiece_tokenizer
from support import randomise

from parts.settings import read_json

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "", "Naïve 漢字 🦙 [SEP]", "hi", "Shares fell on Monday, and then rose. " * 40]
MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
]


@pytest.fixture(scope="module")
def seeded(torch, transformers, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=SIZE, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2,
        max_position_embeddings=64, initializer_range=0.1,
    )  # fmt: skip
    model = randomise(torch, transformers.BertModel(config))
    model.save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    return model, folder


@pytest.fixture
def folder_with(seeded, tmp_path):
    def make(files):
        shutil.copytree(seeded[1], tmp_path, dirs_exist_ok=True)
        (tmp_path / "1_Pooling").mkdir()
        usual = {"modules": MODULES, "sentence_bert_config": {"max_seq_length": 40}, "1_Pooling/config": {}}
        config = read_json(tmp_path / "config.json") | files.get("config", {})
        for name, content in (usual | files | {"config": config}).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return tmp_path

    return make


def embeddings(example, *arguments):
    status, output, messages = example(embed, "--json", *arguments)
    assert status == 0, messages
    return np.array(json.loads(output)["embeddings"])


def test_minilm_equals_transformers_on_a_padded_batch(example, torch, transformers, hub):
    tokenizer, model = (
        kind.from_pretrained(hub(MINILM)) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    batch = tokenizer(TEXTS, padding=True, truncation=True, max_length=256, return_tensors="pt")
    mask = batch.attention_mask[..., None]
    wanted = torch.nn.functional.normalize((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    assert mask.shape[1] == 256
    np.testing.assert_allclose(embeddings(example, *TEXTS), wanted.detach().numpy(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("is_plain", [True, False], ids=["normalised-mean", "lower-case-cls"])
def test_seeded_weights_equal_transformers(example, device, torch, seeded, folder_with, is_plain):
    other = {
        "modules": MODULES[:2],
        "sentence_bert_config": {"max_seq_length": 40, "do_lower_case": True},
        "1_Pooling/config": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    }
    wanted, folder = [], folder_with({} if is_plain else other)
    for text in TEXTS:
        ids = sentencepiece_tokenizer().encode(text.strip() if is_plain else text.strip().lower()).ids[:40]
        hidden = seeded[0](torch.tensor([ids])).last_hidden_state[0].detach().numpy()
        wanted.append(hidden.mean(0) / np.linalg.norm(hidden.mean(0)) if is_plain else hidden[0])
    ours = embeddings(example, "--model", folder, "--backend", device.name, "--batch", 3, *TEXTS)
    np.testing.assert_allclose(ours, wanted, rtol=0, atol=1e-5)


def test_a_file_of_texts_is_printed_as_text(example, folder_with):
    folder = folder_with({})
    (folder / "texts.txt").write_bytes(b"\xef\xbb\xbfhi\r\n\r\n\x1b[H\thi")
    status, output, _ = example(embed, "--model", folder, "--file", folder / "texts.txt")
    numbers, texts = zip(*(line.split("\t") for line in output.splitlines()), strict=True)
    assert (status, texts) == (0, ("hi", r"\x1b[H hi"))
    np.testing.assert_allclose(
        np.loadtxt(numbers), embeddings(example, "--model", folder, "hi", "\x1b[H\thi"), atol=1e-7
    )


@pytest.mark.parametrize(
    ("files", "texts", "message"),
    [
        ({"config": {"model_type": "mpnet"}}, ["a"], "'mpnet'"), ({"config": {"hidden_act": "relu"}}, ["a"], "'relu'"),
        ({"config": {"position_embedding_type": "relative_key"}}, ["a"], "relative_key"),
        ({"modules": [*MODULES, {"path": "3", "type": "Dense"}]}, ["a"], "Dense"), ({"modules": [1]}, ["a"], "list"),
        ({"1_Pooling/config": {"pooling_mode_max_tokens": True}}, ["a"], "max_tokens"),
        ({"1_Pooling/config": {"pooling_mode": "lasttoken"}}, ["a"], "lasttoken"),
        ({"sentence_bert_config": {"max_seq_length": 65}}, ["a"], "64 positions"),
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, ["a"], "default_prompt_name"),
        ({}, [], "either"), ({}, ["a", "--file", "b"], "either"), ({}, ["\udcff"], "not text"),
    ],
)  # fmt: skip
def test_what_cannot_be_honoured_ends_with_a_message(example, folder_with, files, texts, message):
    status, output, messages = example(embed, "--model", folder_with(files), *texts)
    assert (status, output) == (2, "") and message in messages
