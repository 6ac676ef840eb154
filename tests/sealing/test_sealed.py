import copy
import pickle

import pytest
import torch
from torch import nn

import lengthwise as lw
from benchmarks.architectures import batch, self_supervised
from lengthwise import PaddedData, seal
from lengthwise.errors import LengthError, SealError
from lengthwise.probing.conventions import convention_of, main_output


def network():
    return nn.Sequential(nn.Conv1d(3, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 3, padding=1))


def features(counts=(40, 31, 18)):
    return batch(list(counts), 3, time_dim=2)


def alone(module, padded):
    rows = [PaddedData(each[None], [1.0], padded.time_dim) for each in padded.unpad()]
    return [main_output(convention_of(module).call(module, row))[0] for row in rows]


def test_it_shares_the_parameters_and_the_checkpoint_and_leaves_the_module_be():
    module, padded = network().eval(), features()
    before = module(padded.data)
    sealed = seal(module, padded)
    sealed(padded)
    assert torch.equal(module(padded.data), before)
    assert all(a is b for a, b in zip(sealed.parameters(), module.parameters(), strict=True))
    other = nn.ModuleDict({"encoder": network()})
    holder = nn.ModuleDict({"encoder": sealed})
    holder.load_state_dict(other.state_dict())
    torch.testing.assert_close(holder.state_dict(), other.state_dict())
    assert torch.equal(module[0].weight, other.encoder[0].weight)
    assert holder.double().train() and module.training and module[0].weight.dtype == torch.float64
    assert seal(sealed) is sealed


def test_copies_are_sealed_and_independent():
    sealed, padded = seal(network().eval()), features()
    expected = sealed(padded)
    for twin in (copy.deepcopy(sealed), pickle.loads(pickle.dumps(sealed))):
        torch.testing.assert_close(tuple(twin(padded)), tuple(expected))
        nn.init.zeros_(next(twin.parameters()))
        assert not torch.equal(twin(padded).data, sealed(padded).data)


def test_batch_statistics_count_real_frames_only():
    module, padded = network(), features()
    reference = copy.deepcopy(module)
    pieces = [reference[0](each[None]) for each in padded.unpad()]
    normalised = reference[1](torch.cat(pieces, 2)).split([each.shape[2] for each in pieces], 2)
    output = seal(module)(padded)
    torch.testing.assert_close(output.unpad(), [reference[2](each)[0] for each in normalised])
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_the_first_batch_draws_no_random_numbers():
    sealed, padded = seal(network()), features()
    state = torch.get_rng_state()
    sealed(padded)
    assert torch.equal(torch.get_rng_state(), state)


class CentresInTraining(nn.Module):
    def forward(self, x):
        return x - x.mean(2, keepdim=True) if self.training else x


def test_code_that_runs_only_in_training_is_repaired():
    module, padded = nn.Sequential(nn.Conv1d(3, 3, 1), CentresInTraining()), features()
    torch.testing.assert_close(seal(module)(padded).unpad(), alone(module, padded))


def test_a_layer_swapped_in_later_is_repaired():
    module, padded = network().eval(), features()
    sealed = seal(module, padded)
    module[1] = nn.GroupNorm(1, 4)
    torch.testing.assert_close(sealed(padded).unpad(), alone(module, padded))


def test_it_works_in_a_chain_and_around_one():
    module, padded = network().eval(), features()
    expected = alone(module, padded)
    torch.testing.assert_close(lw.Chain(seal(module), nn.Identity())(padded).unpad(), expected)
    torch.testing.assert_close(seal(lw.Chain(module, nn.Identity()))(padded).unpad(), expected)
    assert lw.length_map(seal(module), padded.data, time_dim=2)([40, 31]).tolist() == [20, 16]


def test_it_runs_under_autocast_and_in_a_compiled_model():
    module, padded = nn.Sequential(nn.Conv1d(3, 4, 3), nn.GroupNorm(2, 4)).eval(), features()
    sealed = seal(module)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = sealed(padded).unpad(), alone(module, padded)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)
    compiled = torch.compile(sealed, backend="eager")
    torch.testing.assert_close(compiled(padded).unpad(), alone(module, padded))


def test_a_short_utterance_is_named():
    with pytest.raises(LengthError, match="needs at least 20 steps, but got 18 for utterance 2"):
        seal(nn.Conv1d(3, 3, 20))(features())


def test_a_model_that_takes_an_attention_mask_gets_one_and_makes_the_right_one_of_it():
    pytest.importorskip("transformers")
    model, padded = self_supervised("Wav2Vec2")
    sealed, masks = seal(model.eval(), padded), []
    model.encoder.register_forward_pre_hook(
        lambda module, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    assert torch.equal(sealed(padded).mask(), masks[-1])


def test_hugging_faces_gradient_checkpointing_gives_the_same_gradients():
    pytest.importorskip("transformers")
    rates = ("hidden", "attention", "activation")
    quiet = {"mask_time_prob": 0, "layerdrop": 0, **{f"{rate}_dropout": 0 for rate in rates}}
    model, padded = self_supervised("Wav2Vec2", **quiet)
    sealed, parameters = seal(model.train()), list(model.parameters())

    def gradients(outputs):
        loss = sum(each.sin().sum() for each in outputs)
        return torch.autograd.grad(loss, parameters, materialize_grads=True)

    expected = gradients(alone(model, padded))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(gradients(sealed(padded).unpad()), expected, atol=1e-3, rtol=1e-3)


def test_training_with_layer_drop_and_time_masks_works():
    pytest.importorskip("transformers")
    model, padded = self_supervised("Wav2Vec2", layerdrop=0.5)
    sealed = seal(model.train())
    for _ in range(4):
        assert sealed(padded).counts.tolist() == [27, 24, 18, 14]


def test_sync_batch_norm_across_ranks_is_refused(monkeypatch):
    monkeypatch.setattr("lengthwise.sealing.program.is_distributed", lambda: True)
    with pytest.raises(SealError, match=r"layer '1' \(SyncBatchNorm\)"):
        seal(nn.SyncBatchNorm.convert_sync_batchnorm(network()), features())
