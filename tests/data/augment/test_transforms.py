import math
import pickle

import numpy as np
import pytest
import soundfile
from jsonargparse import ArgumentParser

from lengthwise import SpeechDataModule
from lengthwise.data.augment import AddNoise, Reverberate, SpeedPerturb
from lengthwise.data.corpus import Corpus
from lengthwise.errors import ConfigError, CorpusError
from tests.data.audio.synthetic import voice, write_corpus

SPEECH = (voice(8000) / 32768).astype(np.float32)
SPEECH.flags.writeable = False
rng_of = np.random.default_rng


def example(**fields):
    fields = fields or {"wav": SPEECH}
    return {"id": "a", "text": "x", "sample_rate": 8000, "audio_fields": tuple(fields), **fields}


def tone(hertz, rate, seconds=1.0):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate)).astype(np.float32)


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 8000 / len(samples)


def corpus_of(*recordings, rate=8000):
    return Corpus.from_rows(
        [{"id": str(n), "wav": each, "sample_rate": rate} for n, each in enumerate(recordings)]
    )


def snr(clean, noisy):
    return 10 * np.log10(np.sum(clean**2) / np.sum((noisy - clean) ** 2))


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_speed_scales_length_and_pitch(factor):
    played = SpeedPerturb([factor])(example(wav=tone(1000, 8000)), rng_of(0))["wav"]
    assert len(played) == round(8000 / factor) and played.dtype == np.float32
    assert pitch(played) == pytest.approx(1000 * factor, abs=2)


def test_speed_keeps_pairs_aligned_and_within_its_stated_stretch():
    transform, rng, ratios = SpeedPerturb([0.85, 1, 3]), rng_of(0), set()
    for count in [1, 2, *rng.integers(500, 3000, size=60)]:
        result = transform(example(noisy=SPEECH[:count], clean=SPEECH[:count]), rng)
        np.testing.assert_array_equal(result["noisy"], result["clean"])
        assert 0 < len(result["clean"]) <= math.ceil(count * transform.max_stretch)
        ratios.add(round(len(result["clean"]) / count, 1))
    assert ratios >= {0.3, 1.0, 1.2}


@pytest.mark.parametrize("seconds", [0.1, 5])
def test_noise_has_the_drawn_ratio_and_its_own_pitch(seconds):
    transform = AddNoise(corpus_of(tone(1500, 44100, seconds), rate=44100), [0, 10])
    results = [transform(example(), rng_of(seed))["wav"] for seed in range(30)]
    ratios = [snr(SPEECH, each) for each in results]
    assert 0 <= min(ratios) < 2 and 8 < max(ratios) <= 10
    assert pitch(results[0] - SPEECH) == pytest.approx(1500, abs=2)
    assert np.abs(results[0] - SPEECH)[-100:].max() > 0


def test_silence_gives_no_nan():
    zeros = np.zeros(8000, np.float32)
    transform = AddNoise(corpus_of(zeros, tone(500, 8000)), 7)
    for seed in range(8):
        assert snr(SPEECH, transform(example(), rng_of(seed))["wav"]) == pytest.approx(7, abs=1e-3)
    for each in (transform, Reverberate(corpus_of(SPEECH))):
        np.testing.assert_array_equal(each(example(wav=zeros), rng_of(0))["wav"], zeros)
    for kind in (AddNoise, Reverberate):
        with pytest.raises(CorpusError, match="Remove the silent"):
            kind(corpus_of(zeros))(example(), rng_of(0))


@pytest.mark.parametrize("count", [30, 8000])
def test_reverberation_is_a_convolution_with_no_delay_and_no_gain(count):
    response = (rng_of(0).standard_normal(900) * 0.05).astype(np.float32)
    response[40] = 0.9
    stereo, speech = np.stack([response, -response], 1), SPEECH[:count]
    wet = Reverberate(corpus_of(stereo))(example(wav=speech), rng_of(0))["wav"]
    expected = np.convolve(speech, response)[40:][:count]
    np.testing.assert_allclose(
        wet, expected * np.linalg.norm(speech) / np.linalg.norm(expected), atol=1e-6
    )
    assert wet.dtype == np.float32


