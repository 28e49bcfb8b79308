"""Changes an object for the length of a block, where a library offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an object, or a class, an attribute of its own for the length of the block."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    # An instance's own `__setattr__` is passed by, as torch's modules would register what they are given.
    put = partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    put(name, value)
    try:
        yield
    finally:
        if before:
            put(name, before[name])
        elif name in vars(owner):
            delattr(owner, name) if isinstance(owner, type) else vars(owner).pop(name)
