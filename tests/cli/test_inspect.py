import json
import struct

import numpy as np
import pytest
import soundfile

from lengthwise import SpeechDataModule
from lengthwise.cli import main
from tests.data.readers import samples
from tests.data.readers.samples import encoded, make, write


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        status = main(["inspect", *map(str, arguments)])
        output = capsys.readouterr().out
        return status, json.loads(output) if "--json" in arguments else output

    return run


def test_the_figures_of_a_sound_corpus(tmp_path, inspect):
    path = make("csv", tmp_path)
    status, report = inspect(path, "--json", "--check", "--batch-seconds", 1.1)
    assert (status, report["problems"], report["decoded"]) == (0, [], 3)
    assert report["hours"] == pytest.approx(sum(samples.COUNTS.values()) / 8000 / 3600)
    assert (report["sample_rates"], report["speakers"]) == ({"8000": 3}, 3)
    assert set(report["characters"]) == set("".join(samples.TEXTS.values()))
    assert report["histogram"]["counts"] == [1, 0, 1, 0, 0, 0, 0, 0, 0, 1]
    padding = pytest.approx(1 - (4000 + 2002) / (2 * 4000))
    assert report["batches"] == {
        "batch_seconds": 1.1,
        "steps": 1,
        "padding": padding,
        "over_budget": 1,
    }

    status, text = inspect(path, "--plot", tmp_path / "plot.png", "--max-duration", 1)
    assert status == 0 and "8000 Hz (2)" in text and "longer than 1 s (1)" in text
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_token_padding_is_that_of_the_loaders(inspect):
    def padding(name, **options):
        data = SpeechDataModule("demo:valid", batch_seconds=9, **options)
        fields = [batch[name] for batch in data.train_dataloader()]
        return 1 - sum(int(f.counts.sum()) for f in fields) / sum(f.data.numel() for f in fields)

    tokens = inspect("demo:valid", "--json", "--batch-seconds", 9)[1]["tokens"]
    assert tokens["padding"] == pytest.approx(padding("tokens"), abs=0.01)
    both = padding("tokens", bucket_by=["duration", "tokens"])
    assert tokens["two_axes"]["token_padding"] == pytest.approx(both, abs=0.01)
    assert (
        f"token padding {tokens['padding']:.1%}" in inspect("demo:valid", "--batch-seconds", 9)[1]
    )


def test_check_lists_every_problem_at_once(tmp_path, inspect):
    samples.write_audio(tmp_path, "")
    write(tmp_path / "cut.wav", encoded(samples.samples(4000))[:3000])
    soundfile.write(tmp_path / "nan.wav", np.full(4000, np.nan), 8000, subtype="FLOAT")
    rows = ["a,007.wav,0.5", "a,007.wav,0.5", "b,lost.wav,1", "c,cut.wav,", "d,nan.wav,0.5"]
    rows += ["e,007.wav,9.5", "f,007.wav,soon", "g,007.wav"]
    path = write(tmp_path / "a.csv", "\n".join(["id,wav,duration", *rows]))
    status, report = inspect(path, "--check", "--json")
    lines = [int(p["message"].split("line ")[1][0]) for p in report["problems"]]
    assert (status, sorted(lines)) == (1, list(range(3, 10)))
    assert inspect(path, "--check")[1].count("Problem: ") == 7


def test_the_status_tells_a_wrong_call_from_a_bad_corpus(tmp_path, inspect):
    assert inspect(tmp_path / "absent.csv")[0] == 2
    assert inspect(make("csv", tmp_path), "--encoding", "klingon")[0] == 2
    status, report = inspect(write(tmp_path / "a.csv", "wav\nx.wav\ny.wav\n"), "--json")
    assert (status, [problem["id"] for problem in report["problems"]]) == (1, ["x", "y"])
    status, text = inspect(write(tmp_path / "a.csv", ""))
    assert status == 1 and "is empty" in text


