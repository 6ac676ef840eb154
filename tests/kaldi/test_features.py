"""A data directory with feats.scp as a corpus, and the command that writes one."""

import json
import re

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from numpy.testing import assert_allclose, assert_array_equal

from lengthwise import Corpus, PaddedData, SpeechDataModule, kaldi
from lengthwise.cli import main
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.recipes.frames import FrameModel

CLASSES, SIZE = 4, 6


def directory(folder, count=12, seed=0):
    """Two speakers, each with an offset of its own; a frame's label is its raised column."""
    rng = np.random.default_rng(seed)
    keys = [f"s{i % 2}-{i:02}" for i in sorted(range(count), key=lambda i: i % 2)]
    labels = {key: np.repeat(rng.integers(CLASSES, size=rng.integers(2, 12)), 5) for key in keys}
    feats = {
        key: np.float32(rng.normal(int(key[1]), 0.3, (len(ali), SIZE)) + 3 * np.eye(SIZE)[ali])
        for key, ali in labels.items()
    }
    kaldi.write_ark(folder / "feats.ark", feats, scp=folder / "feats.scp")
    kaldi.write_ark(folder / "ali.ark", labels, scp=folder / "ali.scp")
    (folder / "utt2spk").write_text("".join(f"{key} {key[:2]}\n" for key in keys))
    (folder / "text").write_text("".join(f"{key} a b\n" for key in keys))
    return feats, labels


def batches(split, **options):
    data = SpeechDataModule(train=split, **{"batch_seconds": 1.5, **options})
    data.prepare_data()
    data.setup("fit")
    return data, list(data.train_dataloader())


def by_id(found, field):
    return {
        k: v.numpy() for batch in found for k, v in zip(batch.id, batch[field].unpad(), strict=True)
    }


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_carry_features_and_alignments_within_the_frame_budget(tmp_path, num_workers):
    feats, labels = directory(tmp_path)
    data, found = batches(tmp_path, num_workers=num_workers)
    assert (data.feature_size, data.num_classes) == (SIZE, CLASSES)
    for field, expected in [("feats", feats), ("alignments", labels)]:
        values = by_id(found, field)
        assert values.keys() == expected.keys()
        for key in expected:
            assert_array_equal(values[key], expected[key], strict=True)
    assert all(len(batch) * batch.feats.width <= 150 for batch in found)
    assert 1 < len(found) < len(feats)
    tokens = {"tokens", "tokens_bos", "tokens_eos"}
    assert set(found[0].as_dict()) == {"id", "text", "speaker", "feats", "alignments", *tokens}


@pytest.mark.parametrize("mode", ["mean", "mean_var"])
def test_cmvn_by_speaker_equals_apply_cmvn(kaldi_program, tmp_path, mode):
    feats, _ = directory(tmp_path)
    lines = [f"{s} {' '.join(key for key in feats if key[:2] == s)}\n" for s in ("s0", "s1")]
    (tmp_path / "spk2utt").write_text("".join(lines))
    at, listed = tmp_path, f"scp:{tmp_path}/feats.scp"
    stats = f"ark,scp:{at}/cmvn.ark,{at}/cmvn.scp"
    kaldi_program("compute-cmvn-stats", f"--spk2utt=ark:{at}/spk2utt", listed, stats)
    options = [f"--norm-vars={str(mode == 'mean_var').lower()}", f"--utt2spk=ark:{at}/utt2spk"]
    kaldi_program("apply-cmvn", *options, f"scp:{at}/cmvn.scp", listed, f"ark:{at}/normal.ark")
    found = by_id(batches({"path": str(tmp_path), "cmvn": mode})[1], "feats")
    for key, expected in kaldi.read_ark(tmp_path / "normal.ark"):
        assert_allclose(found[key], expected, atol=1e-6)


def test_real_features_statistics_and_alignments(shared_data, tmp_path):
    source = shared_data / "kaldi/feats"
    (tmp_path / "feats.scp").write_text((source / "fbank_snip.scp").read_text())
    expected = dict(kaldi.read_ark(source / "fbank_snip_cmvn.ark"))
    (tmp_path / "utt2spk").write_text("".join(f"{key} all\n" for key in expected))
    (tmp_path / "cmvn.scp").write_text("all cmvn_global.mat\n")
    split = {
        "path": str(tmp_path),
        "root": str(source),
        "cmvn": "mean_var",
        "alignments": "ali.txt",
    }
    _, found = batches(split)
    for key, labels in kaldi.read_ark(source / "ali.ark"):
        assert_allclose(by_id(found, "feats")[key], expected[key], atol=1e-5)
        assert_array_equal(by_id(found, "alignments")[key], labels)
    (tmp_path / "feats.scp").write_text((source / "fbank_nosnip.scp").read_text())
    with pytest.raises(CorpusError, match="'0_george_5'.* 64 frames, but its alignment .* has 62"):
        batches(split)


