import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Tests run side by side and start processes of their own; more threads only fight for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real recordings and of files written by the real tools."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def kaldi_program():
    """Runs one of the real programs and returns what it wrote to standard output."""
    places = [os.environ.get("KALDI_BIN"), Path(__file__).resolve().parents[1] / ".kaldi" / "bin"]
    search = os.pathsep.join([*(str(place) for place in places if place), os.environ["PATH"]])
    found = shutil.which("nnet3-copy-egs", path=search)
    if found is None:
        pytest.skip("needs the real Kaldi programs: run `make kaldi`, or set KALDI_BIN")

    def run(name, *arguments):
        done = subprocess.run([Path(found).with_name(name), *arguments], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    """Runs a module that starts two ranks, and returns what each wrote into the folder it got."""

    def run(module):
        folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[1]
        command = [sys.executable, "-m", module, str(folder)]
        done = subprocess.run(command, cwd=root, capture_output=True, timeout=400)
        assert done.returncode == 0, done.stderr.decode()[-3000:]
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]

    return run


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LENGTHWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def quieten_speechbrain_redirects():
    # Hypothesis reads `__file__` of every module, which makes SpeechBrain's lazy ones import.
    if "speechbrain" in sys.modules:
        for module in list(sys.modules.values()):
            if type(module).__module__ == "speechbrain.utils.importutils":
                vars(module).setdefault("__file__", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems():
    quieten_speechbrain_redirects()


@pytest.fixture(autouse=True)
def seeded():
    quieten_speechbrain_redirects()
    torch.manual_seed(0)
