"""Small configurations of published architectures, with random weights, and batches for them.

Each entry of `ARCHITECTURES` builds a module and says what one utterance of its input looks like.
"""

import importlib
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import lengthwise as lw

SAMPLES = [9000, 7777, 6100, 4803]
FRAMES = [83, 70, 57, 46]
BINS = 24
# Whichever of these a configuration of transformers has, it gets.
SMALL = {
    **dict.fromkeys(
        ("hidden_size", "d_model", "intermediate_size", "encoder_ffn_dim", "ffn_dim"), 32
    ),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "encoder_num_hidden_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "encoder_attention_heads"), 2),
    **dict.fromkeys(
        ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"), BINS
    ),
    **dict.fromkeys(("subsampling_conv_channels", "conv_channels", "classifier_proj_size"), 16),
    "decoder_attention_heads": 2,
    "head_dim": 16,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "codebook_size": 16,
    "num_filters": 4,
}


def batch(counts, *features, time_dim=1):
    data = torch.randn(len(counts), max(counts), *features).movedim(1, time_dim)
    return lw.PaddedData.from_counts(data.contiguous(), counts, time_dim).cleared()


@dataclass(frozen=True)
class Input:
    counts: list
    features: tuple = ()
    time_dim: int = 1
    vocabulary: int = 0

    def batch(self, counts=None):
        padded = batch(counts or self.counts, *self.features, time_dim=self.time_dim)
        if self.vocabulary:
            return padded.with_data(
                torch.randint_like(padded.data, 1, self.vocabulary).long()
            ).cleared()
        return padded


WAV, CHANNEL = Input(SAMPLES), Input(SAMPLES, (1,), 2)
SHORT_WAV, SHORT_CHANNEL = Input([2000, 1777, 1410, 1003]), Input([2000, 1777, 1410, 1003], (1,), 2)
FEATURES, BINS_FIRST = Input(FRAMES, (BINS,)), Input(FRAMES, (BINS,), 2)
TOKENS = Input([31, 26, 19, 12], vocabulary=30)


