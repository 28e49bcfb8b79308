"""The arguments that an object was built with, across its chain of constructors."""

import inspect
import os
from typing import Any


def constructor_arguments(instance: object) -> dict[str, Any]:
    """To be called from the base class's constructor. Paths become strings, which checkpoints can hold.

    Unlike `save_hyperparameters`, what a subclass passes to `super()` wins over what it was given itself.
    """
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        names, _, _, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is instance:
            found = {name: values[name] for name in names[1:] if name in values} | found
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in found.items()}


def accepted_arguments(cls: type) -> set[str]:
    """The names that the class's constructor takes, those that it passes on as `**kwargs` included."""
    names: set[str] = set()
    for parent in (parent for parent in cls.__mro__ if "__init__" in vars(parent)):
        spec = inspect.getfullargspec(vars(parent)["__init__"])
        names.update(spec.args[1:], spec.kwonlyargs)
        if not spec.varkw:
            break
    return names
