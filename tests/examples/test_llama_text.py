"""Prompts, templates, stop tokens and streams: a folder's against transformers, and a GGUF file's as in llama.cpp."""

import itertools
import json
import random
import time

import pytest
from made_up import SENTENCEPIECE, byte_level_tokenizer, gguf_metadata, sentencepiece_tokenizer, spelled, write_settings

from parts import llama_text
from parts.program import ExampleError

ID = SENTENCEPIECE.index
EXTRA = len(SENTENCEPIECE)
PROMPTS = "hi", " hi  hi", "</s>hi<x> hi <x>", "a <y> <z>b<|endoftext|>", "<b>'é' & \"漢\"\n"
NAMES = "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}|{{ pad_token }}|{{ image_token }}|{{ messages[0].content }}"


def described(text, **flags):
    return {"content": text, "lstrip": False, "rstrip": False, "single_word": False, "normalized": False} | flags


def assert_like_transformers(transformers, folder):
    ours, theirs = llama_text.from_transformers(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for prompt in PROMPTS:
        ids = theirs.encode(prompt)
        assert ours.encode(prompt, chat=False) == ids
        assert "".join(ours.stream([], ids)) == theirs.decode(ids, skip_special_tokens=True)
        messages = [{"role": "user", "content": prompt}]
        assert ours.encode(prompt, chat=True) == theirs.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )


@pytest.mark.parametrize("tokenizer", [sentencepiece_tokenizer, byte_level_tokenizer])
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({}, {}),
        ({"bos_token": "<s>", "unk_token": "<unk>", "pad_token": "<x>", "eos_token": None}, {}),
        ({"eos_token": described("<x>", lstrip=True, __type="AddedToken"), "image_token": "<y>"}, {}),
        ({"extra_special_tokens": {"image_token": "<x>"}, "additional_special_tokens": ["<y>"]}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": ["<z>", "<x>"]}, {}),
        ({"extra_special_tokens": ["<z>", "<y>"], "additional_special_tokens": ["<x>"]}, {}),
        ({"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False, "add_eos_token": True}, {}),
        ({"bos_token": "<s>", "add_bos_token": True}, {}),
        ({"bos_token": "<s>"}, {"special_tokens_map": {"bos_token": "<y>"}}),
        ({}, {"special_tokens_map": {"eos_token": described("<x>", rstrip=True)}}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<y>"], "image_token": "<z>"}}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map": {"pad_token": "<x>"}}),
        ({"added_tokens_decoder": {"1000": described("<y>", special=True), "999": described("<z>", lstrip=True)}}, {}),
        ({"pad_token": "<y>", "added_tokens_decoder": {"999": described("<y>", special=False)}}, {}),
        ({"pad_token": "<y>"}, {"added_tokens": {"<y>": 1000, "<z>": 999}}),
        ({"split_special_tokens": True, "pad_token": "<x>"}, {}),
        ({"tokenizer_class": "LlamaTokenizer"}, {}),
        ({"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "unk_token": None}, {}),
        ({"add_prefix_space": False}, {"config": {"tokenizer_class": "LlamaTokenizer"}}),
    ],
)  # fmt: skip
def test_special_tokens_are_read_from_every_file(transformers, tmp_path, tokenizer, settings, files):
    write_settings(tmp_path, tokenizer, tokenizer_config={"chat_template": NAMES} | settings, **files)
    assert_like_transformers(transformers, tmp_path)


@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "LlamaTokenizer"])
def test_a_named_token_that_tokenizer_json_calls_ordinary(transformers, tmp_path, kind):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<x>"])
    settings = {"chat_template": NAMES, "tokenizer_class": kind, "eos_token": "<x>"}
    assert_like_transformers(transformers, write_settings(tmp_path, lambda: tokenizer, tokenizer_config=settings))


def test_the_tokens_that_a_gpt2_tokenizer_implies(transformers, tmp_path):
    settings = {"chat_template": NAMES, "tokenizer_class": "GPT2Tokenizer"}
    assert_like_transformers(transformers, write_settings(tmp_path, byte_level_tokenizer, tokenizer_config=settings))


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}",
        "{{ {'b': messages, 'a': none} | tojson(indent=2) }}{{ messages | tojson(true, none, [',', ':'], true) }}",
        "{{ '<' + messages[0].content | tojson + '>' }}",
        "{{ tools is none }}{{ tools is defined }}{{ documents is none }}{{ add_generation_prompt }}{{ unknown }}",
        "{% set n = 1 %}\n  {% generation %}\n{% set n = 2 %}{{ messages[0].role }}\n  {% endgeneration %}\n{{ n }}\n",
        "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
        "{% set seen = namespace(n=0) %}{% set seen.n = dict(a=4).a %}{{ seen.n }}{{ strftime_now(format='%Y') }}",
        [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}],
        {"tool_use": "tools", "default": "plain"},
    ],
)
def test_what_a_template_may_use(transformers, tmp_path, template):
    assert_like_transformers(transformers, write_settings(tmp_path, tokenizer_config={"chat_template": template}))


