import io
import json

import numpy as np
import pytest

from lengthwise import kaldi
from lengthwise.errors import ConfigError
from lengthwise.kaldi import NO_TIME, Cindex, CindexVector, Index, IndexVector

INDEX = (kaldi.write_index_vector, kaldi.read_index_vector)
CINDEX = (kaldi.write_cindex_vector, kaldi.read_cindex_vector)


def written(write, value, binary):
    stream = io.BytesIO()
    write(stream, value, binary)
    return stream.getvalue()


@pytest.fixture(scope="module")
def answers(shared_data):
    return json.loads((shared_data / "kaldi/index/cases.json").read_text())


def cases(answers, kind):
    found = [case for case in answers["cases"] if case["kind"] == kind]
    assert found
    return found


def check_forms(codec, value, case):
    write, read = codec
    for binary, data in [(True, bytes.fromhex(case["binary_hex"])), (False, case["text"].encode())]:
        assert written(write, value, binary) == data, case
        assert read(io.BytesIO(data), binary) == value, case


def test_index_cases_match_kaldi(answers):
    assert answers["no_time"] == NO_TIME
    for case in cases(answers, "index"):
        indexes = [Index(*row) for row in case["input"]]
        check_forms(INDEX, indexes, case)
        assert kaldi.format_indexes(indexes) == case["print"]
        assert [kaldi.hash_index(index) for index in indexes] == case["hashes"]
        assert kaldi.hash_index_vector(indexes) == case["vector_hash"]
        if indexes:
            check_forms((kaldi.write_index, kaldi.read_index), indexes[0], case["first"])
            assert str(indexes[0]) == case["first"]["stream"]


def test_cindex_cases_match_kaldi(answers):
    names = answers["node_names"]
    for case in cases(answers, "cindex"):
        cindexes = [Cindex(row[0], Index(*row[1:])) for row in case["input"]]
        check_forms(CINDEX, cindexes, case)
        assert [kaldi.hash_cindex(cindex) for cindex in cindexes] == case["hashes"]
        assert kaldi.hash_cindex_vector(cindexes) == case["vector_hash"]
        if cindexes:
            assert str(cindexes[0]) == case["first"]["stream"]
        if case["print"] is None:
            with pytest.raises(ConfigError, match="has no name"):
                kaldi.format_cindexes(cindexes, names)
            continue
        assert kaldi.format_cindexes(cindexes, names) == case["print"]
        if cindexes:
            assert kaldi.format_cindex(cindexes[0], names) == case["first"]["print"]


def test_integer_cases_match_kaldi(answers):
    for case in cases(answers, "ints"):
        assert kaldi.format_integers(case["input"]) == case["print"]


def test_the_forms_of_a_small_vector():
    indexes = [Index(0, -1), Index(0, 0), Index(1, 0)]
    full = b"\x7f\x04\x01\0\0\0\x04\0\0\0\0\x04\0\0\0\0"
    assert written(INDEX[0], indexes, True) == b"<I1V> \x04\x03\0\0\0\xff\x01" + full
    assert written(INDEX[0], indexes, False) == b"<I1V> 3 <I1> 0 -1 0 <I1> 0 0 0 <I1> 1 0 0 "
    cindexes = [Cindex(2, index) for index in indexes]
    assert written(CINDEX[0], cindexes, True) == b"<I1V> \x04\x03\0\0\0|\x04\x02\0\0\0\xff\x01\x7e"
    assert kaldi.format_cindexes(cindexes, "abc") == "c[(0,-1:0), (1,0)]"
    assert kaldi.hash_index(Index(0, -1)) == 2**64 - 1619


def test_a_long_print_keeps_both_ends():
    indexes = [Index(0, t) for t in range(0, 2000, 2)]
    whole = "[" + ", ".join(f"(0,{index.t})" for index in indexes) + "]"
    assert kaldi.format_indexes(indexes) == f"{whole[:100]} ... {whole[-100:]}"


def test_order_is_t_then_x_then_n():
    ordered = [Index(9, NO_TIME), Index(5, -1, 7), Index(1, 0), Index(2, 0), Index(0, 0, 1)]
    assert sorted(ordered[2:] + ordered[:2]) == ordered
    assert ordered[0] <= ordered[1] and ordered[4] > ordered[3] >= ordered[3]
    nested = [Cindex(node, index) for node in (-1, 3) for index in ordered]
    assert sorted(nested[3:] + nested[:3]) == nested
    for vector in (IndexVector(ordered), CindexVector(nested)):
        assert vector[::-1][vector[::-1].argsort()] == vector


