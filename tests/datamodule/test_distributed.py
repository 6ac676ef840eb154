import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")

TRAIN = sorted(f"train{index}" for index in range(61))
VAL = sorted(f"val{index}" for index in range(11))


class Runs:
    def __init__(self, folder):
        self.folder = folder

    def batches(self, name, stage, epoch=None):
        """For each rank, its batches."""
        files = sorted(self.folder.glob(f"{name}-[0-9].jsonl"))
        ranks = [map(json.loads, file.read_text().splitlines()) for file in files]
        return [
            [b for b in r if b["stage"] == stage and epoch in (None, b["epoch"])] for r in ranks
        ]

    def ids(self, name, stage, epoch=None):
        ranks = self.batches(name, stage, epoch)
        return sorted(i for rank in ranks for b in rank if not b["filler"] for i in b["ids"])

    def result(self, name):
        return json.loads((self.folder / f"{name}-0.json").read_text())

    def exit_codes(self, name):
        return json.loads((self.folder / f"{name}.exit").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "tests.datamodule.ranks", str(folder)],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    (folder / "stderr").write_text(done.stderr)
    assert done.returncode == 0, done.stderr[-4000:]
    return Runs(folder)


@pytest.mark.parametrize(("name", "world_size"), [("two", 2), ("three", 3), ("shards", 3)])
def test_ranks_share_each_epoch_in_equal_steps(runs, name, world_size):
    length = runs.result(name)["estimated"] // 2
    assert runs.result(name)["global_step"] == 2 * length
    for epoch in range(2):
        ranks = runs.batches(name, "train", epoch)
        assert [len(rank) for rank in ranks] == [length] * world_size
        assert runs.ids(name, "train", epoch) == TRAIN
        for step in zip(*ranks, strict=True):
            padded = [batch["padded"] for batch in step]
            assert 0.4 * max(padded) < min(padded) and max(padded) <= 1.5 * 16000
            assert all(batch["length"] == length and not batch["filler"] for batch in step)
    first, second = ([b["ids"] for b in runs.batches(name, "train", e)[0]] for e in range(2))
    assert first != second


@pytest.mark.parametrize("name", ["two", "three"])
def test_evaluation_sees_each_utterance_once_and_logs_what_one_process_does(runs, name):
    assert runs.ids(name, "val", 0) == runs.ids(name, "test") == runs.ids(name, "predict") == VAL
    alone = runs.result("one")["logged"]
    assert set(alone) == {"val_wer", "val_samples", "test_wer", "test_samples"}
    assert alone["test_wer"] > 0
    assert runs.result(name)["logged"] == pytest.approx(alone)


def test_fewer_utterances_than_ranks(runs):
    for stage in ("train", "val", "test", "predict"):
        assert runs.ids("tiny", stage) == ["tiny0", "tiny1"]
        assert [[b["filler"] for b in r] for r in runs.batches("tiny", stage)] == [[0], [0], [1]]
    assert runs.result("tiny")["logged"] == pytest.approx(runs.result("tiny-one")["logged"])


def test_augmentation_depends_on_neither_ranks_nor_workers(runs):
    def sums(name):
        batches = [batch for rank in runs.batches(name, "train") for batch in rank]
        return {
            (b["epoch"], i): s for b in batches for i, s in zip(b["ids"], b["sums"], strict=True)
        }

    alone = sums("one")
    assert alone == sums("two") == sums("three")
    assert all(alone[0, each] != alone[1, each] for each in TRAIN)


def test_skipped_files_hang_no_rank(runs):
    bad = {f"broken{row}" for row in (0, 3, 4, 9)}
    good = sorted({f"broken{row}" for row in range(13)} - bad)
    assert runs.exit_codes("skip") == [0, 0]
    for stage in ("train", "val", "test", "predict"):
        assert runs.ids("skip", stage) == good
        assert [len(rank) for rank in runs.batches("skip", stage)] == [7, 7]
    listed = map(json.loads, (runs.folder / "skip/skipped.jsonl").read_text().splitlines())
    assert {entry["id"] for entry in listed if entry["split"] == "train"} == bad


