"""Exported files against running alone, in a process that cannot import lengthwise."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

import lengthwise as lw
from benchmarks import exported
from benchmarks.architectures import batch
from lengthwise import PaddedData
from lengthwise.errors import ConfigError, ExportError, LengthError, SealError


class Foreign(nn.Module):
    """Someone else's model, with their habits."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 4, 5, 2, 1), nn.GroupNorm(1, 4)
        self.rnn = nn.GRU(4, 2, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        real = torch.arange(int(lengths.max().item())).expand(len(x), -1) < lengths[:, None]
        states, _ = self.rnn(self.norm(self.conv((x * real[..., None]).mT)).mT)
        pooled = nn.functional.adaptive_avg_pool1d(states.mT, 1)
        return pooled.squeeze(1).squeeze(2)  # the first does nothing, in torch


def front_end():
    layers = (
        lw.nn.Fbank(8000, n_mels=4),
        lw.nn.UtteranceNorm(),
        lw.nn.LSTM(4, 2, bidirectional=False),
    )
    return lw.Chain(*layers, lambda x: x.mT, nn.Conv1d(2, 2, 3, 2)).train()


def assert_as_alone(outputs, module, padded):
    for row, each in enumerate(padded.unpad()):
        alone = module(PaddedData(each[None], [1.0], padded.time_dim))
        found = outputs[0][row]
        if isinstance(alone, PaddedData):
            found = found.narrow(alone.time_dim - 1, 0, int(outputs[1][row]))
        torch.testing.assert_close(found, alone.data[0], atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_both_formats_run_elsewhere_at_other_sizes_and_refuse_wrong_counts(tmp_path):
    pytest.importorskip("onnxruntime")
    chain, foreign = front_end(), lw.seal_(lw.WithCounts(Foreign())).module
    wavs = [batch(counts).cleared(torch.nan) for counts in ([9000], [700, 3001, 555, 2999])]
    frames = [batch(counts, 4) for counts in ([211], [9, 77, 40, 76])]
    lw.export(foreign, batch([50], 4), tmp_path / "foreign.onnx")
    batches = {"foreign.onnx": frames}
    for suffix in (".pt2", ".onnx"):
        taken = lw.export(chain, batch([2000, 1500]), tmp_path / f"chain{suffix}")
        batches[f"chain{suffix}"] = wavs
        run = exported.loaded(tmp_path / f"chain{suffix}")
        for counts in ([900, taken[0] - 1], [901, 900]):
            with pytest.raises(
                Exception, match="Every count has to be from|Guard failed|out of data bounds"
            ):
                run(torch.randn(2, 900), torch.tensor(counts))
    assert chain.training and {path.name for path in tmp_path.iterdir()} == set(batches)
    torch.save({k: [(p.data, p.counts) for p in v] for k, v in batches.items()}, tmp_path / "in")
    command = [sys.executable, exported.__file__, "in", "out", *batches]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    for name, results in torch.load(tmp_path / "out").items():
        module = chain.eval() if "chain" in name else foreign.eval()
        for outputs, padded in zip(results, batches[name], strict=True):
            assert_as_alone(outputs, module, padded)


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def looked_up(x):
    """As transformers makes some of its masks."""
    gains = x.new_ones(2)
    with TransformGetItemToIndex():
        found = torch.vmap(lambda at: gains[at])(torch.arange(2))
    return x * found[:, None]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.fft.fft(x).real, "runs on each utterance alone"),
        (lambda x: x * 2 if x[0, 0, 0] > 9 else x, "decides on a tensor's values"),
        (lambda x: x * torch.tensor([1.0] * x.shape[2]), "takes the width for a constant"),
        (lambda x: x * torch.tensor([1.0] * x.shape[0])[:, None, None], "on the batch size"),
        (looked_up, "torch cannot save"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_layer_and_leaves_no_file(function, cause, tmp_path):
    model, path = nn.Sequential(nn.Conv1d(2, 2, 1), Step(function)), tmp_path / "model.pt2"
    path.write_text("the last good one")
    with pytest.raises(ExportError, match=rf"layer '1' \(Step\) of Sequential: .*{cause}"):
        lw.export(model, batch([40, 30], 2, time_dim=2), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "the last good one"


def test_a_chain_that_leaks_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"layer '0' \(GroupNorm\).*Seal it"):
        lw.export(lw.Chain(nn.GroupNorm(1, 2)), batch([40, 30], 2, time_dim=2), tmp_path / "a.pt2")
    with pytest.raises(ConfigError, match=r"writes \.pt2 or \.onnx"):
        lw.export(front_end(), batch([900]), tmp_path / "a.pt")


def test_it_is_of_eval_mode_whatever_that_means_to_the_module(tmp_path):
    class Pool(nn.MaxPool1d):
        def train(self, mode=True):
            self.gain = 3.0 if mode else 1.0
            return super().train(mode)

        def forward(self, x):
            return self.gain * super().forward(x)

    model, padded = Pool(3, 2, 1).train(), batch([77, 12], 2, time_dim=2)
    lw.export(model, batch([40], 2, time_dim=2), tmp_path / "a.pt2")
    assert model.training and model.gain == 3
    outputs = exported.loaded(tmp_path / "a.pt2")(padded.data, padded.counts)
    assert_as_alone(outputs, lw.Chain(model.eval()), padded)


def test_a_branch_on_the_width_limits_what_the_file_takes(tmp_path):
    model = Step(lambda x: x + 1 if 10 <= x.shape[1] <= 120 else x)
    assert lw.export(lw.Chain(model), batch([50]), tmp_path / "a.pt2") == range(10, 121)
    with pytest.raises((AssertionError, RuntimeError), match="120"):
        exported.loaded(tmp_path / "a.pt2")(torch.ones(1, 121), torch.tensor([50]))


@pytest.mark.parametrize("wrap", [lw.Chain, lw.seal, lambda conv: lw.Chain(lw.seal_(conv))])
def test_the_users_own_export_is_right_or_refused(wrap):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = wrap(nn.Conv1d(2, 2, 5, 2, 1)).eval()

        def forward(self, data, counts):
            output = self.inner(PaddedData.from_counts(data, counts, 2))
            return output.data, output.counts

    model, padded, free = Plain(), batch([40, 30, 9], 2, time_dim=2), torch.export.Dim.AUTO
    given, shapes = (padded.data, padded.counts), ({0: free, 2: free}, {0: free})
    with pytest.raises((LengthError, SealError), match="Run it on one batch first"):
        torch.export.export(model, given, dynamic_shapes=shapes)
    model(*given)
    program = torch.export.export(model, given, dynamic_shapes=shapes)
    assert "lengthwise" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
    other = batch([17, 71], 2, time_dim=2)
    assert_as_alone(program.module()(other.data, other.counts), model.inner, other)
    with pytest.raises(RuntimeError, match="needs at least 3 steps"):
        program.module()(other.data, torch.tensor([2, 71]))
    if hasattr(torch.jit, "trace"):
        with pytest.raises(LengthError, match="legacy ONNX"), pytest.warns(Warning):
            torch.jit.trace(model, given)
