import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from lengthwise import PaddedData, seal
from lengthwise.callbacks import LeakCheck, LengthCheck
from lengthwise.errors import ConfigError, LengthError
from tests.callbacks import foreign
from tests.callbacks.foreign import Model, OverTime, fit, found, reused


def leaky(**options):
    return Model(OverTime(nn.GroupNorm(2, 8)), **options)


def both(**options):
    return [LengthCheck(**options), LeakCheck(**options)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_a_sound_model_is_checked_and_draws_no_warning(precision):
    checks = both(on_fault="raise")
    assert fit(Model(), checks, precision=precision) == []
    assert [(each.report.utterances, each.report.stages) for each in checks] == [(4, 4)] * 2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_each_finding_is_warned_of_once_with_ids(precision):
    length, leak = checks = both(every_n_steps=1)
    warned = fit(leaky(counts=reused), checks, max_steps=3, precision=precision)
    assert (found(length), found(leak)) == ([("drift", "front.conv")], [("leak", "middle.layer")])
    assert length.findings[0].counts == {3: (9, 8)}
    assert length.findings[0].ids == ["utt3"]
    assert leak.findings[0].ids == ["utt1", "utt2", "utt3"]
    assert len(warned) == 2
    assert "'utt3'" in warned[0]


def test_a_wrong_formula_in_the_step_is_drift():
    check = LengthCheck()
    fit(Model(counts=lambda *args: foreign.exact(*args) - 1), [check])
    assert [(each.stage, each.items) for each in check.findings] == [("front.conv", [0, 1, 2, 3])]


def test_counts_that_make_the_step_fail_are_explained_first():
    check = LengthCheck()
    model = Model(counts=lambda relative, samples, frames: (relative * samples).long() // 80)
    with pytest.warns(UserWarning, match="drift in front"), pytest.raises(RuntimeError):
        foreign.trainer([check]).fit(model, foreign.loader())


def test_raise_stops_before_the_first_update():
    model, trainer = leaky(), foreign.trainer([LeakCheck(on_fault="raise")])
    with pytest.raises(LengthError, match=r"(?s)leak in middle.layer \(GroupNorm\).*'utt1'"):
        trainer.fit(model, foreign.loader())
    assert trainer.global_step == 0
    assert "training_step" not in vars(model)


@pytest.mark.parametrize("ignore", ["middle", ["*.layer"], ("mid*",)])
def test_ignored_stages_raise_nothing(ignore):
    assert fit(leaky(), [LeakCheck("raise", ignore=ignore)]) == []


def test_checks_run_on_the_first_batch_and_every_n_steps():
    steps = []

    class Counting(LeakCheck):
        def _receive(self, report, trainer):
            steps.append(trainer.global_step)
            return super()._receive(report, trainer)

    fit(Model(), [Counting(every_n_steps=3)], max_steps=8)
    assert steps == [0, 3, 6]


def test_named_stages_are_the_only_ones_checked():
    wanted, other = LeakCheck(stages=["front", "middle.layer"]), LeakCheck(stages="front")
    assert len(fit(leaky(), [wanted, other])) == 1
    assert (found(wanted), found(other)) == ([("leak", "middle.layer")], [])


@pytest.mark.parametrize("stage", ["middle.layer", "middle.layer.2"])
def test_a_named_stage_gets_true_counts_from_the_unnamed_ones_before_it(stage):
    # Noise in the padding, so that its end cannot be told from the values.
    def noisy(rows):
        wav, *rest = foreign.as_tuple(rows)
        return wav + torch.rand_like(wav), *rest

    layers = nn.Sequential(nn.InstanceNorm1d(8), nn.Tanh(), nn.Conv1d(8, 8, 3, padding=1))
    check = LeakCheck(stages=stage)
    fit(Model(OverTime(layers)), [check], foreign.loader(noisy))
    assert all(each.stage.startswith(stage) for each in check.findings)
    assert (check.findings[-1].stage, check.report.notes) == ("middle.layer.2", [])
    assert check.findings[-1].frames == "[(1,10), (2,14), (3,7)]"


def test_layers_run_through_a_seal_that_is_no_submodule_raise_nothing():
    network = nn.Sequential(foreign.Frames(), OverTime(nn.GroupNorm(2, 8)))
    sealed = seal(network)
    model = Scripted(lambda m, wav, n: sealed(PaddedData.from_counts(wav, n)).data, net=network)
    checks = both()
    assert fit(model, checks) == []
    assert checks[1].report.utterances == 4
    with pytest.raises(ConfigError, match="Name 'net'"):
        fit(Scripted(None, net=sealed), [LeakCheck(stages="net.1")])


def test_batch_statistics_affect_every_utterance_though_few_are_traced():
    check, data = LeakCheck(), DataLoader(foreign.examples(), 8, collate_fn=foreign.as_tuple)
    fit(Model(OverTime(nn.Sequential(nn.InstanceNorm1d(8), nn.BatchNorm1d(8)))), [check], data)
    assert (check.findings[1].training, check.findings[1].items) == (True, list(range(8)))
    assert "Only the worst" not in check.findings[1].problem


def test_a_leak_says_when_it_was_not_traced_in_every_utterance():
    few, many = LeakCheck(), LeakCheck()
    fit(leaky(), [few])
    fit(leaky(), [many], DataLoader(foreign.examples(), 8, collate_fn=foreign.as_tuple))
    assert ["Only the worst" in each.findings[0].problem for each in (few, many)] == [False, True]


def test_speechbrains_containers_are_stages_and_their_unused_states_no_leak():
    from speechbrain.nnet import RNN
    from speechbrain.nnet.containers import Sequential

    def run(model, wav, counts):
        return model.enc(model.rnn(model.front(wav))[0])

    enc = Sequential(norm=OverTime(nn.GroupNorm(2, 8)))
    model = Scripted(run, rnn=RNN.LSTM(8, input_size=8), enc=enc)
    checks = [LeakCheck(), LeakCheck(stages="enc")]
    fit(model, checks, max_steps=1)
    assert [found(each) for each in checks] == [[("leak", "enc.norm.layer")]] * 2


def test_speechbrains_batch_needs_no_paths():
    from speechbrain.dataio.batch import PaddedBatch

    def unpack(batch):
        tokens, relative = batch.tokens
        return *batch.sig, tokens, (relative * tokens.shape[1]).round().long()

    length, leak = checks = both()
    fit(leaky(counts=reused, unpack=unpack), checks, foreign.loader(PaddedBatch))
    assert (length.findings[0].ids, found(leak)) == (["utt3"], [("leak", "middle.layer")])


class OnFeatures(Model):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(10, 4, bidirectional=True)

    def training_step(self, batch):
        return self.head(self.rnn(batch["inputs"].transpose(0, 1))[0]).square().mean()


def as_lhotse(rows):
    features = [{"feats": row["sig"].view(-1, 10)} for row in rows]
    inputs, frames = foreign.pad(features, "feats")
    cuts = [SimpleNamespace(id=row["id"]) for row in rows]
    others = {"sequence_idx": torch.arange(4), "start_frame": torch.zeros(4, dtype=torch.int32)}
    return {"inputs": inputs, "supervisions": {**others, "num_frames": frames, "cut": cuts}}


PATHS = {"inputs": "inputs", "lengths": "supervisions.num_frames", "ids": "supervisions.cut.id"}


@pytest.mark.parametrize("paths", [PATHS, {}])
def test_a_nested_dictionary_and_a_stage_with_time_first(paths):
    check = LeakCheck(**paths)
    fit(OnFeatures(), [check], foreign.loader(as_lhotse))
    assert [(f.stage, f.ids) for f in check.findings] == [("rnn", ["utt1", "utt2", "utt3"])]


class Pool(nn.Module):
    def forward(self, frames, lengths):
        mask = torch.arange(frames.shape[1]) < lengths[:, None]
        return (frames * mask[..., None]).sum(1) / lengths[:, None]


class Speed(nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.rates = list(rates)

    def forward(self, wav):
        rate = random.choice(self.rates) if self.training else 1
        return wav[:, (torch.arange(int(wav.shape[1] / rate)) * rate).long()]


class Scripted(Model):
    """A model whose loss is a function of itself, the waveforms and their counts."""

    def __init__(self, run, **children):
        super().__init__()
        self.run = run
        for name, child in children.items():
            self.add_module(name, child)

    def training_step(self, batch):
        counts = (batch[1] * batch[0].shape[1]).round().long()
        return self.head(self.run(self, batch[0], counts)).square().mean()


@pytest.mark.parametrize("seed", range(4))
def test_counts_left_stale_by_a_random_speed_are_found_whatever_it_draws(seed):
    def run(model, wav, counts):
        return model.pool(model.speed(wav)[..., None].expand(-1, -1, 8), counts)

    random.seed(seed)
    checks = both()
    fit(Scripted(run, speed=Speed([0.9, 1, 1.1]), pool=Pool()), checks, max_steps=1)
    assert [found(each) for each in checks] == [[("drift", "speed")], []]


def test_right_counts_and_masks_between_stages_raise_nothing():
    def run(model, wav, counts):
        frames, counts = model.front.forward(wav), (counts - 120) // 80
        padding = torch.arange(frames.shape[1]) >= counts[:, None]
        return model.pool(model.layer(frames, src_key_padding_mask=padding), counts)

    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    checks = both()
    assert fit(Scripted(run, layer=layer, pool=Pool()), checks) == []
    assert checks[0].report.stages > 10


def test_a_stage_after_the_steps_own_framing_is_checked():
    def run(model, wav, counts):
        return model.norm(wav.unfold(1, 8, 8))

    check = LeakCheck()
    fit(Scripted(run, norm=OverTime(nn.InstanceNorm1d(8))), [check])
    assert found(check) == [("leak", "norm.layer")]


def test_lengths_that_are_never_used_give_only_an_advisory():
    check = LengthCheck("raise")
    (warned,) = fit(Scripted(lambda model, wav, counts: model.front(wav)), [check])
    assert "rounding after front.conv" in warned


def test_the_models_own_forward_is_a_stage():
    class Whole(Model):
        def forward(self, wav, tokens):
            self.log("seen", 1.0, reduce_fx="sum", on_epoch=True, on_step=False, batch_size=1)
            return self.head(self.front(wav).mean(1))

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0], batch[2]), batch[2][:, 0])

    check = LeakCheck()
    trainer = foreign.trainer([check])
    foreign.said(lambda: trainer.fit(Whole(), foreign.loader()))
    assert found(check) == [("leak", "")]
    assert trainer.callback_metrics["seen"] == 2


