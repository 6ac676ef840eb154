from types import SimpleNamespace

import pytest

from lengthwise import SpeechDataModule
from lengthwise.callbacks import PaddingMonitor, padding_monitor
from tests.callbacks import foreign


@pytest.fixture
def timed(monkeypatch):
    """A model and data on a clock by which loading takes 1 s, a step 3 s and validation 100 s."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(padding_monitor, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def collate(rows):
        clock.now += 1
        return foreign.as_tuple(rows)

    class Timed(foreign.Model):
        def on_before_backward(self, loss):
            clock.now += 3

        def on_validation_model_eval(self):
            clock.now += 100

    return Timed(), foreign.loader(collate, number=16)


@pytest.mark.parametrize(
    ("rate", "name"), [(8000, "audio_seconds_per_second"), (None, "frames_per_second")]
)
def test_it_logs_padding_speed_and_waiting(timed, rate, name):
    model, data = timed
    options = {"max_steps": 3, "val_check_interval": 2, "num_sanity_val_steps": 0}
    trainer = foreign.trainer([PaddingMonitor(sample_rate=rate)], **options)
    assert foreign.said(lambda: trainer.fit(model, data, foreign.loader())) == []
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    assert logged["padding_share"] == pytest.approx(1 - sum(foreign.COUNTS) / 6400)
    assert logged["data_wait_seconds"] == 1
    assert logged[name] == pytest.approx(sum(foreign.COUNTS) / (rate or 1) / 4)


def test_a_batch_without_lengths_is_said_once():
    class Plain(foreign.Model):
        def training_step(self, batch):
            return self.front(batch).mean()

    data = foreign.loader(lambda rows: foreign.as_tuple(rows)[0])
    (warned,) = foreign.fit(Plain(), [PaddingMonitor()], data)
    assert "Only the wait for data is logged" in warned


@pytest.mark.parametrize(("layout", "added"), [("padded", 0), ("fairseq", 1)])
def test_it_logs_the_padding_of_tokens(layout, added):
    class Model(foreign.Model):
        def training_step(self, batch):
            return self.head.weight.sum()

    data = SpeechDataModule("demo:valid", batch_size=48, layout=layout)
    trainer = foreign.trainer([PaddingMonitor()], max_steps=1)
    trainer.fit(Model(), data)
    counts = [len(text) + added for text in data.corpora("train")["train"].values("text")]
    expected = 1 - sum(counts) / (len(counts) * max(counts))
    assert trainer.callback_metrics["token_padding_share"] == pytest.approx(expected)
