"""The guides work as a reader follows them, and the README's example prints what it shows.

A block with a `title` is a file to save, and the lines of an `sh` block are commands to run. A
`text` block after `<!-- output -->` is part of what the block before it prints; `...` stands for
any text. By default the guides are shortened, and run in this process. `make test-guides` runs them
as they are written, each command in a shell, and also compares `<!-- output of the full run -->`.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from lengthwise.cli import main
from tests.manual import GUIDES, ROOT, blocks

IS_FULL = bool(os.environ.get("LENGTHWISE_FULL_GUIDES"))
WAV2VEC2 = "facebook/wav2vec2-base-960h"
FEW_BATCHES = "max_epochs: 1\n  limit_train_batches: 2\n  limit_val_batches: 1"
SHORTCUTS = {
    "getting-started": {"max_epochs: 15": FEW_BATCHES, "max_epochs=1,": "max_steps=1,"},
    "hugging-face": {WAV2VEC2: "tiny", "max_steps=10": "max_steps=2"},
    "long-recordings": {"max_epochs: 20": FEW_BATCHES},
    "cluster": {"max_epochs: 2": "max_epochs: 1\n  limit_val_batches: 1"},
}


def assert_shows(printed, shown):
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    assert re.search(".*".join(parts), " ".join(printed.split())), printed


def require_wav2vec2(*files):
    hub = pytest.importorskip("huggingface_hub")
    try:
        for file in files:
            hub.hf_hub_download(WAV2VEC2, file)
    except OSError as error:
        pytest.skip(f"needs {WAV2VEC2}, which could not be downloaded: {error}")


def save_tiny_wav2vec2(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "conv_dim": (8,) * 7}
    config = transformers.Wav2Vec2Config.from_pretrained(
        WAV2VEC2, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(WAV2VEC2).save_pretrained(folder)


def run(command):
    """Python and `lengthwise` run here if they can, which saves importing torch each time."""
    program, *arguments = shlex.split(command)
    if IS_FULL or program not in ("python", "lengthwise") or "ddp" in arguments:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})
    elif program == "python":
        runpy.run_path(*arguments, run_name="__main__")
    else:
        assert main(arguments) == 0, command


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for script in tmp_path.glob("*.py"):
        sys.modules.pop(script.stem, None)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_works_as_written(page, empty_folder, capfd, caplog):
    shortcuts = {} if IS_FULL else SHORTCUTS.get(page.stem, {})
    assert all(long in page.read_text(encoding="utf-8") for long in shortcuts)
    if page.stem == "getting-started":
        pytest.importorskip("onnxruntime")
    if page.stem == "hugging-face":
        require_wav2vec2("config.json", "vocab.json")
        save_tiny_wav2vec2("tiny")
    printed = ""
    for block in blocks(page):
        code = block.code
        for long, short in shortcuts.items():
            code = code.replace(long, short)
        if block.title:
            Path(block.title).write_text(code, encoding="utf-8")
        elif block.mark == "output" or (block.mark == "output of the full run" and IS_FULL):
            assert_shows(printed, code)
        elif block.mark is None:
            assert block.language == "sh", f"The block at line {block.line} would not be tested."
            for command in code.replace("\\\n", "").splitlines():
                run(command)
            printed = "".join(capfd.readouterr()) + caplog.text


def test_the_readme_shows_real_output(empty_folder, capsys):
    require_wav2vec2("config.json", "model.safetensors")
    example, output, *_ = blocks(ROOT / "README.md")
    exec(compile("\n" * example.line + example.code, "README.md", "exec"), {})
    assert_shows(capsys.readouterr().out, output.code)
