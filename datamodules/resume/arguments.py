"""Records the arguments that a DataModule or a model was built with, so that a checkpoint can build it again."""

import inspect
from collections.abc import Collection, Mapping
from functools import wraps
from itertools import pairwise
from typing import Any

from datamodules.core.declaring import plain
from datamodules.core.errors import PacklightError
from datamodules.resume.migrations import OLD_DEFAULTS
from datamodules.sources.source import portable


class RecordsArguments:
    """Notes each call of a subclass's constructors. So a subclass may take an option without passing it on."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for parent in cls.__mro__[: cls.__mro__.index(RecordsArguments)]:  # A mixin may have a constructor too.
            constructor = vars(parent).get("__init__")
            if inspect.isfunction(constructor) and not hasattr(constructor, "is_recorded"):
                parent.__init__ = _recorded(parent, constructor)  # type: ignore[misc]


def _recorded(owner: type, constructor: Any) -> Any:
    signature = inspect.signature(constructor)

    @wraps(constructor)
    def record(self: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self, RecordsArguments):
            vars(self).setdefault("_calls", []).append(_Call(owner, signature.bind(self, *args, **kwargs)))
        constructor(self, *args, **kwargs)

    vars(record).update(__signature__=signature, is_recorded=True)
    return record


class _Call:
    """One constructor's arguments, before it has had the chance to change them."""

    def __init__(self, owner: type, bound: inspect.BoundArguments) -> None:
        self.owner = owner
        self.as_made = bound.args[1:], bound.kwargs
        _, *parameters = bound.signature.parameters.values()
        rest = {p.kind: bound.arguments.get(p.name) for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.args = rest.get(inspect.Parameter.VAR_POSITIONAL) or ()
        self.kwargs = dict(rest.get(inspect.Parameter.VAR_KEYWORD) or {})
        self.takes_kwargs = inspect.Parameter.VAR_KEYWORD in rest
        self.named = {p.name: bound.arguments.get(p.name, p.default) for p in parameters if p.kind not in rest}
        """The value of each parameter that the constructor names."""
        self.defaults = {name: value for name, value in self.named.items() if name not in bound.arguments}
        self.copies = {id(value): _savable(value) for value in (*self.args, *(self.kwargs | self.named).values())}


class Arguments:
    """Two accounts of an object's arguments, where Lightning's `save_hyperparameters` keeps one.

    A user's subclass may fix an argument or transform it. What it passes on is then the option's value, while what
    it was given itself is what a checkpoint must hold, or loading would transform the argument a second time.
    """

    def __init__(self, instance: RecordsArguments, not_stored: Collection[str]) -> None:
        """The base class makes this in its constructor, which is the last one that has been called."""
        calls: list[_Call] = vars(instance).pop("_calls")
        first, values = calls[0], _final_values(calls)
        self.subclass_options = {name: plain(value) for name, value in values.items() if name not in calls[-1].named}
        """The options that subclasses add to those of the base class."""
        outermost = {name: call for call in reversed(calls) for name in call.named}
        self._unset = {k: v for k, v in values.items() if k in outermost[k].defaults and outermost[k].defaults[k] is v}
        """The options that neither the caller nor a subclass has chosen, with their defaults."""
        self._as_made = first.as_made
        self.inherited: dict[str, Any] | None = None
        """The values that a stored run has given to some of those. It is None until `inherit` has been called."""

        given = dict(zip(calls[-1].named, first.args, strict=False)) | first.kwargs | first.named
        given = {name: value for name, value in given.items() if name not in not_stored}
        self._changed: dict[str, Any] = {}
        for name, value in given.items():
            copy = first.copies[id(value)]
            if name not in values or values[name] is not value or (_is_plain(copy) and _savable(value) != copy):
                # A checkpoint cannot hold an object such as an Enum, and must not leave a seed to be drawn again.
                is_unfit = not _is_plain(copy) or (name == "seed" and value is None)
                self._changed[name] = _savable(values[name]) if is_unfit and name in values else copy
        # Defaults are stored too, as they may change in a later release, or be settled later in this run.
        self._stored = dict.fromkeys(given)
        for caller, call in pairwise(calls):
            if not caller.takes_kwargs:
                break
            self._stored |= dict.fromkeys(name for name in call.defaults if name not in not_stored)

    def is_unset(self, name: str) -> bool:
        return name in self._unset

    def inherit(self, instance: Any, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """The new values of unset options: the `wanted` ones, and the defaults of any that are no longer inherited.

        With them come the options that a subclass's constructor derives from those. Its attributes are set here.
        """
        before, self.inherited = self.inherited or {}, {k: v for k, v in wanted.items() if k in self._unset}
        options = {name: self._unset[name] for name in before} | self.inherited
        own = self.subclass_options.keys() & parameters_of(type(instance)).keys()
        then, now = ({k: v for k, v in (self._unset | values).items() if k in own} for values in (before, options))
        if plain(then) == plain(now):
            return options
        args, kwargs = self._as_made
        old, new = (type(instance)(*args, **kwargs | values) for values in (then, now))
        vars(instance).update({k: v for k, v in vars(new).items() if _is_plain(v) and v != vars(old).get(k)})
        return options | {
            name: value for name, value in new.hparams.items() if plain(value) != plain(old.hparams[name])
        }

    def to_store(self, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that build the object again. `hparams` has the options' present values."""
        followed = [name for names in OLD_DEFAULTS.values() for name in names if name in self._unset]
        return {name: plain(hparams[name]) for name in (*self._stored, *followed) if name in hparams} | self._changed


def stored_arguments(instance: Any) -> dict[str, Any]:
    """What a checkpoint needs to build a DataModule or a module again, also one that is not Packlight's."""
    if isinstance(instance, RecordsArguments):
        return vars(instance)["_arguments"].to_store(instance.hparams)  # type: ignore[attr-defined]
    accepted = parameters_of(type(instance))
    return {name: plain(value) for name, value in instance.hparams.items() if name in accepted}


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """What the class's constructor takes by name, including what it passes on as `**kwargs`."""
    found: dict[str, inspect.Parameter] = {}
    for parent in cls.__mro__:
        if inspect.isfunction(constructor := vars(parent).get("__init__")):
            _, *parameters = inspect.signature(constructor).parameters.values()
            found = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return found


def _final_values(calls: list[_Call]) -> dict[str, Any]:
    """Each option as the last constructor that names it was given it. One name cannot serve two options."""
    values: dict[str, Any] = {}
    for call in calls:
        for name, default in call.defaults.items():
            if name in values and _savable(values[name]) != _savable(default):
                raise PacklightError(
                    f"{calls[0].owner.__name__} takes `{name}` and does not pass it on, but {call.owner.__name__} has "
                    "an option of that name too. Pass it to super().__init__, or give yours another name."
                )
        values |= call.named
    return values


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (str, int, float, bool)


def _savable(value: Any) -> Any:
    return plain(portable(value))
