"""The arguments that an object was built with, across its chain of constructors."""

import inspect
import os
from collections.abc import Iterator
from typing import Any


def constructor_arguments(instance: object) -> dict[str, Any]:
    """To be called from the base class's constructor. Paths become strings, which checkpoints can hold.

    Unlike `save_hyperparameters`, what a subclass passes to `super()` wins over what it was given itself.
    """
    found: dict[str, Any] = {}
    for call in _constructor_calls(instance):
        found = {name: call.locals[name] for name in call.args[1:] if name in call.locals} | found
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in found.items()}


def fixed_arguments(instance: object) -> set[str]:
    """Those that a subclass passes to `super()` by itself. Given again through its `**kwargs`, they would clash."""
    *inner, outer = _constructor_calls(instance)
    given = {*outer.args, *outer.locals.get(outer.keywords or "", ())}
    by_position = [id(value) for value in outer.locals.get(outer.varargs or "", ())]
    defaults = {
        name: parameter.default
        for cls in reversed(type(instance).__mro__)
        for name, parameter in inspect.signature(cls.__init__).parameters.items()  # type: ignore[misc]
    }
    values = {name: call.locals.get(name) for call in inner for name in call.args[1:] if name not in given}
    return {name for name, value in values.items() if value is not defaults[name] and id(value) not in by_position}


def accepted_arguments(cls: type) -> set[str]:
    """The names that the class's constructor takes, those that it passes on as `**kwargs` included."""
    names: set[str] = set()
    for parent in (parent for parent in cls.__mro__ if "__init__" in vars(parent)):
        spec = inspect.getfullargspec(vars(parent)["__init__"])
        names.update(spec.args[1:], spec.kwonlyargs)
        if not spec.varkw:
            break
    return names


def _constructor_calls(instance: object) -> Iterator[inspect.ArgInfo]:
    """From the base class's outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__":
            call = inspect.getargvalues(frame)
            if call.args and call.locals.get(call.args[0]) is instance:
                yield call
