import numpy as np
import pytest
import soundfile

import lengthwise as lw
from lengthwise.callbacks import LeakCheck, LengthCheck
from lengthwise.errors import LengthError
from lengthwise.recipes import CTCModel
from tests.callbacks import foreign

FILES = [(16000, 0.9), (22050, 0.71), (8000, 0.83), (44100, 0.52)]


def data(folder, stated=None, texts=("ab", "ba", "a", "b"), batch_size=4):
    lines = ["ID,duration,wav,wrd"]
    for at, ((rate, seconds), text) in enumerate(zip(FILES, texts, strict=True)):
        noise = np.random.default_rng(at).uniform(-0.5, 0.5, int(rate * seconds))
        soundfile.write(folder / f"{at}.wav", noise, rate)
        lines.append(f"utt{at},{(stated or {}).get(at, seconds)},{at}.wav,{text}")
    (folder / "train.csv").write_text("\n".join(lines))
    return lw.SpeechDataModule(
        train=str(folder / "train.csv"), sample_rate=8000, batch_size=batch_size
    )


def model(module, kind=CTCModel, **options):
    return kind(module.vocab_size, sample_rate=8000, **options)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_the_reference_model_on_mixed_rates_draws_no_warning(tmp_path, precision):
    module, checks = data(tmp_path), [LengthCheck("raise"), LeakCheck("raise")]
    assert foreign.fit(model(module), checks, module, precision=precision) == []
    assert checks[0].report.utterances == 4


def test_a_wrong_stated_duration_is_drift(tmp_path):
    module, check = data(tmp_path, stated={2: 1.0}), LengthCheck()
    foreign.fit(model(module), [check], module)
    (finding,) = check.findings
    assert (finding.stage, finding.ids) == ("manifest", ["utt2"])
    assert list(finding.counts.values()) == [(8000, 6640)]


def test_counts_that_do_not_follow_from_the_files_are_drift(tmp_path):
    class Trimming(CTCModel):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch.wav = batch.wav.with_data(batch.wav.data, counts=batch.wav.counts - 5)
            return batch

    module, check = data(tmp_path), LengthCheck()
    foreign.fit(model(module, Trimming), [check], module)
    assert foreign.found(check) == [("drift", "loader")]


def test_too_few_frames_anywhere_in_the_corpus_are_reported_before_the_first_update(tmp_path):
    # At 100 / 6 frames a second, utt2 has 14 frames, which is just enough, and utt3 has 9.
    module = data(tmp_path, texts=["a", "b", "ab" * 7, "aabbaab"], batch_size=2)
    ctc = model(module, strides=[3, 2], on_infeasible="skip")
    warned = foreign.fit(ctc, [LengthCheck()], module, max_steps=1)
    assert len(warned) == 1
    assert "in 1 of 4 training utterances: 'utt3' has 9 and needs 10" in warned[0]


def test_the_warning_precedes_the_losss_own_error(tmp_path):
    module = data(tmp_path, texts=["a", "b", "a", "ab" * 30])
    with pytest.warns(UserWarning, match="too few frames.*utt3"), pytest.raises(LengthError):
        foreign.trainer([LengthCheck()]).fit(model(module), module)
