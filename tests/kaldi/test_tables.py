import gzip
import io
import multiprocessing
import pickle
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from lengthwise import PaddedData, kaldi
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.kaldi import KaldiFormatError


def packed(items, binary=True, **options):
    stream = io.BytesIO()
    kaldi.write_ark(stream, items, binary, **options)
    return stream.getvalue()


def unpacked(data, **options):
    return dict(kaldi.read_ark(io.BytesIO(data), **options))


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key in expected:
        assert_array_equal(found[key], expected[key], strict=True)


def matrices(count=5, seed=0, rows=(1, 40)):
    rng = np.random.default_rng(seed)
    return {
        f"utt{i}": rng.normal(3, 2, (rng.integers(*rows), 7)).astype(np.float32)
        for i in range(count)
    }


def assorted():
    rng = np.random.default_rng(0)
    return matrices(2) | {
        "double": rng.normal(size=(3, 2)),
        "vector": rng.normal(size=4).astype(np.float32),
        "übung": rng.normal(size=3),
        "labels": np.array([0, -5, 2**31 - 1], np.int32),
        "none": np.array([], np.int32),
        "special": np.array([[np.inf, -np.inf, np.nan, 1e-40]], np.float32),
    }


def test_every_real_archive_equals_kaldis_text_dump(shared_data):
    folder = shared_data / "kaldi/feats"
    archives = [path for path in folder.glob("*.ark") if path.stem != "fbank_snip_cmvn"]
    assert len(archives) == 18
    for path in archives:
        dump = folder / f"{path.name.split('.')[0].removesuffix('_double')}.txt"
        values = dict(kaldi.read_ark(path))
        assert packed(values, binary=False) == dump.read_bytes(), path
        for key, value in kaldi.read_ark(dump):
            assert_allclose(values[key], value, rtol=1e-6)
        if path.with_suffix(".scp").exists():
            assert_same(kaldi.read_scp(path.with_suffix(".scp")), values)
        if (decoded := path.with_suffix(".decoded.ark")).exists():
            assert packed(values) == decoded.read_bytes(), path
        else:
            assert packed(values) == path.read_bytes(), path


def test_real_lengths_single_values_and_compression(shared_data):
    folder = shared_data / "kaldi/feats"
    for name in ("fbank_snip", "fbank_nosnip"):
        values = dict(kaldi.read_ark(folder / f"{name}.ark"))
        lengths = {key: int(value[0]) for key, value in kaldi.read_ark(folder / f"{name}.len")}
        assert lengths == {key: len(value) for key, value in values.items()}
        assert packed(values, compress=True) == (folder / f"{name}_cm.ark").read_bytes()
    stats = kaldi.read_array(folder / "cmvn_global.mat")
    assert_allclose(stats, kaldi.read_array(folder / "cmvn_global.txt"), rtol=1e-6)
    for binary, name in [(True, "cmvn_global.mat"), (False, "cmvn_global.txt")]:
        kaldi.write_array(stream := io.BytesIO(), stats, binary)
        assert stream.getvalue() == (folder / name).read_bytes()


@pytest.mark.parametrize("name", ["all.ark", "all.ark.gz"])
def test_every_kind_round_trips(tmp_path, name):
    values = assorted() | matrices(3, rows=(2000, 3000))
    kaldi.write_ark(tmp_path / name, values)
    found = dict(kaldi.read_ark(f"ark,s,cs:{tmp_path / name}"))
    assert_same(found, values)
    assert all(value.flags.writeable for value in found.values())


def test_text_round_trips_to_seven_digits(tmp_path):
    values = assorted()
    kaldi.write_ark(tmp_path / "t.ark", values, binary=False, scp=tmp_path / "t.scp")
    for found in (dict(kaldi.read_ark(tmp_path / "t.ark")), kaldi.read_scp(tmp_path / "t.scp")):
        for key, value in values.items():
            assert found[key].shape == value.shape
            assert_allclose(found[key], value, rtol=1e-6)
    written_by_hand = b"a [ 1 2 ; 3 4 ]\r\nb\nc\t7 8\r\nd [ 0.1 ]"
    found = unpacked(written_by_hand, text_dtype=np.float64)
    assert {key: value.tolist() for key, value in found.items()} == {
        "a": [[1, 2], [3, 4]],
        "b": [],
        "c": [7, 8],
        "d": [0.1],
    }


