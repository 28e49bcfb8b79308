"""Lets a base class declare each of its options once: its name, type, default, help and check."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

import numpy as np
from docstring_parser import parse_from_object

from packlight.errors import check_at_least, check_choice

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def plain(value: Any) -> Any:
    """Turns paths into strings and NumPy numbers into Python's, because a checkpoint may hold only plain data."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def option(
    default: Any, *, at_least: float | None = None, convert: Callable[[Any], Any] = plain, **traits: bool
) -> Any:
    """A field of an `Options` class that needs more than a default.

    Args:
        default: The value if none is given.
        at_least: The least value that is allowed.
        convert: Turns what the user gave into the option's value, or raises `PacklightError`.
        **traits: Flags by which `Options.names` selects options. Each `Options` subclass lists its flags.
    """
    return field(default=default, metadata={"at_least": at_least, "convert": convert, **traits})


@dataclass(frozen=True, eq=False)
class Options:
    """The base of a frozen dataclass of options, which are checked on creation. A `Literal` allows only its words."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = declared.metadata.get("convert", plain)(getattr(self, declared.name))
            object.__setattr__(self, declared.name, value)
            if (choices := choices_in(declared.type)) and value is not declared.default:
                check_choice(declared.name, value, choices)
            if (least := declared.metadata.get("at_least")) is not None:
                check_at_least(least, **{declared.name: value})

    @classmethod
    def names(cls, trait: str | None = None) -> list[str]:
        """The names of all options, or of those that have this trait."""
        return [declared.name for declared in fields(cls) if trait is None or declared.metadata.get(trait)]


def choices_in(annotation: Any) -> list[str]:
    """The words that a `Literal` allows, also inside a union. Any other type has none."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for member in get_args(annotation) for word in choices_in(member)]


def takes(options: type[Options]) -> Callable[[Constructor], Constructor]:
    """Gives a constructor that takes `*args, **kwargs` the signature and the docstring of these options."""

    def describe(constructor: Any) -> Any:
        helps = {found.arg_name: found.description or "" for found in parse_from_object(options).params}
        lines = [f"    {name}: {' '.join(helps.get(name, '').split())}" for name in options.names()]
        constructor.__doc__ = "\n".join(["", "Args:", *lines])
        constructor.__signature__ = inspect.signature(options.__init__)
        constructor.__annotations__ = options.__init__.__annotations__
        return constructor

    return describe