def rendered(text, prompt="hi"):
    return "".join(text.stream([], text.encode(prompt, chat=True)))


def test_a_template_gets_the_additional_special_tokens(tmp_path):
    settings = {"chat_template": "{{ additional_special_tokens[1][1:] }}", "additional_special_tokens": ["<x>", "<y>"]}
    assert rendered(llama_text.from_transformers(write_settings(tmp_path, tokenizer_config=settings))) == "y>"


def test_the_order_of_the_files_that_hold_a_template(tmp_path):
    write_settings(tmp_path, chat_template={"chat_template": "json"})
    assert rendered(llama_text.from_transformers(tmp_path)) == "json"
    write_settings(tmp_path, tokenizer_config={"chat_template": "config"})
    assert rendered(llama_text.from_transformers(tmp_path)) == "config"
    (tmp_path / "chat_template.jinja").write_bytes("jinja\r\né".encode("utf-8-sig"))
    assert rendered(llama_text.from_transformers(tmp_path)) == "jinja\né"


def test_every_file_may_begin_with_a_byte_order_mark(tmp_path):
    files = {"tokenizer_config": {"chat_template": "{{ pad_token }}"}, "special_tokens_map": {"pad_token": "<x>"}}
    write_settings(tmp_path, generation_config={"eos_token_id": 7}, added_tokens={"<y>": EXTRA}, **files)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    text = llama_text.from_transformers(tmp_path)
    assert (text.encode("", chat=True), text.stop_ids) == ([ID("<x>")], {7})


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('no users') }}", "no users"), ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "by zero"), ("{{ 'a' + 1 }}", "concatenate"), ("{{ unknown | tojson }}", "serializable"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"), ("{{ messages.pop() }}", "unsafe"),
        ("{{ range(10 ** 9) }}", "too big"), ("{% include 'other' %}", "no loader"), ("{% break %}", "outside loop"),
        ("{{ '\\ud800' }}", "failed on the prompt"), ([{"name": "rag", "template": "a"}], "default chat template"),
    ],
)  # fmt: skip
def test_a_failing_template_is_reported(tmp_path, template, reason):
    text = llama_text.from_transformers(write_settings(tmp_path, tokenizer_config={"chat_template": template}))
    with pytest.raises(ExampleError, match=reason):
        text.encode("hi", chat=True)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, {2}), ({"config": {"eos_token_id": [0, 9]}}, {0, 9}), ({"generation_config": {"eos_token_id": 0}}, {0}),
        ({"generation_config": {"eos_token_id": [5, 6]}}, {5, 6}), ({"generation_config": {"eos_token_id": None}}, {2}),
        ({"config": {"eos_token_id": None}}, set()), ({"tokenizer_config": {"eos_token": "<x>"}}, {2, ID("<x>")}),
        ({"config": {"eos_token_id": None}, "special_tokens_map": {"eos_token": described("<y>")}}, {EXTRA}),
    ],
)  # fmt: skip
def test_a_folders_stop_tokens(tmp_path, files, wanted):
    assert llama_text.from_transformers(write_settings(tmp_path, **files)).stop_ids == wanted


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("generation_config", "eos_token_id", "2"), ("generation_config", "eos_token_id", [[2]]),
        ("config", "eos_token_id", True), ("tokenizer_config", "eos_token", 2), ("special_tokens_map", "bos_token", {}),
        ("tokenizer_config", "chat_template", 1), ("tokenizer_config", "chat_template", ["a"]),
        ("tokenizer_config", "chat_template", [{"name": "default", "template": [1]}]),
        ("tokenizer_config", "additional_special_tokens", "<x>"), ("tokenizer_config", "extra_special_tokens", [None]),
        ("tokenizer_config", "added_tokens_decoder", ["<x>"]), ("tokenizer_config", "tokenizer_class", 1),
        ("added_tokens", "<x>", "9"),
    ],
)  # fmt: skip
def test_a_setting_of_the_wrong_type_is_named(tmp_path, file, key, value):
    with pytest.raises(ExampleError, match=key):
        llama_text.from_transformers(write_settings(tmp_path, **{file: {key: value}}))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\xfe{\0}\0", b"[" * 10**5], ids=["empty", "list", "utf16", "deep"]
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content):
    (write_settings(tmp_path) / name).write_bytes(content)
    with pytest.raises(ExampleError, match=name):
        llama_text.from_transformers(tmp_path)


