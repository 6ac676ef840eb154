import contextlib
import copy
import io
import itertools
import random
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import lengthwise as lw
from lengthwise.data.augment import SpeedPerturb
from lengthwise.errors import ConfigError
from lengthwise.tuning import memory
from tests.datamodule.kit import SaveEverywhere, trainer, write_corpus
from tests.datamodule.planted import (
    COSTS,
    LIMITS,
    RATE,
    Planted,
    cost_of,
    have_equal_weights,
    spoken,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|treespec)")


@pytest.fixture(scope="module")
def corpus():
    return spoken(400)


def make_data(corpus, seconds="auto", kind=lw.SpeechDataModule, **options):
    return kind(corpus, **{"sample_rate": RATE, "batch_seconds": seconds} | options)


def fit(folder, model, data, checkpoint=None, **flags):
    L.seed_everything(1, verbose=False)
    runner = trainer(folder, **{"max_epochs": 1} | flags)
    runner.fit(model, data, ckpt_path=checkpoint)
    return runner


def fit_both_ways(folder, corpus, make_model, options=None, flags=dict):
    """Train with auto and with its result written in, and see that nothing tells them apart."""
    data, model, written = make_data(corpus, **options or {}), make_model(), make_model()
    found = fit(folder / "auto", model, data, **flags())
    draws = torch.rand(1), np.random.random()
    given = make_data(corpus, data.batch_seconds, **options or {})
    reference = fit(folder / "written", written, given, **flags())
    assert draws == (torch.rand(1), np.random.random())
    assert model.ids == written.ids and have_equal_weights(model, written)
    assert found.global_step == reference.global_step > 0
    return model, data


@pytest.mark.parametrize("bucket_by", [None, ["duration", "tokens"]])
@pytest.mark.parametrize("kind", COSTS)
def test_it_comes_close_to_a_planted_limit(corpus, tmp_path, kind, bucket_by, caplog):
    model, data = fit_both_ways(
        tmp_path, corpus, lambda: Planted(kind), {"bucket_by": bucket_by}, lambda: {"max_epochs": 3}
    )
    assert 0.85 * model.limit <= max(model.costs) <= model.limit
    assert f"Found batch_seconds={data.batch_seconds:g}. It is 5% under" in caplog.text
    assert data.hparams["batch_seconds"] == "auto"


