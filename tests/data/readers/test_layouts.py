import json
import random
import warnings

import numpy as np
import pytest

from lengthwise.data import Corpus
from lengthwise.data.audio import AudioReader
from lengthwise.data.corpus import index
from lengthwise.errors import CorpusError
from tests.data.readers import layouts
from tests.data.readers.layouts import COUNTS, LAYOUTS, RATE, TEXTS
from tests.data.readers.samples import samples
from tests.data.readers.test_as_people_save_them import SAVINGS
from tests.data.readers.test_bad_input import ROUNDS, mutated

strict = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*its ids repeat")

BINARY = (".wav", ".flac", ".sph", ".tar", ".ark", ".parquet", ".arrow")
# These have no text files, or only the same as another layout.
NOT_MUTATED = {"voxceleb", "speech_commands", "vctk_092", "timit with copies", "gigaspeech"}


def assert_is_right(corpus, name, speakers):
    corpus = corpus[np.argsort(corpus.durations)]
    reader = AudioReader(RATE)
    for row, count in zip(corpus, COUNTS, strict=True):
        np.testing.assert_array_equal(reader.read(row["wav"]) * 32768, samples(count))
    np.testing.assert_allclose(corpus.durations * RATE, COUNTS)
    assert corpus.take(range(4)).texts == layouts.OTHER_TEXTS.get(name, TEXTS)
    if speakers:
        assert list(corpus.values("speaker")) == [speakers[n // 2] for n in range(4)]


@strict
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_by_its_path_by_its_format_and_from_the_index(name, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MIN_ROWS", 1)
    path, speakers = LAYOUTS[name](tmp_path / "corpus é")
    first = Corpus.read(path)
    for corpus in (first, Corpus.read(path), Corpus.read(path, format=first.format)):
        assert_is_right(corpus, name, speakers)
        assert corpus.dropped == first.dropped


@strict
@pytest.mark.parametrize("name", LAYOUTS)
def test_encodings_and_line_ends_change_nothing(name, tmp_path):
    path, speakers = LAYOUTS[name](tmp_path)
    files = (p for p in tmp_path.rglob("*") if p.is_file() and p.suffix.lower() not in BINARY)
    texts = {file: file.read_text(encoding="utf-8") for file in files}
    for saving in [*SAVINGS.values(), lambda text: text.encode("cp1252")]:
        for file, text in texts.items():
            file.write_bytes(saving(text))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Windows-1252")
            assert_is_right(Corpus.read(path), name, speakers)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - NOT_MUTATED))
def test_truncated_and_mutated_files_raise_only_our_error(name, tmp_path):
    (path, _), rng = LAYOUTS[name](tmp_path), random.Random(name)
    files = sorted(
        p for p in tmp_path.rglob("*") if p.is_file() and p.suffix.lower() not in BINARY[:3]
    )
    clean, changed = Corpus.read(path), 0
    for _ in range(ROUNDS):
        file = rng.choice(files)
        original = file.read_bytes()
        file.write_bytes(mutated(original, rng))
        options = rng.choice([{}, {"format": clean.format}, {"on_error": "skip"}])
        try:
            corpus = Corpus.read(path, max_skipped=1, **options)
            assert len({row["id"] for row in corpus}) == len(corpus) and min(corpus.durations) > 0
            changed += corpus.fingerprint != clean.fingerprint
        except CorpusError:
            changed += 1
        file.write_bytes(original)
    assert changed


@pytest.fixture
def without_sph2pipe():
    with pytest.importorskip("lhotse").audio_backend("LibsndfileBackend"):
        yield


def by_lhotse(name, folder):
    """The recordings and supervisions that Lhotse's recipe makes of the folder."""
    recipes = pytest.importorskip("lhotse.recipes")
    manifests = {
        "ljspeech": lambda: recipes.prepare_ljspeech(folder),
        "libritts": lambda: recipes.prepare_libritts(folder, "dev-clean")["dev-clean"],
        "vctk": lambda: recipes.prepare_vctk(folder),
        "vctk_092": lambda: recipes.prepare_vctk(folder, use_edinburgh_vctk_url=True),
        "timit": lambda: recipes.prepare_timit(folder, num_phones=60)["TRAIN"],
        "mls": lambda: recipes.prepare_mls(folder, opus=False)["dutch"]["dev"],
        "aishell": lambda: recipes.prepare_aishell(folder)["train"],
        "cmu_arctic": lambda: recipes.prepare_cmu_arctic(folder),
        "tedlium": lambda: recipes.prepare_tedlium(folder, dataset_parts="dev")["dev"],
        "wenetspeech": lambda: recipes.prepare_wenet_speech(folder, ["M"])["M"],
    }[name]()
    return manifests["recordings"], manifests["supervisions"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        *("ljspeech", "libritts", "vctk", "vctk_092", "timit", "mls", "aishell", "cmu_arctic"),
        *("tedlium", "wenetspeech"),
    ],
)
def test_lhotses_recipe_finds_the_same_utterances(name, tmp_path, without_sph2pipe):
    path, speakers = LAYOUTS[name](tmp_path)
    if name == "aishell":
        # The recipe wants all three splits.
        for part, who in {"dev": "S0724", "test": "S0764"}.items():
            layouts.write(
                path / f"wav/{part}/{who}/BAC009{who}W0001.wav", layouts.sound(samples(800))
            )
            with open(next(path.glob("transcript/*")), "a", encoding="utf-8") as table:
                print(f"BAC009{who}W0001 held out", file=table)
    corpus = Corpus.read(path, where={"split": "train"} if name == "aishell" else None)
    recordings, supervisions = by_lhotse(name, tmp_path)
    ours, theirs = (
        sorted(corpus, key=lambda r: r["duration"]),
        sorted(supervisions, key=lambda s: s.duration),
    )
    assert len(ours) == 4
    for row, supervision in zip(ours, theirs, strict=True):
        recording = recordings[supervision.recording_id]
        span = {"offset": supervision.start, "duration": supervision.duration}
        assert row["wav"].path == recording.sources[0].source
        np.testing.assert_array_equal(
            AudioReader(RATE).read(row["wav"]), recording.load_audio(**span)[0]
        )
        assert (row["wav"].start, row["duration"]) == pytest.approx(tuple(span.values()))
        assert row.get("speaker") == supervision.speaker and bool(speakers) == ("speaker" in row)
        # Lhotse keeps LJSpeech's normalised text aside, and normalises AISHELL's itself.
        text = (supervision.custom or {}).get("normalized_text", supervision.text)
        assert (row["text"].replace(" ", "").upper() if name == "aishell" else row["text"]) == text


