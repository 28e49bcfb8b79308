"""Records the arguments that a DataModule or a model was built with, so that a checkpoint can build it again."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import wraps
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn

from datamodules.core.digests import digest_of
from datamodules.core.option_fields import plain
from datamodules.resume.migrations import OLD_DEFAULTS
from datamodules.sources.source import portable
from packlight.errors import PacklightError

GIVEN, DEFAULT = "given", "default"
_ATTRIBUTE_PREFIX = "self."
_LIGHTNING_HPARAMS_ATTRIBUTES = ("_hparams_name", "_hparams_initial")


class Setting(NamedTuple):
    """An option's value, and where it came from."""

    value: Any
    source: str
    """`given`, `default`, or the kind of stored input that the value is from."""


@dataclass(frozen=True)
class InitArgs:
    """The arguments that an object was built with, and what its constructors derived from them."""

    init_args: dict[str, Any]
    derived: dict[str, Any] = field(default_factory=dict)
    """The options that a subclass's constructor set for its parent, and as `self.NAME` its plain attributes."""


class RecordsArguments:
    """A base class that records its subclasses' constructor calls, so a subclass need not pass an option on."""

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
        if isinstance(self, RecordsArguments) and "_arguments" in vars(self):
            arguments_of(self).note_attributes(self, signature.parameters)

    vars(record).update(__signature__=signature, is_recorded=True)
    return record