@pytest.mark.parametrize(
    "options",
    [
        {"augment": [SpeedPerturb([0.7, 1, 1.2])], "num_workers": 1},
        {"quadratic_seconds": 4, "batch_tokens": 2000, "batch_size": 50},
        {"shapes": 3, "longest_first": True},
        {"crop_seconds": 3, "temperature": {"id": 2}, "weight_by": "seconds"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_allows_for_the_other_options(corpus, tmp_path, options):
    model, _ = fit_both_ways(tmp_path, corpus, lambda: Planted("quadratic"), options)
    assert 0.8 * model.limit <= max(model.costs) <= model.limit


class Manual(Planted):
    """Two optimisers that take turns, each stepping only on its second batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()[batch_idx % 2]
        self.toggle_optimizer(optimizer)
        self.manual_backward(self.loss_of(batch))
        if batch_idx % 4 > 1:
            optimizer.step()
            optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, last = (torch.optim.Adam(self.layers[at].parameters()) for at in (0, -1))
        return [first, last], [torch.optim.lr_scheduler.ExponentialLR(first, 0.9)]


class KeepsItsOptimiser(Planted):
    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.Adagrad(self.parameters())

    def configure_optimizers(self):
        return [self.optimizer], [torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.5)]


class UsesItsHooks(Planted):
    def on_fit_start(self):
        self.scale = next(iter(self.trainer.datamodule.train_dataloader())).wav.data.std()

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch):
        assert self.training and self.trainer.training and torch.is_grad_enabled()
        self.losses.append(loss := self.loss_of(batch) * self.scale)
        return loss * len(self.trainer.train_dataloader) / self.trainer.num_training_batches

    def validation_step(self, batch):
        assert batch.wav.data.numel() <= self.trainer.datamodule.batch_seconds * RATE


def half_precision():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", 2.0**40))}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(
    ("make_model", "flags"),
    [
        (Manual, dict),
        (KeepsItsOptimiser, lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
        (lambda: Planted(scheduled=False), lambda: {"precision": "bf16-true"}),
        (Planted, half_precision),
        (UsesItsHooks, lambda: {"num_sanity_val_steps": 2}),
        (lambda: UsesItsHooks(scheduled=False), lambda: {"num_sanity_val_steps": 2}),
    ],
    ids=["manual", "accumulating", "bf16", "scaler", "hooks", "sanity check first"],
)
def test_it_leaves_no_trace_in_any_kind_of_training(corpus, tmp_path, make_model, flags):
    options = {"val_fraction": 0.1} if isinstance(make_model(), UsesItsHooks) else {}
    model, _ = fit_both_ways(tmp_path, corpus, make_model, options, flags)
    assert 0.85 * model.limit <= max(model.costs)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("base", [Planted, Manual])
def test_trials_have_the_precision_the_optimiser_state_and_every_layer(corpus, tmp_path, base):
    seen = set()

    class Model(base):
        def loss_of(self, batch):
            trained = [o.state.get(w) for o in self.trainer.optimizers for w in weights_of(o)]
            if self.config.layerdrop == 0 and all(trained):
                seen.add((cost_of("linear", batch), torch.is_autocast_enabled("cpu")))
            return super().loss_of(batch)

    def weights_of(optimizer):
        return optimizer.param_groups[0]["params"]

    model, data = Model(), make_data(corpus)
    model.config, model.unused = SimpleNamespace(layerdrop=0.1), nn.Linear(1, 1)
    fit(tmp_path, model, data, max_steps=1, **half_precision())
    assert any(0.95 < cost / data.batch_seconds <= 1 and is_cast for cost, is_cast in seen)
    assert model.config.layerdrop == 0.1


class Annealer:
    """No module, so nothing that saves a model's state knows of it."""

    def __init__(self, layer):
        self.steps, self.rng, self.sums = 0, np.random.default_rng(0), np.zeros(1)
        self.average = copy.deepcopy(layer)

    def step(self, layer):
        self.steps += 1
        self.sums += self.rng.random()
        self.average.bias.data.lerp_(layer.bias.data, 0.1)
        return self.sums[0] / self.steps + self.average(layer.weight).sum()


def test_state_in_plain_objects_is_put_back(corpus, tmp_path):
    class Model(Planted):
        def __init__(self):
            super().__init__()
            self.annealer, self.history = Annealer(self.layers[-1]), {"steps": []}
            self.hparams.scale = 1.0
            self.journal = SimpleNamespace(stream=io.StringIO(), characters=0)

        def on_train_start(self):
            self.layers[-1].register_full_backward_pre_hook(lambda _, grads: (grads[0] + 1,))

        def training_step(self, batch):
            self.hparams.scale *= 0.9
            self.history["steps"].append(len(self.history["steps"]))
            self.journal.characters += self.journal.stream.write(".")
            factor = self.annealer.step(self.layers[-1]) + self.hparams.scale
            return self.loss_of(batch) * factor

    model, _ = fit_both_ways(tmp_path, corpus, Model)
    assert model.history == {"steps": list(range(len(model.ids)))}
    # What writes to the outside stays in step with it.
    assert model.journal.characters == model.journal.stream.tell() > len(model.ids)


def test_state_around_the_model_and_in_iterators_is_put_back(corpus, tmp_path):
    class Data(lw.SpeechDataModule):
        def setup(self, stage):
            super().setup(stage)
            self.rng, self.norm = torch.Generator().manual_seed(0), nn.BatchNorm1d(1, affine=False)
            self.level = torch.ones(())

        def on_after_batch_transfer(self, batch, _):
            self.norm(batch.wav.data[:, None])
            self.level *= 0.99
            batch.wav.data.mul_(torch.rand(1, generator=self.rng) * self.level)
            batch.wav.data.div_(self.norm.running_var)
            return batch

    class Model(Planted):
        def __init__(self):
            super().__init__(scheduled=False)
            self.count, self.scales = iter(range(1, 999)), {"a": iter([*range(1, 999)])}
            if sys.version_info < (3, 14):  # later ones cannot be copied, and get a warning
                self.count = itertools.count(1)

        def on_train_epoch_start(self):
            self.trainer.accumulate_grad_batches *= 2
            self.trainer.fit_loop.max_epochs += self.current_epoch == 0
            self.trainer.checkpoint_callback.CHECKPOINT_JOIN_CHAR += "-"

        def training_step(self, batch):
            return self.loss_of(batch) * next(self.scales["a"]) / next(self.count)

        def on_train_batch_end(self, outputs, *_):
            assert self.trainer.callback_metrics["loss"] > 0 < outputs["loss"]
            assert self.trainer.checkpoint_callback.CHECKPOINT_JOIN_CHAR in ("--", "---")

    fit_both_ways(tmp_path, corpus, Model, {"kind": Data}, lambda: {"enable_checkpointing": True})


def test_a_generator_that_the_trials_advance_is_warned_of(corpus, tmp_path):
    class Model(Planted):
        def training_step(self, batch):
            return self.loss_of(batch) * next(self.scales)

    model = Model()
    scales = model.scales = (1 / step for step in itertools.count(1))
    with pytest.warns(UserWarning, match=r"took \d+ items from <generator"):
        fit(tmp_path, model, make_data(corpus), max_steps=1)
    assert model.scales is scales


def test_what_the_model_frees_after_a_batch_does_not_pile_up(corpus, tmp_path):
    class Model(Planted):
        held = 0

        def training_step(self, batch):
            self.limit, self.held = 150 - self.held, cost_of("linear", batch)
            return self.loss_of(batch)

        def on_train_batch_end(self, *_):
            self.held = 0
            self.trainer.save_checkpoint(tmp_path / f"{self.global_step}.ckpt")

    data = make_data(corpus)
    fit(tmp_path, Model(), data, max_steps=1)
    assert 135 < data.batch_seconds < 150
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["1.ckpt"]


@pytest.mark.filterwarnings("error:training_step gave no loss")
@pytest.mark.parametrize("options", [{}, {"crop_seconds": 3}], ids=["whole", "crops"])
@pytest.mark.parametrize("skips", [False, True])
def test_a_step_may_need_two_utterances(corpus, tmp_path, skips, options):
    class Model(Planted):
        def training_step(self, batch):
            if skips and len(batch) == 1:
                return None
            nn.functional.batch_norm(batch.wav.data[:, :1], None, None, training=True)
            return self.loss_of(batch)

    model, _ = fit_both_ways(tmp_path, corpus, Model, options)
    assert 0.85 * model.limit <= max(model.costs)
    with pytest.raises(ConfigError, match="batch of 2 .* no smaller one. To go on, lower"):
        fit(tmp_path, Model(limit=5), make_data(corpus, **options))
    with pytest.raises(ConfigError if skips else ValueError, match="alone|more than 1 value"):
        fit(tmp_path, Model(), make_data(corpus, batch_size=1, **options))


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
        "Expected canUse32BitIndexMath(input) to be true, but got false.",
        "FIND was unable to find an engine to execute this computation",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
    ],
)
def test_an_error_about_size_counts_once_a_smaller_batch_has_passed(corpus, tmp_path, text):
    class Model(Planted):
        def training_step(self, batch):
            if cost_of("linear", batch) > self.limit:
                raise RuntimeError(text)
            return self.loss_of(batch)

    fit(tmp_path, Model(), data := make_data(corpus), max_steps=1)
    assert 135 < data.batch_seconds < 150
    with pytest.raises(RuntimeError, match=re.escape(text)):
        fit(tmp_path, Model(limit=0.5), data)


@pytest.mark.parametrize("options", [{"batch_tokens": 600}, {"batch_size": 9}], ids=str)
def test_under_another_limit_the_budget_is_one_that_was_tried(corpus, tmp_path, options):
    model, data = fit_both_ways(tmp_path, corpus, Planted, options)
    assert 0.75 * data.batch_seconds < max(model.costs) <= data.batch_seconds < model.limit
    unbound = make_data(corpus, 1e6, **options).train_dataloader()
    assert len(model.ids) <= 1.05 * len(unbound)


def test_an_array_that_a_transform_aligns_with_the_audio_is_stretched_too(corpus, tmp_path):
    def stretch(example, rng):
        wav = np.resize(example["wav"], int(len(example["wav"]) * rng.uniform(0.9, 1.2)))
        return example | {"wav": wav, "clean": torch.ones(len(wav), 2), "voice": np.ones(7)}

    class Model(Planted):
        def training_step(self, batch):
            assert batch.clean.data.shape == (*batch.wav.data.shape, 2) and batch.voice.width == 7
            return self.loss_of(batch)

    stretch.max_stretch = 1.2
    fit(tmp_path, Model(), make_data(corpus, augment=[stretch]), max_steps=1)


def test_trial_batches_have_times_under_a_change_of_speed(corpus, tmp_path):
    class Model(Planted):
        def training_step(self, batch):
            assert batch.wav.times()[batch.wav.mask()].max() < 8.01
            return self.loss_of(batch)

    fit(tmp_path, Model(), make_data(corpus, augment=[SpeedPerturb()]), max_steps=1)


def test_loggers_and_callbacks_see_no_trial(corpus, tmp_path):
    class Model(Planted):
        def on_train_start(self):
            self.logger.log_metrics({"started": 1})
            with open(Path(self.trainer.log_dir, "notes.txt"), "a") as stream:
                stream.write("started")

    class Counting(L.Callback):
        calls = 0

        def on_before_backward(self, *_):
            self.calls += 1

    counting, logger = Counting(), CSVLogger(tmp_path)
    runner = fit(
        tmp_path, Model(), make_data(corpus), logger=logger, log_every_n_steps=1, callbacks=counting
    )
    lines = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
    assert counting.calls == runner.global_step == len(lines) - 2
    assert Path(logger.log_dir, "notes.txt").read_text() == "started"


def test_a_resumed_run_keeps_its_budget_and_its_batches(corpus, tmp_path):
    whole, first = Planted(), make_data(corpus)
    fit(tmp_path, whole, first, callbacks=[SaveEverywhere(tmp_path)])
    resumed, data = Planted(limit=500), make_data(corpus)
    fit(tmp_path, resumed, data, tmp_path / "batch-0-4.ckpt")
    assert data.batch_seconds == first.batch_seconds and resumed.ids == whole.ids[5:]
    # Another run searches again.
    fit(tmp_path, Planted(limit=300), data, max_steps=1)
    assert 255 < data.batch_seconds <= 300


def test_an_utterance_that_does_not_fit_is_named_with_the_remedy(corpus, tmp_path):
    row = {"id": "long", "wav": np.ones(40 * RATE), "sample_rate": RATE, "text": "a"}
    longer = lw.Corpus.concat([corpus, lw.Corpus.from_rows([row])])
    with pytest.raises(ConfigError, match=r"alone: .*'long'.*40.00 s.*drops 1 of 401") as caught:
        fit(tmp_path, Planted("quadratic"), make_data(longer))
    advised = float(re.search(r"max_duration=([\d.]+)", str(caught.value))[1])
    model = Planted("quadratic")
    fit(tmp_path, model, make_data(longer, max_duration=advised))
    assert sum(map(len, model.ids)) == 400


@pytest.mark.parametrize("kind", COSTS)
def test_the_advised_max_duration_is_nearly_the_highest(corpus, tmp_path, kind):
    limit = COSTS[kind](1, 5, 50)
    with pytest.raises(ConfigError, match="max_duration") as caught:
        fit(tmp_path, Planted(kind, limit), make_data(corpus))
    advised = float(re.search(r"max_duration=([\d.]+)", str(caught.value))[1])
    fit(tmp_path, Planted(kind, limit), make_data(corpus, max_duration=advised))
    assert (3.5 if kind == "product" else 4.9) < advised <= 5


def test_other_errors_of_the_step_come_through_and_leave_the_weights(corpus, tmp_path, caplog):
    class Model(Planted):
        def training_step(self, batch):
            if len(self.costs) > 3:
                raise KeyError("the model's own")
            return self.loss_of(batch)

    model, data = Model(), make_data(corpus)
    with pytest.raises(KeyError, match="own") as caught:
        fit(tmp_path, model, data)
    assert "in a trial for" in str(getattr(caught.value, "__notes__", caplog.text))
    assert have_equal_weights(model, Planted()) and data.batch_seconds == "auto"


@pytest.mark.parametrize("way", ["skips the batch", "in a chain", "in a seal"])
def test_running_out_is_noticed_behind_other_code(corpus, tmp_path, way, recwarn):
    class Layer(nn.Conv1d):
        def forward(self, signal):
            if signal.numel() > 150 * RATE and len(signal) > 8:
                raise torch.OutOfMemoryError
            return super().forward(signal)

    class Model(Planted):
        def training_step(self, batch):
            if way != "skips the batch":
                signal = batch.wav.with_data(batch.wav.data[:, None], time_dim=2)
                return self.front(signal).data.mean() + self.loss_of(batch)
            with contextlib.suppress(torch.OutOfMemoryError):
                return self.loss_of(batch)
            return None

    model, data = Model(limit=150 if way == "skips the batch" else 1e9), make_data(corpus)
    model.front = (lw.seal if way == "in a seal" else lw.Chain)(Layer(1, 1, 9, 50))
    fit(tmp_path, model, data, max_steps=2)
    assert 135 < data.batch_seconds < 150
    assert any("gave no loss" in str(w.message) for w in recwarn) == (way == "skips the batch")


@pytest.mark.parametrize(
    "stretch",
    [
        lambda: 1.5 if torch.rand(()) < 0.04 else 1,
        lambda: 1.5 if random.random() > 0.96 else 1,
        lambda: 1 + 0.5 * int(torch.randint(20, ()) == 19),
    ],
)
def test_it_allows_for_augmentation_inside_the_model(corpus, tmp_path, stretch):
    class Model(Planted):
        def training_step(self, batch):
            self.limit = 150 / stretch()
            return self.loss_of(batch)

    data = make_data(corpus)
    fit(tmp_path, Model(), data, max_steps=1)
    assert 90 < data.batch_seconds <= 100


def test_a_recipe_under_callbacks_trains_as_with_the_budget_written_in(tmp_path):
    class Model(lw.recipes.CTCModel):
        ids = ()

        def training_step(self, batch):
            loss = super().training_step(batch)
            if batch.wav.data.numel() > 8 * 8000:
                raise torch.OutOfMemoryError
            return loss

    def make_model():
        torch.manual_seed(0)
        return Model(30, sample_rate=8000)

    def flags():
        return {"max_steps": 3, "callbacks": [lw.callbacks.LeakCheck("raise")]}

    _, data = fit_both_ways(tmp_path, "demo:valid", make_model, {"sample_rate": 8000}, flags)
    assert 7 < data.batch_seconds < 8.5


def test_an_unreadable_utterance_does_not_shrink_the_trials(tmp_path):
    manifest = write_corpus(tmp_path, 30, rate=RATE, seconds=(2, 8))
    (tmp_path / f"train{lw.Corpus.read(manifest).durations.argmax()}.wav").write_bytes(b"no audio")
    model, data = Planted("quadratic", 150), make_data(manifest, on_error="skip")
    with pytest.warns(UserWarning, match="Skipping"):
        fit(tmp_path, model, data, max_epochs=6)
    assert len(data.skipped) == 1 and max(model.costs) > 0.6 * 150


@pytest.mark.skipif(sys.platform != "linux", reason="resets the peak of memory through /proc")
def test_on_a_cpu_it_stops_at_the_ceiling(corpus, tmp_path, monkeypatch, caplog):
    data = make_data(corpus)
    fit(tmp_path, Planted(limit=1e9), data, max_steps=1)
    assert data.batch_seconds == 600 and "search ends at 600 s" in caplog.text

    class Hungry(Planted):
        def loss_of(self, batch):
            torch.ones(int(cost_of("linear", batch) * 2**20), dtype=torch.uint8)
            return super().loss_of(batch)

    # A step takes a megabyte a second, on a machine that has 400 left, after a peak above that.
    torch.ones(500 * 2**20, dtype=torch.uint8)
    now = memory._stated_bytes("self/status", "VmRSS")
    monkeypatch.setattr(memory, "_host_bytes", lambda: now + 400 * 2**20)
    fit(tmp_path, Hungry(limit=1e9), data, max_steps=1)
    assert 50 < data.batch_seconds < 300


def test_the_step_gets_its_batches_as_the_users_hook_arranges_them(corpus, tmp_path):
    class Data(lw.SpeechDataModule):
        def train_dataloader(self):
            return {"speech": super().train_dataloader(), "other": DataLoader(range(5))}

    class Model(Planted):
        def training_step(self, batch):
            return self.loss_of(batch["speech"]) * (1 + batch["other"][0])

    model, _ = fit_both_ways(tmp_path, corpus, Model, {"kind": Data})
    assert 0.85 * model.limit <= max(model.costs)


def test_it_works_with_pytorch_lightning(corpus, tmp_path):
    ours = {
        name: vars(Planted)[name] for name in ("loss_of", "training_step", "configure_optimizers")
    }
    model = type("Model", (pytorch_lightning.LightningModule,), ours)()
    model.layers, model.costs, model.ids = Planted().layers, [], []
    model.kind, model.limit, model.scheduled = "linear", LIMITS["linear"], True
    flags = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    runner = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, **flags)
    runner.fit(model, make_data(corpus, kind=lw.pl.SpeechDataModule))
    assert 0.85 * model.limit <= max(model.costs) and len(model.ids) == runner.global_step


