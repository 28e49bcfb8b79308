"""Records the arguments that an object was built with, so that a checkpoint can build it again."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from datamodules.sources.source import portable
from datamodules.store.splits import DATA_OPTIONS


class RecordsArguments:
    """A base class that keeps two accounts of a constructor's arguments, where `save_hyperparameters` keeps one.

    A user's subclass may fix an argument or transform it. What it passes on is then the option's value, while what
    it was given itself is what a checkpoint must hold, or loading would transform the argument a second time.
    """

    _given_arguments: set[str]
    _changed_arguments: dict[str, Any]
    """What the outermost constructor was given, for each argument that it did not pass on as it was."""
    _unset_options: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Notes the call before any constructor has had the chance to change an argument."""
        instance = super().__new__(cls)
        vars(instance)["_call"] = _Call(args, kwargs)
        return instance


class _Call:
    """The arguments as the caller gave them, and a copy that later changes to a list or dict do not reach."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.copies = {id(value): _savable(value) for value in (*args, *kwargs.values())}


def record_options(instance: RecordsArguments, yielding: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The value of every option, by name. A base class calls this from its constructor.

    A subclass may take an option without passing it on, so the options are read from the running constructors.
    A subclass may also be older than one of the base class's options, and have its own of the same name. For the
    `yielding` names, the subclass's value is therefore recorded if the base class has the default that they map to.
    """
    frames = list(_constructor_frames(instance))
    passed: dict[str, Any] = {}
    for frame in frames:
        own = {name: frame.locals[name] for name in frame.args[1:] if name in frame.locals}
        unset = [name for name, default in (yielding or {}).items() if _is_default(passed.get(name, default), default)]
        passed = own | passed | {name: own[name] for name in unset if name in own}

    call = vars(instance).pop("_call", None)
    if call is None or type(instance).__init__.__module__.startswith(("datamodules.", "tasks.")):
        given, copies = passed, {}  # Our own classes change nothing, and their checkpoints record the defaults too.
    else:
        given, copies = _by_name(type(instance), call, base_parameters=frames[0].args[1:]), call.copies
    saved = {name: copies.get(id(value), _savable(value)) for name, value in given.items()}

    def is_passed_on(name: str) -> bool:
        value = given[name]
        is_same = name in passed and passed[name] is value
        return is_same and (not isinstance(value, list | dict) or _savable(value) == saved[name])

    changed = {name: value for name, value in saved.items() if not is_passed_on(name)}
    for name in changed.keys() & frames[-1].locals.keys():
        # A checkpoint cannot hold an object such as an Enum, and must not leave a seed to be drawn again.
        if not _is_plain(changed[name]) or (name == "seed" and changed[name] is None):
            changed[name] = _savable(frames[-1].locals[name])
    instance._changed_arguments = changed
    instance._unset_options = {name for name, value in passed.items() if value is None}
    instance._given_arguments = set(given)
    return {name: _savable(value) if name in DATA_OPTIONS else plain(value) for name, value in passed.items()}


def is_own_argument(subclass: type, base: type, name: str) -> bool:
    """Whether a constructor between the subclass and `base` takes an argument of this name."""
    constructors = [vars(cls).get("__init__") for cls in subclass.__mro__ if cls not in base.__mro__]
    return any(name in inspect.signature(own).parameters for own in constructors if inspect.isfunction(own))


def without_trust(cls: type, base: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's arguments for a DataModule, less the one that would let a file decide to run remote code."""
    is_theirs = is_own_argument(cls, base, "trust_remote_code")
    return {name: value for name, value in arguments.items() if name != "trust_remote_code" or is_theirs}


def arguments_to_rebuild(instance: Any) -> dict[str, Any]:
    """The constructor arguments for a checkpoint. Options that were settled late, such as the seed, are included."""
    options = plain(instance.hparams)
    if isinstance(instance, RecordsArguments):
        settled = {name for name in instance._unset_options if options.get(name) is not None}
        options = {name: value for name, value in options.items() if name in instance._given_arguments | settled}
        options |= instance._changed_arguments
    accepted = accepted_arguments(type(instance))
    return {name: value for name, value in options.items() if name in accepted}


def plain(value: Any) -> Any:
    """Turns paths into strings and NumPy numbers into Python's, because a checkpoint may hold only plain data."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (str, int, float, bool)


def _savable(value: Any) -> Any:
    return plain(portable(value))


def _by_name(cls: type, call: _Call, base_parameters: list[str]) -> dict[str, Any]:
    """The outermost constructor's arguments with its defaults. Its `*args` are taken to go to the base class."""
    signature = inspect.signature(cls.__init__)  # type: ignore[misc]
    bound = signature.bind(None, *call.args, **call.kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            named = dict(zip(base_parameters, value, strict=False)) | named
        else:
            named |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def accepted_arguments(cls: type) -> set[str]:
    """The names that the class's constructor takes, including those that it passes on as `**kwargs`."""
    names: set[str] = set()
    for parent in (parent for parent in cls.__mro__ if "__init__" in vars(parent)):
        spec = inspect.getfullargspec(vars(parent)["__init__"])
        names.update(spec.args[1:], spec.kwonlyargs)
        if not spec.varkw:
            break
    return names


def _constructor_frames(instance: object) -> Iterator[inspect.ArgInfo]:
    """The instance's running constructors, from the base class's outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__":
            call = inspect.getargvalues(frame)
            if call.args and call.locals.get(call.args[0]) is instance:
                yield call