def test_lhotse_reads_the_same_turns_from_a_real_rttm(shared_data):
    lhotse = pytest.importorskip("lhotse")
    path = shared_data / "meetings/dev.rttm"
    theirs = [
        (s.recording_id, s.speaker, s.start, s.duration)
        for s in lhotse.SupervisionSet.from_rttm(path)
    ]
    ours = Corpus.read(path)
    assert len(ours) == len(theirs) > 10
    for row, (recording, speaker, *span) in zip(ours, theirs, strict=True):
        assert row["wav"].path.endswith(f"/{recording}.wav") and row["speaker"] == speaker
        assert [row["wav"].start, row["duration"]] == pytest.approx(span, abs=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_reference_layouts(shared_data):
    folder = shared_data / "layouts"
    for name, layout in json.loads((folder / "expected.json").read_text("utf-8")).items():
        options = {key: str(folder / value) for key, value in layout["options"].items()}
        corpus, reader = (
            Corpus.read(folder / layout["path"], **options),
            AudioReader(layout["sample_rate"]),
        )
        found = sorted((len(reader.read(row["wav"])), row.get("text")) for row in corpus)
        assert found == sorted((u["samples"], u["text"]) for u in layout["utterances"]), name


@strict
def test_a_part_of_a_layout_leads_to_the_rest_or_says_where_that_is(tmp_path):
    path, speakers = layouts.tedlium(tmp_path / "ted")
    assert_is_right(Corpus.read(path / "stm"), "tedlium", speakers)
    path, speakers = layouts.hf_saved(tmp_path / "saved")
    assert_is_right(Corpus.read(path / "state.json"), "hf_saved", speakers)
    path, _ = layouts.espnet(tmp_path / "espnet")
    assert_is_right(Corpus.read(layouts.write(path / "utt2dur", "")), "espnet", None)
    with pytest.raises(CorpusError, match="Kaldi archive. Give the data directory"):
        Corpus.read(path / "data.ark")
    with pytest.raises(CorpusError, match="which wav.scp names, does not exist. Set `root`"):
        Corpus.read(path, root=tmp_path)
    layouts.ami(tmp_path / "ami")
    with pytest.raises(CorpusError, match="several ways"):
        Corpus.read(layouts.write(tmp_path / "ami/dev.uem", "M0.Mix-Headset 1 0.0 2.0\n"))