class Through(nn.Module):
    """A model with the glue that its caller would write."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def hf(package, name, config=None, part="", **options):
    source = importlib.import_module(f"transformers.models.{package}.modeling_{name_of(package)}")
    model = getattr(source, name)
    config = getattr(source, config) if config else model.config_class
    defaults = vars(config())
    small = {key: value for key, value in SMALL.items() if key in defaults}
    if "conv_dim" in defaults:
        small["conv_dim"] = [16] * len(defaults["conv_dim"])
    return model(config(**{**small, **options})).get_submodule(part)


def name_of(package):
    return "data2vec_audio" if package == "data2vec" else package


def build(path, *args, **options):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(*args, **options)


def sb(path, *args, **options):
    return build(f"speechbrain.{path}", *args, **options)


def ta(path, *args, **options):
    return build(f"torchaudio.{path}", *args, **options)


def self_supervised(family, **options):
    return hf(family.lower(), f"{family}Model", **options), batch(SAMPLES)


def whisper():
    """Its encoder takes one size only, so every caller pads up to it."""
    encoder = hf("whisper", "WhisperEncoder", max_source_positions=100)
    return Through(encoder, lambda model, x: model(nn.functional.pad(x, (0, 200 - x.shape[2]))))


def torchaudio_wav2vec2(builder, **options):
    convolutions = [(16, 10, 5), *[(16, 3, 2)] * 4, (16, 2, 2), (16, 2, 2)]
    sizes = {"embed_dim": 32, "pos_conv_kernel": 16, "pos_conv_groups": 2, "num_layers": 2}
    sizes |= {"num_heads": 2, "ff_interm_features": 32, "layer_norm_first": False, **options}
    rates = (
        "projection_dropout",
        "attention_dropout",
        "ff_interm_dropout",
        "dropout",
        "layer_drop",
    )
    return ta(
        f"models.{builder}",
        extractor_mode="group_norm",
        extractor_conv_layer_config=convolutions,
        extractor_conv_bias=False,
        aux_num_out=None,
        **{f"encoder_{key}": value for key, value in {**sizes, **dict.fromkeys(rates, 0)}.items()},
    )


def asr_encoder(kind, attention):
    sizes = {
        "d_model": 32,
        "nhead": 2,
        "num_encoder_layers": 2,
        "num_decoder_layers": 0,
        "d_ffn": 32,
    }
    sizes |= {"kernel_size": 7, "csgu_linear_units": 32, "normalize_before": True, "causal": False}
    model = sb(
        "lobes.models.transformer.TransformerASR.TransformerASR",
        10,
        BINS,
        encoder_module=kind,
        attention_type=attention,
        **sizes,
    )
    return lw.WithRelative(
        sb("lobes.models.transformer.TransformerASR.EncoderWrapper", model), "wav_lens"
    )


def dual_path(block):
    blocks = [sb(f"lobes.models.dual_path.{block[0]}", *block[1:]) for _ in range(2)]
    masks = sb("lobes.models.dual_path.Dual_Path_Model", 16, 16, *blocks, K=20)
    parts = nn.ModuleList([sb("lobes.models.dual_path.Encoder", 16, 16), masks])
    return Through(parts, lambda model, x: model[1](model[0](x))[0])


CODEC = {"hidden_size": 16}
MIMI = {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "upsample_groups": 32}
MIMI |= {"num_quantizers": 2, "upsampling_ratios": [4, 3, 2]}
DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "n_codebooks": 2}
VOCODER = {"model_in_dim": BINS, "upsample_initial_channel": 32, "upsample_rates": [4, 2]}
VOCODER |= {"upsample_kernel_sizes": [8, 4], "resblock_kernel_sizes": [3, 7]}
VITS = {"flow_size": 16, "spectrogram_bins": 9, "upsample_initial_channel": 32, "noise_scale": 0.0}
VITS |= {"upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4], "noise_scale_duration": 0.0}
VITS |= {"prior_encoder_num_flows": 2, "duration_predictor_num_flows": 2}
FASTSPEECH = {"encoder_linear_units": 32, "decoder_linear_units": 32, "decoder_layers": 1}
FASTSPEECH |= {f"{part}_predictor_channels": 16 for part in ("duration", "energy", "pitch")}
SEAMLESS = {"speech_encoder_layers": 2, "speech_encoder_attention_heads": 2}
SEAMLESS |= {"speech_encoder_intermediate_size": 32}
HEADS = {f"encoder_num_{kind}_heads": 2 for kind in ("attention", "key_value")}
VIBE = {"downsampling_ratios": (2, 4, 5), "depths": (1, 1, 1, 1)}
GRANITE = {"input_dim": BINS, "num_layers": 2, "hidden_dim": 32, "num_heads": 2, "dim_head": 16}
XVECTOR = {"tdnn_dim": [16] * 5, "xvector_output_dim": 8, "tdnn_dilation": [1] * 5}
P = partial

TRANSFORMERS = {
    "wav2vec 2.0": (P(hf, "wav2vec2", "Wav2Vec2Model"), WAV),
    "wav2vec 2.0, layer norm": (
        P(hf, "wav2vec2", "Wav2Vec2Model", feat_extract_norm="layer", do_stable_layer_norm=True),
        WAV,
    ),
    "wav2vec 2.0, adapter": (P(hf, "wav2vec2", "Wav2Vec2Model", add_adapter=True), WAV),
    "wav2vec 2.0, CTC": (P(hf, "wav2vec2", "Wav2Vec2ForCTC"), WAV),
    "wav2vec 2.0, classifier": (P(hf, "wav2vec2", "Wav2Vec2ForSequenceClassification"), WAV),
    "wav2vec 2.0, weighted layers": (
        P(hf, "wav2vec2", "Wav2Vec2ForAudioFrameClassification", use_weighted_layer_sum=True),
        WAV,
    ),
    "wav2vec 2.0 Conformer": (P(hf, "wav2vec2_conformer", "Wav2Vec2ConformerModel"), WAV),
    "wav2vec 2.0 Conformer, rotary": (
        P(
            hf,
            "wav2vec2_conformer",
            "Wav2Vec2ConformerForCTC",
            position_embeddings_type="rotary",
            vocab_size=9,
        ),
        WAV,
    ),
    "Wav2Vec2-BERT": (P(hf, "wav2vec2_bert", "Wav2Vec2BertModel"), FEATURES),
    "Wav2Vec2-BERT, adapter": (
        P(hf, "wav2vec2_bert", "Wav2Vec2BertModel", add_adapter=True),
        FEATURES,
    ),
    "HuBERT": (P(hf, "hubert", "HubertModel"), WAV),
    "WavLM": (P(hf, "wavlm", "WavLMModel"), WAV),
    "WavLM, x-vector": (P(hf, "wavlm", "WavLMForXVector", **XVECTOR), WAV),
    "data2vec": (P(hf, "data2vec", "Data2VecAudioModel", num_conv_pos_embeddings=2), WAV),
    "UniSpeech": (P(hf, "unispeech", "UniSpeechModel"), WAV),
    "UniSpeech-SAT": (P(hf, "unispeech_sat", "UniSpeechSatForCTC"), WAV),
    "SEW": (P(hf, "sew", "SEWModel"), WAV),
    "SEW-D": (P(hf, "sew_d", "SEWDModel"), WAV),
    "Whisper": (whisper, BINS_FIRST),
    "Speech2Text": (P(hf, "speech_to_text", "Speech2TextEncoder", init_std=0.2), FEATURES),
    "SpeechT5, speech encoder": (P(hf, "speecht5", "SpeechT5EncoderWithSpeechPrenet"), WAV),
    "SpeechT5, text encoder": (P(hf, "speecht5", "SpeechT5EncoderWithTextPrenet"), TOKENS),
    "SeamlessM4T": (P(hf, "seamless_m4t", "SeamlessM4TSpeechEncoder", **SEAMLESS), FEATURES),
    "SeamlessM4T v2": (
        P(hf, "seamless_m4t_v2", "SeamlessM4Tv2SpeechEncoder", **SEAMLESS),
        FEATURES,
    ),
    "Moonshine": (P(hf, "moonshine", "MoonshineEncoder", **HEADS), WAV),
    "Parakeet": (P(hf, "parakeet", "ParakeetEncoder"), FEATURES),
    "Nemotron": (P(hf, "nemotron_asr_streaming", "NemotronAsrStreamingEncoder"), FEATURES),
    "LASR": (P(hf, "lasr", "LasrEncoder", conv_kernel_size=8), FEATURES),
    "Granite Speech": (
        P(
            hf,
            "granite_speech",
            "GraniteSpeechCTCEncoder",
            "GraniteSpeechEncoderConfig",
            context_size=20,
            **GRANITE,
        ),
        FEATURES,
    ),
    "EnCodec, encoder": (P(hf, "encodec", "EncodecModel", part="encoder", **CODEC), CHANNEL),
    "EnCodec, not causal": (
        P(
            hf,
            "encodec",
            "EncodecModel",
            part="encoder",
            use_causal_conv=False,
            norm_type="time_group_norm",
            **CODEC,
        ),
        CHANNEL,
    ),
    "EnCodec, decoder": (
        P(hf, "encodec", "EncodecModel", part="decoder", **CODEC),
        Input([31, 26, 19, 12], (16,), 2),
    ),
    "Mimi, encoder": (P(hf, "mimi", "MimiModel", part="encoder", **MIMI), SHORT_CHANNEL),
    "Mimi, decoder": (P(hf, "mimi", "MimiModel", part="decoder", **MIMI), Input(FRAMES, (32,), 2)),
    "Mimi, codes": (P(hf, "mimi", "MimiModel", **MIMI), SHORT_CHANNEL),
    "DAC, encoder": (P(hf, "dac", "DacModel", part="encoder", **DAC), CHANNEL),
    "DAC, decoder": (
        P(hf, "dac", "DacModel", part="decoder", **DAC),
        Input([21, 16, 13, 9], (32,), 2),
    ),
    "VibeVoice, encoder": (
        P(hf, "vibevoice_acoustic_tokenizer", "VibeVoiceAcousticTokenizerEncoderModel", **VIBE),
        SHORT_CHANNEL,
    ),
    "HiFi-GAN (SpeechT5)": (
        P(hf, "speecht5", "SpeechT5HifiGan", resblock_dilation_sizes=[[1, 3]] * 2, **VOCODER),
        FEATURES,
    ),
    "VITS, text encoder": (
        lambda: TextEncoder(hf("vits", "VitsModel", part="text_encoder", **VITS)),
        TOKENS,
    ),
    "VITS": (P(hf, "vits", "VitsModel", **VITS), TOKENS),
    "FastSpeech 2": (
        P(hf, "fastspeech2_conformer", "FastSpeech2ConformerModel", **FASTSPEECH),
        TOKENS,
    ),
}


class TextEncoder(nn.Module):
    """VITS's own call of its text encoder."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens, attention_mask):
        return self.encoder(tokens, attention_mask[..., None].float(), attention_mask)


