import pytest

from lengthwise.data.loading.skipping import SkipRecord
from lengthwise.errors import CorpusError

pytestmark = pytest.mark.filterwarnings("ignore:Skipping")


def failures(first, count):
    return [(f"u{number}", f"u{number} is bad") for number in range(first, first + count)]


def test_a_rank_stops_when_its_own_part_shows_that_the_limit_is_passed():
    record, in_pass = SkipRecord("train", 100_000, 0.01), set()
    record.add(failures(0, 250), in_pass, world_size=8)
    with pytest.raises(CorpusError, match="251 of the 100000 .* on this rank alone"):
        record.add(failures(250, 1), in_pass, world_size=8)


@pytest.mark.parametrize("world_size", [1, 8])
def test_failures_do_not_add_up_over_epochs(world_size):
    record = SkipRecord("train", 100_000, 0.01)
    for epoch in range(12):
        record.add(failures(100 * epoch, 100), set(), world_size)
    assert len(record.entries) == 1200


def test_rows_that_were_never_read_count_in_every_pass():
    record = SkipRecord("train", 100, 0.05)
    record.add_unread(failures(0, 4), reports=True)
    record.add(failures(4, 1), set())
    with pytest.raises(CorpusError, match="6 of the 100"):
        record.add(failures(5, 2), set())


def test_a_log_folder_that_cannot_be_written_does_not_stop_the_run(tmp_path):
    (tmp_path / "file").touch()
    record = SkipRecord("train", 100, None)
    record.file = tmp_path / "file" / "skipped.jsonl"
    with pytest.warns(UserWarning, match="Cannot list"):
        record.add(failures(0, 2), set())
    assert len(record.entries) == 2
