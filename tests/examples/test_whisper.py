import json

import numpy as np
import pytest
import whisper
from support import ROOT, python, randomise, relative_error

import xnpy
from parts import audio, program
from parts.settings import read_json, read_tokenizer
from parts.whisper_languages import CODES
from parts.whisper_settings import Generation, read_generation

soundfile = pytest.importorskip("soundfile")

TINY = "openai/whisper-tiny"


def run(*arguments):
    return python(ROOT / "examples/whisper.py", "--backend", "cpu", *arguments)


def test_tokens_match_transformers_on_the_real_weights(transformers, hub, speech):
    processor = transformers.WhisperProcessor.from_pretrained(hub(TINY))
    features = processor(audio.read(speech), sampling_rate=audio.RATE, return_tensors="pt").input_features
    wanted = transformers.WhisperForConditionalGeneration.from_pretrained(hub(TINY)).generate(features)[0].tolist()
    ours = json.loads(run("--json", speech).stdout)
    assert ours["token_ids"] == [token for token in wanted if token < 50257]
    assert "we are going to the market" in ours["text"]


def test_random_weights_match_transformers(tuned, torch, transformers, tmp_path):
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=300,
        d_model=128,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=256,
        decoder_ffn_dim=256,
        max_target_positions=24,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        decoder_start_token_id=2,
        init_std=0.1,
        tie_word_embeddings=False,
    )
    theirs = randomise(torch, transformers.WhisperForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    ours, sound = (
        whisper.load(tmp_path, tuned, xnpy.float32),
        np.random.default_rng(0).normal(0, 0.1, 200_000).astype(np.float32),
    )
    features = transformers.WhisperFeatureExtractor()(
        sound, sampling_rate=audio.RATE, return_tensors="pt"
    ).input_features
    spectrogram = audio.log_mel(sound, ours.frames, ours.bands, tuned)
    assert relative_error(spectrogram, features[0]) < 1e-5
    tokens = whisper.transcribe(ours, sound, {"decoder_start_token_id": 2, "no_timestamps_token_id": 3})
    logits = theirs(features, decoder_input_ids=torch.tensor([[2, 3, *tokens]])).logits[0]
    assert len(set(tokens)) > 1 and tokens == logits[1:-1].argmax(-1).tolist()
    assert relative_error(ours.logits([2, 3, *tokens], ours.start(), ours.listen(spectrogram)), logits[-1]) < 1e-4


def test_long_sound_is_cut_at_pauses_and_none_is_lost(hub, speech, tmp_path):
    spoken = audio.read(speech)
    long = np.concatenate([spoken, np.zeros(28 * audio.RATE - len(spoken), np.float32), spoken])
    pieces = list(audio.windows(long, 30 * audio.RATE))
    assert len(pieces) == 2 and len(pieces[0]) <= 28 * audio.RATE and np.array_equal(np.concatenate(pieces), long)
    soundfile.write(tmp_path / "long.wav", long, audio.RATE)
    assert run("--model", hub(TINY), "--language", "en", tmp_path / "long.wav").stdout.count("going to the market") == 2


def test_a_file_that_is_not_sound_is_named():
    done = run(__file__)
    assert done.returncode == 2 and "test_whisper.py as sound" in done.stderr


@pytest.fixture(scope="module")
def tiny(hub):
    return whisper.load(hub(TINY), xnpy.backend("cpu"), xnpy.float32), read_generation(hub(TINY))


@pytest.fixture
def edited(hub, tmp_path):
    """Gives a copy of the model with other values in one of its JSON files."""

    def edit(name, **changes):
        for file in hub(TINY).iterdir():
            if file.name != name:
                (tmp_path / file.name).symlink_to(file)
        (tmp_path / name).write_text(json.dumps(read_json(hub(TINY) / name) | changes))
        return tmp_path

    return edit


def hiss(level, seconds):
    return np.random.default_rng(0).normal(0, level, int(seconds * audio.RATE))


@pytest.mark.parametrize(
    ("sound", "language"),
    [
        (hiss(0, 5), None),
        (hiss(1e-3, 1), None),
        (hiss(3e-5, 30), "fr"),
        (hiss(0.02, 25), None),
        (0.003 * np.sin(np.arange(160_000) / 51), None),
        (np.concatenate([hiss(0, 3), hiss(2e-3, 0.5), hiss(0, 3)]), None),
    ],
    ids=["zeros", "hiss", "hiss in French", "loud hiss", "hum", "a rustle"],
)
def test_silence_has_no_words(tiny, sound, language):
    model, settings = tiny
    assert whisper.transcribe(model, np.float32(sound), settings | {"max_length": 20}, language) == []


def test_faint_speech_between_silent_windows_is_all_that_is_heard(hub, tiny, speech):
    model, settings = tiny
    sound = np.concatenate([hiss(0, 45), audio.read(speech) / 1000, hiss(0, 30)])
    windows = audio.windows(np.float32(sound + hiss(1e-6, 100)[: len(sound)]), 30 * audio.RATE)
    before, spoken, after = (whisper.transcribe(model, window, settings) for window in windows)
    assert before == after == []
    assert "going to the market" in read_tokenizer(hub(TINY) / "tokenizer.json").decode(spoken)


def test_speech_under_louder_noise_is_not_steady(speech):
    spoken = audio.read(speech)
    noise = hiss(spoken.std(), 10)[: len(spoken)] + np.sin(np.arange(len(spoken)) / 17)
    assert audio.is_steady(noise) and not audio.is_steady(noise + spoken)
    assert not audio.is_steady(spoken / 1000 + 0.05)


@pytest.mark.parametrize(("no_speech", "tokens"), [(0.7, [1]), (0.95, [1, 2])])
def test_confident_speech_outweighs_the_no_speech_token(speech, no_speech, tokens):
    assert not whisper._is_silence(no_speech, -0.9, tokens, audio.read(speech))
    assert whisper._is_silence(no_speech, -1.1, tokens, audio.read(speech))


@pytest.mark.parametrize(
    "changes",
    [
        {"language": "German"},
        {"language": "<|fr|>", "task": "translate"},
        {"language": ["es"], "forced_decoder_ids": [[1, 50261], [2, 50358]]},
        {"task": "translate"},
        {"forced_decoder_ids": [[1, 50261], [2, 50359], [3, 50363]]},
        {"forced_decoder_ids": None},
    ],
    ids=str,
)
def test_generation_settings_match_transformers(transformers, tiny, edited, speech, changes):
    folder, sound = edited("generation_config.json", max_length=8, **changes), audio.read(speech)
    features = transformers.WhisperFeatureExtractor()(sound, sampling_rate=audio.RATE, return_tensors="pt")
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    wanted = theirs.generate(features.input_features, return_dict_in_generate=True).sequences[0].tolist()
    settings, english = read_generation(folder), np.arange(51865) == 50259
    prompt = Generation(settings, 51865).prompt(english * 1.0)
    assert [50258, *prompt, *whisper.transcribe(tiny[0], sound, settings)] == [t for t in wanted if t != 50257]


def test_language_names_are_those_of_transformers(transformers):
    assert transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE == CODES


def test_the_flag_outranks_the_models_language_and_keeps_its_task(tiny):
    settings = tiny[1] | {"language": "hindi", "task": "translate"}
    assert Generation(settings, 51865, "de").prompt(np.zeros(51865)) == [50261, 50358, 50363]


@pytest.mark.parametrize("changes", [{}, {"language": "english", "task": "transcribe"}])
def test_an_english_only_model_is_told_no_language(changes):
    settings = {"decoder_start_token_id": 0, "no_timestamps_token_id": 5, "forced_decoder_ids": [[1, 5]]} | changes
    assert [Generation(settings, 9, flag).prompt(np.zeros(9)) for flag in (None, "en")] == [[5], [5]]
    with pytest.raises(program.ExampleError, match="languages en, not de"):
        Generation(settings, 9, "de")


def test_any_of_several_end_tokens_ends_the_text(tiny, speech):
    (model, settings), sound = tiny, audio.read(speech)
    whole = whisper.transcribe(model, sound, settings | {"eos_token_id": [0, 50257]})
    assert 8 < len(whole) < 25
    assert whisper.transcribe(model, sound, settings | {"eos_token_id": [50257, whole[4]]}) == whole[:4]


@pytest.mark.parametrize(
    "key",
    [
        "decoder_start_token_id", "no_timestamps_token_id", "eos_token_id", "suppress_tokens", "begin_suppress_tokens",
        "lang_to_id", "task_to_id", "language", "task", "forced_decoder_ids", "is_multilingual", "max_length",
        "repetition_penalty",
    ],
)  # fmt: skip
def test_a_wrong_generation_setting_is_named(tiny, key):
    for value in ("text", 1.5, [[1]], [None], {"a": -1}):
        with pytest.raises(program.ExampleError, match=key):
            Generation(tiny[1] | {key: value}, 51865)


def main(*arguments):
    whisper.main(whisper.arguments().parse_args(["--backend", "cpu", *map(str, arguments)]))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "encoder_attention_heads", 7),
        ("config.json", "d_model", [384]),
        ("preprocessor_config.json", "sampling_rate", 8000),
    ],
)
def test_a_wrong_model_setting_is_named(edited, speech, name, key, value):
    with pytest.raises(program.ExampleError, match=key):
        main("--model", edited(name, **{key: value}), speech)


def test_text_shows_no_escape_codes_or_timestamps(hub, speech, monkeypatch, capsys):
    tokens = read_tokenizer(hub(TINY) / "tokenizer.json").encode("<|0.00|>a\x1b[2Jb").ids
    monkeypatch.setattr(whisper, "transcribe", lambda *_: tokens)
    main("--model", hub(TINY), speech)
    assert capsys.readouterr().out == "a\\x1b[2Jb\n"


def test_nan_logits_are_an_error_even_in_silence(tiny, monkeypatch):
    model, settings = tiny
    monkeypatch.setattr(model, "text_positions", model.text_positions * np.nan)
    with pytest.raises(program.ExampleError, match=r"NaN.*check the weights"):
        whisper.transcribe(model, np.zeros(100, np.float32), settings)
