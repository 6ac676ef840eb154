"""A dozen rows of the table of architectures, and the cases that once went wrong among them."""

import pytest
import torch

import lengthwise as lw
from benchmarks.architectures import ARCHITECTURES, architecture
from benchmarks.encoders import batches, error, rung

pytestmark = pytest.mark.filterwarnings("ignore:Sealed")

RUNGS = {
    "wav2vec 2.0, weighted layers (transformers)": "masked",
    "WavLM (transformers)": "masked",
    "Wav2Vec2-BERT (transformers)": "untouched",
    "Whisper (transformers)": "masked",
    "Speech2Text (transformers)": "masked",
    "SEW (transformers)": "alone: `encoder`",
    "EnCodec, not causal (transformers)": "masked",
    "Mimi, encoder (transformers)": "masked",
    "VITS, text encoder (transformers)": "untouched",
    "VITS (transformers)": "alone: the whole",
    "Conformer (torchaudio)": "masked",
    "Emformer (torchaudio)": "alone: the whole",
    "CRDNN (SpeechBrain)": "masked",
    "x-vector (SpeechBrain)": "masked",
    "ECAPA-TDNN (SpeechBrain)": "masked",
    "MetricGAN (SpeechBrain)": "alone: `blstm`",
}


def test_the_table_is_large_enough():
    assert len(ARCHITECTURES) >= 60


@pytest.mark.parametrize("name", RUNGS)
def test_sealed_it_equals_running_alone(name):
    module, given = architecture(name)
    sealed = lw.seal(module)
    assert max(error(sealed, module, each) for each in batches(given)) <= 1e-4
    assert rung(sealed.repairs) == RUNGS[name]


def test_the_oracle_of_the_table_can_fail():
    module, given = architecture("Conformer (torchaudio)")
    assert error(lw.Chain(module), module, given.batch()) > 1e-2


@pytest.mark.parametrize("name", ["Nemotron", "Wav2Vec2-BERT, adapter"])
def test_a_mask_or_counts_with_another_meaning_are_no_drift(name):
    if name == "Nemotron":
        pytest.importorskip("transformers.models.nemotron_asr_streaming")
    module, given = architecture(f"{name} (transformers)")
    report = lw.audit(module, given.batch())
    assert report.utterances == 4
    assert "drift" not in [finding.kind for finding in report.findings]


@pytest.mark.parametrize("name", ["VITS", "FastSpeech 2"])
def test_a_model_that_predicts_durations_can_be_audited(name):
    module, given = architecture(f"{name} (transformers)")
    assert "leak" in [finding.kind for finding in lw.audit(module, given.batch()).findings]


def test_hooks_that_transformers_installed_before_sealing_are_kept():
    module, given = architecture("wav2vec 2.0, weighted layers (transformers)")
    with torch.no_grad():
        module(given.batch().data)
    assert error(lw.seal(module, fallback=False), module, given.batch()) <= 1e-4
