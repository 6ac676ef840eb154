"""Telling the hooks that are part of a model from those that only watch it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch import nn

from lengthwise.probing.nested import Flat
from lengthwise.probing.threads import in_sandbox
from lengthwise.torch_private import (
    backward_hook_tables,
    forward_hook_tables,
    global_forward_hook_tables,
    version_of,
)

# Weight norm and pruning compute weights in hooks, and transformers collects outputs with them.
_NEEDED = ("torch.nn.utils", "transformers.utils")
# FSDP's hooks gather shards, which a sandbox has done already.
_NOT_NEEDED = ("torch.distributed",)
# By hook and by whether its model was training: whether it is part of the model.
_verdicts: dict[Hashable, bool] = {}


class Gate:
    """Takes a hook's place during a sandbox, and skips it there once it is known only to watch."""

    def __init__(self, hook: Callable[..., Any], key: tuple[int, int, bool]) -> None:
        self.hook, self.key = hook, key
        self.fired = self.acted = self.is_skipped = False

    @property
    def verdict(self) -> bool | None:
        """Whether the hook is part of the model; None until it has been judged."""
        if self.is_skipped or _source(self.hook).startswith(_NOT_NEEDED):
            return False
        return _verdicts.get(self.key)

    def __call__(self, module: nn.Module, *args: Any) -> Any:
        verdict = self.verdict if in_sandbox() else True
        if verdict is not None:
            return self.hook(module, *args) if verdict else None
        tensors = [each for each in Flat.of(args).tensors.values() if not each.is_inference()]
        versions = list(map(version_of, tensors))
        result = self.hook(module, *args)
        self.fired = True
        self.acted |= result is not None and not any(result is each for each in args)
        self.acted |= versions != list(map(version_of, tensors))
        return result


def _all_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    own = [table for each in modules for table in forward_hook_tables(each)]
    return [*global_forward_hook_tables(), *own]


def _tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    return [table for table in _all_tables(modules) if table]


def has_hooks(module: nn.Module) -> bool:
    return any(forward_hook_tables(module))


def hook_numbers(modules: Iterable[nn.Module]) -> list[int]:
    """Changes whenever a forward hook that these modules run is added or removed."""
    return HookNumbers(modules)()


class HookNumbers:
    """`hook_numbers` for modules that are asked about at every batch."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = _all_tables(modules)

    def __call__(self) -> list[int]:
        return [*chain.from_iterable(filter(None, self._tables))]


def others_hooks(modules: Sequence[nn.Module]) -> list[Any]:
    """The hooks that these modules run, but for those that are known only to compute."""
    tables = _tables(modules) + [t for m in modules for t in backward_hook_tables(m)]
    return [hook for t in tables for hook in t.values() if not _source(hook).startswith(_NEEDED)]


def _source(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def install_gates(stack: ExitStack, modules: list[nn.Module]) -> list[Gate]:
    """Gate the forward hooks of these modules and the global ones, until `stack` closes."""
    training, gates = any(module.training for module in modules), []
    for table in _tables(modules):
        for number, hook in list(table.items()):
            if not isinstance(hook, Gate) and not _source(hook).startswith(_NEEDED):
                table[number] = Gate(hook, (number, id(hook), training))
                stack.callback(_put_back, table, number, hook)
            gates += [table[number]] * isinstance(table[number], Gate)
    return gates


def _put_back(table: dict[int, Any], number: int, hook: Any) -> None:
    if number in table:
        table[number] = hook


def judge_hooks(gates: list[Gate], run: Callable[[], Any], again: bool = False) -> None:
    """Judge the new hooks, or `again` all, by one pass without them and one with them."""
    for gate in gates if again else ():
        _verdicts.pop(gate.key, None)
    if not (new := [gate for gate in gates if gate.verdict is None]):
        return
    # Without them first, or the model would find what they stored and seem not to need them.
    without = _outcome(run, skipped=new)
    if (with_hooks := _outcome(run)) is None:
        return
    watchers = [gate for gate in new if gate.fired and not gate.acted]
    _verdicts.update({gate.key: True for gate in new if gate.fired})
    if watchers and any(gate.acted for gate in new):
        without = _outcome(run, skipped=watchers)
    if _are_equal(with_hooks, without):
        _verdicts.update({gate.key: False for gate in watchers})


def _outcome(run: Callable[[], Any], skipped: Sequence[Gate] = ()) -> Any:
    """The tensors of a pass. None if it fails, which without a hook shows that it is needed."""
    for gate in skipped:
        gate.is_skipped = True
    try:
        return Flat.of(run()).tensors
    except Exception:
        return None
    finally:
        for gate in skipped:
            gate.is_skipped = False


def _are_equal(first: Any, second: Any) -> bool:
    # Not to the last bit: some kernels add up in a different order each time.
    return (
        second is not None
        and first.keys() == second.keys()
        and all(first[path].shape == second[path].shape for path in first)
        and all(first[path].allclose(second[path], 1e-5, 1e-7, True) for path in first)
    )
