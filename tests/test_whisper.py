import json

import numpy as np
import pytest
import whisper
from support import ROOT, python, randomise, relative_error

import xnpy
from parts import audio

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


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"), [(8000, 1, "PCM_U8"), (44_100, 2, "PCM_24"), (96_000, 6, "FLOAT")]
)
def test_any_rate_channel_count_and_encoding(tmp_path, rate, channels, subtype):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    # All of the sound is in the last channel, as a reader of the first alone would miss.
    pytest.importorskip("soundfile").write(
        tmp_path / "tone.wav", np.outer(tone, np.eye(channels)[-1]) * 0.9, rate, subtype
    )
    wanted = 0.9 / channels * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
    np.testing.assert_allclose(audio.read(tmp_path / "tone.wav")[200:-200], wanted[200:-200], atol=0.02)


def test_long_sound_is_cut_at_pauses_and_none_is_lost(hub, speech, tmp_path):
    spoken = audio.read(speech)
    long = np.concatenate([spoken, np.zeros(28 * audio.RATE - len(spoken), np.float32), spoken])
    pieces = list(audio.windows(long, 30 * audio.RATE))
    assert len(pieces) == 2 and len(pieces[0]) <= 28 * audio.RATE and np.array_equal(np.concatenate(pieces), long)
    pytest.importorskip("soundfile").write(tmp_path / "long.wav", long, audio.RATE)
    assert run("--model", hub(TINY), "--language", "en", tmp_path / "long.wav").stdout.count("going to the market") == 2


def test_a_file_that_is_not_sound_is_named():
    pytest.importorskip("soundfile")
    done = run(__file__)
    assert done.returncode == 2 and "test_whisper.py as sound" in done.stderr


@pytest.mark.parametrize(("name", "message"), [("empty.wav", "holds no sound"), ("bare.raw", "sample rate")])
def test_a_file_without_samples_or_a_header_is_refused(tmp_path, name, message):
    pytest.importorskip("soundfile").write(tmp_path / name, np.zeros(0), 8000, "PCM_16")
    with pytest.raises(audio.ExampleError, match=message):
        audio.read(tmp_path / name)
