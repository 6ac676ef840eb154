import pytest
import torch

import lengthwise as lw
from lengthwise.errors import ConfigError
from lengthwise.recipes import Wav2Vec2Model


def test_a_pretrained_model_trains_and_equals_its_own_pipeline_on_each_utterance_alone(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "conv_dim": [8] * 7, "vocab_size": 6}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, num_attention_heads=2, **sizes)
    original = transformers.Wav2Vec2ForCTC(config).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor()
    original.save_pretrained(tmp_path)
    extractor.save_pretrained(tmp_path)

    model = Wav2Vec2Model(6, name=str(tmp_path))
    tokens = torch.tensor([1, 2])
    batch = lw.PaddedBatch([{"wav": torch.rand(n), "tokens": tokens} for n in (6000, 2100)])
    model.loss_of(batch).backward()
    assert all((each.grad is not None) == each.requires_grad for each in model.parameters())
    for wav, logits in zip(batch.wav.unpad(), model.eval()(batch.wav).unpad(), strict=True):
        alone = original(**extractor(wav.numpy(), sampling_rate=16000, return_tensors="pt"))
        torch.testing.assert_close(logits, alone.logits[0], atol=1e-4, rtol=1e-4)

    with pytest.raises(ConfigError, match="sample_rate to 16000"):
        Wav2Vec2Model(6, name=str(tmp_path), sample_rate=8000)
