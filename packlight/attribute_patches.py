"""Patches an object's attributes and methods, where a library offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute on an object or a class, and restores the previous state when the block ends."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    # An instance's own `__setattr__` is bypassed, as torch's modules would register what they are given.
    put = partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    put(name, value)
    try:
        yield
    finally:
        if before:
            put(name, before[name])
        elif name in vars(owner):
            delattr(owner, name) if isinstance(owner, type) else vars(owner).pop(name)


class WrappedMethod:
    """Runs one object's method inside a context manager. The wrapper survives a copy, and sees later class patches."""

    def __init__(self, owner: object, name: str, around: Callable[..., AbstractContextManager[Any]]) -> None:
        """`around` takes the method's arguments and returns the context manager."""
        self._owner, self.__name__, self._around = owner, name, around
        self.replaces = vars(owner).get(name)
        """The function that the object had in place of its class's method, if it had one."""
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Any:
        return self.replaces or getattr(type(self._owner), self.__name__).__get__(self._owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._around(*args, **kwargs):
            return self.__wrapped__(*args, **kwargs)
