"""Says which of the reference models can train on which DataModule."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

import datamodules
from datamodules import BaseDM, GroupDM, PacklightError


def data_classes() -> dict[str, type[BaseDM]]:
    """The suite's DataModules, by name."""
    public = {name: getattr(datamodules, name) for name in datamodules.__all__}
    return {name: cls for name, cls in public.items() if getattr(cls, "models", None)}


def find_class(name: str, choices: Mapping[str, type]) -> Any:
    """One of the choices by its name, or anyone's class by its import path."""
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module), attribute) if module else choices[name]
    except (ImportError, AttributeError, KeyError) as error:
        cause = f" ({error})" if module else ""
        raise PacklightError(
            f"There is no class '{name}'{cause}. Choose one of {', '.join(choices)}, or give module.Class."
        ) from None


def check_pairing(data: type[BaseDM], model: type) -> None:
    """Refuses a reference model, or a subclass of one, that the DataModule does not list. Other modules may try."""
    outcome = getattr(getattr(model, "outcome", None), "__code__", None)
    if issubclass(data, GroupDM) and outcome and "chunk" in outcome.co_names:
        rank_zero_warn(
            f"{model.__name__}.outcome uses `chunk`. That gives a pair's chosen and rejected replies, but a group's "
            "answers are in input order. Read the batch with tasks.Groups."
        )
    listed_anywhere = {name for cls in data_classes().values() for name in cls.models}
    ours = {cls.__name__: cls for cls in model.__mro__ if cls.__module__.startswith("tasks.")}
    if not data.models or not ours.keys() & listed_anywhere:
        return
    if not any(issubclass(model, find_class(name, ours)) for name in data.models if "." in name or name in ours):
        raise PacklightError(f"{model.__name__} cannot train on {data.__name__}. Use one of: {', '.join(data.models)}.")
