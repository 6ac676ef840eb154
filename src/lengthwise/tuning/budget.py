"""When the search may run, and how the ranks agree on its result."""

import logging
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.nn.parameter import is_lazy

from lengthwise.data.loading.agreement import from_each_rank
from lengthwise.errors import ConfigError
from lengthwise.lightning_private import (
    SHARDING_STRATEGIES,
    is_a,
    is_trainer_asking_for_loader,
    running_hook,
)
from lengthwise.tuning.memory import HOST_CEILING_SECONDS, HostCeiling
from lengthwise.tuning.search import MARGIN, BudgetSearch
from lengthwise.tuning.step import trial_step
from lengthwise.tuning.trials import Trials


def require_searchable(trainer: Any) -> None:
    """Refuse what a search could not measure, before any rank waits for another."""
    model, strategy = trainer.lightning_module, type(trainer.strategy)
    by_hand = "Write a number of seconds in its place."
    is_ready = trainer.optimizers and (is_trainer_asking_for_loader() or trainer.world_size == 1)
    if not is_ready and running_hook(model) != "configure_optimizers":
        cause = (
            "is found once the model is on its device, and on all ranks at once, but a loader was "
            "asked for earlier. Ask in configure_optimizers or from on_train_start on, or read "
            "trainer.estimated_stepping_batches there."
        )
    elif is_a(trainer.strategy, *SHARDING_STRATEGIES, "XLAStrategy"):
        cause = f"tries steps on each rank alone, which {strategy.__name__} cannot run. {by_hand}"
    elif is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True):
        cause = f"needs a training_step that takes a batch, not dataloader_iter. {by_hand}"
    elif any(map(is_lazy, [*model.parameters(), *model.buffers()])):
        cause = "would initialise the model's lazy layers. Run one batch through the model first."
    else:
        return
    raise ConfigError(f'batch_seconds="auto" {cause}')


def find_budget(trainer: Any, trials: Trials) -> float:
    """The largest `batch_seconds` that fits on every rank. All of them have to call this."""
    is_gpu = trainer.strategy.root_device.type == "cuda"
    ceiling = (lambda: math.inf) if is_gpu else HostCeiling(trainer.num_devices)

    def searching(action: Callable[[BudgetSearch], Any]) -> Any:
        try:
            with trial_step(trainer, trials.sampler) as step:
                result = action(search := BudgetSearch(trials, step.survives))
        except Exception as error:
            _explain(error)
            raise
        # Only now, since a sandbox silences warnings.
        if search.gave_no_loss:
            warnings.warn(
                'training_step gave no loss for a batch that batch_seconds="auto" tried, which is '
                "taken for running out of memory. If the step skips batches for another reason, "
                "such as an infinite loss, the budget is too low: return a loss of zero there.",
                stacklevel=2,
            )
        return result

    def confirm(own: float, least: float) -> float:
        return own if own == least else searching(lambda search: search.at_most(least))

    def gather(action: Callable[[], Any]) -> list[Any]:
        has_peers = trainer.world_size > 1 and dist.is_initialized()
        return from_each_rank(action) if has_peers else [action()]

    try:
        results = gather(lambda: searching(lambda search: search.largest(ceiling)))
        budgets = [seconds for seconds, _ in results]
        while min(budgets) < max(budgets):
            budgets = gather(partial(confirm, budgets[trainer.global_rank], min(budgets)))
    finally:
        trials.sampler.requests = None
    if trainer.is_global_zero:
        _report(budgets[0], results, is_gpu)
    return budgets[0]


def _explain(error: Exception) -> None:
    """Say that an error came from a trial, unless it says so itself."""
    if "auto" in str(error) and isinstance(error, ConfigError):
        return
    note = (
        'This happened in a trial for batch_seconds="auto", which runs the step many times before '
        "training, without callbacks, loggers or other ranks, and with audio at its max_stretch. "
        "If the model cannot run like that, write a number of seconds in place of auto."
    )
    # Python 3.10 has no notes.
    getattr(error, "add_note", logging.getLogger("lengthwise").error)(note)


def _report(seconds: float, results: list[tuple[float, bool]], is_gpu: bool) -> None:
    own, has_run_out = least = min(results)
    if has_run_out:
        reason = f"It is {MARGIN:.0%} under the largest budget that fitted, or the least possible."
    elif is_gpu:
        reason = "A larger budget would not make a batch larger."
    else:
        reason = (
            f"Memory did not run out. Without a GPU the search ends at {HOST_CEILING_SECONDS:g} s, "
            "when a step takes a quarter of the memory, or when batches stop growing."
        )
    if own < (most := max(results)[0]):
        reason += f" Rank {results.index(least)} set it; others could take up to {most:g} s."
    logging.getLogger("lengthwise").warning("Found batch_seconds=%g. %s", seconds, reason)
