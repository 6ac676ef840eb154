import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from lightning.pytorch.utilities.data import extract_batch_size

from lengthwise import Corpus, PaddedBatch, SpeechDataModule
from lengthwise.data.augment import SpeedPerturb
from lengthwise.data.tokenizers import CharTokenizer
from lengthwise.errors import ConfigError
from lengthwise.kaldi import write_ark
from tests.datamodule.kit import Witness, jitter, trainer, write_corpus


def on_disk(manifest, name):
    return torch.from_numpy(
        soundfile.read(Path(manifest).parent / f"{name}.wav", dtype="float32")[0]
    )


def by_id(loader, field="wav"):
    return {i: x for batch in loader for i, x in zip(batch.id, batch[field].unpad(), strict=True)}


def in_memory(seconds, **columns):
    """Ramps, from which a crop's place can be read."""
    return Corpus.from_rows(
        {
            "id": f"u{index}",
            "wav": np.arange(round(each * 1000), dtype=np.float32) / 8192,
            "sample_rate": 1000,
            **{name: values[index] for name, values in columns.items()},
        }
        for index, each in enumerate(seconds)
    )


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_hold_what_is_on_disk(train, num_workers):
    data = SpeechDataModule(train, batch_seconds=3, num_workers=num_workers)
    data.prepare_data()
    data.setup("fit")
    loader, tokenizer = data.train_dataloader(), data.tokenizer
    batches = list(loader)
    assert len(batches) == len(loader) and sum(map(len, batches)) == 41
    for batch in batches:
        assert isinstance(batch, PaddedBatch) and not batch.is_filler
        assert batch.wav.data.numel() <= 3 * 16000 and batch.wav.ids == batch.id
        assert not batch.wav.data[~batch.wav.mask()].any()
        for at, name in enumerate(batch.id):
            assert torch.equal(batch.wav.unpad()[at], on_disk(train, name))
            assert batch.spk_id[at] == f"speaker{int(name[5:]) % 4}"
            tokens = batch.tokens.unpad()[at].tolist()
            assert tokenizer.decode(tokens) == batch.text[at]
            assert batch.tokens_bos.unpad()[at].tolist() == [data.bos_id, *tokens]
            assert batch.tokens_eos.unpad()[at].tolist() == [*tokens, data.eos_id]


def test_lightning_infers_the_batch_size_without_doubt(tmp_path):
    manifest = write_corpus(tmp_path, 5, age=lambda row: 30, accent=lambda row: "north")
    (batch,) = SpeechDataModule(manifest, batch_size=5, label="accent").train_dataloader()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert extract_batch_size(batch) == 5


def test_mixed_rates_are_resampled_and_their_origins_known(tmp_path):
    rates = {"slow": 8000, "fast": 44100}
    manifests = [write_corpus(tmp_path, 3, name=name, rate=rate) for name, rate in rates.items()]
    (batch,) = SpeechDataModule(manifests, batch_size=6).train_dataloader()
    for name, samples, origin in zip(batch.id, batch.wav.unpad(), batch.origins, strict=True):
        source, rate = on_disk(manifests[0], name).numpy(), rates[name[:4]]
        torch.testing.assert_close(samples.numpy(), soxr.resample(source, rate, 16000))
        assert origin == (rate, len(source), pytest.approx(len(source) / rate))
    assert copy.deepcopy(batch).origins is batch.origins
    assert pickle.loads(pickle.dumps(batch)).origins == list(batch.origins)


def test_channel_choice(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile([0.5, -0.25], (800, 1)), 16000)
    for channel, value in [(None, 0.125), (0, 0.5), (1, -0.25)]:
        (batch,) = SpeechDataModule(predict=tmp_path, channel=channel).predict_dataloader()
        assert batch.wav.data.unique().tolist() == [value]


@pytest.mark.parametrize("decimals", [1, 2, 3])
@pytest.mark.filterwarnings("error:Some batches")
def test_durations_cut_to_a_few_decimals_do_not_break_the_budget(tmp_path, decimals):
    def truncated(row):
        return int(row["duration"] * 10**decimals) / 10**decimals

    scale = 10 if decimals == 1 else 1
    span = (0.02 * scale, 0.2 * scale)
    corpus = Corpus.read(write_corpus(tmp_path, 150, seconds=span, duration=truncated))
    for seconds in (0.6 * scale, 0.9 * scale, 1.2 * scale, 2.4 * scale):
        loader = SpeechDataModule(corpus, batch_seconds=seconds).train_dataloader()
        assert max(batch.wav.data.numel() for batch in loader) <= seconds * 16000