def test_too_few_frames_for_ctc_are_reported():
    def collate(rows):
        return foreign.as_tuple(
            [{**row, "tokens": torch.ones(5, dtype=torch.long)} for row in rows]
        )

    (warned,) = fit(Model(), [LengthCheck()], foreign.loader(collate))
    assert "too few frames for CTC in utterance 3 ('utt3'): the first has 8 and needs 9" in warned


def test_a_check_with_nothing_to_check_says_so():
    no_lengths = Model(unpack=lambda b: (b[0], torch.ones(4), b[1], torch.full((4,), 2)))
    data = foreign.loader(lambda rows: foreign.as_tuple(rows)[0:3:2])
    (warned,) = fit(no_lengths, [LeakCheck("raise")], data)
    assert "Nothing was checked" in warned
    assert "lengths=" in warned
    (warned,) = fit(leaky(), [LeakCheck(stages="")])
    assert "Nothing was checked" in warned


def test_a_batch_without_padding_is_followed_by_another_try():
    rows = foreign.examples()
    data = [foreign.as_tuple([rows[0], rows[4]] * 2), foreign.as_tuple(rows[:4])]
    check = LeakCheck()
    (warned,) = fit(leaky(), [check], DataLoader(data, batch_size=None))
    assert "leak in middle.layer" in warned


