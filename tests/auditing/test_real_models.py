import pytest
import soundfile
import torch
import torchaudio
import transformers
from torch import nn

import lengthwise as lw
from lengthwise import PaddedData, audit
from tests.auditing import zoo

T = torchaudio.transforms
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": (8,) * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def waveforms():
    return PaddedData.from_counts(torch.randn(3, 4000), [4000, 2523, 3377]).cleared()


def faults(module, padded):
    findings = audit(module, padded).findings
    return {each.stage: each.source or each.kind for each in findings if each.kind != "rounding"}


@pytest.mark.parametrize("family", ["Wav2Vec2", "Hubert", "WavLM"])
def test_the_group_norm_of_the_wav2vec_family_is_its_only_fault(family):
    def model(**options):
        config = getattr(transformers, f"{family}Config")(**SMALL, **options)
        return getattr(transformers, f"{family}Model")(config)

    assert faults(model(), waveforms()) == {"feature_extractor.conv_layers.0.layer_norm": "padding"}
    assert faults(model(feat_extract_norm="layer"), waveforms()) == {}


def test_whisper_takes_one_width_and_is_sound():
    sizes = {"d_model": 12, "encoder_layers": 1, "encoder_ffn_dim": 8, "decoder_layers": 0}
    config = transformers.WhisperConfig(**sizes, num_mel_bins=zoo.C, max_source_positions=24)
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    report = audit(encoder, zoo.batch().with_data(zoo.batch().data.mT, time_dim=2))
    assert (report.ok, report.utterances) == (True, 4)
    assert "one width only" in report.notes[0]


def test_the_conformer_leaks_in_its_convolution_and_in_training_in_its_batch_norm():
    model = torchaudio.models.Conformer(zoo.C, 2, 8, 1, 7, dropout=0.1)
    block = "conformer_layers.0.conv_module.sequential"
    assert list(faults(model, zoo.batch())) == [f"{block}.2", f"{block}.3"]
    assert list(faults(model.eval(), zoo.batch())) == [f"{block}.2"]


def test_the_decibel_floor_of_mfcc_comes_from_other_utterances():
    padded = waveforms()
    padded.data[1] *= 1e-4
    found = faults(T.MFCC(n_mfcc=8, melkwargs={"n_mels": 16}), padded)
    assert found == {"MelSpectrogram.spectrogram": "padding", "amplitude_to_DB": "other utterances"}


def test_speechbrains_models():
    from speechbrain.lobes.models.CRDNN import CRDNN
    from speechbrain.lobes.models.Xvector import Xvector

    xvector = Xvector(in_channels=zoo.C, tdnn_channels=[8] * 5, lin_neurons=8).eval()
    assert list(faults(xvector, zoo.batch())) == ["blocks.0", "blocks.3", "blocks.6"]
    sizes = {"cnn_blocks": 1, "cnn_channels": [2], "rnn_layers": 1, "rnn_neurons": 4}
    crdnn = CRDNN(input_size=zoo.C, **sizes, dnn_neurons=4).eval()
    leaky = ["CNN.block_0.conv_1", "CNN.block_0.conv_2", "RNN.rnn.0"]
    assert faults(crdnn, zoo.batch()) == dict.fromkeys(leaky, "padding")


def test_a_speechbrain_recipe_that_reuses_relative_lengths_drifts():
    from speechbrain.lobes.features import Fbank
    from speechbrain.processing.features import InputNormalization

    recipe = zoo.relative(
        lambda m, wav, lengths: m.normalize(m.fbank(wav), lengths),
        fbank=Fbank(),
        normalize=InputNormalization(),
    )
    padded = PaddedData.from_counts(torch.randn(3, 4000), [4000, 2523, 1610]).cleared()
    assert faults(recipe, padded) == {"fbank": "drift"}


def front_ends():
    """By name: a front end, and whether it leaks. All round wrongly for some lengths."""
    from speechbrain.lobes.features import Fbank

    def mel(*convolutions, **options):
        return nn.Sequential(
            T.MelSpectrogram(16000, 400, hop_length=160, n_mels=16, **options), *convolutions
        )

    shapes = [(10, 5), *[(3, 2)] * 4, (2, 2), (2, 2)]
    wav2vec = [nn.Conv1d(1, 1, *shape, bias=False) for shape in shapes]
    return {
        "SpeechBrain Fbank": (Fbank(), False),
        "mel": (mel(), True),
        "mel, not centred": (mel(center=False), False),
        "resampling": (T.Resample(16000, 22050), False),
        "mel and 2 convolutions": (mel(*[nn.Conv1d(16, 16, 3, 2) for _ in range(2)]), True),
        "mel and 3 padded ones": (mel(*[nn.Conv1d(16, 16, 3, 2, 1) for _ in range(3)]), True),
        "wav2vec 2.0 convolutions": (nn.Sequential(nn.Unflatten(1, (1, -1)), *wav2vec), False),
    }


def test_common_front_ends_on_real_speech_agree_with_running_alone(shared_data):
    paths = sorted((shared_data / "fsdd").rglob("*.wav"))[::85]
    wavs = [torch.tensor(soundfile.read(path, dtype="float32")[0]) for path in paths]
    padded = PaddedData(*lw.batch_pad_right([T.Resample(8000, 16000)(wav) for wav in wavs]))
    for name, (module, leaks) in front_ends().items():
        axis = 1 if name in ("SpeechBrain Fbank", "resampling") else 2
        assumed = lw.to_counts(padded.lengths, module.eval()(padded.data).shape[axis])
        alone = [module(wav[None]).shape[axis] for wav in padded.unpad()]
        report = audit(module, padded)
        (rounding,) = [each for each in report.findings if each.kind == "rounding"]
        assert rounding.items == [item for item, n in enumerate(alone) if assumed[item] != n], name
        assert report.ok != leaks, name
