"""Every layout, as its own tools wrote it, against the ids, texts and samples known to be in it."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from lengthwise.data import Corpus
from lengthwise.data.audio import AudioReader

LAYOUTS = {
    "speechbrain_csv": "csv",
    "speechbrain_json": "json",
    "nemo": "json",
    "lhotse_cuts": "lhotse",
    "lhotse_manifests": "lhotse",
    "lhotse_cuts_untrimmed": "lhotse",
    "lhotse_shar": "lhotse_shar",
    "kaldi": "kaldi",
    "kaldi_pipe": "kaldi",
    "fairseq_wav2vec": "fairseq_wav2vec",
    "common_voice": "common_voice",
    "librispeech": "librispeech",
    "fairseq_s2t": "fairseq_s2t",
    "fairseq_s2t_zip": "fairseq_s2t",
    "webdataset": "webdataset",
    "hf_parquet": "parquet",
    "hf_audiofolder": "hf_audiofolder",
}


@pytest.fixture(scope="module")
def expected(shared_data):
    return json.loads((shared_data / "corpora" / "expected.json").read_text(encoding="utf-8"))


def test_no_reference_corpus_is_left_out(expected):
    assert set(expected["corpora"]) == set(LAYOUTS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_path_alone_gives_the_right_utterances(
    layout, expected, shared_data, tmp_path, monkeypatch
):
    if layout == "kaldi_pipe" and not shutil.which("sox"):
        pytest.skip("Its wav.scp runs sox, which is not installed.")
    monkeypatch.chdir(tmp_path)
    entry = expected["corpora"][layout]
    paths = [shared_data / "corpora" / path for path in np.atleast_1d(entry["path"])]
    corpus = Corpus.read(paths, allow_commands=layout == "kaldi_pipe")
    assert corpus.format == LAYOUTS[layout]
    assert "speaker" in corpus.columns or layout not in ("kaldi", "lhotse_cuts", "webdataset")

    rows = corpus.take(range(len(corpus)))
    hashes = {source["id"]: source["pcm16_sha256_16"] for source in expected["sources"]}
    found = zip(rows.ids, rows.texts, rows.durations, rows.sources["wav"], strict=True)
    for (name, text, seconds, source), truth in zip(found, entry["utterances"], strict=True):
        samples = AudioReader(truth["sample_rate"]).read(source)
        assert (name, text) == (truth["id"] or name, truth["text"])
        assert len(samples) == truth["num_samples"]
        assert seconds == pytest.approx(len(samples) / truth["sample_rate"], abs=1e-3)
        if layout != "common_voice":
            pcm = np.round(samples * 32768).astype("<i2").tobytes()
            assert hashlib.sha256(pcm).hexdigest()[:16] == hashes[truth["source"]]
