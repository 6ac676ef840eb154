import pickle

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from lengthwise import PaddedBatch, PaddedData
from lengthwise.errors import LengthError


def examples():
    return [
        {
            "id": name,
            "wav": np.full(count, 0.5, np.float32),
            "tokens": torch.arange(2049, 2049 + tokens),
            "label": tokens,
            "weight": 0.25,
            "flag": True,
            "meta": {"take": tokens},
        }
        for name, count, tokens in (("a", 16000, 3), ("b", 15990, 0), ("c", 9600, 1))
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padded_keys": ["wav", "unknown"]},
        {"padding_kwargs": {"value": 7}, "per_key_padding_kwargs": {"tokens": {"value": -1}}},
        {"nonpadded_stack": False},
    ],
)
def test_fields_equal_speechbrains(options):
    theirs = pytest.importorskip("speechbrain.dataio.batch").PaddedBatch(examples(), **options)
    ours = PaddedBatch(examples(), **options)
    assert len(ours) == ours.batchsize == len(theirs)
    for position, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        assert mine is ours.at_position(position)
        if position == 0:
            assert mine == other
        else:
            mine = tuple(mine) if isinstance(mine, PaddedData) else mine
            torch.testing.assert_close(mine, other, rtol=0, atol=0)


def test_access_by_name():
    batch = PaddedBatch(examples())
    assert batch.wav is batch["wav"]
    assert batch.wav.ids == ["a", "b", "c"]
    assert "id" in batch and "text" not in batch
    batch.label = "replaced"
    assert batch["label"] == batch.at_position(3) == "replaced"
    with pytest.raises(AttributeError, match="no field 'sig'; it has id, wav"):
        _ = batch.sig
    with pytest.raises(KeyError):
        batch[0]


def test_speechbrains_traps_are_gone():
    rows = [
        {"id": "a", "to": "x", "batchsize": 9, "scalar": np.float32(n), "ids": [5] * n}
        for n in (2, 0)
    ]
    batch = PaddedBatch(rows, device_prep_keys=["id", "scalar"]).to("cpu", torch.float64)
    assert (batch.scalar.tolist(), batch.scalar.dtype) == ([2, 0], torch.float64)
    assert (batch["to"], batch.batchsize) == (["x", "x"], 2)
    assert PaddedBatch(rows, padded_keys=["ids"]).ids.data.tolist() == [[5, 5], [0, 0]]


def test_uneven_examples_are_reported():
    with pytest.raises(KeyError, match="Example 1 lacks"):
        PaddedBatch([{"a": 1}, {}])
    with pytest.warns(UserWarning, match="Leaving out"):
        PaddedBatch([{"a": 1}, {"a": 1, "b": 2}])
    with pytest.raises(LengthError, match="Field 'a': Cannot pad item 1"):
        PaddedBatch([{"a": torch.ones(2)}, {"a": None}])


def test_a_filler_marks_its_fields_through_pickling_and_moves():
    real = PaddedBatch(examples())
    filler = PaddedBatch.from_fields(real.as_dict(), is_filler=True)
    filler = pickle.loads(pickle.dumps(filler)).to("cpu")
    assert filler.is_filler and filler.wav.is_filler and filler.tokens.cleared().is_filler
    assert not real.is_filler and not real.wav.is_filler


def test_moving_and_pinning_reach_the_chosen_tensors(monkeypatch):
    batch = PaddedBatch(examples(), device_prep_keys=["wav"]).to("meta")
    assert batch.wav.data.is_meta and not batch.tokens.data.is_meta
    # Real pinning needs an accelerator; what is tested is that torch's loader gets that far.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    batch = pin_memory(PaddedBatch(examples()))
    assert batch.wav.data.is_meta and batch.tokens.data.is_meta and batch.label.is_meta


def test_batches_come_whole_from_a_spawned_worker():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": PaddedBatch}
    (batch,) = DataLoader(examples(), batch_size=3, **options)
    assert (batch.id, batch.wav.counts.tolist()) == (["a", "b", "c"], [16000, 15990, 9600])


class Spy(L.LightningModule):
    def validation_step(self, batch):
        self.batch, self.lengths = batch, batch.wav.lengths
        self.log("size", float(len(batch)))


@pytest.mark.filterwarnings("error:.*ambiguous")
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("32-true", torch.float32),
        ("64-true", torch.float64),
        ("16-true", torch.float16),
        ("bf16-true", torch.bfloat16),
        ("bf16-mixed", torch.float32),
    ],
)
def test_lightning_casts_the_audio_alone_and_infers_the_batch_size(precision, dtype):
    rows = [{key: row[key] for key in ("id", "wav", "tokens")} for row in examples()]
    trainer = L.Trainer(
        precision=precision, accelerator="cpu", logger=False, enable_progress_bar=False
    )
    spy, loader = Spy(), DataLoader(rows, batch_sampler=[[2], [0, 1]], collate_fn=PaddedBatch)
    (logged,) = trainer.validate(spy, loader, verbose=False)
    assert logged["size"] == pytest.approx((1 * 1 + 2 * 2) / 3, rel=0.01)
    assert spy.batch.wav.data.dtype == dtype
    assert torch.round(spy.lengths * 16000).tolist() == [16000, 15990]
    assert spy.batch.tokens.data[0].tolist() == [2049, 2050, 2051]
