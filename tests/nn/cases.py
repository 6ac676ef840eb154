"""Every layer, in the configurations that the contract tests run, and inputs for them."""

from dataclasses import dataclass, field

import torch

from lengthwise import PaddedData, nn

RATE = 8000
SAMPLES = [1003, 200, 640, 799]
FRAMES = [23, 1, 14, 8]
SIZE = 8


@dataclass
class Case:
    layer: type
    options: dict = field(default_factory=dict)
    takes: str = "frames"
    # In training mode: draws random numbers; uses statistics of the whole batch.
    random: bool = False
    mixes: bool = False

    def build(self):
        torch.manual_seed(1)
        layer = self.layer(**self.options)
        with torch.no_grad():
            # Fresh scales of 1 and shifts of 0 would hide faults.
            for parameter in layer.parameters():
                parameter.add_(torch.randn(parameter.shape, dtype=torch.float32) / 10)
        return layer

    def counts(self):
        return SAMPLES if self.takes in ("wav", "stereo") else FRAMES

    def utterances(self, counts=None, seed=2):
        """Tensors with time first."""
        rest = {"wav": (), "stereo": (2,), "images": (SIZE, 3), "spectra": (101,)}
        dtype = torch.complex64 if self.takes == "spectra" else torch.float32
        generator = torch.Generator().manual_seed(seed)
        return [
            (torch.randn(count, *rest.get(self.takes, (SIZE,)), generator=generator, dtype=dtype))
            * 0.3
            + 0.1
            for count in counts or self.counts()
        ]

    def batch(self, utterances=None, fill=0.0, extra=0):
        time_dim = 2 if self.takes in ("time_last", "images") else 1
        return pad(utterances or self.utterances(), fill, extra, time_dim)


def pad(utterances, fill=float("nan"), extra=0, time_dim=1):
    counts = [len(each) for each in utterances]
    shape = (len(counts), max(counts) + extra, *utterances[0].shape[1:])
    data = torch.full(shape, fill, dtype=utterances[0].dtype)
    for row, each in zip(data, utterances, strict=True):
        row[: len(each)] = each
    data = data.movedim(1, time_dim).contiguous()
    return PaddedData.from_counts(data, counts, time_dim, ids=[f"u{n}" for n in range(len(counts))])


def assert_close(found, expected, tolerance=1e-5, scale=None):
    """Equal within `tolerance` of the largest expected value."""
    assert found.shape == expected.shape
    assert found.numel(), "an empty result would pass whatever is wrong"
    scale = expected.abs().max() if scale is None else scale
    assert (found - expected).abs().max() <= tolerance * scale


AUDIO = {"sample_rate": RATE}
FEATURES = {"input_size": SIZE}
RECURRENT = {**FEATURES, "hidden_size": 5, "num_layers": 2, "dropout": 0.3}
SUBSAMPLING = {**FEATURES, "output_size": 6}
CONFORMER = {**FEATURES, "num_layers": 1, "num_heads": 2, "kernel_size": 5}

CASES = {
    "fbank": Case(nn.Fbank, {**AUDIO, "top_db": 20.0}, "wav"),
    "fbank_uncentred": Case(nn.Fbank, {**AUDIO, "center": False, "top_db": None}, "wav"),
    "mfcc": Case(nn.MFCC, {**AUDIO, "n_mels": 20, "n_fft": 512, "pad_mode": "constant"}, "wav"),
    "kaldi_fbank": Case(nn.KaldiFbank, {**AUDIO, "dither": 100.0}, "wav", random=True),
    "kaldi_mfcc": Case(nn.KaldiMFCC, {**AUDIO, "snip_edges": False}, "wav"),
    "stft": Case(nn.STFT, AUDIO, "wav"),
    "stft_stereo": Case(nn.STFT, {**AUDIO, "pad_mode": "replicate"}, "stereo"),
    "istft": Case(nn.ISTFT, {**AUDIO, "center": False, "window": "hamming"}, "spectra"),
    "resample": Case(nn.Resample, {"orig_rate": RATE, "new_rate": 11025}, "wav"),
    "resample_stereo": Case(nn.Resample, {"orig_rate": 3, "new_rate": 1}, "stereo"),
    "speed": Case(nn.SpeedPerturb, {"factors": [0.9, 1.1], "probability": 0.9}, "wav", random=True),
    "deltas": Case(nn.Deltas),
    "deltas_kaldi": Case(nn.Deltas, {"kaldi": True}, "time_last"),
    "pad_to": Case(nn.PadTo, {"size": 25}),
    "reverse": Case(nn.Reverse, takes="images"),
    "utterance_norm": Case(nn.UtteranceNorm),
    "utterance_mean": Case(nn.UtteranceNorm, {"variance": False}, "wav"),
    "global_norm": Case(nn.GlobalNorm, FEATURES, mixes=True),
    "batch_norm": Case(nn.BatchNorm, FEATURES, mixes=True),
    "batch_norm_2d": Case(nn.BatchNorm, {**FEATURES, "momentum": None}, "images", mixes=True),
    "group_norm": Case(nn.GroupNorm, {**FEATURES, "num_groups": 2}),
    "instance_norm": Case(nn.InstanceNorm, {**FEATURES, "affine": True}, "time_last"),
    "spec_augment": Case(nn.SpecAugment, {"freq_width": 3}, random=True),
    "time_warp": Case(
        nn.SpecAugment, {"freq_width": 2, "time_warp": 4, "fill": "mean"}, "time_last", random=True
    ),
    "mean_pooling": Case(nn.MeanPooling, takes="time_last"),
    "statistics_pooling": Case(nn.StatisticsPooling),
    "attentive_pooling": Case(nn.AttentivePooling, {**FEATURES, "hidden_size": 4}),
    "lstm": Case(nn.LSTM, RECURRENT, random=True),
    "gru": Case(nn.GRU, {**FEATURES, "hidden_size": 5}, "time_last"),
    "subsampling": Case(nn.ConvSubsampling, SUBSAMPLING),
    "subsampling_2d": Case(nn.ConvSubsampling, {**SUBSAMPLING, "kind": "2d", "factor": 8}),
    "conformer": Case(nn.Conformer, {**CONFORMER, "num_layers": 2}, random=True),
    "conformer_batch": Case(
        nn.Conformer, {**CONFORMER, "conv_norm": "batch", "dropout": 0.0}, mixes=True
    ),
}