def test_corpus_text_cannot_steer_the_terminal(tmp_path, inspect):
    content = "id,clip,duration,text\n[red]a[/red],\x1b[2J.raw,1.5,\x1b]0;x\x07 \u202e\n"
    status, text = inspect(write(tmp_path / "a.csv", content), "--columns", "wav=clip")
    assert status == 1 and "[red]a[/red]" in text and "\\x1b[2J.raw" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_check_reads_kaldi_features_too(tmp_path, inspect):
    def matrix(value):
        return b"\0BFM \x04" + struct.pack("<ibi", 2, 4, 1) + struct.pack("<2f", 0, value)

    write(tmp_path / "feats.ark", b"a " + matrix(1) + b"b " + matrix(float("nan")))
    write(tmp_path / "feats.scp", f"a feats.ark:2\nb feats.ark:{4 + len(matrix(1))}\n")
    status, report = inspect(tmp_path, "--check", "--json")
    assert (status, [problem["id"] for problem in report["problems"]]) == (1, ["b"])


def test_check_ranks_bad_data_and_leaves_the_status_alone(tmp_path, inspect):
    tone = np.sin(np.arange(8000) / 7)
    sounds = {
        "fine": (tone, "a full-scale tone"),
        "wide": (np.stack([tone, np.cos(np.arange(8000) / 3)], 1) / 2, "two channels"),
        "twin": (tone, "A full scale tone!"),
        "other": (tone, "other words"),
        "silent": (0 * tone, "hush"),
        "silent too": (0 * tone, "quiet"),
        "cancelled": (np.stack([tone, -tone], 1) / 2, "gone"),
        "fast": (tone / 2, "word " * 10),
        "faster": (tone / 3, "很快" * 15),
        "slow": (np.tile(tone, 12) / 2, "so"),
        "clipped": (np.clip(2 * tone, -1, 1), "loud"),
    }
    for name, (sound, _) in sounds.items():
        soundfile.write(tmp_path / f"{name}.wav", sound, 8000)
    rows = [["path", "text"], *([f"{name}.wav", text] for name, (_, text) in sounds.items())]
    path = write(tmp_path / "a.csv", samples.table(rows))
    status, report = inspect(path, "--check", "--json")
    assert status == 0 and [(each["kind"], each["id"]) for each in report["suspects"]] == [
        ("two transcripts", "other"),
        ("digital silence", "silent"),
        ("digital silence", "silent too"),
        ("channels cancel", "cancelled"),
        *(("speaking rate", name) for name in ("slow", "faster", "fast")),
        ("clipping", "clipped"),
    ]
    text = inspect(path, "--check")[1]
    assert text.count("Warning: ") == 8 and "No problems found." not in text
    assert "channels cancel" not in inspect(path, "--check", "--channel", 0)[1]


def test_check_finds_what_training_and_test_share(tmp_path, inspect):
    samples.write_audio(tmp_path, "")
    write(tmp_path / "copy.flac", encoded(samples.samples(4000), "FLAC"))
    train, test = ["007.wav,ann,,", "a-2.wav,bo,0,0.5"], ["copy.flac,cy,,", "a-2.wav,bo,0.5,1"]
    test.append("b-3.wav,di,,")
    header = "wav,speaker,start,end"
    paths = [
        write(tmp_path / f"{n}.csv", "\n".join([header, *r]))
        for n, r in [("test", test), ("train", train)]
    ]
    rows = [f"{header},split", *(f"{r},train" for r in train), *(f"{r},dev" for r in test)]
    for arguments in (paths, [write(tmp_path / "all.csv", "\n".join(rows))]):
        status, report = inspect(*arguments, "--check", "--json")
        assert (status, [each["id"] for each in report["suspects"]]) == (
            0,
            ["copy", "a-2-0.5", "bo"],
        )
    shards = [path.rename(tmp_path / f"train-{n}.csv") for n, path in enumerate(paths)]
    assert not inspect(*shards, "--check", "--json")[1]["suspects"]


def test_rows_are_chosen_by_flags(tmp_path, inspect):
    flags = ["--pattern", "wav/{name}.wav", "--set", "language=no", "--where", "language=[no]"]
    flags += ["--where", "name={not: [007, null]}", "--where", "duration={max: 1}", "--hours", 1]
    report = inspect(make("csv", tmp_path), "--json", *flags)[1]
    assert (report["utterances"], list(report["dropped"].values())) == (1, [1, 1])