def test_tensors_of_any_precision_and_layout_are_written():
    x = torch.arange(6.0).view(2, 3).requires_grad_()
    found = unpacked(packed({"half": x.bfloat16().T, "ids": torch.tensor([3]), "none": x[:0]}))
    assert_array_equal(found["half"], x.detach().numpy().T, strict=True)
    assert (found["ids"].dtype, found["none"].shape) == (np.int32, (0, 0))


@pytest.mark.parametrize("options", [{}, {"binary": False}, {"compress": True}])
def test_ranges(tmp_path, options):
    kaldi.write_ark(tmp_path / "a.ark", matrices(1, rows=(20, 21)), **options)
    place = f"{tmp_path}/a.ark:5"
    whole = kaldi.read_array(place)
    ranges = {"2:4": np.s_[2:5], "2:4,1:1": np.s_[2:5, 1:2], ":,0:6": np.s_[:], "19:22": np.s_[19:]}
    for text, part in ranges.items():
        assert_array_equal(kaldi.read_array(f"{place}[{text}]"), whole[part], strict=True)
    for text in ("4:2", "0:23", "20:21", "0:1,0:7", "-1:2", "3", "", "0:1,0:1,0:1"):
        with pytest.raises(KaldiFormatError, match="does not fit a value of shape"):
            kaldi.read_array(f"{place}[{text}]")


def test_relative_paths_are_found_from_the_list_the_recipe_or_root(tmp_path, monkeypatch):
    values = matrices(1)
    kaldi.write_ark(tmp_path / "recipe/mfcc/raw file.ark", values)
    listing = tmp_path / "recipe/data/train/feats.scp"
    listing.parent.mkdir(parents=True)
    for path, root in [("../../mfcc/", None), ("mfcc/", None), ("", tmp_path / "recipe/mfcc")]:
        listing.write_text(f"\ufeffutt0 {path}raw file.ark:5\r\n\n", encoding="utf-8")
        assert_same(kaldi.read_scp(listing, root=root), values)
    with pytest.raises(CorpusError, match="'utt0': Cannot open .*raw file.ark"):
        kaldi.read_scp(listing)["utt0"]
    monkeypatch.chdir(tmp_path / "recipe/mfcc")
    assert_same(kaldi.read_scp(listing), values)


def read_many(table, expected):
    for _ in range(20):
        assert_same(table, expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_table_is_shared_by_threads_and_forked_workers(tmp_path):
    values = matrices(8, rows=(500, 900))
    kaldi.write_ark(tmp_path / "a.ark", values, scp=tmp_path / "a.scp")
    table = kaldi.read_scp(tmp_path / "a.scp")
    assert_same(table, values)
    assert_same(pickle.loads(pickle.dumps(table)), values)
    worker = multiprocessing.get_context("fork").Process(target=read_many, args=(table, values))
    worker.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read_many, [table] * 2, [values] * 2))
    worker.join()
    assert worker.exitcode == 0


def test_commands_run_only_when_allowed(tmp_path):
    kaldi.write_array(tmp_path / "m.mat.gz", np.eye(3))
    (tmp_path / "a.scp").write_text("a touch ran; gunzip -c m.mat.gz |[1:2]\nb false | cat |\n")
    with pytest.raises(CorpusError, match="line 1, key 'a', is a command.*allow_commands: true"):
        kaldi.read_scp(tmp_path / "a.scp")
    for read in (kaldi.read_array, lambda name: list(kaldi.read_ark(name))):
        with pytest.raises(CorpusError, match="allow_commands"):
            read(f"touch {tmp_path}/ran |")
    assert not (tmp_path / "ran").exists()
    table = kaldi.read_scp(tmp_path / "a.scp", allow_commands=True)
    assert_array_equal(table["a"], np.eye(3)[1:])
    with pytest.raises(CorpusError, match="failed with status 1"):
        table["b"]


