"""Annotations, windows and clocks, from files on disk to a batch."""

import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from torch import nn

import lengthwise as lw
from lengthwise.cli import main
from lengthwise.data.audio import AudioReader
from lengthwise.data.augment import SpeedPerturb
from lengthwise.errors import ConfigError, CorpusError, LengthError

RATE = 8000


def ramp(path, seconds, channels=1):
    """Audio whose every sample is a hundredth of its own time."""
    path.parent.mkdir(exist_ok=True, parents=True)
    samples = np.arange(round(seconds * RATE)) / RATE / 100
    soundfile.write(path, np.tile(samples[:, None], channels), RATE, "FLOAT")


def batches(split="val", epoch=0, **options):
    data = lw.SpeechDataModule(**{"sample_rate": RATE, "batch_size": 4} | options)
    loader = getattr(data, f"{split}_dataloader")()
    loader.set_epoch(epoch)
    return list(loader)


def stretches(found, error=1e-4):
    """Each utterance's recording, start and stop, told by its samples and checked by its times."""
    result = []
    for batch in found:
        for name, wav, times in zip(
            batch.recording, batch.wav.unpad(), batch.wav.times(), strict=False
        ):
            torch.testing.assert_close(wav.double() * 100, times[: len(wav)], rtol=0, atol=error)
            result.append(
                (name, round(times[0].item(), 4), round(times[0].item() + len(wav) / RATE, 4))
            )
    return sorted(result)


def labels(found):
    return {
        name: [each[:3] for each in own]
        for batch in found
        for name, own in zip(batch.id, batch.annotations, strict=True)
    }


def write(path, text):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(text, encoding="utf-8")
    return str(path)


def rttm(*turns):
    return "".join(
        f"SPEAKER {name} 1 {start} {stop - start:.3f} <NA> <NA> {who} <NA> <NA>\n"
        for name, start, stop, who in turns
    )


@pytest.fixture
def folder(tmp_path):
    ramp(tmp_path / "audio" / "a.wav", 10)
    ramp(tmp_path / "audio" / "b.wav", 4.1)
    return tmp_path


SEGMENTS = {
    "m.csv": "id,wav,start,stop,duration\nu,audio/a.wav,16002,40002,3.0\n",
    "m.jsonl": '{"audio_filepath": "audio/a.wav", "offset": 2.00025, "duration": 3}\n',
    "m.rttm": "SPEAKER a 1 2.00025 3 <NA> <NA> ann <NA> <NA>\n",
}


@pytest.mark.parametrize("name", SEGMENTS)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_segment_has_the_times_of_its_recording(folder, name, workers):
    path = write(folder / ("audio" if "rttm" in name else "") / name, SEGMENTS[name])
    (found,) = stretches(batches(val=path, num_workers=workers))
    assert found == ("a", pytest.approx(2.00025, abs=1e-4), pytest.approx(5.00025, abs=1e-4))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("second", [7.3, 3599.2])
