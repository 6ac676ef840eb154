import numpy as np
import pytest
import soundfile

from lengthwise import SpeechDataModule
from lengthwise.data.augment import AddNoise, Reverberate
from lengthwise.errors import ConfigError, CorpusError
from tests.datamodule.kit import write_corpus

FAULTS = {
    "does not exist": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "NaN": lambda path: soundfile.write(path, np.full(4000, np.nan), 16000, "FLOAT"),
    "duration is given as": lambda path: soundfile.write(path, np.zeros(48000), 16000),
}


def spoil(folder, rows):
    for row in rows:
        (folder / f"train{row}.wav").write_bytes(b"not audio")


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("fault", FAULTS)
def test_errors_name_manifest_line_and_utterance(tmp_path, fault, num_workers):
    manifest = write_corpus(tmp_path, 4, seconds=(0.2, 0.3))
    FAULTS[fault](tmp_path / "train2.wav")
    with pytest.raises(
        CorpusError, match=f"train.csv, line 4, utterance 'train2'.*{fault}"
    ) as caught:
        list(SpeechDataModule(manifest, num_workers=num_workers).train_dataloader())
    assert "Traceback" not in str(caught.value) and "on_error" in str(caught.value)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_skipping_records_each_id_once_and_keeps_rows_in_line(tmp_path, num_workers):
    manifest = write_corpus(tmp_path, 20, wrd=lambda row: row["ID"])
    spoil(tmp_path, [3, 8])
    data = SpeechDataModule(manifest, batch_size=5, on_error="skip", num_workers=num_workers)
    loader = data.train_dataloader()
    with pytest.warns(UserWarning, match="Skipping .*train3"):
        batches = [*loader, *loader]
    assert sum(map(len, batches)) == 36
    assert sorted((each.split, each.id) for each in data.skipped) == [
        ("train", "train3"),
        ("train", "train8"),
    ]
    assert all(f"{each.id}.wav" in each.reason for each in data.skipped)
    for batch in batches:
        assert batch.id == batch.text == [data.tokenizer.decode(x) for x in batch.tokens.unpad()]
        assert batch.wav.counts.tolist() == [
            soundfile.info(tmp_path / f"{i}.wav").frames for i in batch.id
        ]


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize(
    ("bad", "limit", "stops"),
    [(2, 0.1, False), (3, 0.1, True), (10, None, False), (11, None, True)],
)
def test_skipping_stops_past_its_share(tmp_path, bad, limit, stops, is_scanned):
    manifest = write_corpus(tmp_path, 20)
    spoil(tmp_path, range(bad))
    if is_scanned:
        (tmp_path / "train.csv").write_text("wav\n" + "".join(f"train{n}.wav\n" for n in range(20)))
    data = SpeechDataModule(manifest, batch_size=4, on_error="skip", max_skipped=limit)
    if stops:
        with pytest.raises(CorpusError, match=f"{bad} of the 20 utterances.*max_skipped"):
            list(data.train_dataloader())
    else:
        assert sum(len(b) for b in data.train_dataloader() if not b.is_filler) == 20 - bad
        assert len(data.skipped) == bad


def test_a_corpus_with_nothing_readable_stops_even_with_no_limit(tmp_path):
    manifest = write_corpus(tmp_path, 3)
    spoil(tmp_path, range(3))
    with pytest.raises(CorpusError, match="None of 3 utterances"):
        list(SpeechDataModule(manifest, on_error="skip", max_skipped=1).train_dataloader())


def test_a_transform_can_have_an_utterance_skipped(train):
    def picky(example, rng):
        if example["id"] == "train5":
            raise CorpusError("Too quiet.")
        return example

    data = SpeechDataModule(train, transforms=[picky], on_error="skip")
    with pytest.warns(UserWarning, match="'train5'.*Too quiet"):
        assert sum(map(len, data.train_dataloader())) == 40


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda example, rng: None, "must return the example"),
        (lambda example, rng: example | {"wav": np.tile(example["wav"], 2)}, "max_stretch"),
        (lambda example, rng: example | {"x": example["wav"][None]}, "Put time first"),
        (lambda example, rng: example | {example["id"]: 1}, "needs the same ones"),
    ],
)
def test_faulty_transforms_are_explained_and_never_skipped(train, transform, message):
    with pytest.raises(ConfigError, match=message):
        list(SpeechDataModule(train, transforms=[transform], on_error="skip").train_dataloader())


def test_a_corpus_without_text_among_others_is_not_taken_as_silence(train, tmp_path):
    write_corpus(tmp_path, 1, name="mute")
    (tmp_path / "mute.csv").write_text("wav\nmute0.wav\n")
    with pytest.raises(CorpusError, match="no transcript"):
        list(SpeechDataModule([train, tmp_path / "mute.csv"]).train_dataloader())


def test_a_label_column_that_is_missing(train):
    with pytest.raises(ValueError, match="emotion"):
        SpeechDataModule(train, label="emotion").train_dataloader()


@pytest.mark.filterwarnings("ignore:Skipping")
def test_rows_skipped_while_reading_do_not_count_against_a_held_out_share(tmp_path):
    write_corpus(tmp_path, 20)
    (tmp_path / "all.csv").write_text("wav\n" + "".join(f"train{n}.wav\n" for n in range(21)))
    data = SpeechDataModule(
        tmp_path / "all.csv", val_fraction=0.1, on_error="skip", max_skipped=0.1
    )
    data.setup("fit")
    assert [(each.split, each.id) for each in data.skipped] == [("train", "train20")]


@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_file_that_fails_in_other_words_each_epoch_counts_once(tmp_path):
    write_corpus(tmp_path, 20)
    path = tmp_path / "train3.wav"
    soundfile.write(path, np.full(soundfile.info(path).frames, np.nan), 16000, "FLOAT")
    options = {"on_error": "skip", "max_skipped": 0.05, "crop_seconds": 0.05}
    data = SpeechDataModule(tmp_path / "train.csv", **options)
    loader = data.train_dataloader()
    assert [sum(map(len, loader)) for _ in range(4)] == [19] * 4
    assert [each.id for each in data.skipped] == ["train3"]


@pytest.mark.parametrize("kind", [AddNoise, Reverberate])
def test_a_bad_noise_costs_no_utterance(train, tmp_path, kind):
    noises = write_corpus(tmp_path, 2)
    spoil(tmp_path, [0])
    data = SpeechDataModule(train, augment=[kind(noises)], on_error="skip")
    with pytest.warns(UserWarning, match="Drawing another.*train0.wav is not audio") as said:
        assert sum(map(len, data.train_dataloader())) == 41
    assert len(said) == 1 and not data.skipped
    with pytest.raises(CorpusError, match="train0.wav is not audio"):
        list(SpeechDataModule(train, augment=[kind(noises)]).train_dataloader())
