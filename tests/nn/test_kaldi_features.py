"""The Kaldi layers against Kaldi's own files and programs, and against torchaudio's port."""

import numpy as np
import pytest
import soundfile
import torch
from torchaudio.compliance import kaldi

from lengthwise import nn
from tests.nn.cases import assert_close, pad

# Kaldi works in float32 too, and its weakest bins are the ones that differ most.
TOLERANCE = 5e-5


def read_text_archive(text):
    entries = (entry.split("[") for entry in text.split("]")[:-1])
    return {
        key.strip(): torch.from_numpy(np.loadtxt(rows.strip().splitlines(), ndmin=2)).float()
        for key, rows in entries
    }


@pytest.fixture
def recordings(shared_data):
    folder = shared_data / "kaldi" / "feats"
    paths = dict(line.split() for line in (folder / "wav.scp").read_text().splitlines())
    waves = [torch.from_numpy(soundfile.read(folder / path)[0]).float() for path in paths.values()]
    return folder, list(paths), pad(waves)


@pytest.mark.parametrize(("name", "snip_edges"), [("snip", True), ("nosnip", False)])
def test_matches_kaldis_files(recordings, name, snip_edges):
    folder, keys, wav = recordings
    expected = read_text_archive((folder / f"fbank_{name}.txt").read_text())
    found = nn.KaldiFbank(8000, snip_edges=snip_edges)(wav)
    for key, ours in zip(keys, found.unpad(), strict=True):
        assert_close(ours, expected[key], TOLERANCE)


def test_global_norm_learns_kaldis_statistics(recordings):
    folder, _, wav = recordings
    sums, squares = read_text_archive((folder / "cmvn_global.txt").read_text())[""].double()
    norm = nn.GlobalNorm(23)
    for wave in wav.unpad():
        norm(nn.KaldiFbank(8000)(pad([wave])))
    mean = sums[:-1] / sums[-1]
    assert norm.frames == sums[-1]
    assert_close(norm.running_mean, mean)
    assert_close(norm.running_var, squares[:-1] / sums[-1] - mean**2, 1e-4)


OPTIONS = [
    ({}, {}),
    ({"snip_edges": False, "use_energy": True}, {"snip_edges": False, "use_energy": True}),
    (
        {"n_mels": 30, "f_min": 40.0, "f_max": -200.0, "window": "hamming", "win_ms": 20.0},
        {
            "num_mel_bins": 30,
            "low_freq": 40,
            "high_freq": -200,
            "window_type": "hamming",
            "frame_length": 20,
        },
    ),
    (
        {"preemphasis": 0.0, "remove_dc_offset": False, "window": "blackman", "hop_ms": 12.5},
        {
            "preemphasis_coefficient": 0,
            "remove_dc_offset": False,
            "window_type": "blackman",
            "frame_shift": 12.5,
        },
    ),
]
LAYERS = {"fbank": nn.KaldiFbank, "mfcc": nn.KaldiMFCC}


def samples(counts):
    return [(torch.randn(count) * 3000 + 500).round() / 32768 for count in counts]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("ours", "theirs"), OPTIONS)
def test_matches_torchaudios_port(kind, ours, theirs):
    waves, theirs = samples([4000, 400, 1279, 1280]), {"use_energy": kind == "mfcc", **theirs}
    for found, wave in zip(LAYERS[kind](16000, **ours)(pad(waves)).unpad(), waves, strict=True):
        assert_close(found, getattr(kaldi, kind)(wave[None] * 32768, **theirs), TOLERANCE)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("rate", [8000, 22050])
@pytest.mark.parametrize("hop_ms", [10, 40])
def test_matches_the_real_programs_on_short_utterances_with_deltas(
    kaldi_program, monkeypatch, tmp_path, kind, rate, hop_ms
):
    monkeypatch.chdir(tmp_path)
    waves = samples([3000, rate * hop_ms // 2000 + 1, 559, 881])
    for item, wave in enumerate(waves):
        soundfile.write(tmp_path / f"{item}.wav", (wave * 32768).short().numpy(), rate)
    (tmp_path / "wav.scp").write_text("".join(f"{item} {item}.wav\n" for item in range(4)))
    flags = [
        "--dither=0",
        "--snip-edges=false",
        f"--sample-frequency={rate}",
        f"--frame-shift={hop_ms}",
    ]
    kaldi_program(f"compute-{kind}-feats", *flags, "scp:wav.scp", "ark:a")
    kaldi_program("add-deltas", "ark:a", "ark,t:b")
    features = LAYERS[kind](rate, snip_edges=False, hop_ms=hop_ms)(pad(waves))
    expected = read_text_archive((tmp_path / "b").read_text()).values()
    for ours, theirs in zip(nn.Deltas(kaldi=True)(features).unpad(), expected, strict=True):
        assert_close(ours, theirs, TOLERANCE)


def test_dither_is_for_training_only():
    silence, layer = pad([torch.zeros(8000)]), nn.KaldiFbank(8000, dither=2.0, use_energy=True)
    energy = layer(silence).data[0, :, 0].exp().mean()
    assert energy == pytest.approx(200 * 2.0**2, rel=0.05)
    assert layer.eval()(silence).data.max() < -15
