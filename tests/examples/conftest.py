import functools
from types import SimpleNamespace

import pytest
from made_up import SIZE, sentencepiece_tokenizer
from support import randomise

from parts import program

SHAPES = {
    "vocab_size": SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 128, "initializer_range": 0.1,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    # The caps are low enough to change these small scores and logits.
    "gemma2": {
        "sliding_window": 9, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0,
    },
}  # fmt: skip


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def relative(torch, transformers, tmp_path_factory):
    """Gives a small seeded model of a family, and the folder that transformers has saved it in."""

    @functools.cache
    def make(family, **changes):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SHAPES | FAMILIES[family] | changes)
        # transformers' other attentions leave out the softcap.
        model = randomise(torch, transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
        return SimpleNamespace(model=model, folder=folder)

    return make


@pytest.fixture
def example(monkeypatch, capsys):
    """Gives the exit status, the output and the messages of an example, in this process."""

    def run(module, *arguments):
        monkeypatch.setattr("sys.argv", ["example.py", "--backend", "cpu", *map(str, arguments)])
        monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
        capsys.readouterr()
        try:
            program.run(module.main, module.arguments())
        except SystemExit as end:
            return end.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