def test_mistakes_in_the_options_are_named():
    with pytest.raises(ConfigError, match="'warn' or 'raise'"):
        LeakCheck(on_fault="error")
    with pytest.raises(ConfigError, match="'midle'.*It has middle"):
        fit(Model(), [LeakCheck(stages=["midle"])])
    with pytest.raises(ConfigError, match="no 'frames'.*supervisions.num_frames"):
        fit(OnFeatures(), [LeakCheck(lengths="supervisions.frames")], foreign.loader(as_lhotse))


@pytest.mark.parametrize("entry", ["validate", "test"])
def test_evaluation_is_checked_too(entry):
    check = LeakCheck()
    foreign.said(
        lambda: getattr(foreign.trainer([check]), entry)(leaky(), foreign.loader(), verbose=False)
    )
    assert found(check) == [("leak", "middle.layer")]


class Noisy(nn.Module):
    """Draws from every generator, and keeps state in every way."""

    def __init__(self):
        super().__init__()
        self.norm = OverTime(nn.BatchNorm1d(8))
        self.frozen = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
        self.own, self.calls, self.history = np.random.default_rng(0), 0, []

    def forward(self, frames):
        self.calls += 1
        self.history.append(len(frames))
        with torch.no_grad():
            context = self.frozen(frames)
        noise = random.random() + np.random.rand() + self.own.random() + self.calls
        return F.dropout(self.norm(frames + context), 0.2, self.training) + noise


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bit_identical_with_the_checks_on(precision):
    def train(callbacks):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, hooked = Model(Noisy(), reused), []
        model.head.register_forward_hook(lambda *_: hooked.append(1))
        trainer = foreign.trainer(callbacks, max_steps=4, precision=precision)
        foreign.said(lambda: trainer.fit(model, foreign.loader(shuffle=True), foreign.loader()))
        tensors = {**model.state_dict(), **trainer.callback_metrics, "rng": torch.get_rng_state()}
        rest = (random.random(), np.random.rand(), model.middle.history)
        return tensors, rest, [module.training for module in model.modules()], len(hooked)

    checks = both(every_n_steps=2)
    plain, checked = train([]), train(checks)
    assert ("leak", "middle.norm.layer") in found(checks[1])
    torch.testing.assert_close(checked[0], plain[0], rtol=0, atol=0)
    assert checked[1:3] == plain[1:3]
    assert checked[3] == plain[3] + 1, "one call tells that the hook only watches"