TASNET = {"enc_num_feats": 16, "msk_num_feats": 8, "msk_num_hidden_feats": 16, "msk_num_layers": 3}
TORCHAUDIO = {
    "Conformer": (P(ta, "models.Conformer", BINS, 2, 32, 2, 15), FEATURES),
    "Conformer, group norm": (
        P(ta, "models.Conformer", BINS, 2, 32, 2, 7, use_group_norm=True),
        FEATURES,
    ),
    "Emformer": (P(ta, "models.Emformer", BINS, 2, 32, 2, 4, right_context_length=1), FEATURES),
    "wav2vec 2.0": (P(torchaudio_wav2vec2, "wav2vec2_model"), WAV),
    "WavLM": (
        lambda: Through(
            torchaudio_wav2vec2("wavlm_model", num_buckets=16, max_distance=40), nn.Module.__call__
        ),
        WAV,
    ),
    "DeepSpeech": (P(ta, "models.DeepSpeech", BINS, 16, 9), Input(FRAMES, (1, BINS), 2)),
    "Wav2Letter": (P(ta, "models.Wav2Letter", 9, "mfcc", BINS), BINS_FIRST),
    "Conv-TasNet": (P(ta, "models.ConvTasNet", msk_num_stacks=1, **TASNET), SHORT_CHANNEL),
    "Hybrid Demucs": (P(ta, "models.HDemucs", ["a", "b"], 1, 4, nfft=256, depth=4), SHORT_CHANNEL),
    "SQUIM": (P(ta, "models.squim_objective_model", 16, 16, 16, 2, 8, 1, "LSTM", 11), SHORT_WAV),
    "WaveRNN, upsampler": (
        P(ta, "models.wavernn.UpsampleNetwork", [2, 3], 2, BINS, 16, 16),
        BINS_FIRST,
    ),
    "MFCC": (P(ta, "transforms.MFCC", n_mfcc=8, melkwargs={"n_mels": BINS}), WAV),
}

