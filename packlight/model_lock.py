"""Lets one thread at a time run a model, because a pass changes its config, its hooks and its mode while it lasts."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
_HELD: ContextVar[Any] = ContextVar("held", default=None)


def running(model: nn.Module) -> AbstractContextManager[None]:
    """Waits until no other thread is running this transformers model. A thread may enter any number of times."""
    return holding(_LOCKS.get(model) or _LOCKS.setdefault(model, threading.RLock()))


def held_lock() -> Any:
    """The lock of the model that this thread is running. The backward pass needs it to run a layer again."""
    return _HELD.get()


@contextmanager
def holding(lock: Any) -> Iterator[None]:
    with lock or nullcontext():
        before = _HELD.set(lock)
        try:
            yield
        finally:
            _HELD.reset(before)