class _Call:
    """One constructor's arguments, before it has had the chance to change them."""

    def __init__(self, owner: type, bound: inspect.BoundArguments) -> None:
        self.owner = owner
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
    """Two records of an object's arguments, where Lightning's `save_hyperparameters` keeps one.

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
        self.sources = {name: DEFAULT if name in self._unset.keys() | first.defaults else GIVEN for name in values}
        """Where each option's value is from."""
        self._left_out = first.defaults
        """The arguments that the outermost constructor names and that its caller has left out, with their defaults."""

        given = dict(zip(calls[-1].named, first.args, strict=False)) | first.kwargs | first.named
        passed = given.keys() - first.defaults
        self._passed = {name: plain(given[name]) for name in passed & self.subclass_options.keys()}
        self._derived = {k: _savable(v) for k, v in values.items() if k not in self._unset and k not in passed}
        """The options that a constructor has set for its parent, and as `self.NAME` the attributes that it has set."""
        self._attributes_of_base: set[str] = set()
        self._modules: set[str] = set()
        """The attributes that are torch modules. Only their settings are recorded, so they cannot be restored."""
        self._possible_inputs = set(first.defaults)
        """The arguments from which a constructor may have derived something."""
        self._filled: dict[str, Any] = {}
        """The options and attributes that have been taken from stored inputs."""
        self._filled_arguments: dict[str, Any] = {}
        given = {name: value for name, value in given.items() if name not in not_stored}
        self._changed: dict[str, Any] = {}
        for name, value in given.items():
            copy = first.copies[id(value)]
            if name not in values or values[name] is not value or (_is_plain(copy) and _savable(value) != copy):
                # A checkpoint cannot hold an object such as an Enum, and must not leave a seed to be drawn again.
                is_unfit = not _is_plain(copy) or (name == "seed" and value is None)
                self._changed[name] = _savable(values[name]) if is_unfit and name in values else copy
        self._transformed = {name: _savable(values[name]) for name in self._changed if name in values}
        # Defaults are stored too, as they may change in a later release, or be settled later in this run.
        self._stored = dict.fromkeys(given)
        for caller, call in pairwise(calls):
            if not caller.takes_kwargs:
                break
            self._stored |= dict.fromkeys(name for name in call.defaults if name not in not_stored)

    def note_attributes(self, instance: Any, parameters: Collection[str]) -> None:
        """Records the attributes that a constructor has set. Call it as each one returns, the base class's first."""
        found = vars(instance)
        found = found | found.get("_modules", {}) | found.get("_parameters", {}) | found.get("_buffers", {})
        self._attributes_of_base = self._attributes_of_base or {*found, *_LIGHTNING_HPARAMS_ATTRIBUTES}
        added = {
            _ATTRIBUTE_PREFIX + name: value for name, value in found.items() if name not in self._attributes_of_base
        }
        if added.keys() - self._derived:
            self._possible_inputs |= set(parameters)
        self._derived |= {name: _settings_of(v) if isinstance(v, nn.Module) else plain(v) for name, v in added.items()}
        self._modules |= {name for name, value in added.items() if isinstance(value, nn.Module)}

    @property
    def derived(self) -> dict[str, Any]:
        """What the constructors have made of their arguments, as far as a checkpoint can hold it."""
        found = {name: self._filled.get(name, value) for name, value in (self._transformed | self._derived).items()}
        return {name: value for name, value in found.items() if _is_plain(value)}

    def chosen(self, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """The options that the caller or a subclass has chosen, or that have been assigned since."""
        transformed = {name: self._derived[name] for name in self._left_out.keys() & self._derived}
        unchosen = self._unset | transformed | self._filled
        return {k: v for k, v in hparams.items() if k not in unchosen or plain(v) != plain(unchosen[k])}

    def take(self, instance: Any, settings: Mapping[str, Setting], run: InitArgs | None) -> dict[str, Any]:
        """The new values of the options that nobody has chosen. Attributes that follow from them are set here.

        `run` says how the stored run's object was built, if that was of the same class.
        """
        chosen = self.chosen(instance.hparams)
        unchosen = {k: setting for k, setting in settings.items() if k in self.sources and k not in chosen}
        wanted = {name: setting.value for name, setting in unchosen.items() if setting.source != DEFAULT}
        defaults = self._unset | self._left_out
        arguments = {
            name: value
            for name, value in wanted.items()
            if name in self._left_out.keys() | self._unset.keys() & self.subclass_options
            and plain(value) not in (plain(defaults[name]), self._derived.get(name, plain(defaults[name])))
        }
        filled = {name: value for name, value in wanted.items() if name in self._unset}
        filled |= self._derived_from(arguments, run, type(instance).__name__) if arguments else {}
        undone = {name: (self._unset | self._derived)[name] for name in self._filled.keys() - filled - chosen.keys()}
        changes = undone | {k: v for k, v in filled.items() if k not in self._filled or self._filled[k] != v}
        self._filled, self._filled_arguments = filled, arguments
        self.sources |= {name: setting.source for name, setting in unchosen.items()}
        vars(instance).update(
            {k.removeprefix(_ATTRIBUTE_PREFIX): v for k, v in changes.items() if k not in self.sources}
        )
        return {name: value for name, value in changes.items() if name in self.sources}

    def _derived_from(self, arguments: dict[str, Any], run: InitArgs | None, owner: str) -> dict[str, Any]:
        """What the constructors would have derived from these arguments.

        A constructor runs only once, so this is taken from the stored run. An attribute that holds an argument under
        the same name simply follows that argument.
        """
        defaults = self._unset | self._left_out
        known = {
            _ATTRIBUTE_PREFIX + name: value
            for name, value in arguments.items()
            if _is_plain(held := self._derived.get(_ATTRIBUTE_PREFIX + name, self)) and held == plain(defaults[name])
        }
        if run and all(plain(run.init_args.get(k, v)) == plain(v) for k, v in (self._passed | arguments).items()):
            # An export's arguments include the options that its subclass had set.
            stored = {k: v for k, v in run.init_args.items() if k not in self._left_out} | run.derived
            known |= {name: value for name, value in stored.items() if name in self._derived}
            known = {k: v for k, v in known.items() if k not in self._modules or v == self._derived[k]}
        if self._derived.keys() - known and (
            affecting := [name for name in arguments if name in self._possible_inputs]
        ):
            spelled = ", ".join(f"{name}={arguments[name]!r}" for name in affecting)
            raise PacklightError(
                f"The stored model was trained with {spelled}, and {owner} has been built with the default. Give the "
                "value to its constructor, which may derive other things from it."
            )
        return {name: value for name, value in known.items() if name not in self._modules}

    def to_store(self, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that build the object again. `hparams` has the options' present values."""
        followed = [name for names in OLD_DEFAULTS.values() for name in names if name in self._unset]
        stored = {name: plain(hparams[name]) for name in (*self._stored, *followed) if name in hparams}
        return stored | {name: self._filled_arguments.get(name, value) for name, value in self._changed.items()}


def arguments_of(instance: RecordsArguments) -> Arguments:
    return vars(instance)["_arguments"]


def stored_arguments(instance: Any) -> dict[str, Any]:
    """What a checkpoint needs to build a DataModule or a module again, also one that is not Packlight's."""
    if isinstance(instance, RecordsArguments):
        return arguments_of(instance).to_store(instance.hparams)  # type: ignore[attr-defined]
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


def base_parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """The constructor parameters of `BaseDM` or `BaseTask`, whichever the class extends."""
    is_ours = issubclass(cls, RecordsArguments)
    return parameters_of(cls.__mro__[cls.__mro__.index(RecordsArguments) - 1]) if is_ours else {}


def lineage(cls: type) -> tuple[type, ...]:
    """A class, and those between it and the base that all tasks share."""
    return cls.__mro__[: cls.__mro__.index(RecordsArguments) - 1]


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


def _settings_of(module: nn.Module) -> str:
    """A digest of how a module was built, whatever its weights are."""
    settings = ({k: v for k, v in vars(part).items() if k[0] != "_" and _is_plain(v)} for part in module.modules())
    return digest_of([module, *settings])


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (str, int, float, bool)


def _savable(value: Any) -> Any:
    return plain(portable(value))
