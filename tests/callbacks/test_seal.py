import copy
import re

import lightning as L
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import lengthwise as lw
from benchmarks.architectures import batch
from lengthwise.callbacks import LeakCheck, Seal
from lengthwise.errors import ConfigError


class Classifier(L.LightningModule):
    """Its step hands no lengths to anything, and turns its tensors between the stages."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(1, 4, 5, 3, 2), nn.GroupNorm(2, 4))
        self.blocks = nn.ModuleList([nn.GRU(4, 2, batch_first=True, bidirectional=True)])
        self.head, self.seen = nn.Linear(4, 3), []

    def forward(self, wav):
        return self.head(self.blocks[0](self.front(wav[:, None]).mT)[0][:, 0])

    def training_step(self, batch):
        self.seen.append(self(batch["wav"]))
        return self.seen[-1].square().sum()

    def predict_step(self, batch):
        return self(batch["wav"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(*callbacks):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return L.Trainer(max_epochs=1, callbacks=list(callbacks), accelerator="cpu", **quiet)


def loader(batches):
    return DataLoader([{"wav": b.data, "wav_lens": b.counts} for b in batches], batch_size=None)


def test_the_entry_that_the_check_prints_makes_it_pass_and_trains_as_alone():
    model, batches = Classifier(), [batch([90, 61, 35]), batch([40, 77, 52])]
    twin, check = copy.deepcopy(model), LeakCheck()
    with pytest.warns(UserWarning, match="leak in front.1"):
        trainer(check).fit(copy.deepcopy(model), loader(batches))
    entry = yaml.safe_load(re.search(r"\{.*\}", check.findings[0].remedy)[0])
    assert entry == {"class_path": "lengthwise.callbacks.Seal"}

    check = LeakCheck(on_fault="raise", every_n_steps=1)
    trainer(check, Seal(fallback=False)).fit(model, loader(batches))
    assert check.report.utterances == 3 and not check.findings and not check.report.notes
    optimizer = twin.configure_optimizers()
    for padded, seen in zip(batches, model.seen, strict=True):
        alone = torch.cat([twin(each[None]) for each in padded.unpad()])
        torch.testing.assert_close(seen, alone)
        alone.square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not any("forward" in vars(each) for each in model.modules())


def test_counts_pass_through_our_own_layers_and_a_users_seal_stays():
    class Recogniser(Classifier):
        def __init__(self):
            super().__init__()
            self.front = lw.nn.Fbank(16000, n_mels=4)

        def forward(self, wav):
            return self.blocks[0](self.front(wav).data)[0][:, 0]

    model, padded = Recogniser().eval(), batch([4000, 2500])
    alone = [model(lw.PaddedData(each[None], [1.0])) for each in padded.unpad()]
    lw.seal_(model.blocks[0])
    (found,) = trainer(Seal()).predict(model, DataLoader([{"wav": padded}], None, collate_fn=dict))
    torch.testing.assert_close(found, torch.cat(alone))
    assert model.blocks[0].forward.repairs == {"": "masked"}


def test_a_stage_whose_counts_are_unknown_says_so_and_a_wrong_name_is_refused():
    model, batches = Classifier(), [batch([90, 61, 35])]
    with pytest.warns(UserWarning, match="GRU.forward got a batch that looks padded"):
        trainer(Seal("blocks.0")).predict(model, loader(batches))
    with pytest.raises(
        ConfigError, match="'frnt', which is no submodule of Classifier. It has front"
    ):
        trainer(Seal(["frnt"])).predict(model, loader(batches))


@pytest.mark.parametrize("gives_counts", [True, False])
def test_rows_that_the_step_has_reordered_do_not_get_the_batchs_counts(gives_counts):
    class Stage(nn.GroupNorm):
        def forward(self, x, lengths=None):
            return super().forward(x)

    class Sorting(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.norm = Stage(1, 1)

        def predict_step(self, batch):
            counts, order = batch["wav_lens"].sort(descending=True)
            return self.norm(batch["wav"][order, None], counts if gives_counts else None)

    model, padded = Sorting(), batch([38, 40, 37])
    if gives_counts:
        (found,) = trainer(Seal()).predict(model, loader([padded]))
        torch.testing.assert_close(found[1:2, :, :38], model.norm(padded.data[:1, None, :38]))
    else:
        with pytest.warns(UserWarning, match="no lengths that it can read"):
            (found,) = trainer(Seal()).predict(model, loader([padded]))
        torch.testing.assert_close(found[:1], model.norm(padded.data[1:2, None]))
