import csv

import pytest
import soundfile

from lengthwise.data.demo import demo_manifest
from lengthwise.errors import ConfigError


def test_the_corpus_is_small_varied_and_held_out():
    folder = demo_manifest().parent
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 2_000_000
    rows = [
        row
        for split in ("train", "valid", "test")
        for row in csv.DictReader(demo_manifest(split).read_text().splitlines())
    ]
    assert len({row["wrd"] for row in rows}) == len(rows) == 384
    headers = [soundfile.info(folder / row["wav"]) for row in rows]
    assert [float(row["duration"]) for row in rows] == pytest.approx(
        [header.duration for header in headers], abs=1e-5
    )
    assert len({header.samplerate for header in headers}) == 4
    assert len({row["spk_id"] for row in rows}) == 6


def test_an_unknown_split_lists_the_known():
    with pytest.raises(ConfigError, match="train, valid, test"):
        demo_manifest("dev")
