"""The data module under the Tuner, Fabric, `pytorch_lightning` and loops that stop early."""

import gc
import multiprocessing
import pickle
from itertools import islice
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.tuner import Tuner
from pytorch_lightning.loggers import TensorBoardLogger

import lengthwise as lw
from lengthwise import SpeechDataModule
from lengthwise.callbacks.checked_step import tensorboards
from lengthwise.errors import ConfigError
from tests.datamodule.kit import Witness, trainer, write_corpus


def ids(batches):
    return [batch.id for batch in batches]


def epochs(train, count):
    loader = SpeechDataModule(train, batch_size=7).train_dataloader()
    return [ids(loader) for _ in range(count)]


class Cramped(Witness):
    def training_step(self, batch, batch_idx):
        if len(batch) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().training_step(batch, batch_idx)


@pytest.mark.filterwarnings("error:.*changed")
@pytest.mark.parametrize("name", ["batch_size", "batch_seconds"])
def test_the_tuner_tries_the_sizes_that_it_reports(train, tmp_path, name, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # The Tuner spends seconds on it.
    data, model = SpeechDataModule(train, crop_seconds=1, **{name: 2}), Cramped(scheduled=False)
    runner = trainer(tmp_path, max_epochs=1)
    assert Tuner(runner).scale_batch_size(model, datamodule=data, batch_arg_name=name) == 8
    assert getattr(data, name) == data.hparams[name] == 8
    model.seen.clear()
    runner.fit(model, data)
    sizes = [len(batch["ids"]) for batch in model.seen]
    assert (len(sizes), sum(sizes)) == (6, 41)


def test_a_budget_that_is_set_later_is_checked(train):
    data = SpeechDataModule(train, batch_seconds=2)
    with pytest.raises(ConfigError, match="batch_size must be"):
        data.batch_size = 0
    with pytest.warns(UserWarning, match="batch_arg_name='batch_seconds'"):
        data.batch_size = 64


def test_a_subclass_may_keep_its_own_batch_size_first(train):
    class Own(SpeechDataModule):
        def __init__(self):
            self.batch_size = 7
            super().__init__(train, batch_size=self.batch_size)

    assert ids(Own().train_dataloader()) == epochs(train, 1)[0]


@pytest.mark.parametrize("taken", [2, 6, 13])
def test_fabric_resumes_and_counts_on_from_there(train, taken):
    def start(state=None):
        loader = SpeechDataModule(train, batch_size=7).train_dataloader()
        if state is not None:
            loader.load_state_dict(state)
        wrapped = L.Fabric(accelerator="cpu").setup_dataloaders(loader)
        return loader, (batch.id for _ in range(4) for batch in wrapped)

    whole = [batch for epoch in epochs(train, 4) for batch in epoch]
    loader, batches = start()
    assert list(islice(batches, taken)) == whole[:taken]
    assert list(islice(start(loader.state_dict())[1], 24 - taken)) == whole[taken:]


def test_a_finished_pass_is_not_taken_again_where_epochs_are_set(train):
    loader = SpeechDataModule(train, batch_size=7).train_dataloader()
    loader.set_epoch(1)
    assert ids(loader) == ids(loader) == epochs(train, 2)[1]
    assert loader.state_dict() == {"epoch": 2, "step": 0}


def test_ranks_can_be_given_without_a_trainer(train):
    data = SpeechDataModule(train, batch_size=7)
    loader, seen = data.train_dataloader(), []
    for rank in range(3):
        data.set_ranks(rank, 3)
        loader.set_epoch(0)
        assert len(loader) == 2
        seen += [name for batch in loader for name in batch.id]
    assert sorted(seen) == sorted(data.corpora("train")["train"].values("id"))
    with pytest.raises(ConfigError, match="rank=3"):
        data.set_ranks(3, 3)


def test_a_peek_in_mid_epoch_costs_no_utterance(train, tmp_path):
    class Peeking(Witness):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 1:
                next(iter(self.trainer.train_dataloader))

    model = Peeking()
    trainer(tmp_path, max_epochs=2).fit(model, SpeechDataModule(train, batch_size=7, num_workers=1))
    first, second = epochs(train, 2)
    assert [batch["ids"] for batch in model.seen] == first + second


def test_a_peek_leaves_the_place_of_a_plain_loop(train):
    loader, resumed = (
        SpeechDataModule(train, batch_size=7, num_workers=1).train_dataloader() for _ in range(2)
    )
    batches = iter(loader)
    taken = ids(islice(batches, 3))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert taken + ids(batches) == taken + ids(resumed) == epochs(train, 1)[0]


def test_taking_exactly_an_epoch_moves_on_to_the_next(train):
    loader = SpeechDataModule(train, batch_size=7).train_dataloader()
    assert [ids(islice(loader, len(loader))) for _ in range(3)] == epochs(train, 3)


def test_many_sets_do_not_keep_their_workers(val):
    before = set(multiprocessing.active_children())
    loaders = SpeechDataModule(val=[val] * 5, num_workers=1).val_dataloader()
    assert [sum(map(len, loader)) for loader in loaders.values()] == [7] * 5
    assert set(multiprocessing.active_children()) <= before


def test_looking_at_a_batch_leaves_cuda_alone(train, monkeypatch):
    def refuse():
        raise AssertionError("After this a process cannot fork its ranks.")

    monkeypatch.setattr(torch.cuda, "is_available", refuse)
    monkeypatch.setattr(torch.accelerator, "is_available", refuse)
    loader = SpeechDataModule(train).train_dataloader()
    assert len(next(iter(loader))) and not loader.pin_memory
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(AssertionError, match="cannot fork"):  # Now it does try to pin.
        next(iter(loader))


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("long"), 24, seconds=(1.1, 1.2))