@pytest.mark.parametrize("part", ["model", "wrapped stage", "stage in place"])
def test_a_compiled_model_is_checked_and_compiled_no_more_often(part):
    def train(callbacks):
        graphs = []
        options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
        torch.compiler.reset(), torch.manual_seed(0)
        model = leaky()
        if part == "model":
            model.log = lambda *args, **kwargs: None
            fit(torch.compile(model, **options), callbacks)
        elif part == "wrapped stage":
            model.middle = torch.compile(model.middle, **options)
            fit(model, callbacks)
        else:
            model.middle.compile(**options)
            fit(model, callbacks)
        return len(graphs), model.head.weight.tolist()

    check = LeakCheck()
    checked = train([check])
    assert found(check) == [("leak", "middle.layer")]
    assert checked == train([])
    assert checked[0] > 0


def test_figures_go_to_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = TensorBoardLogger(tmp_path)
    fit(leaky(counts=reused), both(), logger=logger)
    tags = EventAccumulator(logger.log_dir).Reload().Tags()
    assert sorted(tags["images"]) == ["lengthwise/LeakCheck", "lengthwise/LengthCheck"]


def test_counts_that_the_step_packs_with_are_checked():
    def run(model, wav, counts):
        frames = model.front(wav)
        wrong = reused(counts / wav.shape[1], None, frames.shape[1])
        packed = nn.utils.rnn.pack_padded_sequence(frames, wrong, True, enforce_sorted=False)
        return model.rnn(packed)[0].data

    check = LengthCheck()
    fit(Scripted(run, rnn=nn.GRU(8, 8)), [check])
    assert found(check) == [("drift", "front.conv")]


@pytest.mark.parametrize("is_masked", [True, False])
def test_a_decoder_is_checked_over_the_frames_that_it_attends_to(is_masked):
    def run(model, wav, counts):
        frames = model.front(wav)
        padding = torch.arange(frames.shape[1]) >= ((counts - 120) // 80)[:, None]
        mask = padding if is_masked else None
        return model.decoder(
            torch.randn(3, 4, 8), frames.transpose(0, 1), memory_key_padding_mask=mask
        )

    checks = both()
    warned = fit(Scripted(run, decoder=nn.TransformerDecoderLayer(8, 2, 8)), checks)
    assert found(checks[1]) == ([] if is_masked else [("leak", "decoder.multihead_attn")])
    assert bool(warned) != is_masked


@pytest.mark.parametrize("seed", range(3))
def test_rounding_after_a_random_speed_is_drift(seed):
    model = Model(counts=reused)
    model.speed = Speed([0.9, 1.05, 1.1])
    model.unpack = lambda batch: (model.speed(batch[0]), *batch[1:4])
    random.seed(seed)
    check = LengthCheck()
    fit(model, [check], max_steps=1)
    assert [each.kind for each in check.findings] == ["drift"]


def test_they_are_added_in_yaml_under_lightnings_own_cli(tmp_path):
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "checks.yaml").write_text(
        """
        trainer:
          accelerator: cpu
          logger: false
          enable_checkpointing: false
          max_steps: 1
          callbacks:
            - class_path: lengthwise.callbacks.LeakCheck
              init_args: {inputs: 0, lengths: 1, ids: 4, stages: [rnn], ignore: "head*"}
            - class_path: lengthwise.callbacks.LengthCheck
            - class_path: lengthwise.callbacks.PaddingMonitor
              init_args: {sample_rate: 16000}
        """
    )

    class Recurrent(Scripted):
        def __init__(self):
            rnn = nn.GRU(1, 4, batch_first=True, bidirectional=True)
            super().__init__(lambda m, wav, n: m.rnn(wav[:, ::20, None])[0], rnn=rnn)

    options = {"run": False, "save_config_callback": None, "seed_everything_default": False}
    cli = LightningCLI(Recurrent, args=["--config", str(tmp_path / "checks.yaml")], **options)
    (warned,) = foreign.said(lambda: cli.trainer.fit(cli.model, foreign.loader()))
    assert "leak in rnn (GRU)" in warned
    assert "'utt3'" in warned
