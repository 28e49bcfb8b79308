"""Which models can train on which data."""

from importlib import import_module

from datamodules import BaseDM
from datamodules.errors import PacklightError


def classes_in(package: str, base: type) -> dict[str, type]:
    """The public subclasses of `base`, by name."""
    module = import_module(package)
    found = {name: getattr(module, name) for name in module.__all__}
    return {
        name: cls for name, cls in found.items() if isinstance(cls, type) and issubclass(cls, base) and cls is not base
    }


def find_class(name: str, package: str, base: type) -> type:
    """One of our classes by its name, or anyone's by its import path."""
    choices = classes_in(package, base)
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(import_module(module), attribute) if module else choices[name]
    except (ImportError, AttributeError, KeyError) as error:
        cause = f" ({error})" if module else ""
        raise PacklightError(
            f"There is no class '{name}'{cause}. Choose one of {', '.join(choices)}, or give module.Class."
        ) from None
    return found


def models_for(data: type[BaseDM]) -> list[type]:
    return [find_class(name, "tasks", import_module("tasks").BaseTask) for name in data.models]


def check_pairing(data: type[BaseDM], model: type) -> None:
    """Only the reference models are held to this: what a user's own module takes is the user's business."""
    is_reference = issubclass(model, tuple(classes_in("tasks", import_module("tasks").BaseTask).values()))
    if is_reference and data.models and not issubclass(model, tuple(models_for(data))):
        raise PacklightError(f"{model.__name__} cannot train on {data.__name__}. Use one of: {', '.join(data.models)}.")