def use_names(worker):
    torch.multiprocessing.set_sharing_strategy("file_system")


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="looks into /dev/shm")
def test_discarded_workers_leave_no_shared_memory(long):
    loader = SpeechDataModule(long, batch_size=1, num_workers=1).train_dataloader()
    loader.worker_init_fn = use_names
    assert len(next(iter(loader))) == 1
    (worker,) = loader._iterator._workers
    del loader
    worker.join(30)
    assert not list(Path("/dev/shm").glob(f"torch_{worker.pid}_*"))


def test_a_batch_that_a_forked_process_holds_is_not_overwritten(long):
    batches = iter(SpeechDataModule(long, batch_size=1, num_workers=1).train_dataloader())
    context, held = multiprocessing.get_context("fork"), [next(batches).wav.data]
    expected, go = held[0].clone(), context.Event()

    def look():
        go.wait()
        assert torch.equal(held[0], expected)

    child = context.Process(target=look)
    child.start()
    held.clear()
    assert sum(map(len, batches)) == 23
    go.set()
    child.join()
    assert child.exitcode == 0


class Old(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm, self.seen = torch.nn.GroupNorm(1, 1), []

    def training_step(self, batch):
        self.seen.append(batch.id)
        return self.norm(batch.wav.data[:, None]).square().mean()

    def predict_step(self, batch):
        return batch.id

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:LeakCheck", "error:.*val_dataloader")
def test_pytorch_lightning_trains_checks_resumes_and_predicts(train, val, tmp_path):
    def old_trainer(*callbacks, **flags):
        flags = {"logger": False, "enable_progress_bar": False, "max_epochs": 1} | flags
        return pytorch_lightning.Trainer(
            default_root_dir=tmp_path, accelerator="cpu", callbacks=list(callbacks), **flags
        )

    data = lw.pl.SpeechDataModule(train, predict=val, batch_size=7)
    check, writer, model = lw.pl.LeakCheck(), lw.pl.PredictionWriter(tmp_path), Old()
    saver = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, "a", every_n_train_steps=4)
    old_trainer(check, lw.pl.LengthCheck(), lw.pl.PaddingMonitor(), saver).fit(model, data)
    assert [finding.stage for finding in check.findings] == ["norm"]
    assert model.seen == epochs(train, 1)[0]

    restored = lw.pl.SpeechDataModule.load_from_checkpoint(tmp_path / "a.ckpt")
    old_trainer().fit(rest := Old(), restored, ckpt_path=tmp_path / "a.ckpt")
    assert rest.seen == model.seen[4:]
    assert SpeechDataModule.load_from_checkpoint(tmp_path / "a.ckpt").batch_size == 7
    old_trainer(writer).predict(model, pickle.loads(pickle.dumps(type(data)(predict=val))))
    assert len(writer.paths[0].read_text().splitlines()) == 7
    assert tensorboards(old_trainer(logger=TensorBoardLogger(tmp_path)))


def test_every_callback_has_its_twin():
    for name in lw.callbacks.__all__:
        assert issubclass(getattr(lw.pl, name), getattr(lw.callbacks, name))
        assert issubclass(getattr(lw.pl, name), pytorch_lightning.Callback)
