import itertools

import pytest
import torch

import lengthwise as lw
from lengthwise.cli import main
from lengthwise.recipes import AttentionModel

pytest.importorskip("speechbrain")

from examples import beam_search


@torch.no_grad()
def test_a_beam_of_one_is_greedy_and_a_wide_one_is_the_same_in_a_batch_as_alone():
    model = AttentionModel(7, sample_rate=8000).eval()
    batch = lw.PaddedBatch([{"wav": torch.randn(size)} for size in (9000, 5000, 7000)])
    # Each token makes the next one likely, up to eos; the audio tips the balance.
    step = model.decoder.step
    following = torch.zeros(7, 7)
    for token, likely in itertools.pairwise([1, 4, 5, 6, 3, 2]):
        following[token, likely] = 3

    def guided(tokens, memory, state):
        logits, state = step(tokens, memory, state)
        return 5 * logits + following[tokens], state

    model.decoder.step = guided
    greedy = model.decode(batch.wav)
    assert all(greedy)
    assert beam_search.beam_search(model, batch.wav, 1) == greedy
    alone = [lw.PaddedData(wav[None], [1.0]) for wav in batch.wav.unpad()]
    expected = [beam_search.beam_search(model, wav, 4)[0] for wav in alone]
    assert beam_search.beam_search(model, batch.wav, 4) == expected


def test_the_example_decodes_a_manifest_from_a_checkpoint(tmp_path, capsys):
    limits = ["max_epochs=1", "limit_train_batches=1", "limit_val_batches=1", "logger=false"]
    options = [f"--trainer.{option}" for option in [*limits, f"default_root_dir={tmp_path}"]]
    assert main(["fit", "--config=joint", *options]) == 0
    capsys.readouterr()
    beam_search.main([str(tmp_path / "checkpoints" / "last.ckpt"), "demo:valid", "--beam-size=2"])
    ids = sorted(line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert ids == [f"valid_{number:03d}" for number in range(36)]
