import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def kaldi_program():
    """Runs one of the real programs and returns what it wrote to standard output."""
    places = [os.environ.get("KALDI_BIN"), Path(__file__).resolve().parents[2] / ".kaldi" / "bin"]
    search = os.pathsep.join([*(str(place) for place in places if place), os.environ["PATH"]])
    found = shutil.which("nnet3-copy-egs", path=search)
    if found is None:
        pytest.skip("needs the real Kaldi programs: run `make kaldi`, or set KALDI_BIN")

    def run(name, *arguments):
        done = subprocess.run([Path(found).with_name(name), *arguments], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run