def test_budgets_of_tokens_utterances_and_evaluation(train):
    data = SpeechDataModule(train, train, batch_seconds=99, batch_size=6, eval_batch_size=20)
    assert max(map(len, data.train_dataloader())) == 6
    assert list(map(len, data.val_dataloader())) == [20, 20, 1]
    loader = SpeechDataModule(train, batch_tokens=50).train_dataloader()
    assert 40 < max(batch.tokens_eos.data.numel() for batch in loader) <= 50


def test_utterances_over_the_budget_are_named():
    corpus = in_memory([0.5, 3, 0.5, 2])
    data = SpeechDataModule(corpus, corpus, sample_rate=1000, batch_seconds=2)
    with pytest.warns(UserWarning, match=r"1 of 4 utterances.*'u1' \(3.00 s\).*left out"):
        assert sorted(by_id(data.train_dataloader())) == ["u0", "u2", "u3"]
    with pytest.warns(UserWarning, match="batch of its own"):
        assert [batch.id for batch in data.val_dataloader()] == [["u1"], ["u3"], ["u0", "u2"]]


def test_fixed_shapes_recur_in_every_epoch_and_leave_the_values_alone(train):
    def frames(example, rng):
        return example | {"frames": example["wav"][::160]}

    loader = SpeechDataModule(
        train, batch_seconds=2, shapes=3, transforms=[frames]
    ).train_dataloader()
    epochs = [list(loader) for _ in range(3)]
    shapes = [{(b.wav.data.shape, b.tokens.data.shape) for b in epoch} for epoch in epochs]
    assert shapes[0] == shapes[1] == shapes[2] and len(shapes[0]) <= 4
    assert {batch.frames.width for batch in epochs[0]} <= {16, 32, 64}
    assert max(batch.wav.data.numel() for batch in epochs[0]) <= 2 * 16000
    assert all(torch.equal(wav, on_disk(train, name)) for name, wav in by_id(epochs[0]).items())


def test_text_is_optional(train):
    (batch,) = SpeechDataModule(in_memory([1, 2]), sample_rate=1000).train_dataloader()
    assert list(batch.as_dict()) == ["id", "wav"]
    for data in (
        SpeechDataModule(test=train),
        SpeechDataModule(train, test=train, tokenizer="none"),
    ):
        (batch,) = data.test_dataloader()
        assert "text" in batch and "tokens" not in batch
        with pytest.raises(ConfigError, match="no vocab_size without a tokenizer"):
            _ = data.vocab_size


def test_empty_transcripts():
    corpus = in_memory([1, 1], text=["", ""])
    data = SpeechDataModule(test=corpus, tokenizer={"kind": "char", "symbols": "a"})
    (batch,) = data.test_dataloader()
    assert batch.tokens.counts.tolist() == [0, 0] and batch.tokens_eos.data.tolist() == [[2], [2]]


def test_prefixes_depend_on_the_row():
    corpus = in_memory([2, 1], text=["ab", "b"], language=["en", "fr"])
    tokenizer = CharTokenizer(
        special_tokens=["<go>", "<en>", "<fr>"], prefix=["<go>", "<{language}>"]
    )
    data = SpeechDataModule(corpus, corpus, tokenizer=tokenizer, batch_tokens=8)
    (batch,) = data.val_dataloader()
    assert batch.tokens_bos.data[:, 1].tolist() == [tokenizer.token_id(t) for t in ("<en>", "<fr>")]
    assert batch.tokens_skip.tolist() == [1, 1]


def test_unknown_symbols_are_reported():
    data = SpeechDataModule(in_memory([1], text=["ab"]), in_memory([1], text=["abzz"]))
    with pytest.warns(UserWarning, match=r"the val split.*'z' \(2\)"):
        data.val_dataloader()
    assert data.unknown_symbols["val"] == {"z": 2}


def test_labels_are_encoded_and_unseen_ones_are_minus_one():
    known, unseen = in_memory([1, 1, 1], spk_id=[7, 3, 7]), in_memory([2, 1], spk_id=["7", "9"])
    data = SpeechDataModule(known, unseen, predict=in_memory([1]), label="speaker")
    assert data.num_classes == 2 and list(map(int, data.classes)) == [3, 7]
    (batch,) = data.val_dataloader()
    assert batch.label.tolist() == [1, -1] and batch.spk_id == ["7", "9"]
    assert "label" not in next(iter(data.predict_dataloader()))


def describe(example, rng):
    frames = torch.from_numpy(example["wav"]).unfold(0, 400, 160)
    return example | {"frames": frames, "rate": example["sample_rate"], "tag": "x", "text": "one"}


def test_transforms_add_padded_fields_numbers_and_lists(train):
    data = SpeechDataModule(train, train, batch_size=41, transforms=[describe], num_workers=1)
    (batch,) = data.val_dataloader()
    for frames, wav in zip(batch.frames.unpad(), batch.wav.unpad(), strict=True):
        assert torch.equal(frames, wav.unfold(0, 400, 160))
    assert batch.rate.tolist() == [16000] * 41 and batch.tag == ["x"] * 41
    assert batch.tokens.counts.tolist() == [3] * 41
    assert "sample_rate" not in batch and "audio_fields" not in batch


