import pytest
import torch

from tests.nn.cases import assert_close, pad

transformers = pytest.importorskip("transformers")
whisper = pytest.importorskip("examples.whisper")


def test_the_features_and_their_mask_are_whispers_own():
    waves = [torch.randn(16000) / 5, torch.randn(9601) / 500]
    theirs = transformers.WhisperFeatureExtractor()(
        [wave.numpy() for wave in waves],
        sampling_rate=16000,
        return_attention_mask=True,
        return_tensors="pt",
    )
    ours = whisper.WhisperFeatures()(pad(waves))
    assert_close(ours.data, theirs.input_features, 5e-5)
    assert torch.equal(ours.mask(), theirs.attention_mask.bool())


@pytest.fixture
def miniature(tmp_path):
    """Whisper's tokenizer and settings with a tiny random network for 4 seconds of audio."""
    name = "openai/whisper-tiny"
    try:
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
        generation = transformers.GenerationConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"needs to download the tokenizer of {name}")
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    both = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    config = transformers.WhisperConfig(d_model=8, max_source_positions=200, **both)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = generation
    model.save_pretrained(tmp_path)
    return str(tmp_path)


def test_it_trains_on_whispers_own_loss_without_the_prefix(miniature, monkeypatch):
    train, losses = whisper.Whisper.training_step, []

    def compared(model, batch):
        labels = batch.tokens_eos.cleared(-100).data.clone()
        labels[:, :3] = -100
        prefix = batch.tokens_bos.data[0, :4].tolist()
        assert prefix == [50258, 50259, 50359, 50363]
        features = model.features(batch.wav).data
        theirs = model.whisper(features, decoder_input_ids=batch.tokens_bos.data, labels=labels)
        losses.append(train(model, batch))
        assert_close(losses[-1], theirs.loss)
        return losses[-1]

    monkeypatch.setattr(whisper.Whisper, "training_step", compared)
    whisper.main(["--model", miniature, "--steps", "2", "--val-batches", "1"])
    assert len(losses) == 2
