"""Keeping a sandbox out of the way of other threads.

A sandbox changes modules in place, so passes of a `Chain` or sealed module over the same modules
wait for it, and it for them. What it silences, it silences in its own thread only.
"""

import logging
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from lengthwise.probing.reachable import modules_within
from lengthwise.torch_private import is_compiler_imported

_PATIENCE_SECONDS, _POLL_SECONDS = 1800, 0.02
_changed = threading.Condition()
# By thread: the stage that it is running for real, and the one that it has in a sandbox.
_serving: dict[int, object] = {}
_borrowed: dict[int, object] = {}
_sealing: list[int] = []
_eager_users: list[ExitStack] = []


def in_sandbox() -> bool:
    """Whether this thread is inside a sandbox."""
    return threading.get_ident() in _borrowed


def in_seal() -> bool:
    """Whether a seal is running its module in this thread, so that seals inside it do nothing."""
    return threading.get_ident() in _sealing


@contextmanager
def inside_seal() -> Iterator[None]:
    _sealing.append(me := threading.get_ident())
    try:
        yield
    finally:
        _sealing.remove(me)


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _changed.wait_for(condition, _POLL_SECONDS):
        if time.monotonic() > deadline:
            raise TimeoutError(
                "Another thread has kept this module for half an hour. If a module that is probed "
                "hands a Chain or a sealed module to threads of its own, call that part directly."
            )


def _is_awaited(stage: object) -> bool:
    """Whether a sandboxed module started this thread to run `stage`, and is waiting for it."""
    for thread, whole in _borrowed.items():
        frame = sys._current_frames().get(thread)
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        # A thread that waits in this file is only waiting for its own turn.
        if frame and files[0] == threading.__file__ and __file__ not in files:
            return stage is not whole and any(stage is each for each in modules_within(whole))
    return False


def _is_free(stage: object, holders: dict[int, object]) -> bool:
    held = {id(module) for other in holders.values() for module in modules_within(other)}
    return not held or held.isdisjoint(map(id, modules_within(stage)))


@contextmanager
def serving(stage: object) -> Iterator[None]:
    """The block of a real pass. Any number of threads may be in one."""
    me = threading.get_ident()
    if me in _serving or me in _borrowed:
        yield
        return
    with _changed:
        _wait_for(lambda: _is_free(stage, _borrowed) or _is_awaited(stage))
        _serving[me] = stage
    try:
        yield
    finally:
        with _changed:
            _serving.pop(me, None)
            _changed.notify_all()


@contextmanager
def borrowing(stage: object) -> Iterator[None]:
    """The block of a sandbox. There is one at a time, since it seeds the global generators."""
    me = threading.get_ident()
    with _changed:
        # This thread's own pass is paused, so nobody need wait for it.
        paused = {me: _serving.pop(me)} if me in _serving else {}
        _changed.notify_all()
        _wait_for(lambda: not _borrowed)
        _borrowed[me] = stage
    try:
        with _changed:
            _wait_for(lambda: _is_free(stage, _serving))
        with _silenced():
            yield
    finally:
        with _changed:
            _borrowed.clear()
            _serving.update(paused)
            _changed.notify_all()


class _InSandbox:
    """Takes the place of a warning filter's pattern."""

    def match(self, text: str) -> bool:
        return in_sandbox()


@contextmanager
def _silenced() -> Iterator[None]:
    make_record, filters = logging.getLogRecordFactory(), warnings.filters
    ignore = ("ignore", _InSandbox(), Warning, None, 0)

    def below_every_level(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.levelno = -1 if in_sandbox() else record.levelno
        return record

    logging.setLogRecordFactory(below_every_level)
    filters.insert(0, ignore)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        for each in (filters, warnings.filters):
            with suppress(ValueError):
                each.remove(ignore)  # type: ignore[attr-defined]


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code runs eagerly here. The switch is global, so the last thread out resets it."""
    with _changed:
        stack = _eager_users[0] if _eager_users else ExitStack()
        if not _eager_users and is_compiler_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users.append(stack)
    try:
        yield
    finally:
        with _changed:
            _eager_users.pop()
            if not _eager_users:
                stack.close()
