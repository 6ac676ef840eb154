"""Finding and naming the modules and generators that a module holds or a function refers to."""

import difflib
import functools
import inspect
from typing import Any

from torch import nn

from lengthwise.errors import ConfigError
from lengthwise.probing.conventions import Function, is_sealed_in_place
from lengthwise.probing.nested import join
from lengthwise.torch_private import COMPILED_CHILD

_CLOSURE_DEPTH = 3


def reachable(stage: object) -> list[Any]:
    """The stage, its submodules, and what the functions among them refer to."""
    found: dict[int, Any] = {}

    def visit(value: object, depth: int) -> None:
        if isinstance(value, nn.Module):
            fresh = [module for module in value.modules() if id(module) not in found]
            found.update((id(module), module) for module in fresh)
            # A copy of the attributes, since another thread may be adding one.
            referred = [held for m in fresh for held in [*vars(m).values()] if callable(held)]
        else:
            found[id(value)] = value
            referred = _referred_to(value)
        for held in referred if depth else ():
            visit(held, depth - 1)

    visit(stage, _CLOSURE_DEPTH)
    return list(found.values())


def modules_within(stage: object) -> list[nn.Module]:
    return [each for each in reachable(stage) if isinstance(each, nn.Module)]


def submodules(stage: object) -> dict[str, nn.Module]:
    """The modules inside a module, or those that a function refers to, by dotted name."""
    stage = stage.func if isinstance(stage, Function) else stage
    if isinstance(stage, nn.Module):
        return {shown_name(n): module for n, module in stage.named_modules() if shown_name(n)}
    found = modules_within(stage)
    held = {id(child) for module in found for child in module.children()}
    outermost = [module for module in found if id(module) not in held]
    labels = {id(value): name for name, value in _variables(stage).items()}
    named = {}
    for at, top in enumerate(outermost):
        label = labels.get(id(top), f"{type(top).__name__}{at}") if len(outermost) > 1 else ""
        named.update({shown_name(join(label, n)): module for n, module in top.named_modules()})
    return named


def named_submodule(model: nn.Module, name: str, option: str) -> nn.Module:
    """The submodule that a user named in an option, or the model for the empty name."""
    if (found := submodules(model).get(name)) is not None:
        return found
    try:  # a second name for one of them, or a property
        return model.get_submodule(name)
    except AttributeError:
        raise no_such_submodule(model, name, option) from None


def no_such_submodule(model: nn.Module, name: str, option: str) -> ConfigError:
    close = difflib.get_close_matches(name, submodules(model)) or dict(model.named_children())
    return ConfigError(
        f"{option} names {name!r}, which is no submodule of {type(model).__name__}. "
        f"It has {', '.join(close) or 'none'}."
    )


def is_sealed(module: object) -> bool:
    """Whether this module is sealed, so that its submodules are sound only when it runs them."""
    is_wrapper = hasattr(type(module), "repairs") and "original" in vars(module)
    return is_wrapper or is_sealed_in_place(module)


def shown_name(name: str) -> str:
    """A dotted name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part not in ("", COMPILED_CHILD))


def _variables(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function) or function.__module__ == "lengthwise.probing.observers":
        return {}
    try:
        names = inspect.getclosurevars(function)
    except ValueError:  # a cell that is not filled yet
        return {}
    return {**names.globals, **names.nonlocals}


def _referred_to(function: object) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function) or inspect.isbuiltin(function):
        return [function.__self__]
    if inspect.isfunction(function):
        return [*_variables(function).values(), *(function.__defaults__ or ())]
    if callable(function) and not inspect.isclass(function):
        return list(getattr(function, "__dict__", {}).values())
    return []
