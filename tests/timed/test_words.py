import itertools
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

import lengthwise as lw
from lengthwise.callbacks import timed_text
from lengthwise.cli import main
from lengthwise.ctc import Word
from lengthwise.data import CharTokenizer, SentencePieceTokenizer, WordTokenizer
from lengthwise.errors import ConfigError, CorpusError, LengthError

TEXTS = ["the cat sat", "a fool sees all", "naïve tattoo"]


def scores_of(paths, size, start=0.0):
    width = max(map(len, paths))
    ids = torch.tensor([path + [5] * (width - len(path)) for path in paths])
    logits = torch.nn.functional.one_hot(ids, size) * 12.0
    return lw.PaddedData.from_counts(logits, list(map(len, paths))).with_clock(10, start)


@pytest.mark.parametrize("kind", ["char", "word", "sentencepiece"])
def test_words_lie_on_the_frames_of_their_tokens(kind):
    if kind == "sentencepiece":
        pytest.importorskip("sentencepiece")
        tokenizer = SentencePieceTokenizer(vocab_size=22).fit(TEXTS * 5)
    else:
        tokenizer = {"char": CharTokenizer, "word": WordTokenizer}[kind]().fit(TEXTS)
    rng, paths, wanted = random.Random(0), [], []
    for text in TEXTS:
        path, ids, frames = [0], tokenizer.encode(text), {}
        for at, token in enumerate(ids):
            said = tokenizer.decode(ids[: at + 1]).split()
            count = rng.randint(1, 3)
            if said != tokenizer.decode(ids[:at]).split():
                frames.setdefault(len(said), []).extend([len(path), len(path) + count])
            path += [token] * count + [0] * rng.randint(1, 2)
        paths.append(path)
        wanted.append([59.95 + each[end] / 10 for each in frames.values() for end in (0, -1)])
    scores = scores_of(paths, tokenizer.vocab_size, 60)
    for found in (lw.ctc.words(scores, tokenizer), lw.ctc.align(scores, TEXTS, tokenizer)):
        assert [" ".join(word.text for word in each) for each in found] == TEXTS
        for words, times in zip(found, wanted, strict=True):
            assert [time for word in words for time in word[1:3]] == pytest.approx(times)
            assert all(0.99 < word.score <= 1 for word in words)


@pytest.mark.parametrize("seed", range(5))
def test_the_alignment_is_the_best_of_all_paths_in_a_batch_too(seed):
    torch.manual_seed(seed)
    scores = lw.PaddedData.from_counts(torch.randn(2, 7, 3), [7, 5]).with_clock(1)
    targets = [[1, 1, 2], [2, 1]]
    found = lw.ctc.align(
        scores, lw.PaddedData.from_counts(torch.tensor([[1, 1, 2], [2, 1, 1]]), [3, 2])
    )
    for row, target, tokens in zip(scores.unpad(), targets, found, strict=True):
        paths = itertools.product(range(3), repeat=len(row))
        valid = [p for p in paths if [k for k, _ in itertools.groupby(p) if k] == target]
        best = max(valid, key=lambda path: row.log_softmax(1)[range(len(row)), path].sum())
        ours = [next((t.id for t in tokens if t.start <= n < t.end), 0) for n in range(len(row))]
        assert ours == list(best)
        assert tokens[0].start >= 0


def test_alignment_says_what_is_wrong():
    scores = scores_of([[1, 0, 2]], 6)
    assert lw.ctc.align(scores, [[]]) == [[]]
    for tokens, cause in (
        ([[1, 1, 2]], "needs 4 frames"),
        ([[0]], "blank"),
        ([[9]], "from 0 to 5"),
    ):
        with pytest.raises(LengthError, match=cause):
            lw.ctc.align(scores, tokens)
    with pytest.raises(ConfigError, match="needs the tokenizer"):
        lw.ctc.align(scores, ["a"])
    with pytest.raises(LengthError, match="with_clock"):
        lw.ctc.align(lw.PaddedData(*scores), [[1]])


