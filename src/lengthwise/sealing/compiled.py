"""A sealed module under `torch.compile`. Importing this imports the compiler.

The compiler cannot follow the observers of a pass, so it is handed the pass as one function, to be
run once on fake tensors. A guard of ours says when that graph is out of date, and one opaque
operator in it makes the checks that depend on each batch's counts.
"""

import itertools
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lengthwise.errors import SealError, first_line
from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import method_of, sequences
from lengthwise.probing.conventions import describe
from lengthwise.probing.hooks import others_hooks
from lengthwise.probing.settings import Settings
from lengthwise.probing.threads import inside_seal, serving
from lengthwise.sealing.checked import CheckedProgram
from lengthwise.sealing.state import SealState
from lengthwise.sealing.traced import traced_pass
from lengthwise.torch_private import (
    add_guard,
    as_compiling,
    is_fake,
    pytree,
    traced_on_fake_tensors,
)
from lengthwise.tracking.follower import follow_compiled, new_handle
from lengthwise.tracking.stage_map import StageMap

_graphs: "weakref.WeakValueDictionary[int, _CompiledGraph]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
# Marks what stands for a `PaddedData` or for None, neither of which the compiler passes on.
_PLAIN = "lengthwise"


def _plain(value: Any) -> Any:
    """A `PaddedData` as plain values, without its ids: each new id would compile again."""
    if not isinstance(value, PaddedData):
        return {_PLAIN: ()} if value is None else value
    return {_PLAIN: (value.data, value._counts, value.time_dim, value.is_filler)}


def _is_plain(value: Any) -> bool:
    return type(value) is dict and _PLAIN in value


def _padded(value: Any, like: PaddedData | None = None) -> Any:
    if not _is_plain(value):
        return value
    if not value[_PLAIN]:
        return None
    data, counts, time_dim, is_filler = value[_PLAIN]
    if like is not None:
        return like.with_data(data, counts=counts, time_dim=time_dim)
    return PaddedData.from_counts(data, counts, time_dim)._as_filler(is_filler)


def _restored(call: Any) -> tuple[list[Any], dict[str, Any]]:
    return [*map(_padded, call[0])], {name: _padded(value) for name, value in call[1].items()}


def compiled_call(state: SealState, token: str, args: Any, kwargs: Any) -> Any:
    """The only code here that the compiler traces. It takes `_whole` as a single call."""
    weights = [table[name] for table, name in state.places]
    call = [_plain(each) for each in args], {name: _plain(each) for name, each in kwargs.items()}
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, PaddedData)]
    result = _whole(token, weights, call)
    if _is_plain(result):
        result = _padded(result, *given[:1])
        return result._with_grid(given[0], state) if given and result is not None else result
    return pytree.tree_map(_padded, result, is_leaf=_is_plain)


@traced_on_fake_tensors
def _whole(token: str, weights: list[Any], call: Any) -> Any:
    return _run(token, weights, call)


@torch.compiler.disable
def _run(token: str, weights: list[Any], call: Any) -> Any:
    sealed = SealState.owners[token]
    # Real tensors come after a graph break, or from a backend that runs the graph as it is.
    if not any(map(is_fake, pytree.tree_leaves(call))):
        args, kwargs = _restored(call)
        return _result(sealed._eagerly(*args, **kwargs))
    try:
        with as_compiling():
            return _traced(sealed, weights, call)
    except Exception as error:
        # The compiler would hide the cause.
        cause = vars(error).get("cause") or first_line(error).rstrip(".")
        within = vars(error).get("within")
        name = describe(sealed.original) + (f" at {within!r}" if within else "")
        warnings.warn(f"Sealed {name} cannot be compiled, and runs eagerly: {cause}.", stacklevel=1)
        raise


def _traced(sealed: Any, weights: list[Any], call: Any) -> Any:
    args, kwargs = _restored(call)
    state, leaves = sealed._seal_state, pytree.tree_leaves(call)
    padded, checked = sealed._traced(args, kwargs, None)
    # The hooks of a module that was sealed in place run around all this.
    inner = [m for path, m in checked.program.modules.items() if path or not method_of(padded)]
    if others_hooks(inner) or not state.is_steady():
        raise SealError("A graph would lose its submodules' hooks, step counters or generators.")
    graph = _CompiledGraph(sealed, checked, state.signature(padded), *pytree.tree_flatten(call))
    add_guard(graph.is_current, "the sealed module's settings, modes, hooks and repairs")
    tensors = [each.detach() for each in leaves if isinstance(each, Tensor)]
    counts = torch.ops.lengthwise.check(
        graph.number, padded.host_counts, tensors, len(sequences(padded))
    )
    places = [(table, name, table[name]) for table, name in state.places]
    try:
        for (table, name, _), weight in zip(places, weights, strict=True):
            table[name] = weight
        padded = sealed._traced(args, kwargs, counts)[0]
        result, graph.least = traced_pass(checked.program, padded, graph.follow_in_graph)
    finally:
        for table, name, weight in places:
            table[name] = weight
    answer = sealed._answer(result)
    is_named = pytree.is_namedtuple_instance
    if any(map(is_named, pytree.tree_leaves(answer, is_named))):
        raise SealError("The compiler cannot take a named tuple from it.")
    return _result(answer)