def test_a_tokenizer_that_makes_the_library_panic(tmp_path):
    path = write_settings(tmp_path) / "tokenizer.json"
    normalizer = {"type": "Precompiled", "precompiled_charsmap": ""}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"normalizer": normalizer}))
    with pytest.raises(ExampleError, match=r"tokenizer\.json"):
        llama_text.from_transformers(tmp_path)


@pytest.fixture(params=["folder", "gguf", "byte-level folder", "byte-level gguf"])
def by_bytes(request, tmp_path):
    """A Text in which token 0 is special, and a function that gives a token for each byte."""
    if request.param == "gguf":
        return llama_text.from_gguf(gguf_metadata()), spelled
    if request.param == "folder":
        return llama_text.from_transformers(write_settings(tmp_path)), spelled
    ids, letters = byte_level_tokenizer().get_vocab(), pytest.importorskip("gguf.vocab").bytes_to_unicode()
    if request.param == "byte-level folder":
        text = llama_text.from_transformers(write_settings(tmp_path, byte_level_tokenizer))
    else:
        settings = {"model": "gpt2", "pre": "gpt-2", "tokens": sorted(ids, key=ids.get), "merges": []}
        text = llama_text.from_gguf(gguf_metadata(**settings, token_type=None))
    return text, lambda data: [ids[letters[byte]] for byte in data]


def test_any_bytes_stream_as_python_decodes_them(by_bytes):
    (text, tokens_of), chance = by_bytes, random.Random(0)
    characters = [each.encode() for each in "a \né本🦙\N{REPLACEMENT CHARACTER}"]
    for _ in range(300):
        whole_or_cut = (each[: chance.randint(1, 6)] for each in chance.choices(characters, k=6))
        data = b"".join(each + chance.randbytes(chance.random() < 0.2) for each in whole_or_cut)
        new = tokens_of(data)
        new.insert(chance.randrange(len(new)), chance.choice([0, 287]))
        prompt = tokens_of("本".encode() * chance.randint(1, 5))
        assert "".join(text.stream(prompt, new)) == data.decode(errors="replace")


def test_a_character_is_shown_as_soon_as_it_is_whole(by_bytes):
    text, tokens_of = by_bytes
    pieces = text.stream(tokens_of(b"a"), tokens_of(b"\xc3\xa9\xff\xef\xbf\xbd\xc3"))
    assert list(pieces) == ["", "é", "\ufffd", "", "", "\ufffd", "", "\ufffd"]


def test_a_token_that_ends_one_character_and_begins_another(tmp_path):
    text = llama_text.from_transformers(write_settings(tmp_path, byte_level_tokenizer))
    assert "".join(text.stream([], map(byte_level_tokenizer().token_to_id, ["Ã", "©Ã", "©Ã", "©"]))) == "ééé"


def test_only_the_first_word_of_a_text_loses_its_space(tmp_path):
    text, word = llama_text.from_transformers(write_settings(tmp_path)), ID("▁hi")
    assert "".join(text.stream([1], [2, word, word])) == "hi hi"
    assert "".join(text.stream([1], [ID("▁"), word])) == " hi"
    assert "".join(text.stream([word, *[2] * 20], [word])) == " hi"


@pytest.mark.parametrize("data", [b"a", b"\xe6"])
def test_a_late_token_costs_what_an_early_one_does(by_bytes, data):
    text, tokens_of = by_bytes
    pieces = text.stream(tokens_of(b"a"), itertools.cycle(tokens_of(data)))

    def seconds():
        start = time.perf_counter()
        assert len(list(itertools.islice(pieces, 100))) == 100
        return time.perf_counter() - start

    times = [seconds() for _ in range(50)]
    assert min(times[-10:]) < 5 * min(times[:10])


