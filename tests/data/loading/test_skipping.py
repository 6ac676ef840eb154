import pytest

from lengthwise.data.loading.skipping import SkipRecord
from lengthwise.errors import CorpusError

pytestmark = pytest.mark.filterwarnings("ignore:Skipping")


def failures(first, count):
    return [(f"u{number}", f"u{number} is bad") for number in range(first, first + count)]


def test_a_rank_stops_when_its_own_part_shows_that_the_limit_is_passed():
    record = SkipRecord("train", 100_000, 0.01)
    record.add(failures(0, 250), world_size=8)
    with pytest.raises(CorpusError, match="251 of the 100000 .* on this rank alone"):
        record.add(failures(250, 1), world_size=8)


def test_a_rank_that_meets_other_bad_files_each_epoch_goes_on():
    record = SkipRecord("train", 100_000, 0.01)
    for epoch in range(8):
        record.start_pass()
        record.add(failures(100 * epoch, 100), world_size=8)
    assert len(record.entries) == 800


def test_a_log_folder_that_cannot_be_written_does_not_stop_the_run(tmp_path):
    (tmp_path / "file").touch()
    record = SkipRecord("train", 100, None)
    record.file = tmp_path / "file" / "skipped.jsonl"
    with pytest.warns(UserWarning, match="Cannot list"):
        record.add(failures(0, 2))
    assert len(record.entries) == 2
