import json
from itertools import chain, islice
from pathlib import Path

import pytest

from tests.datamodule.kit import Witness, trainer
from tests.datamodule.stored_runs import SAVED_AFTER, Save, checksum, make_data, run

STORED = Path(__file__).parent / "stored"
CHECKPOINTS = sorted(STORED.glob("plan_v*/*.ckpt"))
pytestmark = pytest.mark.filterwarnings("error:.*changed since")


def batches_after(checkpoint):
    return json.loads(checkpoint.with_suffix(".json").read_text())


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_stored_run_goes_on_with_its_batches_and_so_do_its_later_checkpoints(
    checkpoint, tmp_path
):
    expected, later = batches_after(checkpoint), tmp_path / "later.ckpt"
    assert run(make_data(checkpoint.stem), checkpoint, [Save(later, SAVED_AFTER + 2)]) == expected
    assert run(make_data(checkpoint.stem), later) == expected[2:]


def test_only_a_run_that_began_with_the_first_plan_keeps_it(caplog):
    first, second = (STORED / f"plan_v{version}" / "both.ckpt" for version in (1, 2))
    data = make_data("both", batch_seconds="auto")
    assert run(data, first) == batches_after(first) and data.batch_seconds == 9
    assert "keeps the batches that it began with" in caplog.text
    data.batch_seconds = 9
    assert run(data)[SAVED_AFTER:] == batches_after(second) != batches_after(first)


def test_a_changed_run_of_the_first_plan_starts_its_epoch_again_with_the_second():
    with pytest.warns(UserWarning, match="changed since"):
        resumed = run(make_data("both", seed=1), STORED / "plan_v1" / "both.ckpt")
    assert resumed == run(make_data("both", seed=1))


@pytest.mark.parametrize("version", [1, 2])
def test_a_plain_loop_goes_on_with_the_plan_of_its_state(version):
    state = {"epoch": 0, "step": SAVED_AFTER} | ({"version": 2} if version == 2 else {})
    first, second = (make_data("both").train_dataloader() for _ in range(2))
    first.load_state_dict(state)
    seen = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    found = [checksum(batch.id) for batch in chain(seen, second, second)]
    assert found == batches_after(STORED / f"plan_v{version}" / "both.ckpt")


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_a_loader_given_to_fit_keeps_its_plan_after_an_epoch(version, scheduled, tmp_path, caplog):
    def fit(loader, epochs, checkpoint=None):
        model, runner = Witness(scheduled=scheduled), trainer(tmp_path, max_epochs=epochs)
        runner.fit(model, loader, ckpt_path=checkpoint)
        runner.save_checkpoint(tmp_path / "end.ckpt")
        return [checksum(batch["ids"]) for batch in model.of("train")]

    first, second = (make_data("both").train_dataloader() for _ in range(2))
    first.load_state_dict({"epoch": 0, "step": 0, "version": version})
    seen = fit(first, 1)
    caplog.clear()
    seen += fit(second, 2, tmp_path / "end.ckpt")
    assert seen[SAVED_AFTER:] == batches_after(STORED / f"plan_v{version}" / "both.ckpt")
    assert ("keeps the batches that it began with" in caplog.text) == (version == 1)
