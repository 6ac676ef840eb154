import csv

import numpy as np
import soundfile

from benchmarks.connected_digits import join_split


def test_a_string_is_one_speakers_recordings_from_its_own_split(shared_data, tmp_path):
    source = shared_data / "fsdd" / "valid.csv"
    recordings = {row["ID"]: row for row in csv.DictReader(source.read_text().splitlines())}
    strings = list(csv.DictReader(join_split(source, tmp_path, 40).read_text().splitlines()))
    assert {len(string["parts"].split()) for string in strings} == set(range(1, 8))
    for string in strings:
        parts = [recordings[name] for name in string["parts"].split()]
        assert {part["spk_id"] for part in parts} == {string["spk_id"]}
        assert [part["wrd"] for part in parts] == string["wrd"].split()
        joined = np.concatenate([soundfile.read(source.parent / part["wav"])[0] for part in parts])
        assert np.array_equal(soundfile.read(tmp_path / string["wav"])[0], joined)