def test_gguf_tokens_that_are_repeated_unused_or_not_utf8():
    extra = [("hi", 1), ("\udce6\udc9c", 1), ("\udcac▁", 1), ("<spare>", 5), ("<a▁b>", 4), ("", 1), ("<c>", 3)]
    text = llama_text.from_gguf(gguf_metadata([*extra, ("<c>", 3)], add_space_prefix=False))
    assert text.encode("hi<a▁b><c>", chat=False) == [1, EXTRA, EXTRA + 4, EXTRA + 7]
    assert "".join(text.stream([], [ID("hi"), *range(EXTRA, EXTRA + 9)])) == "hihi本 <a▁b>"


def test_gguf_merges_that_name_a_token_that_is_not_utf8():
    settings = {"tokens": ["a", "b", "\udcff", "ab", "a\udcff"], "merges": ["a \udcff", "a b"], "token_type": None}
    text = llama_text.from_gguf(gguf_metadata(model="gpt2", pre="gpt-2", **settings))
    assert text.encode("aab", chat=False) == [0, 3]
    assert "".join(text.stream([], [3, 4])) == "ab" + "a\ufffd"


@pytest.mark.parametrize(("scores", "wanted"), [(None, ["ab", "c"]), ([0, 0, 0, -2, -1], ["a", "bc"])])
def test_sentencepiece_joins_the_best_pair_and_of_a_tie_the_leftmost(scores, wanted):
    tokens = ["a", "b", "c", "ab", "bc"] if scores else ["a", "b", "c", "bc", "ab"]
    settings = {"tokens": tokens, "scores": scores, "token_type": None, "add_space_prefix": False}
    text = llama_text.from_gguf(gguf_metadata(**settings, add_bos_token=False))
    assert [tokens[id] for id in text.encode("abc", chat=False)] == wanted
    with pytest.raises(ExampleError, match="no token for 'd'"):
        text.encode("abd", chat=False)


@pytest.mark.parametrize(
    ("tokens", "settings", "wanted"),
    [
        (["<|user|>", "<end_of_turn>", "<|end|>", "<|endoftext|>"], {}, {"<end_of_turn>", "<|end|>", "<|endoftext|>"}),
        (["<\uff5cend▁of▁sentence\uff5c>", "<|file_sep|>"], {}, {"<\uff5cend▁of▁sentence\uff5c>", "<|file_sep|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {"<|return|>", "<|call|>"}),
        (["a", "b", "c"], {"eos_token_id": EXTRA, "eot_token_id": EXTRA + 1, "eom_token_id": 2**32 - 1}, {"a", "b"}),
        (["a", "<PAD>"], {"fim_pad_token_id": EXTRA}, {"a"}),
    ],
)
def test_a_gguf_files_stop_tokens(tokens, settings, wanted):
    text = llama_text.from_gguf(gguf_metadata([(token, 1) for token in tokens], **settings))
    assert {[*SENTENCEPIECE, *tokens][id] for id in text.stop_ids} == {"</s>", *wanted}


def test_an_end_of_turn_that_a_gguf_file_calls_ordinary_is_still_special():
    text = llama_text.from_gguf(gguf_metadata([("<|im_end|>", 1)]))
    assert text.encode("hi<|im_end|>hi", chat=False) == [1, ID("▁hi"), EXTRA, ID("▁hi")]
    assert "".join(text.stream([], [EXTRA])) == ""


@pytest.mark.parametrize(
    ("template", "settings", "wanted"),
    [
        ("{{ bos_token }}hi", {}, ["<s>", "▁hi"]), ("hi", {}, ["<s>", "▁hi"]),
        ("hi", {"add_bos_token": False}, ["▁hi"]),
        ("hi{{ eos_token }}", {"add_eos_token": True}, ["<s>", "▁hi", "</s>"]),
        ("{{ unk_token }}{{ pad_token }}{{ sep_token }}", {"padding_token_id": 2}, ["<s>", "<unk>", "</s>"]),
    ],
)  # fmt: skip
def test_a_gguf_chat_has_its_first_and_last_token_once(template, settings, wanted):
    text = llama_text.from_gguf(gguf_metadata(chat_template=template, **settings))
    assert [SENTENCEPIECE[id] for id in text.encode("", chat=True)] == wanted


@pytest.mark.parametrize(
    ("key", "value"),
    [("tokens", None), ("tokens", "abc"), ("tokens", [1]), ("scores", [0.0]), ("token_type", ["a"]),
     ("model", ["llama"]), ("eos_token_id", [2]), ("add_bos_token", "no"), ("chat_template", ["a"])],
)  # fmt: skip
def test_gguf_metadata_of_the_wrong_type_is_named(key, value):
    with pytest.raises(ExampleError, match=key):
        llama_text.from_gguf(gguf_metadata(**{key: value}))