def test_adding_indexes_wraps():
    assert Index(1, 2**31 - 1) + Index(1, 1) == Index(2, NO_TIME)


def random_rows(rng, size):
    """Stretches of small steps, broken by values whose bytes imitate the format's own codes."""
    steps = np.zeros((size, 4), np.int32)
    steps[:, 2] = rng.choice(
        [0, 1, 4, -123, 123, 124, -124, 125, 127], size, p=[0.2] * 3 + [0.4 / 6] * 6
    )
    steps[:, 1] = rng.random(size) < rng.choice([0, 0.05, 0.9])
    steps[:, 0] = rng.random(size) < rng.choice([0, 0.002, 0.5])
    rows = np.cumsum(steps, axis=0, dtype=np.int32)
    odd = rng.random(size) < rng.choice([0, 0.05, 1])
    imitations = rng.choice(np.array([127, 4, 4, 124, -128], np.int8), (odd.sum(), 12))
    rows[odd, 1:] = imitations.view(np.int32)
    return rows


class Trickle(io.RawIOBase):
    """A pipe: it cannot seek, has no size, and hands over a few bytes at a time."""

    def __init__(self, data):
        self.rest = io.BytesIO(data)

    def readinto(self, target):
        return self.rest.readinto(memoryview(target)[:7])


@pytest.mark.parametrize("binary", [True, False])
def test_random_vectors_round_trip_and_leave_the_rest_of_the_stream(binary):
    rng = np.random.default_rng(0)
    for trial in range(120 if binary else 30):
        rows = random_rows(rng, rng.choice([0, 1, 30, 200, 3000 if binary else 300]))
        for (write, read), value in [(INDEX, rows[:, 1:]), (CINDEX, rows)]:
            data = written(write, value, binary) + b"\x7f\x04 rest"
            stream = io.BytesIO(data) if trial % 4 else Trickle(data)
            np.testing.assert_array_equal(read(stream, binary).array, value)
            assert stream.read() == b"\x7f\x04 rest"


@pytest.mark.parametrize("binary", [True, False])
def test_damaged_vectors_raise_only_our_error(binary):
    rng = np.random.default_rng(1)
    refused = 0
    for _ in range(30):
        rows = random_rows(rng, rng.choice([3, 200]))
        for (write, read), value in [(INDEX, rows[:, 1:]), (CINDEX, rows)]:
            data = written(write, value, binary)
            for cut in rng.integers(len(data), size=3):
                with pytest.raises(kaldi.KaldiFormatError, match="byte offset"):
                    read(io.BytesIO(data[:cut]), binary)
            for _ in range(8):
                damaged = bytearray(data)
                damaged[rng.integers(len(data))] = rng.choice([rng.integers(256), 124, 127, 128])
                try:
                    read(io.BytesIO(damaged), binary)
                except kaldi.KaldiFormatError:
                    refused += 1
    assert refused > 100


@pytest.mark.parametrize("byte", [125, 126, 128, 131])
def test_an_unknown_byte_is_located_deep_in_a_vector(byte):
    data = bytearray(written(INDEX[0], [Index(0, t) for t in range(5000)], True))
    data[3000] = byte
    with pytest.raises(kaldi.KaldiFormatError, match=f"byte offset 3000: the byte {byte} "):
        kaldi.read_index_vector(io.BytesIO(data), True)


def test_wrong_arguments_are_refused():
    with pytest.raises(ConfigError, match="32-bit"):
        written(INDEX[0], [Index(0, 2**31)], True)
    with pytest.raises(ConfigError, match="32-bit"):
        IndexVector([(0, 0.5, 0)])
    with pytest.raises(ConfigError, match="32-bit"):
        IndexVector([Cindex(0, Index())])
    with pytest.raises(ConfigError, match=r"\(node, n, t, x\)"):
        CindexVector([Index()])
    with pytest.raises(ConfigError, match="byte stream"):
        kaldi.write_index_vector(io.StringIO(), [], False)