@pytest.mark.parametrize("kind", timed_text.FORMATS)
def test_what_is_written_reads_back_and_text_stays_text(tmp_path, kind):
    soundfile.write(tmp_path / "a.wav", np.zeros(3700 * 100), 100)
    words = [
        Word("<b>&amp;", 1, 1.5, 0.5),
        Word("x", 1.6, 2, 1),
        Word("late", 3661.0004, 3662.5, 1),
    ]
    words[0] = words[0]._replace(text="a&b") if kind == "srt" else words[0]
    lines = (
        timed_text.ctm({"a": {1: words}})
        if kind == "ctm"
        else timed_text.subtitles({1: words}, kind)
    )
    (tmp_path / f"a.{kind}").write_text("".join(lines), encoding="utf-8")
    rows = list(lw.Corpus.read(tmp_path / f"a.{kind}"))
    assert " ".join(row["text"] for row in rows) == " ".join(word.text for word in words)
    assert (rows[0]["wav"].start, rows[-1]["wav"][3:5]) == (1, (3661, 3662.5))
    assert len(rows) == (3 if kind == "ctm" else 2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A recogniser that always says one letter, and a recording with two segments."""
    folder = tmp_path_factory.mktemp("timed")
    options = ["--trainer.default_root_dir", str(folder), "--trainer.accelerator", "cpu"]
    options += ["--model", "CTCModel", "--data.train", "demo:train", "--data.batch_size", "2"]
    assert main(["fit", *options, "--trainer.max_steps", "1", "--model.learning_rate", "0"]) == 0
    soundfile.write(
        folder / "a talk.wav", np.random.default_rng(0).normal(0, 0.1, 20 * 16000), 16000
    )
    rows = [{"audio_filepath": "a talk.wav", "offset": at, "duration": 8} for at in (1, 11)]
    (folder / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    checkpoint = next(folder.rglob("last.ckpt"))
    stored = torch.load(checkpoint, weights_only=True)
    stored["state_dict"]["output.bias"][-1] = 1e4
    torch.save(stored, checkpoint)
    return ["predict", "--ckpt_path", str(checkpoint), "--data.predict", str(folder / "m.jsonl")]


def test_predict_writes_timed_words_from_chunks(trained, tmp_path):
    options = [
        "--output_dir",
        str(tmp_path),
        "--output_format",
        "ctm,srt,vtt",
        "--chunk_seconds",
        "3",
    ]
    with pytest.warns(UserWarning, match="approximate: layer 'encoder.0' .Fbank"):
        assert main([*trained, *options]) == 0
    lines = [json.loads(line) for line in (tmp_path / "predict.jsonl").read_text().splitlines()]
    words = sorted((word["start"], word["end"], word["text"]) for e in lines for word in e["words"])
    assert {line["recording"] for line in lines} == {"a talk"}
    assert all(1 <= start < end <= 9 or 11 <= start < end <= 19 for start, end, _ in words)
    assert [time for word in words for time in word[:2]] == pytest.approx([1, 9, 11, 19], abs=0.05)
    ctm = [line.split() for line in (tmp_path / "predict.ctm").read_text().splitlines()]
    assert [(e[0], float(e[2]), e[4]) for e in ctm] == [
        ("a_talk", round(w[0], 3), w[2]) for w in words
    ]
    assert (tmp_path / "predict" / "a%20talk.vtt").read_text().startswith("WEBVTT\n\n00:00:0")
    assert (tmp_path / "predict" / "a%20talk.srt").read_text().startswith("1\n00:00:0")


def test_two_ranks_write_the_ctm_of_one(trained, tmp_path):
    command = [*trained, "--output_format", "ctm", "--data.batch_size", "1", "--output_dir"]
    assert main([*command, str(tmp_path / "one")]) == 0
    ranks = [str(tmp_path / "two"), "--trainer.devices=2", "--trainer.accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "lengthwise", *command, *ranks], check=True, timeout=300)
    one, two = ((tmp_path / name / "predict.ctm").read_text() for name in ("one", "two"))
    assert one == two and len(one.splitlines()) == 2


def test_recordings_that_a_ctm_cannot_tell_apart_are_refused():
    tracks = {1: [Word("x", 0, 1, 1)]}
    with pytest.raises(CorpusError, match="'a b' and 'a_b' would both be 'a_b'"):
        list(timed_text.ctm({"a b": tracks, "a_b": tracks}))


def test_the_words_of_two_files_are_never_merged(trained, tmp_path, capsys):
    for name in ("z.wav", "z.flac"):
        soundfile.write(tmp_path / name, np.full((16000, 2), 0.1), 16000)
    manifest, out = tmp_path / "m.csv", tmp_path / "out"
    command = [*trained[:-1], str(manifest), "--output_dir", str(out), "--output_format", "ctm"]
    manifest.write_text("id,path,channel\n1,z.wav,A\n2,z.wav,B\n3,z.flac,A\n")
    assert main(command) == 0
    tracks = [line.split()[:2] for line in (out / "predict.ctm").read_text().splitlines()]
    assert tracks == [["z.flac", "1"], ["z.wav", "1"], ["z.wav", "2"]]
    manifest.write_text("id,path,recording\n1,z.wav,studio\n2,z.flac,studio\n")
    assert main(command) != 0
    assert "'studio' is the recording id of both" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--output_format", "txt"], "no format 'txt'"), (["--chunk_seconds", "0"], "above 0")],
)
def test_predict_refuses_wrong_options(trained, tmp_path, capsys, options, message):
    assert main([*trained, "--output_dir", str(tmp_path), *options]) != 0
    assert message in capsys.readouterr().err
