"""Shards through the data module, from a disk and from a server that drops connections."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lengthwise import Corpus, SpeechDataModule
from lengthwise.data.io import remote, retries
from lengthwise.data.loading.sampler import Driver
from lengthwise.data.readers.packed import _exists_remotely
from lengthwise.data.shards import pack
from lengthwise.errors import CorpusError
from tests.data.audio.server import serving, unreliable
from tests.data.audio.synthetic import write_corpus


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    manifest, truth = write_corpus(folder / "in", 400, seconds=(0.5, 2.5))
    pack(Corpus.read(manifest), folder / "shards", shard_seconds=110)
    return folder, truth


def module(path, **options):
    return SpeechDataModule(train=str(path), sample_rate=8000, batch_seconds=25, **options)


def epoch(data):
    data.prepare_data()
    data.setup("fit")
    return list(data.train_dataloader())


@pytest.mark.parametrize(("workers", "ending"), [(0, ""), (2, "/index.parquet")])
def test_dropped_connections_change_nothing(packed, workers, ending):
    folder, truth = packed
    with serving(folder, unreliable(workers)) as server:
        batches = epoch(module(f"{server.url}/shards{ending}", num_workers=workers))
    assert server.count > len(server.served) * 1.2
    assert [batch.id for batch in batches] == [b.id for b in epoch(module(folder / "shards"))]
    assert sorted(name for batch in batches for name in batch.id) == sorted(truth)
    for batch in batches:
        for name, samples in zip(batch.id, batch.wav.unpad(), strict=True):
            np.testing.assert_array_equal(samples, truth[name])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_reads_each_byte_about_once_in_long_ranges(packed, workers):
    folder, truth = packed
    with serving(folder) as server:
        epoch(module(f"{server.url}/shards", num_workers=workers))
    sizes = [size for name, size in server.served if name.endswith(".tar")]
    assert sum(sizes) < 1.2 * sum(path.stat().st_size for path in folder.glob("shards/*.tar"))
    assert len(sizes) < len(truth) / 3


def test_a_lost_shard_is_named(packed):
    with (
        serving(packed[0], lambda path, count: 404 if "000002" in path else None) as server,
        pytest.raises(CorpusError, match="utt.*shard-000002.tar.*does not exist"),
    ):
        epoch(module(f"{server.url}/shards"))


def test_a_server_that_refuses_what_is_missing_still_serves_other_corpora(packed):
    with serving(packed[0], lambda path, count: 403 if "index" in path else None) as server:
        assert not _exists_remotely(f"{server.url}/in/index.parquet", remote.DEFAULT_STORAGE)


def test_ranks_share_an_epoch_and_fetch_only_their_own(packed, monkeypatch):
    folder, truth = packed
    seen = []
    with serving(folder) as server:
        for rank in range(3):
            monkeypatch.setattr(Driver, "ranks", lambda self, rank=rank: (rank, 3))
            seen.append([batch.id for batch in epoch(module(f"{server.url}/shards"))])
    assert len({len(batches) for batches in seen}) == 1
    assert sorted(name for batches in seen for ids in batches for name in ids) == sorted(truth)
    fetched = sum(size for name, size in server.served if name.endswith(".tar"))
    assert fetched < 1.25 * sum(path.stat().st_size for path in folder.glob("shards/*.tar"))


def test_with_a_cache_only_the_first_run_fetches_audio(packed, tmp_path):
    with serving(packed[0]) as server:
        first = epoch(module(f"{server.url}/shards", cache_audio=tmp_path))
        server.served.clear()
        second = epoch(module(f"{server.url}/shards", cache_audio=tmp_path, num_workers=2))
    assert not [name for name, _ in server.served if name.endswith(".tar")]
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one.wav.data, other.wav.data)
        np.testing.assert_array_equal(other.wav.unpad()[0], packed[1][other.id[0]])


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch.id)
        return (self.weight * batch.wav.data).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_training_from_a_url_resumes_to_the_batch(packed, tmp_path):
    def fit(url, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
        trainer = L.Trainer(accelerator="cpu", max_steps=12, callbacks=saver, **quiet)
        trainer.fit(model := Recorder(), module(url), **options)
        return model

    with serving(packed[0], unreliable(5)) as server:
        whole = fit(f"{server.url}/shards")
        rest = fit(f"{server.url}/shards", ckpt_path=tmp_path / "step=5.ckpt")
    assert rest.seen == whole.seen[5:]
    assert rest.weight == whole.weight != 1