def test_augmentation_is_for_training_and_the_budget_allows_for_it(train):
    data = SpeechDataModule(train, train, batch_seconds=2, augment=[SpeedPerturb([0.5]), jitter])
    batches = list(data.train_dataloader())
    assert max(batch.wav.data.numel() for batch in batches) <= 2 * 16000
    assert all(len(wav) == 2 * len(on_disk(train, name)) for name, wav in by_id(batches).items())
    assert set(batches[0].origins) == {None}
    assert all(torch.equal(x, on_disk(train, i)) for i, x in by_id(data.val_dataloader()).items())


@pytest.mark.parametrize("short", ["pad", "repeat", "drop"])
def test_crops(short):
    corpus = in_memory([5, 5, 4, 3, 0.3])
    options = {"sample_rate": 1000, "crop_seconds": 1, "crop_short": short, "batch_seconds": 2}
    loader = SpeechDataModule(corpus, **options).train_dataloader()
    assert len(loader) == (2 if short == "drop" else 3)
    assert {batch.wav.width for batch in loader} == {1000}
    first, second = by_id(loader), by_id(loader)
    for name in ("u0", "u1", "u2", "u3"):
        assert (first[name] * 8192).diff().tolist() == [1] * 999
        assert first[name][0] != second[name][0]
    assert first["u0"][0] != first["u1"][0]
    ramp = {"pad": list(range(300)), "repeat": [n % 300 for n in range(1000)], "drop": []}
    assert (first.get("u4", torch.empty(0)) * 8192).tolist() == ramp[short]


def test_audio_fields_share_segment_and_crop(tmp_path):
    ramp = np.arange(16000, dtype=np.int16)
    soundfile.write(tmp_path / "clean.wav", ramp, 16000)
    soundfile.write(tmp_path / "noisy.wav", -ramp, 16000)
    manifest = tmp_path / "pairs.csv"
    manifest.write_text("ID,noisy,clean,start,stop\na,noisy.wav,clean.wav,4000,12000\n")
    split = {"path": manifest, "audio": ["noisy", "clean"]}
    (batch,) = SpeechDataModule(split, crop_seconds=0.1).train_dataloader()
    assert batch.clean.width == 1600 and torch.equal(batch.clean.data, -batch.noisy.data)
    assert 4000 <= batch.clean.data[0, 0] * 32768 <= 12000 - 1600


def test_the_fairseq_layout(train, tmp_path):
    options = {"train": train, "val": train, "batch_size": 41}
    (batch,) = SpeechDataModule(**options).val_dataloader()
    (sample,) = SpeechDataModule(**options, layout="fairseq", num_workers=1).val_dataloader()
    assert sample["utt_id"] == batch.id == [f"train{row}" for row in sample["id"].tolist()]
    assert torch.equal(sample["net_input"]["src_tokens"], batch.wav.data)
    assert torch.equal(sample["net_input"]["src_lengths"], batch.wav.counts)
    assert torch.equal(sample["target"], batch.tokens_eos.data)


def test_cached_audio_is_the_same_and_is_not_decoded_again(tmp_path, monkeypatch):
    manifest = write_corpus(tmp_path, 6, rate=8000)
    expected = by_id(SpeechDataModule(manifest).train_dataloader())
    data = SpeechDataModule(manifest, cache_audio=tmp_path / "cache")
    data.prepare_data()
    monkeypatch.delattr(soxr, "resample")
    monkeypatch.delattr(soxr, "ResampleStream")
    torch.testing.assert_close(by_id(data.train_dataloader()), expected, atol=1e-4, rtol=0)


def test_batches_that_are_kept_are_never_overwritten(tmp_path):
    manifest = write_corpus(tmp_path, 60, seconds=(1.1, 1.5))
    loader = SpeechDataModule(manifest, batch_size=1, num_workers=1).train_dataloader()
    views = {batch.id[0]: batch.wav.data[0, 5:].numpy() for batch in loader}
    for _ in zip(range(3), loader, strict=False):
        pass
    assert len(by_id(loader)) == 60
    assert all(np.array_equal(view, on_disk(manifest, name)[5:]) for name, view in views.items())


def test_shared_memory_is_used_again(tmp_path):
    manifest = write_corpus(tmp_path, 60, seconds=(1.1, 1.3))
    loader = SpeechDataModule(manifest, batch_size=1, num_workers=1).train_dataloader()
    for _ in range(3):
        next(iter(loader))
    assert len({batch.wav.data.data_ptr() for batch in loader}) <= 8


