import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lengthwise import Corpus, SpeechDataModule
from lengthwise.errors import ConfigError, CorpusError
from tests.datamodule.kit import SaveEverywhere, Witness, jitter, trainer, write_corpus

STEPS = 6
FLAGS = {
    "plain": {},
    "accumulating": {"accumulate_grad_batches": 2},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
    "validating often": {"val_check_interval": 2},
}


def make_data(train, val, **options):
    return SpeechDataModule(train, val, **{"batch_size": 7, "augment": [jitter]} | options)


def fit(folder, data, checkpoint=None, model=None, **flags):
    model = model or Witness()
    trainer(folder, **{"max_epochs": 3} | flags).fit(model, data, ckpt_path=checkpoint)
    return model


@pytest.fixture(scope="module")
def saved(train, val, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    fit(folder, make_data(train, val, label="spk_id"), callbacks=[SaveEverywhere(folder)])
    return folder


@pytest.mark.filterwarnings("error:.*(resumable|changed)")
@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_every_checkpoint_resumes_to_the_batch(train, val, tmp_path, flags):
    whole = fit(tmp_path, make_data(train, val), callbacks=[SaveEverywhere(tmp_path)], **flags)
    places = {"batch-0-1": 2, "batch-1-3": 10, "batch-1-5": 12, "val-1": 12, "epoch-0": 6}
    for name, taken in places.items():
        data = make_data(train, val, num_workers=2 if name == "batch-1-3" else 0)
        resumed = fit(tmp_path, data, tmp_path / f"{name}.ckpt", **flags)
        assert resumed.of("train") == whole.of("train")[taken:], name
        assert torch.equal(resumed.weight, whole.weight), name


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_batch_of_a_failed_step_comes_again(train, val, tmp_path, scheduled):
    whole = fit(tmp_path, make_data(train, val), model=Witness(scheduled=scheduled))
    failing = Witness(fail_at=(1, 2), scheduled=scheduled)
    with pytest.raises(RuntimeError, match="planned"):
        fit(
            tmp_path,
            make_data(train, val),
            None,
            failing,
            callbacks=[OnExceptionCheckpoint(tmp_path)],
            enable_checkpointing=True,
        )
    checkpoint = tmp_path / "on_exception.ckpt"
    resumed = fit(tmp_path, make_data(train, val), checkpoint, Witness(scheduled=scheduled))
    assert failing.of("train") + resumed.of("train") == whole.of("train")


def test_a_loader_passed_by_itself_resumes_too(train, val, tmp_path):
    def run(checkpoint=None, **flags):
        model, loader = Witness(scheduled=False), make_data(train, val).train_dataloader()
        trainer(tmp_path, max_epochs=3, **flags).fit(model, loader, ckpt_path=checkpoint)
        return model.of("train")

    whole = run(callbacks=[SaveEverywhere(tmp_path)])
    for name, taken in {"batch-1-1": 8, "batch-1-5": 12, "epoch-0": 6}.items():
        assert run(tmp_path / f"{name}.ckpt") == whole[taken:], name


@pytest.mark.parametrize("taken", [2, 6, 8])
def test_a_plain_loop_resumes(train, val, taken):
    def stream(loader, passes):
        return (batch.id for _ in range(passes) for batch in loader)

    first, second = (make_data(train, val, num_workers=1).train_dataloader() for _ in range(2))
    batches = stream(first, 2)
    for _ in range(taken):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert list(stream(second, 2 - taken // STEPS)) == list(batches)


def test_a_model_may_go_through_the_data_by_itself_mid_epoch(train, val, tmp_path):
    class Model(Witness):
        def on_train_batch_end(self, *arguments):
            assert sum(map(len, self.trainer.datamodule.train_dataloader())) == 41

    assert (
        len(fit(tmp_path, make_data(train, val), model=Model(), max_epochs=1).of("train")) == STEPS
    )


@pytest.mark.parametrize("name", ["batch-1-3", "batch-1-5", "val-1", "epoch-1"])
@pytest.mark.parametrize("count", [13, 60])
def test_a_changed_corpus_is_noticed_and_seen_whole(saved, val, tmp_path, name, count):
    data = make_data(write_corpus(tmp_path, count), val)
    with pytest.warns(UserWarning, match="changed since the checkpoint was saved, in its corpus"):
        model = fit(tmp_path, data, saved / f"{name}.ckpt")
    for epoch in (1, 2):
        seen = [i for batch in model.of("train") if batch["epoch"] == epoch for i in batch["ids"]]
        assert len(seen) == len(set(seen)) == (count if epoch == 2 or name == "batch-1-3" else 0)


@pytest.mark.parametrize(
    ("options", "name"), [({"seed": 1}, "seed"), ({"batch_size": 8}, "batching")]
)
def test_changed_options_are_noticed(saved, train, val, tmp_path, options, name):
    with pytest.warns(UserWarning, match=f"in its {name},"):
        fit(tmp_path, make_data(train, val, **options), saved / "batch-2-3.ckpt")


@pytest.mark.filterwarnings("error:.*changed")
def test_a_moved_corpus_is_the_same_corpus(saved, train, val, tmp_path):
    moved = shutil.copytree(Path(train).parent, tmp_path / "moved") / "train.csv"
    assert len(fit(tmp_path, make_data(moved, val), saved / "batch-2-3.ckpt").of("train")) == 2


def test_testing_needs_no_training_data(saved, train, val, tmp_path):
    trained, checkpoint = make_data(train, val, label="spk_id"), saved / "epoch-2.ckpt"
    options = {"train": "gone.csv", "test": val, "label": "spk_id"}
    early = SpeechDataModule(**options, vocabulary_from=checkpoint)
    assert (early.vocab_size, early.num_classes) == (trained.vocab_size, 4)
    late = SpeechDataModule(**options)
    trainer(tmp_path).test(Witness(), late, ckpt_path=checkpoint, verbose=False)
    loaded = SpeechDataModule.load_from_checkpoint(checkpoint, **options)
    for data in (early, late, loaded):
        assert data.tokenizer.state_dict() == trained.tokenizer.state_dict()
        assert data.classes == trained.classes
    assert len(next(iter(loaded.test_dataloader()))) == 7


def test_a_tokenizer_that_the_checkpoints_replaces_is_warned_of(saved, recwarn):
    checkpoint = saved / "epoch-2.ckpt"
    stored = SpeechDataModule(tokenizer="char", vocabulary_from=checkpoint).tokenizer
    assert not [each for each in recwarn if "tokenizer" in str(each.message)]
    for other in ("word", {"kind": "char", "normalize": ["lower"]}):
        with pytest.warns(UserWarning, match=r"checkpoint's tokenizer \(char, normalize: \[\]\)"):
            used = SpeechDataModule(tokenizer=other, vocabulary_from=checkpoint).tokenizer
        assert used.state_dict() == stored.state_dict()


def test_another_sample_rate_than_in_training_is_noticed(saved):
    with pytest.warns(UserWarning, match="trained on audio at 16000 Hz"):
        _ = SpeechDataModule(sample_rate=8000, vocabulary_from=saved / "epoch-2.ckpt").vocab_size


def test_objects_among_the_arguments_keep_the_checkpoint_small_and_safe(train, val, tmp_path):
    data = make_data([Corpus.read(train)], Path(val))
    fit(tmp_path, data, max_epochs=1, callbacks=[SaveEverywhere(tmp_path)])
    checkpoint = torch.load(tmp_path / "epoch-0.ckpt", weights_only=True)
    assert len(json.dumps(checkpoint["SpeechDataModule"])) < 1000


def test_state_of_format_1_loads_and_a_newer_one_is_refused():
    state = json.loads((Path(__file__).parent / "state_v1.json").read_text())
    data = SpeechDataModule(label="spk_id")
    data.load_state_dict(state)
    assert data.tokenizer.decode(data.tokenizer.encode("one two")) == "one two"
    assert data.classes == [f"speaker{number}" for number in range(4)]
    with pytest.raises(CorpusError, match="format 2.*Upgrade"):
        data.load_state_dict(state | {"lengthwise_data_version": 2})


def test_vocabulary_from_something_else(tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "other.ckpt")
    (tmp_path / "text.ckpt").write_text("hello")
    for name, message in [("gone", "does not exist"), ("other", "holds no"), ("text", "is not a")]:
        with pytest.raises((ConfigError, CorpusError), match=f"{name}.ckpt {message}"):
            _ = SpeechDataModule(vocabulary_from=tmp_path / f"{name}.ckpt").vocab_size


@pytest.mark.parametrize("limit", [STEPS, 4])
@pytest.mark.parametrize("validates", [False, True])
def test_runs_that_count_steps_resume_to_the_batch(train, val, tmp_path, limit, validates):
    flags = {"max_epochs": None, "max_steps": 15, "limit_train_batches": limit}
    val = val if validates else None
    whole = fit(tmp_path, make_data(train, val), callbacks=[SaveEverywhere(tmp_path)], **flags)
    places = {"batch-1-1": limit + 2, f"batch-0-{limit - 1}": limit, "epoch-1": 2 * limit}
    for name, taken in (places | {"val-0": limit} if validates else places).items():
        resumed = fit(tmp_path, make_data(train, val), tmp_path / f"{name}.ckpt", **flags)
        assert resumed.of("train") == whole.of("train")[taken:], name