def sizes(*values):
    return b"".join(struct.pack("<bi", 4, value) for value in values)


@pytest.mark.parametrize("name", ["bad.ark", "bad.ark.gz"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"\0BFM " + sizes(2, 3) + bytes(23), "19: .*a matrix of shape"),
        (b"\0BFM " + sizes(2**31 - 1, 2**31 - 1), "19: .*a matrix of shape"),
        (b"\0BDV " + sizes(2**30), "14: .*a vector of shape"),
        (b"\0BFM " + sizes(2, -3), "14: the number of columns is negative"),
        (b"\0BFM " + sizes(2**31 - 1, 0), "9: a matrix cannot have"),
        (b"\0BFM \x08" + bytes(9), "9: expected the byte 4"),
        (b"\0BXM " + sizes(1, 1), "6: .*unknown token 'XM'"),
        (b"\0BCM " + struct.pack("<ffii", 0, 1, 2**30, 2**30), "25: .*compressed"),
        (b"\0BCM2 " + struct.pack("<ffii", 0, 1, -1, 4), "18: .*negative size"),
        (b"\0B" + sizes(2**31 - 1), "11: .*integer vector"),
        (b"\0B" + sizes(2, 7) + bytes(5), "16: expected the byte 4"),
        (b"\0X", "4: expected the binary mark"),
        (b" [\n 1 2\n 3 ]\n", "12: a row has 1 values"),
        (b" [ 1 x ]\n", "9: expected a number but found 'x'"),
        (b" [ \x1c ]", "7: expected a number"),
        (b" [ 1 2", r"\d+: the data ends inside"),
        (b"1 2.5\n", "6: expected .* but found '2.5'"),
        (b"1 2", r"\d+: the data ends inside"),
        (b"\0B<Nnet3Eg> ", "6: .*use read_egs"),
    ],
)
def test_bad_input_names_file_key_and_offset_and_allocates_little(tmp_path, name, body, message):
    data = b"utt " + body
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    tracemalloc.start()
    try:
        with pytest.raises(KaldiFormatError, match=f"{name}, key 'utt', byte offset {message}"):
            list(kaldi.read_ark(tmp_path / name))
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_bad_lists_and_files(tmp_path):
    kaldi.write_ark(tmp_path / "a.ark", matrices(1))
    for text, message in [
        ("a a.ark:5\na a.ark:5", "line 2: the key 'a' is also on line 1"),
        ("a\n", "line 1: nothing follows"),
        ("a a.ark:99999", "key 'a', byte offset 99999: the file has only"),
        ("a a.ark:6", "key 'a', byte offset"),
    ]:
        (tmp_path / "a.scp").write_text(text)
        with pytest.raises(CorpusError, match=message):
            dict(kaldi.read_scp(tmp_path / "a.scp"))
    with pytest.raises(CorpusError, match="use read_ark"):
        kaldi.read_scp(tmp_path / "a.ark")
    with pytest.raises(ConfigError, match="use read_scp"):
        list(kaldi.read_ark(tmp_path / "a.scp"))
    (tmp_path / "cut.gz").write_bytes(gzip.compress(packed(matrices()))[:-20])
    with pytest.raises(KaldiFormatError, match="cut.gz"):
        list(kaldi.read_ark(tmp_path / "cut.gz"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"binary": False}, {"compress": True}])
