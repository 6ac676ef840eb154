"""Corpora on S3, on the Hub and behind chained URLs, and servers that are down."""

import json
import pickle
import shutil
import zipfile

import fsspec
import lightning as L
import numpy as np
import pytest
import soundfile
import torch

from lengthwise import Corpus, SpeechDataModule
from lengthwise.callbacks import PredictionWriter
from lengthwise.cli import main
from lengthwise.data import pack
from lengthwise.data.audio import AudioReader, file_states
from lengthwise.data.augment import AddNoise
from lengthwise.data.io import remote, retries, streams
from lengthwise.errors import ConfigError, CorpusError
from tests.callbacks.test_prediction_writer import Model, loader
from tests.data.audio.clouds import hub, s3
from tests.data.audio.server import serving
from tests.data.audio.synthetic import write_corpus
from tests.datamodule.kit import Witness, trainer


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("LENGTHWISE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Plain files under `in`, a pack under `shards`, and its tars alone under `tars`."""
    folder = tmp_path_factory.mktemp("local")
    manifest, truth = write_corpus(folder / "in", 24, seconds=(1, 3))
    pack(Corpus.read(manifest), folder / "shards", shard_seconds=20)
    shutil.copytree(folder / "shards", folder / "tars", ignore=shutil.ignore_patterns("index*"))
    return folder, truth


@pytest.fixture(scope="module")
def bucket(local):
    with s3(local[0]) as store:
        yield store


@pytest.fixture(params=["s3", "hub"])
def cloud(request, local):
    if request.param == "s3":
        yield request.getfixturevalue("bucket")
    else:
        with hub(local[0]) as server:
            yield server


def module(cloud, path, **options):
    split = {"path": f"{cloud.root}/{path}", "storage_options": cloud.options}
    return SpeechDataModule(split, sample_rate=8000, batch_size=4, **options)


def assert_whole(data, truth):
    found = {
        i: x for b in data.train_dataloader() for i, x in zip(b.id, b.wav.unpad(), strict=True)
    }
    assert found.keys() == truth.keys()
    assert all(np.array_equal(found[name], truth[name]) for name in truth)


def fetched(server, ending):
    return sum(size for name, size in server.served if name.endswith(ending))


def test_an_epoch_fetches_the_shards_about_once(cloud, local):
    cloud.served.clear()
    assert_whole(module(cloud, "shards", num_workers=1), local[1])
    size = sum(path.stat().st_size for path in local[0].glob("shards/*.tar"))
    assert 0.8 * size < fetched(cloud, ".tar") < 1.2 * size


def test_a_folder_of_tars_is_downloaded_at_the_first_start_only(cloud):
    first = module(cloud, "tars").corpora("train")["train"]
    cloud.served.clear()
    second = module(cloud, "tars").corpora("train")["train"]
    assert not fetched(cloud, ".tar") and second.fingerprint == first.fingerprint
    (source,) = pickle.loads(pickle.dumps(second)).sources([0])
    assert len(AudioReader(None).read(source)) == round(first.durations[0] * 8000)
    assert "dummy" not in repr(source)


def test_the_hub_lists_a_folder_once_and_shows_a_change_that_keeps_the_size(tmp_path):
    _, truth = write_corpus(tmp_path / "in", 12)
    with hub(tmp_path) as server:
        assert_whole(module(server, "in/all.csv", cache_audio=tmp_path), truth)
        assert server.listings <= 5
        truth["utt003"] = truth["utt003"][::-1]
        soundfile.write(tmp_path / "in/utt003.wav", np.int16(truth["utt003"] * 32768), 8000)
        assert_whole(module(server, "in/all.csv", cache_audio=tmp_path), truth)
        server.options = server.options | {"token": "hf_wrong"}
        with pytest.raises(CorpusError, match="in/all.csv"):
            module(server, "in/all.csv").setup()


def test_a_shard_that_is_added_to_a_remote_folder_is_noticed(local, tmp_path):
    first, second, *_ = sorted(local[0].glob("tars/*.tar"))
    (tmp_path / "tars").mkdir()
    with hub(tmp_path) as server:
        sizes = []
        for shard in (first, second):
            shutil.copy(shard, tmp_path / "tars")
            sizes.append(len(module(server, "tars").corpora("train")["train"]))
    assert sizes == [len(Corpus.read(first)), len(Corpus.read([first, second]))]


@pytest.mark.parametrize("block", [1 << 20, 1 << 12])
def test_a_remote_table_is_downloaded_once(tmp_path, monkeypatch, block):
    monkeypatch.setattr("lengthwise.data.io.files.BLOCK_BYTES", block)
    monkeypatch.setattr(streams.RemoteFile.open, "__defaults__", (block,))
    rows = "".join(f"{n}.wav\t1.5\tsays {n} again and again\n" for n in range(30_000))
    (tmp_path / "a.tsv").write_text(f"path\tduration\tsentence\n{rows}")
    with serving(tmp_path) as server:
        assert len(Corpus.read(f"{server.url}/a.tsv")) == 30_000
    assert fetched(server, ".tsv") < 1.2 * len(rows)


def test_a_complete_cache_asks_by_the_folder_and_knows_what_was_asked_by_the_file(
    bucket, local, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(file_states, "_LISTED_FROM", 1000)
        module(bucket, "in/all.csv", cache_audio=tmp_path).prepare_data()
    data, before = module(bucket, "in/all.csv", cache_audio=tmp_path), bucket.count
    bucket.served.clear()
    assert_whole(data, local[1])
    assert bucket.count - before < 10 and not fetched(bucket, ".wav")


def test_credentials_reach_no_checkpoint_and_no_cache(bucket, tmp_path):
    runner = trainer(tmp_path, max_steps=1)
    runner.fit(Witness(), module(bucket, "shards"))
    runner.save_checkpoint(tmp_path / "a.ckpt")
    stored = torch.load(tmp_path / "a.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    assert stored["train"] == {"path": f"{bucket.root}/shards"}
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) > 2 and not any(b"dummy-secret" in path.read_bytes() for path in files)
    with pytest.raises(ConfigError, match="storage_options must be a mapping") as caught:
        Corpus.read(f"{bucket.root}/shards", storage_options="dummy-secret")
    assert "dummy-secret" not in str(caught.value)


def test_options_go_by_protocol_and_through_the_command(bucket, local, capsys):
    options = {"s3": bucket.options, "http": {"headers": {"X-Unused": "1"}}}
    with serving(local[0]) as server:
        corpus = Corpus.read(
            f"{server.url}/in/all.csv", root=f"{bucket.root}/in", storage_options=options
        )
    assert len(corpus) == 24 and not fetched(server, ".wav")
    flags = [f"--storage-options={name}={value}" for name, value in bucket.options.items()]
    assert main(["inspect", f"{bucket.root}/shards", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["utterances"] == 24


def test_a_glob_keeps_the_rest_of_a_chained_url(bucket, local, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for shard in local[0].glob("tars/*.tar"):
            archive.write(shard, shard.name)
    bucket.system.pipe(f"{bucket.root}/all.zip", (tmp_path / "all.zip").read_bytes())
    options = {"s3": bucket.options, "simplecache": {"cache_storage": str(tmp_path)}}
    for url in (f"zip://*.tar::{bucket.root}/all.zip", f"simplecache::{bucket.root}/tars/*.tar"):
        corpus = Corpus.read(url, storage_options=options)
        assert len(corpus) == 24 and "::" in corpus.sources([0])[0].path
        samples = AudioReader(None).read(corpus.sources([0])[0])
        np.testing.assert_array_equal(samples, local[1][corpus[0]["id"]])


def test_predictions_go_to_a_url(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(fsspec.config.conf, "s3", bucket.options)
    writer, data = PredictionWriter(f"{bucket.root}/out"), loader(["a", "b"])
    runner = L.Trainer(callbacks=[writer], logger=False, enable_progress_bar=False)
    runner.predict(Model(lambda batch: batch.wav.data[:, :3]), data)
    line = json.loads(bucket.system.cat(writer.paths[0]).splitlines()[1])
    with bucket.system.open(f"{bucket.root}/out/{line['embedding']}") as stream:
        assert np.load(stream).tolist() == data.dataset[1]["wav"][:3].tolist()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("job", ["shards", "files", "noise", "cache", "scan"])
def test_an_outage_is_told_of_and_stops_a_run_that_skips(local, tmp_path, caplog, job, monkeypatch):
    monkeypatch.setattr(retries, "_next_report", 0)
    is_down = False
    with serving(
        local[0], lambda path, _: 503 if is_down and "csv" not in path else None
    ) as server:
        place = f"{server.url}/shards" if job == "shards" else f"{server.url}/in/all.csv"
        options = {"on_error": "skip", "max_skipped": 1, "batch_size": 24}
        if job == "noise":
            place, options["augment"] = local[0] / "shards", [AddNoise(Corpus.read(place))]
        data = SpeechDataModule(place, cache_audio=tmp_path if job == "cache" else None, **options)
        if job != "scan":
            data.setup()
        is_down, before = True, server.count
        with pytest.raises(CorpusError, match="cannot be reached.*503.*nothing is skipped"):
            list(data.train_dataloader())
    assert "does not answer" in caplog.text and not data.skipped
    assert server.count - before <= 5 * remote.CONNECTIONS * retries.ATTEMPTS


def test_slow_attempts_end_when_patience_does(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0)
    with serving(tmp_path, lambda *_: 503) as server, pytest.raises(CorpusError, match="1 attempt"):
        Corpus.read(f"{server.url}/shards")