def test_a_click_is_found_after_a_segment_a_crop_a_speed_change_and_an_encoder(
    tmp_path, second, cached
):
    with soundfile.SoundFile(tmp_path / "long.flac", "w", 44100, 1) as file:
        for _ in range(int(second // 60)):
            file.write(np.zeros(60 * 44100, np.int16))
        rest = np.zeros(63 * 44100, np.int16)
        rest[round(second % 60 * 44100)] = 30000
        file.write(rest)
    row = {"audio_filepath": "long.flac", "offset": round(second - 1.777, 3), "duration": 3.5}
    options = {
        "train": write(tmp_path / "m.jsonl", json.dumps(row)),
        "sample_rate": 22050,
        "crop_seconds": 2.5,
        "augment": [SpeedPerturb((0.9, 1.1))],
        "cache_audio": tmp_path / "cache" if cached else None,
    }
    strided = nn.Sequential(nn.AvgPool1d(9, 5, 2), nn.AvgPool1d(4, 4), nn.AvgPool1d(3, 1))
    encoder = lw.Chain(
        lw.nn.SpeedPerturb((0.95, 1.05)),
        lw.nn.Resample(22050, 16000),
        lambda wav: wav[:, None].square(),
        lw.seal(strided),
    )
    for epoch in range(4):
        (batch,) = batches("train", epoch, **options)
        frames = encoder(batch.wav)
        times, energy = frames.times()[0], frames.data[0, 0].double()
        assert abs((times * energy).sum() / energy.sum() - second) <= (times[1] - times[0]) / 2


def test_the_recording_is_no_field_and_yields_to_a_column(folder):
    (batch,) = batches(val=str(folder / "audio"))
    assert sorted(batch.recording) == ["a", "b"]
    assert list(batch.as_dict()) == ["id", "wav"]
    path = write(folder / "m.csv", "wav,recording,annotations\naudio/a.wav,mine,too\n")
    turns = write(folder / "t.rttm", rttm(("a", 1, 2, "ann")))
    (batch,) = batches(val={"path": path, "annotations": turns})
    assert (batch.recording, batch.annotations) == (["mine"], ["too"])


def test_files_of_one_name_are_different_recordings(tmp_path):
    for who in ("ann", "bob"):
        ramp(tmp_path / who / "1.wav", 2)
        write(tmp_path / "cues" / who / "1.srt", f"1\n00:00:00,500 --> 00:00:01,000\n{who}\n")
    split = {"path": str(tmp_path / "*" / "1.wav"), "annotations": tmp_path / "cues"}
    (batch,) = batches(val=split)
    assert {
        name: own[0].label for name, own in zip(batch.recording, batch.annotations, strict=False)
    } == {
        "ann/1": "ann",
        "bob/1": "bob",
    }


def test_a_transform_that_changes_the_length_loses_the_clock(folder):
    def trim(example, rng):
        return example | {"wav": example["wav"][100:]}

    def speed_and_trim(example, rng):
        return trim(SpeedPerturb([1.1])(example, rng), rng)

    for options in (
        {"transforms": [trim]},
        {"transforms": [speed_and_trim]},
        {"crop_seconds": 5, "crop_short": "repeat"},
    ):
        (batch,) = batches("train", train=str(folder / "audio"), **options)
        with pytest.raises(LengthError, match="changed the length of utterance"):
            batch.wav.times()


@pytest.mark.parametrize(("conf", "centre"), [("", 0.0125), ("--snip-edges=false\n", 0.005)])
def test_kaldi_features_have_their_segments_times(tmp_path, conf, centre):
    lw.kaldi.write_ark(
        tmp_path / "f.ark", [("u", np.ones((50, 3), "f4"))], scp=tmp_path / "feats.scp"
    )
    write(tmp_path / "segments", "u call 12.5 13.02\n")
    write(tmp_path / "conf" / "fbank.conf", f"--num-mel-bins=3 # few\n{conf}")
    turns = write(tmp_path / "t.rttm", rttm(("call", 12.7, 12.8, "ann"), ("call", 40, 41, "bob")))
    (batch,) = batches(val={"path": str(tmp_path), "annotations": turns})
    assert batch.recording == ["call"]
    assert batch.feats.times()[0, :2].tolist() == pytest.approx([12.5 + centre, 12.51 + centre])
    assert lw.frame_targets(batch.annotations, batch.feats).data.sum() == 10


TEXTGRID = """File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n10\n<exists>\n2
"IntervalTier"\n"words"\n0\n10\n3\n0\n1\n""\n1\n2.5\n"hi"\n2.5\n10\n""
"TextTier"\n"tones"\n0\n10\n1\n2\n"H*"\n"""
FILES = {
    "t.rttm": (rttm(("a", 1, 2.5, "ann")), ["ann"]),
    "t.ctm": ("a 1 1.0 1.5 hi 0.9\n", ["hi"]),
    "t.stm": ("a.wav 1 ann 1.0 2.5 hi\n", ["ann"]),
    "a.en.srt": ("1\n00:00:01,000 --> 00:00:02,500\n<i>hi</i>\n", ["hi"]),
    "a.vtt": ("WEBVTT\n\n00:01.000 --> 00:02.500\n<v Ann>hi\n", ["hi"]),
    "a.TextGrid": (TEXTGRID, ["hi", "H*"]),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_reaches_the_batch(folder, name):
    text, wanted = FILES[name]
    split = {"path": str(folder / "audio"), "annotations": write(folder / name, text)}
    with pytest.warns(UserWarning, match="1 of 2 recordings have no annotations, such as 'b'"):
        found = labels(batches(val=split))
    assert found["b"] == []
    assert found["a"][0][:2] == (1, 2.5)
    assert [each[2] for each in found["a"]] == wanted


def test_a_tier_and_a_label_can_be_chosen(folder):
    grid, audio = write(folder / "a.TextGrid", TEXTGRID), str(folder / "audio" / "a.wav")
    chosen = {"path": grid, "tier": "tones", "label": "tier"}
    assert labels(batches(val={"path": audio, "annotations": chosen})) == {"a": [(2, 2, "tones")]}
    with pytest.raises(CorpusError, match="no tier 'phones', only"):
        lw.Corpus.read(audio, annotations={"path": grid, "tier": "phones"})
    with pytest.raises(ConfigError, match="entry of annotations"):
        lw.Corpus.read(audio, annotations={"path": grid, "tiers": "words"})


def test_lhotses_alignments_stay_in_the_recordings_seconds(folder):
    lhotse = pytest.importorskip("lhotse")
    from lhotse.supervision import AlignmentItem

    recording = lhotse.Recording.from_file(folder / "audio" / "a.wav", "talk")
    items = [AlignmentItem("hi", 4.2, 0.3), AlignmentItem("", 4.5, 0.5), AlignmentItem("yo", 5, 1)]
    said = lhotse.SupervisionSegment("s", "talk", 4, 2, text="hi yo", alignment={"word": items})
    cuts = lhotse.CutSet.from_manifests(
        lhotse.RecordingSet.from_recordings([recording]),
        lhotse.SupervisionSet.from_segments([said]),
    )
    cuts.trim_to_supervisions().to_file(path := folder / "cuts.jsonl.gz")
    found = batches(val={"path": str(path), "annotations": str(path)})
    assert stretches(found) == [("talk", 4, 6)]
    assert labels(found) == {"s": [(4.2, 4.5, "hi"), (5, 6, "yo")]}


def test_each_side_of_a_call_gets_its_own_words(tmp_path):
    ramp(tmp_path / "call.wav", 3, channels=2)
    words = write(tmp_path / "w.ctm", "call A 0.5 0.5 left\ncall B 0.7 0.5 right\n")
    sides = write(tmp_path / "s.stm", "call A ann 0 2 left\ncall B bob 0 2 right\n")
    (batch,) = batches(val={"path": sides, "annotations": words, "window_seconds": 9})
    assert [[each.label for each in own] for own in batch.annotations] == [[t] for t in batch.text]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (("c", 1, 2, "ann"), "its recording 'c' is not in"),
        (("b", 4, 4.3, "ann"), r"it runs from 4 to 4.3 s, but 'b' lasts 4.1 s"),
    ],
)
def test_a_wrong_annotation_names_its_file_and_line(folder, line, message):
    turns = write(folder / "t.rttm", rttm(("a", 9, 10, "ann"), ("b", 0, 1, "bob"), line))
    with pytest.raises(CorpusError, match=f"t.rttm, line 3: {message}"):
        lw.Corpus.read(folder / "audio", annotations=turns)
    with pytest.warns(UserWarning, match="skipped 1 annotations"):
        lw.Corpus.read(folder / "audio", annotations=turns, on_error="skip")


def test_an_annotation_beyond_the_last_segment_is_still_in_the_recording(folder):
    path = write(folder / "m.csv", SEGMENTS["m.csv"])
    turns = write(folder / "t.rttm", rttm(("a", 0, 2.1, "ann"), ("a", 8, 10, "bob")))
    assert labels(batches(val={"path": path, "annotations": turns})) == {"u": [(0, 2.1, "ann")]}


def test_evaluation_tiles_every_sample_once(folder):
    found = stretches(batches(val={"path": str(folder / "audio"), "window_seconds": 4}))
    assert found == [("a", 0, 4), ("a", 4, 8), ("a", 8, 10), ("b", 0, 2.05), ("b", 2.05, 4.1)]


def test_only_scored_regions_are_loaded(folder):
    turns = write(folder / "t.rttm", rttm(("a", 1, 6, "ann"), ("b", 0, 1, "bob")))
    write(folder / "t.uem", "a 1 0.5 3\na 1 2 4\na 1 7 9\n")
    with pytest.warns(UserWarning, match="1 recordings have no line in the UEM"):
        found = batches(val={"path": str(folder / "audio"), "annotations": turns})
    assert stretches(found) == [("a", 0.5, 4), ("a", 7, 9)]
    assert labels(found) == {"a@0.500": [(1, 6, "ann")], "a@7.000": []}


def test_regions_with_no_labels_at_all_are_warned_of(folder):
    regions = write(folder / "t.uem", "a 1 0.5 3\nb 1 0 2\n")
    with pytest.warns(UserWarning, match="regions but no labels"):
        batches(val={"path": str(folder / "audio"), "annotations": regions})


@pytest.mark.parametrize("extra", [{}, {"num_workers": 1}, {"cache_audio": True}])
def test_training_windows_are_random_and_clear_of_held_out_ones(tmp_path, extra):
    ramp(tmp_path / "audio" / "a.wav", 41)
    rng = random.Random(0)
    turns = [("a", start, start + rng.randint(1, 30) / 10, "ann") for start in range(0, 38, 2)]
    split = {
        "path": str(tmp_path / "audio"),
        "annotations": write(tmp_path / "t.rttm", rttm(*turns)),
        "window_seconds": 2,
    }
    options = {"train": split, "val_fraction": 0.2} | extra
    options |= {"cache_audio": tmp_path / "cache"} if "cache_audio" in extra else {}
    error = 1e-3 if "cache_audio" in extra else 1e-4  # The cache holds 16 bits.
    held, starts = stretches(batches(**options), error), set()
    for epoch in range(3):
        found = batches("train", epoch, **options)
        for _, start, stop in stretches(found, error):
            starts.add(start)
            assert round(stop - start, 3) in (2, 1)
            assert all(stop <= begin + 1e-4 or start >= end - 1e-4 for _, begin, end in held)
        for batch in found:
            for own, times, count in zip(
                batch.annotations, batch.wav.times(), batch.wav.counts, strict=False
            ):
                start, stop = times[0].item(), times[0].item() + count.item() / RATE
                wanted = [t[1] for t in turns if t[1] < stop - 1e-6 and t[2] > start + 1e-6]
                assert [each.start for each in own] == wanted
    assert len(starts) > 30
    assert stretches(batches("train", 2, **options), error) == stretches(found, error)


def test_training_windows_are_served_from_the_decoded_cache(tmp_path, monkeypatch):
    ramp(tmp_path / "audio" / "a.wav", 13)
    split = {"path": str(tmp_path / "audio"), "window_seconds": 2}
    data = lw.SpeechDataModule(
        train=split, sample_rate=RATE, batch_size=4, cache_audio=tmp_path / "cache"
    )
    loader = data.train_dataloader()
    monkeypatch.setattr(AudioReader, "_decode", lambda *_: pytest.fail("The cache missed."))
    assert len(stretches(list(loader), 1e-3)) == 7


def test_a_folder_warns_of_timed_labels_only_if_none_are_read(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr("lengthwise.data.corpus.index.MIN_ROWS", 0)
    ramp(tmp_path / "audio" / "a.wav", 3)
    turns = write(tmp_path / "audio" / "t.rttm", rttm(("a", 0, 1, "ann")))
    write(tmp_path / "audio" / "t.uem", "a 1 0 3\n")
    with pytest.warns(UserWarning, match="give it as `annotations`") as caught:
        lw.Corpus.read(tmp_path / "audio")
    assert "your own reader" not in str(caught[0].message)
    lw.Corpus.read(tmp_path / "audio", annotations=turns)
    assert not recwarn


def test_windows_with_transcripts_join_whole_segments(folder):
    lines = [
        "ann 0 1 one",
        "ann 1.5 2.5 two",
        "ann 3 4.5 three",
        "bob 3.8 5 four",
        "bob 5.2 10 five",
    ]
    path = write(folder / "audio" / "t.stm", "".join(f"a 1 {line}\n" for line in lines))
    with pytest.warns(UserWarning, match="1 segments are longer than window_seconds=4"):
        corpus = lw.Corpus.read(path, window_seconds=4)
    assert [(row["text"], row["speaker"]) for row in corpus] == [
        ("one two", "ann"),
        ("three four", None),
        ("five", "bob"),
    ]
    assert stretches(batches("train", train=corpus)) == [("a", 0, 2.5), ("a", 3, 5), ("a", 5.2, 10)]
    # A window must not hold speech that its text lacks.
    corpus = lw.Corpus.read(path, window_seconds=9, where={"text": {"not": "two"}})
    assert list(corpus.values("text")) == ["one", "three four five"]


def test_the_training_corpus_holds_the_tiles_themselves(folder):
    split = {"path": str(folder / "audio"), "window_seconds": 3}
    corpus = lw.SpeechDataModule(train=split, sample_rate=RATE).corpora("train")["train"]
    assert list(corpus) == list(lw.Corpus.read(**split))
    tiles = stretches(batches(val=split))
    assert stretches(batches(val=corpus)) == tiles != stretches(batches("train", train=corpus))
    # A part of it is kept out of the rest, whatever room it had before.
    for epoch in range(3):
        found = stretches(batches("train", epoch, train=corpus[:2]))
        assert max(stop for _, _, stop in found) <= 6


def test_a_corpus_keeps_its_annotations_when_pickled(folder):
    turns = write(folder / "t.rttm", rttm(("a", 1, 2, "ann"), ("b", 0, 1, "bob")))
    corpus = lw.Corpus.read(folder / "audio", annotations=turns)
    assert labels(batches(val=pickle.loads(pickle.dumps(corpus)))) == labels(batches(val=corpus))


def test_a_users_reader_keeps_an_option_of_the_same_name(folder):
    def reader(path, window_seconds):
        return [{"wav": str(folder / "audio" / "a.wav"), "note": window_seconds}]

    (row,) = lw.Corpus.read(folder, format=reader, window_seconds=2)
    assert (row["note"], row["duration"]) == (2, 10)


def test_targets_have_overlaps_points_and_no_padding():
    like = lw.PaddedData.from_counts(torch.zeros(2, 3, 5), [5, 2], 2).with_clock(10, [0, 7])
    given = [[(0.1, 0.3, "x"), (0.2, 9, "y"), (0.04, 0.04, "y")], [(0, 99, "x")]]
    targets = lw.frame_targets(given, like, ["y", "x"])
    assert targets.host_counts.tolist() == [5, 2]
    assert targets.data.mT.tolist() == [
        [[1, 0, 1, 1, 1], [0, 1, 1, 0, 0]],
        [[0, 0, 0, 0, 0], [1, 1, 0, 0, 0]],
    ]
    assert torch.equal(
        lw.frame_targets(given, like, {"y": 0, "x": None}).data, targets.data[..., :1]
    )
    assert lw.frame_targets([[], []], like).data.amax(-1).sum() == 0
    with pytest.raises(ConfigError, match="'y' is not among the classes"):
        lw.frame_targets(given, like, ["x"])
    with pytest.raises(LengthError, match="for each of 2 utterances"):
        lw.frame_targets(given[0], like)


@pytest.mark.parametrize(
    "own", [[(2, 1, "x")], [(np.nan, 1, "x")], [(0, 1)], (0, 1, "x"), [("0", "1", "x")], 3]
)
def test_targets_refuse_what_is_no_annotation(own):
    like = lw.PaddedData(torch.zeros(1, 5), [1.0]).with_clock(1)
    with pytest.raises(ConfigError, match="is no annotation"):
        lw.frame_targets([own], like)


@pytest.mark.parametrize("split", ["train", "val"])
def test_targets_agree_with_pyannote(shared_data, split):
    core = pytest.importorskip("pyannote.core")
    folder, truth = shared_data / "meetings", {}
    for number, line in enumerate((folder / "dev.rttm").read_text().splitlines()):
        _, name, _, start, seconds, _, _, who, *_ = line.split()
        segment = core.Segment(float(start), float(start) + float(seconds))
        truth.setdefault(name, core.Annotation())[segment, number] = who
    speakers = sorted({who for each in truth.values() for who in each.labels()})
    given = {"path": str(folder), "annotations": str(folder / "dev.rttm"), "window_seconds": 7}
    encoder = lw.Chain(lw.nn.KaldiFbank(16000), lambda x: x.mT, nn.Conv1d(23, 4, 5, 3))
    compared = overlapping = 0
    for batch in batches(split, **{split: given}, sample_rate=16000, augment=[SpeedPerturb()]):
        frames = encoder(batch.wav)
        targets = lw.frame_targets(batch.annotations, frames, speakers)
        for name, own, times in zip(
            batch.recording, targets.unpad(), frames.times().tolist(), strict=False
        ):
            for active, time in zip(own.tolist(), times, strict=False):
                wanted = [
                    bool(truth[name].label_timeline(who).overlapping(time)) for who in speakers
                ]
                assert active == wanted
                compared, overlapping = compared + 1, overlapping + (sum(wanted) > 1)
    assert compared > 1500
    assert overlapping > 0


def texts(path, **options):
    return sorted(lw.Corpus.read(path, window_seconds=9, **options).values("text"))


def labels_by_id(**split):
    return {name: [each[2] for each in own] for name, own in labels(batches(val=split)).items()}


@pytest.mark.parametrize("files", [1, 2])
def test_each_channel_of_a_lhotse_recording_has_its_own_text_and_labels(tmp_path, files):
    groups = [[0, 1]] if files == 1 else [[0], [1]]
    for own in groups:
        ramp(tmp_path / f"{own[0]}.wav", 5, len(own))
    sources = [{"type": "file", "channels": own, "source": f"{own[0]}.wav"} for own in groups]
    recording = {"id": "m", "sources": sources, "sampling_rate": RATE, "duration": 5}
    write(tmp_path / "recordings.jsonl", json.dumps(recording))
    said = [
        {"id": who, "recording_id": "m", "start": 1 + at, "duration": 2, "channel": at, "text": who}
        | {"alignment": {"word": [[who, 2, 1]]}}
        for at, who in enumerate(["ann", "bob"])
    ]
    path = write(tmp_path / "supervisions.jsonl", "\n".join(map(json.dumps, said)))
    assert texts(path) == ["ann", "bob"]
    for words in (path, write(tmp_path / "w.ctm", "m A 2 1 ann\nm B 2 1 bob\n")):
        assert labels_by_id(path=path, annotations=words) == {"ann": ["ann"], "bob": ["bob"]}
    (batch,) = batches(val=path)
    assert dict(zip(batch.id, batch._channels, strict=True)) == {"ann": 0, "bob": 1}


def test_one_recording_id_for_two_files_is_neither_joined_nor_annotated(folder):
    for at, name in enumerate("ab"):
        write(folder / name / "wav.scp", f"r {folder}/audio/{name}.wav\n")
        write(folder / name / "segments", f"{name} r {at} {at + 1}\n")
        write(folder / name / "text", f"{name} {name}\n")
    both = [folder / "a", folder / "b"]
    assert texts(both) == ["a", "b"]
    with pytest.raises(CorpusError, match=r"line 1: .* 'r' is the recording id of both"):
        lw.Corpus.read(both, annotations=write(folder / "t.rttm", rttm(("r", 0, 1, "ann"))))


def test_two_texts_for_the_same_speech_are_not_joined(folder):
    rows = "id,wav,text,speaker\n1,audio/b.wav,yes,ann\n2,audio/b.wav,ja,{}\n"
    assert texts(write(folder / "m.csv", rows.format("ann"))) == ["ja", "yes"]
    assert texts(write(folder / "m.csv", rows.format("bob"))) == ["yes ja"]


def test_segments_are_joined_only_if_all_their_audio_is_shared(folder):
    ramp(folder / "audio" / "c.wav", 5)

    def joined(*others):
        def part(name, at):
            return {
                "file": f"audio/{name}.wav",
                "start": at * RATE,
                "stop": (at + 1) * RATE,
            }

        rows = [
            {"wav": part("a", at), "clean_wav": part(*other), "text": "xyz"[at]}
            for at, other in enumerate(others)
        ]
        return list(lw.Corpus.from_rows(rows, root=folder, window_seconds=9).values("text"))

    assert joined(("b", 1), ("b", 2), ("b", 3)) == ["x y z"]
    assert joined(("b", 0), ("c", 1), ("b", 2)) == ["x", "y", "z"]
    assert joined(("b", 0), ("b", 1), ("b", 3)) == ["x y", "z"]


@pytest.mark.parametrize(
    ("gap", "wanted"),
    [
        ("a 1 x 2 5 ignore_time_segment_in_scoring", ["one", "two three"]),
        ("a 1 excluded_region 2 5", ["one", "two three"]),
        ("a 1 x 2 5.5 IGNORE_TIME_SEGMENT_IN_SCORING", ["one", "three", "two"]),
        ("a 1 inter_segment_gap 2 5", ["one two three"]),
        ("b 1 x 2 4 ignore_time_segment_in_scoring", ["one two three"]),
    ],
)
def test_no_window_is_joined_across_what_an_stm_ignores(folder, gap, wanted):
    lines = f"a 1 x 0 2 one\na 1 x 5 6 two\na 1 x 6 7 three\n{gap}\n"
    assert texts(write(folder / "audio" / "t.stm", lines)) == wanted


def test_a_window_stays_in_one_scored_region_and_skipped_rows_are_warned_of(folder):
    lines = "a 1 x 0 2 one\na 1 x 5 6 two\na 1 x 6 7 three\n"
    path = write(folder / "audio" / "t.stm", lines)
    regions = write(folder / "t.uem", "a 1 0 2\na 1 5 7\n")
    assert texts(path, annotations=[path, regions]) == ["one", "two three"]
    write(folder / "audio" / "t.stm", f"{lines}a 1 x 2 5,0 lost\n")
    with pytest.warns(UserWarning, match="a window may be joined across one.*line 4"):
        texts(path, on_error="skip", max_skipped=0.5)


def test_each_file_numbers_its_channels(tmp_path):
    ramp(path := tmp_path / "call.wav", 3, channels=2)
    turns = write(tmp_path / "t.rttm", "SPEAKER call 0 1 1 <NA> <NA> ann <NA> <NA>\n")
    first, second = (write(tmp_path / f"{n}.ctm", f"call {n} 2 1 w{n}\n") for n in (1, 2))
    split = {"path": str(path), "annotations": [turns, first, second]}
    assert labels_by_id(**split, channel=0) == {"call": ["ann", "w1"]}
    assert labels_by_id(**split, channel=1) == {"call": ["ann", "w2"]}
    sides = write(tmp_path / "s.csv", "id,wav,channel\nl,call.wav,A\nr,call.wav,B\n")
    with pytest.warns(UserWarning, match=r"such as channel 1 \(from 0\) of 'call'"):
        assert labels_by_id(path=sides, annotations=first) == {"l": ["w1"], "r": []}


@pytest.mark.parametrize(("channel", "wanted"), [(0, (0, 4)), (1, (3, 9)), (None, (3, 4))])
def test_scored_regions_are_those_of_the_channel(tmp_path, channel, wanted):
    ramp(path := tmp_path / "call.wav", 10, channels=2)
    turns = write(tmp_path / "t.rttm", rttm(("call", 1, 2, "ann")))
    write(tmp_path / "t.uem", "call 1 0 4\ncall 2 3 9\n")
    found = batches(val={"path": str(path), "annotations": turns, "channel": channel})
    assert stretches(found) == [("call", *wanted)]


def test_annotations_of_another_recording_are_refused(tmp_path):
    for name in ("train", "dev"):
        write(tmp_path / name / "1.srt", f"1\n00:00:00,500 --> 00:00:01,000\n{name}\n")
    ramp(path := tmp_path / "train" / "1.wav", 2)
    with pytest.raises(CorpusError, match=r"train/1.srt, line 2: .*dev/1.srt annotates '1' too"):
        lw.Corpus.read(path, annotations=tmp_path)
    both = [tmp_path / "train", tmp_path / "dev"]
    assert labels_by_id(path=str(path), annotations=both) == {"1": ["train", "dev"]}
    for other in (
        write(tmp_path / "t.rttm", rttm(("1.mic", 0, 1, "ann"))),
        (tmp_path / "dev" / "1.srt").rename(tmp_path / "1.part2.srt"),
    ):
        with pytest.raises(CorpusError, match=r"its recording '1\.\w+' is not in"):
            lw.Corpus.read(path, annotations=other)


@pytest.mark.parametrize(
    "wanted",
    [
        {"a/s.wav": "a/s", "b/s.flac": "b/s"},
        {"z.wav": "z.wav", "z.flac": "z.flac", "y.wav": "y"},
        {"a/z.wav": "a/z.wav", "a/z.flac": "a/z.flac", "b/z.wav": "b/z"},
        {"z.wav": "z", "a/z.wav": "a/z"},
    ],
)
def test_different_files_are_different_recordings(tmp_path, wanted):
    for name, recording in wanted.items():
        write(tmp_path / f"{recording}.srt", f"1\n00:00:00,500 --> 00:00:01,000\n{name}\n")
        soundfile.write(tmp_path / name, np.zeros(RATE), RATE)
    path = write(tmp_path / "m.csv", "id,wav\n" + "".join(f"{n},{n}\n" for n in wanted))
    (batch,) = batches(val={"path": path, "annotations": tmp_path})
    assert dict(zip(batch.id, batch.recording, strict=True)) == wanted
    assert [[each.label for each in own] for own in batch.annotations] == [[n] for n in batch.id]


@pytest.mark.parametrize(
    ("segments", "conf", "start"),
    [
        ("u r -0.00 1\n", "", 0),
        ("u r +1.0 2\nu r +1.0 2\n", "", 1),
        ("u r 1 2\nu r 3 4\n", "", None),
        ("u r one two\n", "", None),
        ("u\n", "", None),
        ("u r 1 2\n", "--frame-length=$length\n", None),
    ],
)
def test_kaldi_features_load_even_if_their_times_are_not_known(tmp_path, segments, conf, start):
    matrices = [("u", np.ones((50, 3), "f4"))]
    lw.kaldi.write_ark(tmp_path / "f.ark", matrices, scp=tmp_path / "feats.scp")
    write(tmp_path / "segments", segments)
    write(tmp_path / "conf" / "mfcc.conf", conf)
    (batch,) = batches(val=str(tmp_path))
    if start is not None:
        assert batch.feats.times()[0, 0].item() == pytest.approx(start + 0.0125)
        return
    with pytest.raises(LengthError, match="times of utterance 'u' are not known"):
        batch.feats.times()
    with pytest.raises(CorpusError, match="utterance 'u': annotations cannot be put on it"):
        lw.Corpus.read(tmp_path, annotations=write(tmp_path / "t.rttm", rttm(("r", 1, 2, "ann"))))


@pytest.mark.parametrize("in_place", [False, True])
def test_written_features_keep_their_times_recording_and_channel(tmp_path, in_place):
    ramp(tmp_path / "call.wav", 4, channels=2)
    write(tmp_path / "k" / "wav.scp", f"r {tmp_path}/call.wav\n")
    write(tmp_path / "k" / "segments", "u r 1 2.5 1\n")
    # Six seconds are no whole number of these hops.
    layer = {"class_path": "torchaudio.transforms.Spectrogram", "init_args": {"hop_length": 77}}
    config = write(tmp_path / "c.yaml", json.dumps({"front_end": [layer]}))
    out = tmp_path / ("k" if in_place else "out")
    options = ["--data.predict", str(tmp_path / "k"), "--data.sample_rate", str(RATE)]
    assert main(["features", "--config", config, *options, "--output_dir", str(out)]) == 0
    words = write(tmp_path / "w.ctm", "r A 1 1 left\nr B 1 1 right\n")
    (batch,) = batches(val={"path": str(out / "feats.scp"), "annotations": words})
    wanted = 1 + np.arange(batch.feats.width) * 77 / RATE
    assert batch.feats.times()[0].tolist() == pytest.approx(wanted, abs=1e-6)
    assert (batch.recording, [each.label for each in batch.annotations[0]]) == (["r"], ["right"])


def test_the_frozen_table_of_first_frames_opens(tmp_path):
    shutil.copy(Path(__file__).parent / "stored" / "utt2first_frame", tmp_path)
    frames = [(key, np.zeros((4, 2), np.float32)) for key in "abc"]
    lw.kaldi.write_ark(tmp_path / "feats.ark", frames, scp=tmp_path / "feats.scp")
    found = {b.id[0]: b for b in batches(val=str(tmp_path / "feats.scp"), batch_size=1)}
    assert [found[key].recording for key in "abc"] == [["call one"], ["b"], ["c"]]
    assert [found[key]._channels[0] for key in "abc"] == [1, None, None]
    assert found["a"].feats.times()[0, :2].tolist() == pytest.approx([1.0125, 1.0225])
    assert found["b"].feats.times()[0, 0] == 0
    with pytest.raises(LengthError, match="no known place"):
        found["c"].feats.times()
