"""The arguments that an object was built with, and those that would build it again."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from datamodules.catalog import DATA_OPTIONS
from datamodules.reading.sources import portable


class Arguments:
    """To be made in a base class's constructor, where it reads the calls of the constructors around it.

    A user's subclass may fix an argument or transform it. What it passes to `super()` is then the option's value, and
    what it was given itself is what a checkpoint must hold. `save_hyperparameters` keeps only one of the two.
    """

    def __init__(self, instance: object) -> None:
        calls = list(_constructor_calls(instance))
        passed: dict[str, Any] = {}
        for call in calls:
            passed = _named(call) | passed
        outer = calls[-1]
        by_position = zip(calls[0].args[1:], outer.locals.get(outer.varargs or "", ()), strict=False)
        given = dict(by_position) | outer.locals.get(outer.keywords or "", {}) | _named(outer)
        if type(instance).__init__.__module__.startswith(("datamodules.", "tasks.")):
            given = passed

        self.options = {k: plain(portable(v) if k in DATA_OPTIONS else v) for k, v in passed.items()}
        self._changed = {k: plain(portable(v)) for k, v in given.items() if k not in passed or passed[k] is not v}
        self._given = set(given)
        self._unset = {name for name, value in passed.items() if value is None}

    def again(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Given the options as they are now, since some that were left unset, such as a seed, are settled later."""
        kept = {k: v for k, v in options.items() if k in self._given or (k in self._unset and v is not None)}
        return plain(kept) | self._changed


def plain(value: Any) -> Any:
    """Paths as strings and NumPy numbers as Python's, which is all that a checkpoint may hold."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def accepted_arguments(cls: type) -> set[str]:
    """The names that the class's constructor takes, those that it passes on as `**kwargs` included."""
    names: set[str] = set()
    for parent in (parent for parent in cls.__mro__ if "__init__" in vars(parent)):
        spec = inspect.getfullargspec(vars(parent)["__init__"])
        names.update(spec.args[1:], spec.kwonlyargs)
        if not spec.varkw:
            break
    return names


def _named(call: inspect.ArgInfo) -> dict[str, Any]:
    return {name: call.locals[name] for name in call.args[1:] if name in call.locals}


def _constructor_calls(instance: object) -> Iterator[inspect.ArgInfo]:
    """From the base class's outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__":
            call = inspect.getargvalues(frame)
            if call.args and call.locals.get(call.args[0]) is instance:
                yield call
