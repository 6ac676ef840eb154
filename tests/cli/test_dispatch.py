import json
import subprocess
import sys

from lengthwise.cli import main


def test_help_lists_the_commands_without_importing_torch():
    script = (
        "import sys, lengthwise.cli as c; c.main(['--help']); assert 'torch' not in sys.modules"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    )
    assert all(command in shown.stdout for command in ("demo", "fit", "audit", "inspect", "pack"))


def test_a_wrong_call_has_status_2(capsys):
    assert main([]) == main(["trian"]) == main(["demo", "--epochs=0"]) == main(["predikt"]) == 2
    assert "Did you mean 'predict'?" in capsys.readouterr().err


def test_the_demo_learns_shows_wrong_rounding_and_leaves_no_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--epochs=6", "--json"]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert "epoch  6/6" in output.err
    # A quarter of the usual epochs gets about one held-out character in ten wrong.
    assert result["test_cer"] < 0.3 and result["test_wer"] < 0.8
    assert f"Held-out WER: {result['test_wer']:.1%}" in output.err
    assert len(result["transcripts"]) == 5
    assert all(row["rounding"] > row["lengthwise"] == 0 for row in result["rounding"])
    assert not list(tmp_path.iterdir())