def _result(answer: Any) -> Any:
    return pytree.tree_map(_plain, answer, is_leaf=lambda each: isinstance(each, PaddedData))


@dataclass(eq=False)
class _CompiledGraph:
    """What one graph was traced for."""

    sealed: Any
    checked: CheckedProgram
    signature: Any
    leaves: list[Any]
    spec: Any

    def __post_init__(self) -> None:
        if any(isinstance(each, torch.SymInt | torch.SymFloat) for each in self.leaves):
            raise SealError("A number among its arguments changes from call to call.")
        self.leaves = [Tensor if isinstance(each, Tensor) else each for each in self.leaves]
        self.number, self.least, self._traced_for = next(_numbers), [0], self._present()
        # Whatever Python value the graph has taken in, and not only those that change the counts.
        self._settings: Settings | None = Settings(self.sealed.original, containers=True)
        self._followers: list[_MapFollower] = []
        _graphs[self.number] = self
        self.sealed._seal_state.graphs.append(self)
        self.sealed = weakref.proxy(self.sealed)

    def _present(self) -> tuple[Any, ...]:
        program = self.checked.program
        return program.rungs, program.mode, self.checked.hook_numbers()

    def is_current(self) -> bool:
        try:
            state = self.sealed._seal_state
        except ReferenceError:
            return False
        if self._settings is None or self._settings.changed():
            self._settings = None
            return False
        return (
            state.by_signature.get(self.signature) is self.checked
            and self._present() == self._traced_for
        )

    def follow_in_graph(self, found: StageMap, given: PaddedData, size: int) -> Tensor:
        if found.is_sure:
            return found.exact_formula()(given.host_counts).clamp(min=0)
        self._followers.append(follower := _MapFollower(found))
        return follow_compiled(given.host_counts, given.width, size, new_handle(follower))

    def check(self, tensors: list[Tensor]) -> Tensor:
        """Make the checks that are due before a pass. Returns the counts of each sequence."""
        given = iter(tensors)
        leaves = [next(given) if each is Tensor else each for each in self.leaves]
        sealed, checked, (rungs, mode, _) = self.sealed, self.checked, self._traced_for
        # The guard has just looked at the settings, the modes and the hooks.
        with serving(sealed.original), inside_seal():
            padded = sealed._input(*_restored(self.spec.unflatten(leaves)))
            checked.prepare(padded, mode, sealed._periodic())
        counts = [each._counts.tolist() for each in sequences(padded)]
        is_short = any(
            max(min(own), 1) < least for own, least in zip(counts, self.least, strict=True)
        )
        if checked.program.rungs is not rungs or is_short:
            raise SealError(
                f"This batch, with counts from {min(counts[0])} to {max(counts[0])}, needs "
                f"other repairs in {checked.program.title('')} than those that were compiled. "
                "Run such a batch once before compiling, or do not compile this module."
            )
        return torch.tensor(counts, device="cpu")


@dataclass(eq=False)
class _MapFollower:
    found: StageMap

    def follow(self, counts: Tensor, width: int, size: int, ids: None) -> Tensor:
        return torch.from_numpy(self.found.follow(counts.numpy(), width, size, ids))


def _check(graph: int, rows: Tensor, tensors: list[Tensor], number: int) -> Tensor:
    return _graphs[graph].check(tensors)


# Not `custom_op`, whose wrappers cost as much as the checks.
torch.library.define(
    "lengthwise::check", "(int graph, Tensor rows, Tensor[] tensors, int number) -> Tensor"
)
torch.library.impl("lengthwise::check", "default", _check)


@torch.library.register_fake("lengthwise::check")
def _(graph: int, rows: Tensor, tensors: list[Tensor], number: int) -> Tensor:
    return rows.new_empty(number, rows.shape[0])
