import random

import numpy as np
import pytest
import torch
import torchaudio
import torchaudio.transforms as T
from torch import nn
from torch.nn import functional as F

from lengthwise import length_map
from lengthwise.errors import LengthError
from tests.tracking.stacks import main_tensor, random_stack

WAV, FRAMES = torch.randn(3, 16000), torch.randn(3, 100, 8)


def assert_equals_alone(module, example, lengths, time_dim=1):
    found = length_map(module, example, time_dim)
    shape = [1, *example.shape[1:]]
    alone = []
    with torch.no_grad():
        for length in lengths:
            shape[time_dim] = length
            alone.append(main_tensor(module(torch.randn(shape))).shape[found.time_dim])
    assert found(torch.tensor(list(lengths))).tolist() == alone
    return found


@pytest.mark.parametrize("seed", range(25))
def test_a_random_stack_as_one_module_has_a_formula_that_is_right_at_its_edges(seed):
    rng = random.Random(seed)
    module = nn.Sequential(*random_stack(rng))
    found = length_map(module, WAV)
    assert "asked" not in str(found)
    start = rng.randint(found.min_length, 480_000)
    nearby = torch.arange(start, start + 20_000)
    edge = int(nearby[1:][found(nearby).diff() > 0][0])
    assert_equals_alone(
        module, WAV, [found.min_length, edge - 1, edge, rng.randint(start, 480_000)]
    )


@pytest.mark.parametrize(
    ("module", "formula"),
    [
        (T.MelSpectrogram(n_mels=40, hop_length=160), "n // 160 + 1, for n >= 201"),
        (
            T.MelSpectrogram(n_mels=40, hop_length=160, center=False),
            "(n - 240) // 160, for n >= 400",
        ),
        (T.Resample(16000, 22050), "ceil(float32(n * 441 / 320)), for n >= 1"),
        (lambda x: x[:, :5000], "min(n, 5000), for n >= 1"),
        (lambda x: F.pad(x, (0, max(700 - x.shape[1], 0))), "max(n, 700), for n >= 1"),
        (lambda x: F.pad(x, (0, 48000 - x.shape[1])), "48000, for n >= 1"),
        (lambda x: F.pad(x, (0, -x.shape[1] % 320)), "((n + 319) // 320) * 320, for n >= 1"),
        (torch.tanh, "n, for n >= 1"),
    ],
)
def test_the_map_prints_as_a_formula(module, formula):
    found = assert_equals_alone(module, WAV, [401, 699, 700, 701, 4999, 5001, 47561, 50000])
    assert str(found) == f"n -> {formula}"


@pytest.mark.parametrize(("old", "new", "length"), [(16000, 22050, 47561), (44100, 16000, 180697)])
def test_torchaudios_float32_ceiling_is_followed_inside_a_function_too(old, new, length):
    def resample(x):
        return torchaudio.functional.resample(x.tanh(), old, new) * 2

    found = assert_equals_alone(resample, WAV, range(length - 2, length + 3))
    assert found(length) == -(-length * new // old) - 1


def test_a_false_period_is_not_taken_for_the_map():
    module = nn.Sequential(T.Resample(16000, 11025), T.Spectrogram(hop_length=110))
    lengths = torch.arange(400, 480_000)
    counts = length_map(module, WAV)(lengths)
    # These are the lengths at which repeating the first 1756 goes wrong.
    periodic = counts[(lengths - 400) % 1756] + (lengths - 400) // 1756 * 11
    traps = lengths[counts != periodic].tolist()
    assert len(traps) > 100
    assert_equals_alone(module, WAV, traps[:: len(traps) // 10])


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda x: x[:, : int(x.shape[1] / 16000 * 100)], range(160, 20000, 160)),
        (lambda x: x[:, : int(x.shape[1] * 0.7)], range(2, 400)),
        (lambda x: x if x.shape[1] < 30000 else x[:, ::2], [5, 29999, 30000, 30001, 64000]),
        (lambda x: x[:, : int(x.shape[1] ** 0.5)], range(1, 300)),
        (lambda x: torch.cat([x, x[:, ::3], x[:, ::7]], 1), range(1, 100)),
        (lambda x: torch.cat([piece[:, ::2] for piece in x.split(25, 1)], 1), range(1, 130)),
    ],
)
def test_arithmetic_of_the_modules_own_is_still_exact(function, lengths):
    assert_equals_alone(function, WAV[:, :3000], lengths)


