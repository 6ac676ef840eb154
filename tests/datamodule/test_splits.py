import pickle
from collections import Counter
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

from lengthwise import Corpus, SpeechDataModule
from lengthwise.errors import ConfigError
from tests.datamodule.kit import Witness, jitter, trainer, write_corpus


def ids(loader):
    return sorted(name for batch in loader for name in batch.id)


def test_every_way_to_give_a_split(train, val):
    expected = ids(SpeechDataModule(train).train_dataloader())
    for split in (Path(train), {"path": train}, Corpus.read(train), [train], {"all": train}):
        assert ids(SpeechDataModule(split).train_dataloader()) == expected
    both = SpeechDataModule([train, {"path": Corpus.read(val), "name": "extra"}])
    assert ids(both.train_dataloader()) == sorted(expected + [f"val{n}" for n in range(7)])


def test_sets_are_named(train, val, tmp_path):
    def names(split):
        return list(SpeechDataModule(test=split).test_dataloader())

    twins = [write_corpus(tmp_path / folder, 1, name="test") for folder in ("en", "fr")]
    assert names([train, val]) == ["train", "val"]
    assert names([{"path": train, "name": "clean"}, val]) == ["clean", "val"]
    assert names({"clean": train, "other": {"path": val}}) == ["clean", "other"]
    assert names(twins) == ["en_test", "fr_test"]
    assert names([val, val]) == ["val_0", "val_1"]
    assert len(ids(SpeechDataModule(test={"all": [train, val]}).test_dataloader())) == 48


def test_a_trainer_goes_through_every_set(train, val, tmp_path):
    class Model(Witness):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.note(list(self.trainer.datamodule.corpora("test"))[dataloader_idx], batch)

    model = Model()
    trainer(tmp_path).test(model, SpeechDataModule(test={"a": train, "b": val}, batch_size=5))
    assert [sum(len(batch["ids"]) for batch in model.of(name)) for name in "ab"] == [41, 7]


def test_weighted_mixing_and_repeats_augmented_anew(train, val):
    split = [{"path": train, "weight": 1}, {"path": val, "weight": 3}]
    batches = list(SpeechDataModule(split, batch_seconds=3, augment=[jitter]).train_dataloader())
    assert Counter(name[:3] for name in ids(batches)) == {"tra": 12, "val": 36}
    assert len({float(wav.sum()) for batch in batches for wav in batch.wav.unpad()}) == 48


def test_duration_limits_apply_to_training_only(train):
    data = SpeechDataModule(train, train, min_duration=0.2, max_duration=0.4)
    counts = [count for batch in data.train_dataloader() for count in batch.wav.counts.tolist()]
    assert min(counts) >= 3200 and max(counts) <= 6400
    assert len(counts) + sum(data.corpora("train")["train"].dropped.values()) == 41
    assert len(ids(data.val_dataloader())) == 41


def test_a_held_out_share_by_speaker(train, val):
    data = SpeechDataModule([train, val], val_fraction=0.25, val_by="speaker")
    kept, held = list(data.train_dataloader()), list(data.val_dataloader())
    assert len(set(ids(kept) + ids(held))) == len(ids(kept + held)) == 48
    speakers = [{name for batch in side for name in batch.spk_id} for side in (kept, held)]
    assert len(speakers[1]) == 1 and not speakers[0] & speakers[1]


def test_a_plain_loop_moves_on_unless_the_epoch_is_set(train):
    data = SpeechDataModule(train, batch_seconds=2)
    moving, fixed = data.train_dataloader(), data.train_dataloader()
    first, second = ([batch.id for batch in moving] for _ in range(2))
    fixed.sampler.set_epoch(1)
    assert first != second == [batch.id for batch in fixed] == [batch.id for batch in fixed]
    again = pickle.loads(pickle.dumps(data)).train_dataloader()
    assert [batch.id for batch in again] == first


@pytest.mark.filterwarnings("error:Total length")
def test_fit_needs_no_validation_split(train, tmp_path):
    # As the data module reaches the ranks of ddp_spawn.
    model, data = (
        Witness(),
        pickle.loads(ForkingPickler.dumps(SpeechDataModule(train, batch_size=8))),
    )
    runner = trainer(tmp_path, max_epochs=1, num_sanity_val_steps=2)
    runner.fit(model, data)
    assert len(model.seen) == len(list(data.train_dataloader())) == 6
    with pytest.raises(ConfigError, match="no test split"):
        runner.test(model, data)
    with pytest.raises(ConfigError, match="no val split"):
        runner.validate(model, data)


def test_overfit_batches_repeats_the_same_batches(train, val, tmp_path):
    model = Witness()
    trainer(tmp_path, max_epochs=2, overfit_batches=2).fit(
        model, SpeechDataModule(train, val, batch_size=4)
    )
    batches = [batch["ids"] for batch in model.of("train")]
    assert batches[:2] == batches[2:] and len(batches[0]) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_seconds": 0}, "batch_seconds must be a number of seconds above 0"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"sample_rate": None}, "sample_rate must be"),
        ({"on_error": "ignore"}, "one of raise, skip"),
        ({"max_skipped": 5}, "a share from 0 to 1"),
        ({"augment": jitter}, "augment is a list"),
        ({"transforms": [{"class_path": "x.Y"}]}, "class_path is for YAML"),
        ({"val_by": "speaker"}, "give val_fraction too"),
        ({"val": "a.csv", "val_fraction": 0.1}, "not both"),
        ({"batch_size": 4, "quadratic_seconds": 9}, "charged to batch_seconds"),
        ({"train": []}, "empty list"),
        ({"train": 5}, "must be a path or URL"),
        ({"train": {"root": "audio"}}, "needs a path"),
        ({"train": {"path": "a.csv", "weight": 0}}, "above 0"),
        ({"val": {"path": "a.csv", "weight": 2}}, "Only training corpora"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        SpeechDataModule(**options)
