"""Sealing inside a `Trainer`."""

from collections.abc import Iterator, Sequence
from typing import Any

import lightning as L
from torch import nn

from lengthwise.auditing.steps.batches import Fields, padded_fields
from lengthwise.auditing.steps.capture import is_loss
from lengthwise.probing.reachable import named_submodule
from lengthwise.sealing.in_place import methods_of, seal_, unseal_
from lengthwise.sealing.known_lengths import KnownLengths
from lengthwise.sealing.sealed import CHECK_EVERY, require_interval


class Seal(L.Callback):
    """Seals submodules in place while the trainer runs, as `lengthwise.seal_` does.

    A submodule that is called with no lengths gets the counts of the batch, or those of the sealed
    submodule that made its input. The step's own code between submodules is not repaired.

    Args:
        modules: Dotted names of the submodules to seal. By default, all but losses and metrics.
        fallback: If False, raise `SealError` where a submodule would run alone.
        check_every: Compare an utterance with running alone every so many batches; 0 for never.
        inputs: The dotted path to the padded audio or features in the batch, as for `LeakCheck`.
        lengths: The path to their relative lengths (floats), counts (integers) or mask.
        ids: The path to the utterances' ids.
        time_dim: The time axis of the inputs, where the lengths leave it open.
    """

    def __init__(
        self,
        modules: str | Sequence[str] | None = None,
        *,
        fallback: bool = True,
        check_every: int | None = CHECK_EVERY,
        inputs: str | int | None = None,
        lengths: str | int | None = None,
        ids: str | int | None = None,
        time_dim: int | None = None,
    ) -> None:
        require_interval(check_every)
        self.modules = [modules] if isinstance(modules, str) else modules
        self.fallback, self.check_every = fallback, check_every
        self._fields = Fields.of(inputs, lengths, ids, time_dim)
        self._known = KnownLengths()
        # The modules that use the batch's counts, and whether this callback sealed them.
        self._served: dict[nn.Module, bool] = {}

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for module in self._chosen(pl_module):
            if self._served.setdefault(module, not methods_of(module)) and not methods_of(module):
                seal_(module, fallback=self.fallback, check_every=self.check_every)
            for method in methods_of(module):
                method.stand_in.known = self._known

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._known.clear()
        for padded in (self._fields.read(batch), *padded_fields(batch)):
            self._known.add(padded)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._known.clear()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def teardown(self, *_: Any, **__: Any) -> None:
        self._known.clear()
        while self._served:
            module, is_ours = self._served.popitem()
            for method in methods_of(module):
                method.stand_in.known = None
            if is_ours:
                unseal_(module)

    on_exception = teardown

    def _chosen(self, model: nn.Module) -> list[nn.Module]:
        if self.modules is None:
            return list(_stages(model))
        return [named_submodule(model, name, "modules=") for name in self.modules]


def _stages(parent: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules that can be called. Pointwise ones too, to pass the counts on."""
    for child in parent.children():
        if type(child).forward is nn.Module.forward:  # a list or a dictionary of them
            yield from _stages(child)
        elif not (is_loss(child) or hasattr(type(child), "original_name")):
            yield child