def test_gzipped_alignments_and_piped_features(tmp_path):
    feats, labels = directory(tmp_path, count=4)
    first, items = next(iter(feats)), list(labels.items())
    for job in (0, 1):
        kaldi.write_ark(tmp_path / f"exp/ali.{job}.gz", items[job::2])
    kaldi.write_array(tmp_path / "one.mat", feats[first])
    lines = (tmp_path / "feats.scp").read_text().splitlines()
    (tmp_path / "feats.scp").write_text("\n".join([f"{first} cat one.mat |", *lines[1:]]))
    with pytest.raises(CorpusError, match="allow_commands"):
        Corpus.read(tmp_path)
    for alignments in ("exp/ali.*.gz", "ark:gunzip -c exp/ali.*.gz |"):
        split = {"path": str(tmp_path), "alignments": alignments, "allow_commands": True}
        _, found = batches(split)
        assert_array_equal(by_id(found, "feats")[first], feats[first])
        assert all(np.array_equal(by_id(found, "alignments")[k], v) for k, v in items)
    assert "alignments" not in batches(split | {"alignments": []})[1][0]


def test_faults_name_the_utterance_or_are_skipped(tmp_path):
    feats, labels = directory(tmp_path)
    key = list(feats)[2]
    for bad, message in [(labels[key][1:], "but its alignment"), (-labels[key] - 1, "start at 0")]:
        kaldi.write_ark(tmp_path / "ali.ark", labels | {key: bad}, scp=tmp_path / "ali.scp")
        with pytest.raises(CorpusError, match=f"feats.scp, line 3, utterance '{key}'.*{message}"):
            Corpus.read(tmp_path)
    del labels[key]
    kaldi.write_ark(tmp_path / "ali.ark", labels, scp=tmp_path / "ali.scp")
    corpus = Corpus.read(tmp_path, on_error="skip", max_skipped=0.5)
    assert (len(corpus), corpus.skipped[0][0]) == (11, key)
    assert "no alignment" in corpus.skipped[0][1]

    split = {"path": str(tmp_path), "alignments": []}
    for bad, message in [
        (feats[key][:, 1:], "5 values, but the first"),
        (feats[key][:0], "no frames"),
        (feats[key][0], "a vector"),
        (feats[key] * np.nan, "NaN"),
    ]:
        kaldi.write_ark(tmp_path / "feats.ark", feats | {key: bad}, scp=tmp_path / "feats.scp")
        with pytest.raises(CorpusError, match=f"(?s){key}.*{message}"):
            batches(split)
    kaldi.write_ark(tmp_path / "feats.ark", feats, scp=tmp_path / "feats.scp")
    (tmp_path / "utt2num_frames").write_text(f"{key} 3\n")
    with pytest.raises(CorpusError, match="utt2num_frames is out of date"):
        batches(split)


def test_wrong_options(tmp_path):
    directory(tmp_path)
    for options, error, message in [
        ({"cmvn": True}, CorpusError, "no cmvn.scp"),
        ({"cmvn": "variance"}, ConfigError, "mean or mean_var"),
        ({"alignments": "pdf.*.gz"}, CorpusError, "no alignments at"),
        ({"alignments": ["ali.ark", "ali.scp"]}, CorpusError, "Keep one"),
        ({"alignments": "feats.ark"}, CorpusError, "holds floats"),
        ({"frame_shift": "fast"}, ConfigError, "seconds per frame"),
    ]:
        with pytest.raises(error, match=message):
            Corpus.read(tmp_path, **options)


def test_the_frame_config_learns_and_hands_its_output_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory(tmp_path / "data/train", count=40)
    feats, labels = directory(tmp_path / "data/dev", seed=1)
    small = ["--model.channels=16", "--model.layers=2", "--model.learning_rate=0.02"]
    quiet = ["--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
    assert main(["fit", "--config", "frames", "--data.batch_seconds=2", *small, *quiet]) == 0
    [checkpoint] = tmp_path.glob("**/best.ckpt")
    command = ["features", f"--ckpt_path={checkpoint}", "--data.predict=data/dev"]
    assert main([*command, "--output_dir=posteriors"]) == 0
    scores = kaldi.read_scp("posteriors/feats.scp")
    right = np.concatenate([scores[key].argmax(1) == labels[key] for key in labels])
    assert right.mean() > 0.97
    assert (tmp_path / "posteriors/frame_shift").read_text() == "0.01\n"
    assert main([*command, "--output_dir=hidden", "--module=encoder"]) == 0
    hidden = kaldi.read_scp("hidden/feats.scp")
    assert all(hidden[key].shape == (len(feats[key]), 16) for key in feats)


def test_the_frame_model_gives_an_utterance_its_own_values_in_a_batch():
    model = FrameModel(SIZE, CLASSES, channels=8, layers=3).eval()
    feats = PaddedData.from_counts(torch.randn(3, 20, SIZE), [20, 1, 9])
    for batched, frames in zip(model(feats).unpad(), feats.unpad(), strict=True):
        torch.testing.assert_close(batched, model(PaddedData(frames[None], [1.0])).data[0])


@pytest.fixture
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), ["ID,wav,spk_id,wrd"]
    for i, samples in enumerate([4000, 1234, 2600, 801]):
        soundfile.write(f"u{i}.wav", rng.uniform(-0.3, 0.3, samples), 8000, "PCM_16")
        rows.append(f"u{i},u{i}.wav,speaker {i // 2},word {i}")
    (tmp_path / "all.csv").write_text("\n".join(rows))
    return ["features", "--data.predict=all.csv", "--data.sample_rate=8000", "--output_dir=out"]


