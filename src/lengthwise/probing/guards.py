"""Telling `torch.compile` when a graph that it is tracing goes out of date."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext


def add_guard(is_current: Callable[[], bool], subject: str) -> None:
    """Have the graph traced again once `is_current` is false. It is asked before every call."""

    def install(builder: Any, guard: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: is_current(), [subject], None)

    TracingContext.get().guards_context.dynamo_guards.add(Guard(GlobalStateSource(), install))