def test_an_error_on_one_rank_ends_them_all(runs):
    assert all(code not in (0, None) for code in runs.exit_codes("raise"))
    assert "broken.csv, line" in (runs.folder / "stderr").read_text()


def test_a_killed_run_goes_on_as_if_left_alone(runs):
    assert runs.exit_codes("killed") == [-signal.SIGKILL] * 2
    parts = (runs.batches(name, "train") for name in ("killed", "resumed", "two"))
    for before, after, whole in zip(*parts, strict=True):
        assert before and after and before + after == whole
    assert runs.result("resumed")["weights"] == runs.result("two")["weights"]
    decoded = (runs.folder / "resumed.decoded").read_text().split()
    assert sorted(decoded) == runs.ids("resumed", "train")


def test_other_numbers_of_ranks_see_the_rest_of_the_epoch_once(runs):
    parts = [runs.ids(name, "train", 1) for name in ("killed", "to-three", "to-one")]
    assert all(parts) and sum(map(Counter, parts), Counter()) == Counter(TRAIN)
    assert runs.ids("to-one", "val", 1) == VAL
    assert runs.ids("to-one", "train", 2) == TRAIN


def test_more_ranks_resume_from_a_step_beyond_their_epoch(runs):
    resumed = runs.batches("late-to-three", "train", 0)
    assert len(runs.batches("late", "train")[0]) > resumed[0][0]["length"]
    assert sorted(runs.ids("late", "train") + runs.ids("late-to-three", "train", 0)) == TRAIN
    assert runs.ids("late-to-three", "val", 0) == VAL
    assert runs.ids("late-to-three", "train", 1) == TRAIN


@pytest.fixture(scope="module")
def cluster(runs):
    assert runs.exit_codes("cluster") == [0, 0], (runs.folder / "stderr").read_text()[-4000:]
    ranks = [json.loads((runs.folder / f"cluster-{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def seen(ranks, *stages):
    return sorted(i for rank in ranks for stage in stages for ids in rank[stage] for i in ids)


def test_ranks_leave_out_what_one_cannot_read_and_resume_alike(cluster):
    readable = sorted(f"train{index}" for index in range(30) if index != 7)
    assert seen(cluster["skip"], "train", "val") == readable
    for whole, resumed in zip(cluster["skip"], cluster["resumed"], strict=True):
        assert whole["skipped"] == ["train7"]
        assert resumed["train"] == whole["train"][1:] != []


def test_a_warm_cache_and_a_cold_one_come_to_the_same_rows(cluster):
    assert seen(cluster["warm"], "train", "val") == seen(cluster["skip"], "train", "val")
    assert "rank 0 has it, but rank 1" in cluster["warm"][0]["reasons"][0]


def test_a_symbol_of_a_row_that_is_left_out_gives_no_rank_other_ids(cluster):
    first, second = cluster["rare"]
    assert first["tokens"] == second["tokens"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unreadable", "train7.wav is not audio"),
        ("text", "differ in 1 utterances.*text.csv, line 4, utterance 'train2'.*on_error=skip"),
        ("order", "differ in the order or storage of the train split"),
        ("seed", r"Ranks 0 and 1 differ in seed \(0 and 1\)"),
        ("rare and sized", "differ in vocab_size"),
    ],
)
def test_every_rank_stops_with_what_differs(cluster, name, message):
    assert all(re.search(message, str(said)) for said in cluster[name]), cluster[name]


def test_one_rank_alone_may_set_up_and_load(cluster):
    assert len(seen(cluster["alone"], "train")) >= 29


@pytest.mark.parametrize("strategy", ["fsdp", "model parallel"])
def test_sharded_chains_and_seals_are_exact_and_train_as_under_ddp(cluster, strategy):
    for sharded, plain in zip(cluster[strategy], cluster["ddp"], strict=True):
        errors, losses = zip(*sharded["steps"], strict=True)
        assert sharded["share"] < 0.6 and len(errors) == 3 and max(errors) < 1e-4
        assert losses == pytest.approx([loss for _, loss in plain["steps"]], rel=1e-4)
