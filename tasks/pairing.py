"""Which models can train on which data."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import datamodules
from datamodules import BaseDM, Collator, PacklightError
from datamodules.split import Split


@dataclass(frozen=True)
class Needs:
    """What a model reads from batches, so that a user's own task that lacks it gets a message."""

    sequences: int | None = None
    """In each example; None for any number."""
    labels: tuple[str, ...] = ()
    predicts_tokens: bool = False

    def check(self, model: str, split: Split, collator: Collator) -> None:
        if self.predicts_tokens and not collator.predicts_tokens:
            raise PacklightError(
                f"{model} predicts tokens, so the DataModule's collator_class must be a TokenCollator."
            )
        counts = split.sizes["sequences"]
        if self.sequences and (counts != self.sequences).any():
            first = (counts != self.sequences).argmax()
            raise PacklightError(
                f"{split.locate(split.sizes['row'][first])} gives an example whose number of sequences is "
                f"{counts[first]}, and {model} needs {self.sequences}."
            )
        if self.labels and split.name != "predict":
            batch = collator([split.example(0)], split.row_numbers[:1].tolist())
            if missing := [key for key in self.labels if key not in batch]:
                raise PacklightError(f"{model} needs the batch keys {missing}. Add them to each Example's values.")


def data_classes() -> dict[str, type[BaseDM]]:
    """The suite's DataModules, by name."""
    public = {name: getattr(datamodules, name) for name in datamodules.__all__}
    return {name: cls for name, cls in public.items() if getattr(cls, "models", None)}


def model_classes() -> dict[str, type]:
    """The reference models, by name. They are looked up late, because each of them imports this module."""
    return {name: getattr(import_module("tasks"), name) for data in data_classes().values() for name in data.models}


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


def models_for(data: type[BaseDM]) -> list[type]:
    return [find_class(name, model_classes()) for name in data.models]


def check_pairing(data: type[BaseDM], model: type) -> None:
    """Only the reference models are held to this: what a user's own module takes is the user's business."""
    is_reference = issubclass(model, tuple(model_classes().values()))
    if is_reference and data.models and not issubclass(model, tuple(models_for(data))):
        raise PacklightError(f"{model.__name__} cannot train on {data.__name__}. Use one of: {', '.join(data.models)}.")