def test_the_command_writes_what_kaldi_computes_and_reads(recordings, kaldi_program, tmp_path):
    assert main(recordings) == 0
    (tmp_path / "wav.scp").write_text("".join(f"u{i} u{i}.wav\n" for i in range(4)))
    options = ["--dither=0", "--sample-frequency=8000"]
    kaldi_program("compute-fbank-feats", *options, "scp:wav.scp", "ark:own.ark")
    kaldi_program("copy-feats", "scp,s:out/feats.scp", "ark:copy.ark")
    pairs = zip(kaldi.read_ark("copy.ark"), kaldi.read_ark("own.ark"), strict=True)
    for (key, ours), (own_key, own) in pairs:
        assert key == own_key
        assert_allclose(ours, own, atol=1e-3)
    lengths = kaldi_program("feat-to-len", "scp:out/feats.scp", "ark,t:-")
    assert lengths.split() == (tmp_path / "out/utt2num_frames").read_bytes().split()
    kaldi_program(
        "compute-cmvn-stats", "--spk2utt=ark:out/spk2utt", "ark:copy.ark", "ark:stats.ark"
    )
    for speaker, stats in kaldi.read_ark("stats.ark"):
        assert_allclose(kaldi.read_scp("out/cmvn.scp")[speaker], stats, rtol=1e-6)


def test_a_leaky_front_end_is_written_as_alone_and_trains(recordings, tmp_path, capsys):
    (tmp_path / "mel.yaml").write_text(
        "front_end:\n"
        "  - class_path: torchaudio.transforms.MelSpectrogram\n"
        "    init_args: {sample_rate: 8000, n_mels: 10, hop_length: 160}\n"
    )
    assert main([*recordings, "--config", "mel.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["frames"] == 26 + 8 + 17 + 6
    assert (tmp_path / "out/frame_shift").read_text() == "0.02\n"
    mel = torchaudio.transforms.MelSpectrogram(8000, n_mels=10, hop_length=160)
    _, found = batches("out")
    for key, feats in by_id(found, "feats").items():
        alone = mel(torch.from_numpy(soundfile.read(f"{key}.wav", dtype="float32")[0]))
        assert_allclose(feats, alone.T, rtol=1e-5)
    assert sorted(text for batch in found for text in batch.text)[3] == "word 3"
    normal = by_id(batches({"path": "out", "cmvn": "mean_var"})[1], "feats")
    speaker = np.concatenate([normal["u0"], normal["u1"]])
    assert_allclose([speaker.mean(0) + 1, speaker.std(0)], 1, atol=1e-4)

    for options, message in [
        ([], "pass --overwrite"),
        (["--overwrite", "--config=mel.yaml", "--data.sample_rate=16000"], "expects 8000 Hz"),
        (["--overwrite", "--module=nothing"], "'nothing', which is no submodule"),
        (["--overwrite", "--data.sample_rat=8"], "sample_rate"),
    ]:
        assert main([*recordings, *options]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "message"), [("a b,u0.wav", "line 2.*no spaces"), ("u3,u0.wav", "'u3'.*comes twice")]
)
def test_unusable_ids_are_refused_before_any_audio_is_read(
    recordings, tmp_path, capsys, more, message
):
    (tmp_path / "more.csv").write_text(f"ID,wav,duration\n{more},0.5")
    (tmp_path / "all.csv").write_text("ID,wav,duration\nu3,gone.wav,9")
    assert main([*recordings, "--data.predict=[all.csv, more.csv]"]) == 2
    assert re.search(f"more.csv.*{message}", capsys.readouterr().err)


def test_what_a_killed_run_left_is_cleared(recordings, tmp_path):
    (tmp_path / "out").mkdir()
    for name in (f".feats.ark.{'3f' * 16}", f".feats.scp.{'a0' * 16}", ".feats.ark.mine"):
        (tmp_path / "out" / name).write_bytes(b"half")
    assert main(recordings) == 0
    assert [path.name for path in (tmp_path / "out").glob(".*")] == [".feats.ark.mine"]


def test_a_pooled_output_is_written_as_vectors(recordings, tmp_path):
    stages = [
        {"class_path": "lengthwise.nn.KaldiFbank", "init_args": {"sample_rate": 8000}},
        {"class_path": "lengthwise.nn.StatisticsPooling"},
    ]
    assert main([*recordings, "--front_end", json.dumps(stages)]) == 0
    assert [value.shape for value in kaldi.read_scp("out/feats.scp").values()] == [(46,)] * 4
    assert not (tmp_path / "out/utt2num_frames").exists()
