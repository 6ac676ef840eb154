import json

import lightning as L
import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

from lengthwise import PaddedBatch
from lengthwise.auditing.steps.batches import Fields
from lengthwise.callbacks.prediction_writer import PredictionWriter
from lengthwise.compat import to_fairseq
from lengthwise.errors import ConfigError, CorpusError

IDS = ["b", "../up", "a/ü", "..", "x" * 300]


class Model(L.LightningModule):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.function(batch)


def loader(ids=IDS, collate_fn=PaddedBatch):
    examples = [{"id": name, "wav": 2 * torch.randn(10 + item)} for item, name in enumerate(ids)]
    return DataLoader(examples, batch_size=2, collate_fn=collate_fn)


def predict(folder, function, loaders, **options):
    writer = PredictionWriter(folder, **options)
    trainer = L.Trainer(callbacks=[writer], logger=False, enable_progress_bar=False)
    trainer.predict(Model(function), loaders)
    return {
        path.name: [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        for path in writer.paths
    }


def test_every_kind_of_value_is_saved_unpadded_inside_the_folder(tmp_path):
    def everything(batch):
        wav = batch.wav
        return {
            "hypothesis": [name.upper() for name in batch.id],
            "wav": wav,
            "frames": wav.with_data(torch.stack([wav.data, -wav.data], 1), time_dim=2),
            "embedding": wav.data[:, :3].bfloat16(),
            "signs": wav.with_data((wav.data > 0).long()),
            "score": wav.data[:, 0],
            "loss": wav.data.sum(),
        }

    data, folder = loader(), tmp_path / "out"
    written = predict(folder, everything, data, sample_rate=8000)["predict.jsonl"]
    assert [line["id"] for line in written] == sorted(IDS)
    for line in written:
        wav = data.dataset[IDS.index(line["id"])]["wav"]
        samples, rate = soundfile.read(folder / line["wav"], dtype="float32")
        assert (samples.tolist(), rate) == (wav.tolist(), 8000)
        assert np.load(folder / line["frames"]).tolist() == [wav.tolist(), (-wav).tolist()]
        assert np.load(folder / line["embedding"]).tolist() == wav[:3].bfloat16().tolist()
        assert line["signs"] == (wav > 0).tolist()
        assert (line["hypothesis"], line["score"]) == (line["id"].upper(), wav[0].item())
        assert "loss" not in line
    assert len(list((folder / "predict" / "wav").iterdir())) == len(IDS)
    assert list(tmp_path.iterdir()) == [folder]


def test_named_sets_get_a_file_each_and_a_filler_is_not_written(tmp_path):
    def with_fillers(examples):
        batch = PaddedBatch(examples)
        batch.is_filler = len(examples) == 1
        return batch

    loaders = {"clean": loader(["a"]), "noisy": loader(["a", "b", "a"], with_fillers)}
    assert predict(tmp_path, lambda batch: batch.id, loaders) == {
        "predict-clean.jsonl": [{"id": "a", "hypothesis": "a"}],
        "predict-noisy.jsonl": [{"id": "a", "hypothesis": "a"}, {"id": "b", "hypothesis": "b"}],
    }


@pytest.mark.parametrize(
    ("function", "ids", "error", "message"),
    [
        (lambda batch: batch.id, ["a", "a"], CorpusError, "Two utterances have the id 'a'"),
        (lambda batch: batch.id[:1], IDS, ConfigError, "each of 2 utterances, but got 1"),
        (lambda batch: (batch.id, batch.id), IDS, ConfigError, "in a dictionary"),
        (lambda batch: batch.wav, IDS, ConfigError, "sample_rate"),
    ],
)
def test_what_cannot_be_written_by_id_is_refused(function, ids, error, message, tmp_path):
    with pytest.raises(error, match=message):
        predict(tmp_path, function, loader(ids))


def test_fairseqs_layout_is_written_by_its_string_ids_and_without_fillers(tmp_path):
    def as_fairseq(examples):
        batch = PaddedBatch(examples)
        batch.is_filler = len(examples) == 1
        return to_fairseq(batch, pad_index=0, eos_index=1)

    data = loader(["a", "b", "filler"], as_fairseq)
    written = predict(tmp_path, lambda batch: batch["utt_id"], data)["predict.jsonl"]
    assert written == [{"id": name, "hypothesis": name} for name in "ab"]
    assert list(Fields().read(next(iter(data))).ids) == ["b", "a"]


def test_nan_is_written_as_null_with_a_warning(tmp_path):
    def scores(batch):
        return {"score": torch.tensor([torch.nan, 1.5]), "more": [{"x": [-np.inf]}, "NaN"]}

    with pytest.warns(UserWarning, match="for 'a' holds NaN"):
        written = predict(tmp_path, scores, loader(["a", "b"]))["predict.jsonl"]
    assert written == [
        {"id": "a", "score": None, "more": {"x": [None]}},
        {"id": "b", "score": 1.5, "more": "NaN"},
    ]
