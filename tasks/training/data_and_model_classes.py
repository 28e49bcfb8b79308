"""Finds DataModules and models by name, and says which built-in models can train on which DataModule."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from datamodules import BaseDM, PacklightError


def data_classes() -> dict[str, type[BaseDM]]:
    """The built-in DataModules, by name."""
    return {name: cls for name, cls in _public("datamodules").items() if getattr(cls, "models", None)}


def model_classes() -> dict[str, type]:
    """The built-in models, by the names that `--model` and a DataModule's `models` give them."""
    public = _public("tasks")
    return {name: public[name] for data in data_classes().values() for name in data.models}


def models_for(data: type[BaseDM]) -> list[type]:
    """The models that can train on this DataModule. The first is its default."""
    return [find_class(name, model_classes()) for name in data.models]


def find_class(name: str, choices: Mapping[str, type]) -> Any:
    """Finds a class by its name among `choices`, or by its import path."""
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module), attribute) if module else choices[name]
    except (ImportError, AttributeError, KeyError) as error:
        cause = f" ({error})" if module else ""
        raise PacklightError(
            f"There is no class '{name}'{cause}. Choose one of {', '.join(choices)}, or give module.Class."
        ) from None


def is_pairing(data: type[BaseDM], model: type) -> bool:
    """Whether the model may train on the DataModule, which must list a built-in model or its parent. Others may try."""
    is_ours = issubclass(model, (*model_classes().values(),))
    return not (data.models and is_ours) or issubclass(model, (*models_for(data),))


def check_pairing(data: type[BaseDM], model: type) -> None:
    if not is_pairing(data, model):
        raise PacklightError(f"{model.__name__} cannot train on {data.__name__}. Use one of: {', '.join(data.models)}.")


def _public(package: str) -> dict[str, Any]:
    """A package's public objects, by name. The package is imported late, because it imports this file."""
    module = import_module(package)
    return {name: getattr(module, name) for name in module.__all__}
