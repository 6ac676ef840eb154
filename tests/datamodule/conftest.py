import pytest

from tests.datamodule.kit import write_corpus


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("train"), 41)


@pytest.fixture(scope="session")
def val(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("val"), 7, name="val", seed=1)