def test_what_cannot_be_searched_is_said(corpus, tmp_path):
    class Early(Planted):
        def setup(self, stage):
            len(self.trainer.datamodule.train_dataloader())

    class Keeping(lw.SpeechDataModule):
        def train_dataloader(self):
            return kept.setdefault("train", super().train_dataloader())

    kept = {}

    with pytest.raises(ConfigError, match="train_dataloader has kept it"):
        fit(tmp_path, Planted(), make_data(corpus, kind=Keeping))
    lazy = Planted()
    lazy.layers[0] = nn.LazyLinear(8)
    for model, message in [(Early(), "asked for earlier"), (lazy, "lazy layers")]:
        with pytest.raises(ConfigError, match=message):
            fit(tmp_path, model, make_data(corpus))
    with pytest.warns(UserWarning, match="found when a Trainer fits.* 100 s"):
        assert len(make_data(corpus).train_dataloader()) > 1
    with pytest.warns(UserWarning, match="ddp_spawn.* 100 s. Pass a ckpt_path"):
        make_data(corpus, test=corpus).test_dataloader()
    with pytest.raises(ConfigError, match="batch_seconds must be .* or auto, but is 'Auto'"):
        make_data(corpus, "Auto")


def test_ranks_with_different_limits_take_the_lower(on_two_ranks):
    first, second = on_two_ranks("tests.datamodule.auto_ranks")
    for kind, limit in LIMITS.items():
        assert first[kind]["seconds"] == second[kind]["seconds"]
        assert 0.85 * limit <= max(first[kind]["costs"] + second[kind]["costs"]) <= limit
        assert first[kind]["is_as_written"] and second[kind]["is_as_written"]
    assert first["by column"] == second["by column"] == {"x/all": [[3, 20]], "x/1": [[5, 5]]}
    assert "Rank 1" in first["too long"] and "max_duration" in first["too long"]
    assert "max_duration" in second["too long"]
