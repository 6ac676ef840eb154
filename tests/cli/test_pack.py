import json

from lengthwise import Corpus
from lengthwise.cli import main
from tests.data.audio.synthetic import write_corpus


def test_pack_reports_its_work_and_repeats_none(tmp_path, capsys):
    manifest, truth = write_corpus(tmp_path / "in", 6)
    call = ["pack", str(manifest), str(tmp_path / "out"), "--shard-seconds", "2"]
    assert main([*call, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["utterances"] == 6 and result["written"] == result["shards"] > 1
    assert main(call) == 0
    assert "(0 written now)" in capsys.readouterr().out
    assert sorted(Corpus.read(tmp_path / "out").values("id")) == list(truth)


def test_bad_audio_stops_pack_unless_it_is_skipped(tmp_path, capsys):
    manifest, _ = write_corpus(tmp_path / "in", 6)
    (tmp_path / "in" / "utt002.wav").write_bytes(b"")
    call = ["pack", str(manifest), str(tmp_path / "out")]
    assert main(call) != 0
    assert "utt002.wav is empty" in capsys.readouterr().err
    assert main([*call, "--on-error", "skip", "--max-skipped", "0.5", "--json"]) == 0
    assert [each["id"] for each in json.loads(capsys.readouterr().out)["skipped"]] == ["utt002"]


def test_wrong_calls_exit_with_two(tmp_path, capsys):
    manifest = str(write_corpus(tmp_path / "in", 1)[0])
    assert main(["pack", manifest]) == 2
    assert main(["pack", manifest, "memory://shards"]) == 2
    assert main(["pack", manifest, str(tmp_path / "out"), "--shard-seconds", "0"]) == 2
    assert "local folder" in capsys.readouterr().err


def test_control_codes_in_a_path_never_reach_the_terminal(tmp_path, capsys):
    manifest, _ = write_corpus(tmp_path, 1)
    manifest.write_text("id,wav,duration\na,utt000.wav,0.7\nb,\x1b[2J.wav,0.5")
    call = ["pack", str(manifest), str(tmp_path / "out")]
    assert (main(call), main([*call, "--on-error", "skip", "--max-skipped", "0.5"])) == (2, 0)
    said = capsys.readouterr().err
    assert "\x1b" not in said and said.count("\\x1b[2J.wav") == 2
