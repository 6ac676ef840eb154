"""Shared memory that workers fill again and again.

Fresh shared pages cost more than decoding PCM does, and handing one over costs a socket
connection. So a worker keeps a few slots, each of which crosses over once. A slot's first byte
says whether it is in use; the main process frees it when the last tensor on it is gone.
"""

import math
import os
import uuid
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lengthwise.torch_private import new_shared_storage

# Smaller arrays go faster inside the pickle.
_SHARED_FROM_BYTES = 1 << 16
# If the user holds on to all of these, further batches go by pickle too.
_MOST_SLOTS = 24
_HEADER_BYTES = 64
_HEADROOM = 1.25
# A slot is retired if a forked process may still read it. The worker then makes a new one.
_FREE, _IN_USE, _RETIRED = range(3)

_pools: "weakref.WeakValueDictionary[str, BufferPool]" = weakref.WeakValueDictionary()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class _Slot:
    def __init__(self, number: int, size: int) -> None:
        # Memory with a name, as under `file_system`, outlives its worker. Only workers get here.
        if "file_descriptor" in torch.multiprocessing.get_all_sharing_strategies():
            torch.multiprocessing.set_sharing_strategy("file_descriptor")
        storage = new_shared_storage(_HEADER_BYTES + int(size * _HEADROOM))
        self.tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        self.memory = self.tensor.numpy()
        self.number = number
        self.is_mapped = False

    def holds(self, size: int) -> bool:
        return self.memory[0] == _FREE and len(self.memory) >= _HEADER_BYTES + size


class Lease:
    """An array in a worker's slot. It unpickles in the main process onto the same pages."""

    def __init__(self, token: str, slot: _Slot, shape: tuple[int, ...], dtype: np.dtype) -> None:
        slot.memory[0] = _IN_USE
        self._token, self._slot, self._is_sent = token, slot, False
        self._array = _view(slot.memory, shape, dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._array

    def __reduce__(self) -> tuple[Any, ...]:
        slot, array = self._slot, self._array
        tensor = None if slot.is_mapped else slot.tensor
        slot.is_mapped = self._is_sent = True
        return _receive, (self._token, (os.getpid(), slot.number), tensor, array.shape, array.dtype)

    def __del__(self) -> None:
        if not self._is_sent:
            self._slot.memory[0] = _FREE


class BufferPool:
    """The slots of one set of workers: in a worker its own, and in the main process all."""

    def __init__(self, token: str | None = None) -> None:
        self._token = token or uuid.uuid4().hex
        self._slots: list[_Slot] = []
        self.mapped: dict[tuple[int, int], np.ndarray] = {}
        _pools[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._token,)

    def lease(self, shape: tuple[int, ...], dtype: np.dtype) -> Lease | None:
        size = math.prod(shape) * dtype.itemsize
        free = [slot for slot in self._slots if slot.memory[0] != _IN_USE]
        slot = next((slot for slot in free if slot.holds(size)), None)
        if slot is None:
            number = free[0].number if free else len(self._slots)
            if number == _MOST_SLOTS:
                return None
            try:
                slot = _Slot(number, size)
            except RuntimeError:  # Containers often have next to no shared memory.
                return None
            self._slots[number : number + 1] = [slot]
        return Lease(self._token, slot, shape, dtype)


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray | Lease:
    """An uninitialised array for a batch; `np.asarray` gives something to write to."""
    dtype, worker = np.dtype(dtype), get_worker_info()
    pool = getattr(worker.dataset, "buffers", None) if worker is not None else None
    if isinstance(pool, BufferPool) and math.prod(shape) * dtype.itemsize >= _SHARED_FROM_BYTES:
        return pool.lease(shape, dtype) or np.empty(shape, dtype)
    return np.empty(shape, dtype)


def _view(memory: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, _HEADER_BYTES)


def _receive(
    token: str,
    key: tuple[int, int],
    tensor: torch.Tensor | None,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    mapped = _pools[token].mapped
    if tensor is not None:
        mapped[key] = tensor.numpy()
    # A tensor made from this very array keeps it alive; a NumPy view of it would not.
    array = _view(mapped[key], shape, dtype)
    weakref.finalize(array, _release, mapped[key], os.getpid(), _forks).atexit = False
    return array


def _release(memory: np.ndarray, owner: int, forks: int) -> None:
    # A process forked meanwhile drops its copy of the batch while the owner still reads it.
    if os.getpid() == owner:
        memory[0] = _FREE if forks == _forks else _RETIRED
