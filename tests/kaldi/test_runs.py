import numpy as np
import pytest

from lengthwise import kaldi
from lengthwise.errors import CorpusError


@pytest.fixture
def ark(tmp_path):
    """Several buffers of compressed matrices: short, long, CM2, and of changing widths."""
    rng, path = np.random.default_rng(0), tmp_path / "feats.ark"
    shapes = [(rng.integers(5, 270), 13 + index // 70) for index in range(200)]
    values = {f"u{i}": rng.normal(i, 10.0 ** (i % 7 - 3), shape) for i, shape in enumerate(shapes)}
    kaldi.write_ark(path, values, scp=path.with_suffix(".scp"), compress=True)
    return path


def test_matrices_decoded_together_have_the_bits_of_each_alone(ark):
    together, alone = dict(kaldi.read_ark(ark)), kaldi.read_scp(ark.with_suffix(".scp"))
    assert list(together) == list(alone)
    for key, matrix in together.items():
        assert matrix.flags.c_contiguous and matrix.flags.writeable
        np.testing.assert_array_equal(matrix, alone[key], strict=True)


def test_what_precedes_a_truncated_matrix_is_read(ark):
    ark.write_bytes(ark.read_bytes()[:-5])
    keys = []
    with pytest.raises(CorpusError, match="key 'u199'"):
        keys.extend(key for key, _ in kaldi.read_ark(ark))
    assert len(keys) == 199