CRDNN = {"cnn_channels": (4, 4), "rnn_neurons": 8, "rnn_layers": 2, "dnn_neurons": 16}
ECAPA = {"channels": [16] * 4 + [48], "attention_channels": 8, "se_channels": 8, "lin_neurons": 8}
SHAPE = (2, 50, BINS)
SPEECHBRAIN = {
    "CRDNN": (
        P(sb, "lobes.models.CRDNN.CRDNN", input_shape=SHAPE, time_pooling=True, **CRDNN),
        FEATURES,
    ),
    "x-vector": (
        P(
            sb,
            "lobes.models.Xvector.Xvector",
            in_channels=BINS,
            tdnn_channels=[16] * 5,
            lin_neurons=8,
        ),
        FEATURES,
    ),
    "ECAPA-TDNN": (P(sb, "lobes.models.ECAPA_TDNN.ECAPA_TDNN", BINS, **ECAPA), FEATURES),
    "ResNet": (
        P(sb, "lobes.models.ResNet.ResNet", BINS, channels=[8, 8, 8, 8], lin_neurons=8),
        FEATURES,
    ),
    "convolutional front end": (
        P(
            sb,
            "lobes.models.convolution.ConvolutionFrontEnd",
            SHAPE,
            2,
            1,
            out_channels=(4, 4),
            strides=(2, 2),
        ),
        FEATURES,
    ),
    "Transformer": (P(asr_encoder, "transformer", "regularMHA"), FEATURES),
    "Conformer": (P(asr_encoder, "conformer", "RelPosMHAXL"), FEATURES),
    "Conformer, rotary": (P(asr_encoder, "conformer", "RoPEMHA"), FEATURES),
    "Branchformer": (P(asr_encoder, "branchformer", "RelPosMHAXL"), FEATURES),
    "ContextNet": (
        P(
            sb,
            "lobes.models.ContextNet.ContextNet",
            SHAPE,
            16,
            [16] * 3,
            num_blocks=3,
            num_layers=2,
            inner_dim=4,
            strides=[1, 2, 1],
            residuals=[True] * 3,
        ),
        FEATURES,
    ),
    "ESPnet's VGG": (
        P(
            sb,
            "lobes.models.ESPnetVGG.ESPnetVGG",
            SHAPE,
            cnn_channels=[4, 4],
            rnn_layers=1,
            rnn_neurons=8,
            projection_neurons=8,
        ),
        FEATURES,
    ),
    "LiGRU": (P(sb, "nnet.RNN.LiGRU", 8, SHAPE, bidirectional=True), FEATURES),
    "SincNet": (P(sb, "nnet.CNN.SincConv", 8, 65, in_channels=1, stride=4), SHORT_WAV),
    "wav2vec 2.0 latents": (P(sb, "lobes.models.wav2vec.W2VLatentExtractor", [16] * 7), WAV),
    "Fbank with deltas": (P(sb, "lobes.features.Fbank", deltas=True, n_mels=BINS), WAV),
    "MetricGAN": (P(sb, "lobes.models.MetricGAN.EnhancementGenerator", BINS), FEATURES),
    "HiFi-GAN": (
        P(
            sb,
            "lobes.models.HifiGAN.HifiganGenerator",
            BINS,
            1,
            "1",
            [[1, 3, 5]],
            [3],
            [8, 4],
            16,
            [4, 2],
        ),
        BINS_FIRST,
    ),
    "SepFormer": (P(dual_path, ("SBTransformerBlock", 1, 16, 2, 16)), SHORT_WAV),
    "dual-path RNN": (P(dual_path, ("SBRNNBlock", 16, 8, 1)), SHORT_WAV),
}

ARCHITECTURES = {
    f"{name} ({library})": entry
    for library, entries in (
        ("transformers", TRANSFORMERS),
        ("torchaudio", TORCHAUDIO),
        ("SpeechBrain", SPEECHBRAIN),
    )
    for name, entry in entries.items()
}


@torch.no_grad()
def architecture(name):
    """The module in eval mode, and its `Input`. Constant or tiny weights would hide leaks."""
    torch.manual_seed(0)
    make, given = ARCHITECTURES[name]
    module = make().eval()
    codebooks = [buffer for key, buffer in module.named_buffers() if key.endswith("embed_sum")]
    for weight in (*module.parameters(), *codebooks):
        if (weight == weight.flatten()[0]).all():
            weight.add_(0.1 * torch.randn_like(weight))
        elif weight.ndim > 1 and weight.std() < (usual := (2 * weight[0].numel()) ** -0.5):
            weight.mul_(usual / weight.std())
    for inner in module.modules():
        if type(inner).__name__ == "StatisticsPooling":  # it adds noise, even in eval mode
            inner._get_gauss_noise = lambda shape, device: 0
    return module, given