def test_an_echo_keeps_its_delay_across_sample_rates():
    response, click = np.zeros(24000, np.float32), np.zeros(4000, np.float32)
    response[[600, 600 + 4800]], click[100] = (0.9, 0.4), 1
    wet = Reverberate(corpus_of(response, rate=48000))(example(wav=click), rng_of(0))["wav"]
    assert (wet.argmax(), 500 + wet[500:].argmax()) == (100, 900)


@pytest.mark.parametrize("kind", [AddNoise, Reverberate])
def test_of_a_pair_only_the_named_field_is_degraded(kind):
    pair, corpus = example(clean=SPEECH, noisy=SPEECH), corpus_of(SPEECH[::-1].copy())
    with pytest.raises(ConfigError, match="clean, noisy. Set its `fields`"):
        kind(corpus)(pair, rng_of(0))
    result = kind(corpus, fields=["noisy"])(pair, rng_of(0))
    assert result["clean"] is SPEECH and not np.allclose(result["noisy"], SPEECH)


def test_only_the_generator_decides_and_the_probability_holds(tmp_path):
    noises = str(write_corpus(tmp_path, 3)[0])
    for transform in (
        SpeedPerturb([0.9, 1.1], probability=0.3),
        AddNoise(noises, probability=0.3),
        Reverberate({"path": noises}, probability=0.3),
    ):
        transform.setup()
        clone, changed = pickle.loads(pickle.dumps(transform)), 0
        for seed in range(100):
            result = transform(example(), rng_of(seed))["wav"]
            np.testing.assert_array_equal(result, clone(example(), rng_of(seed))["wav"])
            changed += result is not SPEECH
        assert 18 < changed < 42


def test_a_bad_noise_file_is_named(tmp_path):
    transform = AddNoise(write_corpus(tmp_path, 1)[0])
    transform.setup()
    (tmp_path / "utt000.wav").write_text("gone")
    with pytest.raises(CorpusError, match="AddNoise's corpus.*utt000.wav is not audio"):
        transform(example(), rng_of(0))


@pytest.mark.parametrize(
    "build",
    [
        lambda: SpeedPerturb([90, 110]),
        lambda: SpeedPerturb([]),
        lambda: SpeedPerturb(probability=30),
        lambda: AddNoise("x", [20, 5]),
        lambda: AddNoise("x", float("nan")),
        lambda: Reverberate({"root": "x"}),
        lambda: Reverberate(3).setup(),
    ],
)
def test_wrong_options_are_refused(build):
    with pytest.raises(ConfigError):
        build()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_yaml_augments_training_alone_within_the_budget(tmp_path):
    manifest, truth = write_corpus(tmp_path / "speech", 24)
    (tmp_path / "noises").mkdir()
    soundfile.write(tmp_path / "noises" / "hum.flac", tone(50, 16000), 16000)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(SpeechDataModule, "data")
    config = parser.parse_string(f"""
data:
  train: {manifest}
  val: {manifest}
  sample_rate: 8000
  batch_seconds: 4
  augment:
    - class_path: lengthwise.data.augment.SpeedPerturb
      init_args: {{factors: [0.5]}}
    - class_path: lengthwise.data.augment.Reverberate
      init_args: {{corpus: {{path: {manifest}, max_duration: 0.5}}, probability: 0.5}}
    - class_path: lengthwise.data.augment.AddNoise
      init_args: {{corpus: {tmp_path / "noises"}, snr_db: [0, 15]}}
""")
    data = parser.instantiate_classes(config).data
    data.prepare_data()
    data.setup("fit")
    counts = {}
    for batch in data.train_dataloader():
        assert batch.wav.data.numel() <= 4 * 8000
        counts |= dict(zip(batch.id, batch.wav.counts.tolist(), strict=True))
    assert counts == {name: 2 * len(samples) for name, samples in truth.items()}
    for batch in data.val_dataloader():
        for name, samples in zip(batch.id, batch.wav.unpad(), strict=True):
            np.testing.assert_array_equal(samples, truth[name])