def test_mutated_bytes_raise_only_our_error(options):
    values = assorted()
    del values["special"]
    data, rng, refused = packed(values, **options), np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = bytearray(data)
        for place in rng.integers(len(data), size=rng.integers(1, 12)):
            damaged[place] = rng.choice([rng.integers(256), *b"\0\4 \n[];\xff\x1c"])
        try:
            unpacked(damaged[: rng.choice([len(data), rng.integers(len(data))])])
        except KaldiFormatError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_every_truncation_is_noticed(options):
    data = packed(matrices(1, rows=(9, 10)), **options)
    for cut in range(1, len(data)):
        with pytest.raises(KaldiFormatError, match="truncated"):
            unpacked(data[:cut])


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([("a b", np.ones(1))], "no spaces"),
        ([("a", np.ones(1)), ("a", np.ones(1))], "comes twice"),
        ([("a", np.ones((1, 1, 1)))], "'a' is float64 with shape"),
        ([("a", np.array([2**31]))], "32-bit"),
        ([("a", PaddedData(torch.ones(1, 2), [1.0]))], "unpad"),
    ],
)
def test_a_failed_write_leaves_the_old_files(tmp_path, items, message):
    kaldi.write_ark(tmp_path / "a.ark", matrices(), scp=tmp_path / "a.scp")
    with pytest.raises(ConfigError, match=message):
        kaldi.write_ark(tmp_path / "a.ark", items, scp=tmp_path / "a.scp")
    assert_same(kaldi.read_scp(tmp_path / "a.scp"), matrices())
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("binary", [True, False])
def test_kaldi_reads_what_we_write(kaldi_program, tmp_path, binary):
    values = matrices() | {"empty": np.zeros((0, 0), np.float32)}
    kaldi.write_ark(tmp_path / "a.ark", values, binary, scp=tmp_path / "a.scp")
    out = "ark:-" if binary else "ark,t:-"
    assert kaldi_program("copy-feats", f"scp:{tmp_path}/a.scp", out) == packed(values, binary)
    lengths = unpacked(kaldi_program("feat-to-len", f"ark:{tmp_path}/a.ark", "ark,t:-"))
    assert {k: n[0] for k, n in lengths.items()} == {k: len(v) for k, v in values.items()}
    for program, key in [("copy-vector", "vector"), ("copy-int-vector", "labels")]:
        kaldi.write_ark(tmp_path / "b.ark", {key: assorted()[key]}, binary)
        copied = kaldi_program(program, f"ark:{tmp_path}/b.ark", out)
        assert copied == (tmp_path / "b.ark").read_bytes()


def test_ranges_agree_with_kaldi(kaldi_program, tmp_path):
    kaldi.write_ark(tmp_path / "a.ark", matrices(1, rows=(20, 21)))
    ranges = ["0:0", "3:22", "2:5,1:3", ":,6:6"]
    lines = [f"r{i} {tmp_path}/a.ark:5[{text}]\n" for i, text in enumerate(ranges)]
    (tmp_path / "a.scp").write_text("".join(lines))
    expected = unpacked(kaldi_program("copy-feats", f"scp:{tmp_path}/a.scp", "ark:-"))
    assert_same(kaldi.read_scp(tmp_path / "a.scp"), expected)


@pytest.mark.parametrize("method", [1, 2, 3, 5])
def test_compression_agrees_with_kaldi_bit_for_bit(kaldi_program, tmp_path, method):
    values = matrices(40, rows=(1, 300)) | {"flat": np.full((12, 3), 0.3, np.float32)}
    values = {key: value * 10.0 ** (len(value) % 9 - 4) for key, value in values.items()}
    values["coarse"] = np.round(values["utt0"] / values["utt0"].max())
    kaldi.write_ark(tmp_path / "a.ark", values)
    options = ["--compress=true", f"--compression-method={method}"]
    kaldi_program("copy-feats", *options, f"ark:{tmp_path}/a.ark", f"ark:{tmp_path}/c.ark")
    decoded = kaldi_program("copy-feats", f"ark:{tmp_path}/c.ark", "ark:-")
    assert packed(kaldi.read_ark(tmp_path / "c.ark")) == decoded
    if method == 1:
        assert packed(values, compress=True) == (tmp_path / "c.ark").read_bytes()