def test_spawned_workers(tmp_path):
    manifest = write_corpus(tmp_path, 8, seconds=(1, 2))
    data = SpeechDataModule(manifest, batch_size=2, augment=[SpeedPerturb()], num_workers=1)
    forked, spawned = data.train_dataloader(), data.train_dataloader()
    spawned.multiprocessing_context = "spawn"
    torch.testing.assert_close(by_id(spawned), by_id(forked), atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_precision_plugins_leave_the_counts(train, tmp_path, precision):
    class Model(Witness):
        def predict_step(self, batch):
            return batch.id, batch.wav.counts.tolist(), batch.wav.data.dtype

    data = SpeechDataModule(predict=train, num_workers=1)
    ((ids, counts, dtype),) = trainer(tmp_path, precision=precision).predict(Model(), data)
    assert counts == [len(on_disk(train, name)) for name in ids] and dtype != torch.float32


@pytest.mark.parametrize("tokenizer", [None, {"kind": "word", "normalize": ["upper"]}])
def test_a_second_start_does_not_go_through_a_large_corpus_again(train, monkeypatch, tokenizer):
    monkeypatch.setattr("lengthwise.data.loading.memo.FROM_ROWS", 1)
    first = by_id(SpeechDataModule(train, tokenizer=tokenizer).train_dataloader(), "tokens")
    assert SpeechDataModule(in_memory([1], text=["a"]), tokenizer=tokenizer).vocab_size == 5
    monkeypatch.delattr(Corpus, "values")
    second = by_id(SpeechDataModule(train, tokenizer=tokenizer).train_dataloader(), "tokens")
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("shapes", [None, 2])
def test_kaldi_features_are_bucketed_by_frames(tmp_path, shapes):
    rng = np.random.default_rng(0)
    feats = {f"u{n:02}": rng.random((rng.integers(5, 60), 3), np.float32) for n in range(30)}
    alignments = {key: np.arange(len(value), dtype=np.int32) % 9 for key, value in feats.items()}
    for name, table in {"feats": feats, "ali": alignments}.items():
        write_ark(tmp_path / f"{name}.ark", table.items(), scp=tmp_path / f"{name}.scp")
    data = SpeechDataModule(tmp_path, batch_seconds=2, shapes=shapes, num_workers=1)
    assert (data.feature_size, data.num_classes) == (3, 9)
    batches = list(data.train_dataloader())
    assert 150 < max(len(batch) * batch.feats.width for batch in batches) <= 200
    assert len({batch.feats.width for batch in batches}) <= (shapes or len(batches))
    assert all(batch.feats.width == batch.alignments.width for batch in batches)
    for field, table in {"feats": feats, "alignments": alignments}.items():
        found = by_id(batches, field)
        assert all(np.array_equal(found[key], table[key]) for key in table)


def test_the_transcript_can_be_the_label_and_a_missing_value_is_no_class():
    corpus = in_memory([3, 2, 1], text=["yes", "no", "yes"], mood=["None", None, "calm"])
    for label, expected in {"text": [1, 0, 1], "mood": [0, -1, 1]}.items():
        (batch,) = SpeechDataModule(corpus, corpus, label=label).val_dataloader()
        assert batch.label.tolist() == expected


def test_fixed_shapes_bound_recompiling(train):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    step = torch.compile(lambda x, y: x.sum() + y.sum(), backend=backend, dynamic=False)
    loader = SpeechDataModule(train, batch_seconds=1.5, shapes=2).train_dataloader()
    for batch in [*loader, *loader]:
        step(batch.wav.data, batch.tokens.data)
    assert 2 <= len(graphs) <= 3 < len(loader)


def test_understated_durations_that_overfill_a_batch_are_reported(tmp_path):
    manifest = write_corpus(tmp_path, 4, seconds=(1.1, 1.2), duration=lambda row: 1)
    with pytest.warns(UserWarning, match="train.csv are a little over batch_seconds"):
        list(SpeechDataModule(manifest, batch_seconds=4, num_workers=1).train_dataloader())


def test_workers_do_without_shared_memory(train, monkeypatch):
    def refuse(size):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", refuse)
    found = by_id(SpeechDataModule(train, num_workers=1).train_dataloader())
    assert len(found) == 41 and all(torch.equal(x, on_disk(train, i)) for i, x in found.items())


@pytest.mark.parametrize("layout", ["padded", "fairseq"])
def test_pinning_reaches_audio_and_tokens(train, monkeypatch, layout):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *device: torch.full_like(self, 1))
    parcel = SpeechDataModule(train, layout=layout).train_dataloader().dataset[[0, 1]]
    batch = torch.utils.data._utils.pin_memory.pin_memory(parcel).batch
    if layout == "padded":
        assert (batch.wav.data == 1).all() and (batch.tokens.data == 1).all()
    else:
        assert (batch["net_input"]["src_tokens"] == 1).all() and (batch["target"] == 1).all()