def test_a_truncation_beyond_the_example_is_found_when_it_matters():
    found = length_map(lambda x: x[:, :3000], FRAMES)
    assert found([10, 2999, 3000, 4000]).tolist() == [10, 2999, 3000, 3000]


def test_the_wav2vec2_encoder_up_to_an_hour():
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(conv_dim=[16] * 7, num_hidden_layers=0)
    model = transformers.Wav2Vec2Model(config).eval()
    found = assert_equals_alone(model.feature_extractor, WAV, [400, 719, 720, 16000, 40001])
    hour = torch.tensor([3600 * 16000 - 17])
    assert torch.equal(found(hour), model._get_feat_extract_output_lengths(hour))
    assert (found.time_dim, found.min_length) == (2, 400)


def test_other_layouts_of_example():
    assert length_map(nn.Conv1d(8, 2, 3), torch.ones(8, 50), time_dim=-1)(50) == 48
    assert length_map(nn.LSTM(8, 2), FRAMES.transpose(0, 1), time_dim=0).time_dim == 0
    assert length_map(T.Resample(2, 1), torch.ones(100), time_dim=0)([[7]]).tolist() == [[4]]
    assert length_map(nn.Embedding(5, 3), torch.ones(2, 9).long())([0, 4]).tolist() == [0, 4]
    lazy = nn.LazyConv1d(2, 3)
    assert length_map(lazy, FRAMES, time_dim=2)(8) == 6
    assert lazy.has_uninitialized_params()


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda x: x[:, :: random.choice([1, 2])], "depends on chance or on the values"),
        (lambda x: x[:, x[0, :, 0].abs() > 0.1], "depends on chance or on the values"),
        (lambda x: x @ x.mT, "no single time axis"),
        (lambda x: x.flatten(0, 1), "no batch axis"),
        (lambda x: x.mean(1), "pools time away"),
        (nn.Linear(7, 2), "Linear does not run on its input.*cannot be multiplied"),
        (nn.Conv1d(100, 2, 1), "Conv1d accepts only 100 steps on axis 1, so it does not take that"),
        (lambda x: x.unflatten(1, (-1, 2)), "does not accept utterance 1 alone, with its 3 steps"),
        (lambda x: x.unfold(1, 5, 2), "needs at least 5 steps, but got 3 for utterance 1"),
    ],
)
def test_where_no_exact_map_exists_the_error_says_why(module, message):
    with pytest.raises(LengthError, match=message):
        length_map(module, FRAMES)([100, 3])


def test_relative_lengths_are_refused():
    with pytest.raises(LengthError, match="Expected counts"):
        length_map(torch.tanh, WAV)(torch.tensor([1.0, 0.6]))


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.utils.spectral_norm(nn.Conv1d(8, 8, 3))
        self.norm = nn.InstanceNorm1d(8, track_running_stats=True)
        self.batch_norm = nn.BatchNorm1d(8)
        self.generator, self.calls, self.log = torch.Generator(), 0, []

    def forward(self, x):
        self.calls += 1
        self.log.append(
            random.random() + np.random.rand() + torch.rand(1, generator=self.generator)
        )
        return F.dropout(self.batch_norm(self.norm(self.conv(x.mT))))


@pytest.mark.parametrize("behind_a_function", [False, True])
def test_probing_leaves_no_trace(behind_a_function):
    module, fired = Restless(), []
    module.conv.register_forward_hook(lambda *_: fired.append("own"))

    def state():
        randomness = [torch.get_rng_state(), module.generator.get_state()]
        tensors = [*module.state_dict().values(), *randomness]
        modes = [each.training for each in module.modules()]
        others = [
            random.getstate(),
            np.random.get_state()[1].tolist(),
            module.calls,
            len(module.log),
        ]
        return [tensor.tolist() for tensor in tensors], modes, others

    before = state()
    with nn.modules.module.register_module_forward_hook(lambda *_: fired.append("global")):
        found = length_map((lambda x: module(x)) if behind_a_function else module, FRAMES)
        assert found(5_000_000) == 4_999_998
    assert state() == before
    # One pass tells that they only watch: a call of each of the four modules.
    assert sorted(fired) == ["global"] * 4 + ["own"]
    module(FRAMES)
    assert fired.count("own") == 2


def test_probes_are_few_and_real_ones_are_small():
    seen = []

    def attend(x):
        seen.append((x.shape[1], type(x) is torch.Tensor))
        return (x @ x.mT).softmax(-1) @ x

    assert length_map(attend, FRAMES)(200_000) == 200_000
    assert len(seen) < 60
    assert max(length for length, real in seen if real) < 3000
