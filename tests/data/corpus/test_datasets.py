import pickle

import numpy as np
import pytest
import torch

from lengthwise import Corpus, SpeechDataModule
from lengthwise.data import pack
from lengthwise.data.corpus import scan
from lengthwise.errors import ConfigError, CorpusError
from tests.data.readers import samples
from tests.data.readers.samples import RATE, assert_is_the_sample, each, encoded, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Items(torch.utils.data.Dataset):
    def __init__(self, form):
        self.form = form

    def __len__(self):
        return 3

    def __getitem__(self, index):
        name, text, count = each()[index]
        wave = torch.from_numpy(samples.samples(count) / 32768).float()
        return {
            "dict": {"id": name, "waveform": wave, "sr": RATE, "text": text, "start": 9},
            "nested": {"id": name, "audio": {"array": wave, "sampling_rate": RATE}, "text": text},
            "bytes": {"id": name, "audio": encoded(samples.samples(count)), "text": text},
            "torchaudio": (wave[None], RATE, text, name),
            "with path": {"id": name, "path": "a.wav", "waveform": wave, "sr": RATE, "text": text},
            "speakers": (wave, (5000, 16000, 16001)[index], text, name),
            "random": (wave + torch.rand(1), RATE),
            "no rate": {"id": name, "wav": wave, "text": text},
        }[self.form]


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("dict", {}),
        ("nested", {}),
        ("bytes", {}),
        ("torchaudio", {"columns": {"text": 2, "id": 3}}),
        ("with path", {}),
        ("speakers", {"set": {"sample_rate": RATE}, "columns": {"text": 2, "id": 3}}),
        ("no rate", {"set": {"sample_rate": RATE}}),
    ],
)
def test_a_torch_dataset_keeps_its_audio(form, options, tmp_path):
    corpus = Corpus.read(Items(form), **options)
    assert len(pickle.dumps(corpus)) < 8000
    assert_is_the_sample(pickle.loads(pickle.dumps(corpus)))
    pack(corpus, tmp_path)
    assert_is_the_sample(Corpus.read(tmp_path)[[1, 2, 0]])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("random", "other audio each time"),
        ("no rate", "no sample rate"),
        ("speakers", "no sample rate"),
        ("x", "item 0.*KeyError"),
    ],
)
def test_a_dataset_that_cannot_be_planned_is_refused(form, message):
    with pytest.raises(CorpusError, match=message):
        Corpus.read(Items(form))


@pytest.fixture
def saved(tmp_path):
    """Saved by the real library, with one row that only names its file."""
    datasets = pytest.importorskip("datasets")
    audio = [
        {"bytes": encoded(samples.samples(c), "FLAC"), "path": f"{n}.flac"} for n, _, c in each()
    ]
    audio[1] = {"bytes": None, "path": str(write(tmp_path / "a-2.flac", audio[1]["bytes"]))}
    dataset = datasets.Dataset.from_dict({"audio": audio, "text": list(samples.TEXTS.values())})
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    return datasets.load_from_disk(tmp_path / "saved")


def test_what_save_to_disk_wrote_is_read_in_place(saved, tmp_path):
    saved.map(lambda row: {"text": "left in the same folder"})
    assert_is_the_sample(Corpus.read(tmp_path / "saved"))
    splits = pytest.importorskip("datasets").DatasetDict(train=saved, test=saved)
    splits.save_to_disk(tmp_path / "both")
    with pytest.raises(CorpusError, match=r"\['test', 'train'\]. Give the folder of one"):
        Corpus.read(tmp_path / "both")
    with pytest.raises(ConfigError, match="DatasetDict"):
        SpeechDataModule(splits)


def test_a_hugging_face_dataset_in_any_state(saved, monkeypatch):
    datasets = pytest.importorskip("datasets")

    def as_arrays(batch):
        arrays = [samples.samples(count) / 32768 for count in batch["count"]]
        audio = [{"array": array, "sampling_rate": RATE} for array in arrays]
        return {"audio": audio, "text": batch["text"], "id": batch["id"]}

    plain = datasets.Dataset.from_list([{"id": n, "text": t, "count": c} for n, t, c in each()])
    for dataset in (
        saved,
        saved.cast_column("audio", datasets.Audio()).with_format("torch"),
        saved.select([2, 0, 1]).select([1, 2, 0]),
        plain.with_transform(as_arrays),
        plain.map(as_arrays, batched=True),
    ):
        assert_is_the_sample(Corpus.read(dataset))
    monkeypatch.setattr(scan, "probe", None)
    assert len(pickle.dumps(Corpus.read(saved))) < 8000


def test_datasets_are_splits_and_reach_the_workers(saved):
    val = {"path": Items("dict"), "where": {"id": "007"}}
    data = SpeechDataModule(saved, [val, saved], sample_rate=RATE, num_workers=1)
    (batch,) = data.train_dataloader()
    for name, wave in zip(batch.id, batch.wav.unpad(), strict=True):
        np.testing.assert_array_equal(wave * 32768, samples.samples(samples.COUNTS[name]))
    assert {name: len(each) for name, each in data.corpora("val").items()} == {
        "Items": 1,
        "Dataset": 3,
    }


def test_repeated_ids_beside_audio_that_only_has_paths(tmp_path):
    datasets = pytest.importorskip("datasets")
    paths = [str(write(tmp_path / f"{n}.wav", encoded(samples.samples(800)))) for n in "ab"]
    dataset = datasets.Dataset.from_dict({"id": [7, 7], "audio": paths})
    with pytest.warns(UserWarning, match="its ids repeat"):
        corpus = Corpus.read(dataset.cast_column("audio", datasets.Audio()))
    assert list(corpus.values("id")) == ["a", "b"]
