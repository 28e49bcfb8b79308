"""Finds out what each model of a comparison is, and the flags with which both read the same rows in the same way."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules import BaseDM, PacklightError
from datamodules.options import DataOptions
from datamodules.resume.arguments import parameters_of
from datamodules.resume.inheritance import inherited_options
from datamodules.resume.record import RunRecord, class_path, read_checkpoint
from datamodules.text.pretrained import Pretrained
from tasks.base import BaseTask, has_own_head
from tasks.checkpoints.scoring import OF_ADAPTERS
from tasks.options import TaskOptions
from tasks.training.pairing import data_classes, find_class, is_pairing, model_classes, models_for
from tasks.weights.loading import weights_digest

_READING = (
    "test_data",
    "prepared",
    "columns",
    "where",
    "relabel",
    "metrics_by",
    "bad_rows",
    "row_weights",
)


@dataclass(frozen=True)
class Contestant:
    """A checkpoint, an export or a model's name."""

    name: str
    record: RunRecord
    is_checkpoint: bool

    @classmethod
    def find(cls, name: str) -> "Contestant":
        path = Path(name).expanduser()
        if (path / "last.ckpt").is_file() and not (path / "config.json").exists():
            path = path / "last.ckpt"
        if path.is_file() or path.suffix == ".ckpt":
            return cls(str(path), RunRecord.read(read_checkpoint(path)), True)
        source = Pretrained(str(path) if path.is_dir() else name)
        if not source.is_folder:
            weights_digest(source)  # This refuses a name that the hub does not have.
        return cls(source.name, RunRecord.read_export(source), False)

    @property
    def model_class(self) -> Any:
        return self.record.model and find_class(self.record.model.class_path, {})

    @property
    def base_name(self) -> str:
        """The model whose files hold it, or from which its run started."""
        recipes = filter(None, (self.record.model, self.record.data)) if self.is_checkpoint else ()
        return next(filter(None, (recipe.init_args.get("model_name") for recipe in recipes)), self.name)

    @property
    def has_head(self) -> bool:
        return self.record.has_head or has_own_head(self.model_class)

    @property
    def flag(self) -> str:
        return f"--ckpt_path={self.name}" if self.is_checkpoint else f"--data.model_name={self.name}"


@dataclass(frozen=True)
class Contest:
    """The classes and the way of reading rows come from the user's settings, or else from the second model's record."""

    sides: tuple[Contestant, Contestant]
    given: dict[str, Any]
    follows_first: bool = False
    """Whether the first model's record comes before the second's."""

    def __post_init__(self) -> None:
        for side in self.sides:
            if side.model_class and not issubclass(side.model_class, BaseTask):
                raise PacklightError(
                    f"{side.name} holds a {side.model_class.__name__}, and compare needs a subclass of tasks.BaseTask."
                )
        kinds = [_kind(side) for side in self.sides]
        is_own_class = all(side.has_head for side in self.sides) and not {*kinds} <= model_classes().keys()
        if None not in kinds and kinds[0] != kinds[1] and not is_own_class:  # A user's loss may be for the same scores.
            first, second = (f"{side.name} is a {kind}" for side, kind in zip(self.sides, kinds, strict=True))
            raise PacklightError(
                f"These models cannot be compared, as their outputs mean different things: {first}, and {second}."
            )
        if sum(side.record.has_head and not side.model_class for side in self.sides) and "language model" in kinds:
            raise PacklightError(
                "These models cannot be compared, as one gives scores and the other is a language model."
            )

    @property
    def lead(self) -> Contestant:
        return max(self.sides if self.follows_first else self.sides[::-1], key=lambda side: bool(side.record.data))

    @property
    def data_class(self) -> type[BaseDM]:
        if not (name := self.given.get("data") or (self.lead.record.data and self.lead.record.data.class_path)):
            raise PacklightError(
                f"Neither model records its task. Choose a DataModule with --data: {', '.join(data_classes())}."
            )
        return find_class(name, data_classes())

    @property
    def model_class(self) -> Any:
        if name := self.given.get("model"):
            return find_class(name, model_classes())
        data, has_head = self.data_class, any(side.has_head for side in self.sides)
        choices: list[Any] = [
            cls for cls in (self.lead.model_class, *models_for(data)) if cls and is_pairing(data, cls)
        ]
        fitting = [cls for cls in choices if has_own_head(cls) == has_head]
        return next(iter(fitting or choices * (not has_head)), self.lead.model_class or BaseTask)

    @property
    def reading(self) -> dict[str, Any]:
        """The options that say which rows there are and what their labels are, from a checkpoint of this task."""
        recipes = [side.record.data for side in self.sides[::-1] if side.is_checkpoint and side.record.data]
        recipes = [recipe for recipe in recipes if recipe.class_path == class_path(self.data_class)]
        names = {*_READING, *self.data_class.non_scoring_options} & parameters_of(self.data_class).keys()
        options = {name: value for name, value in recipes[0].init_args.items() if name in names} if recipes else {}
        return options | {
            "test_data": next(filter(None, (recipe.init_args.get("test_data") for recipe in recipes)), None)
        }

    def flags(self, side: Contestant, for_prompts: bool = False) -> list[str]:
        """Those that make a command run this model. The user's own come after them."""
        data, model, lead = self.data_class, self.model_class, self.lead
        of_data, of_model, own = dict(self.reading), dict[str, Any](), side.model_class
        keeps_class = own and (for_prompts or (is_pairing(data, own) and (side.has_head or _is_related(own, model))))
        if keeps_class and not self.given.get("model"):
            model = own
        if not keeps_class and lead.record.model and _is_related(lead.model_class, model):
            stored = lead.record.model.arguments_for(model)
            of_model = {k: v for k, v in stored.items() if k not in TaskOptions.names() and k in parameters_of(model)}
        if not side.record.data:  # A model that has no record is fed as the other is, and keeps its own tokenizer.
            inherited = inherited_options(lead.record, data)
            its_own = () if side.name == lead.base_name else DataOptions.names("goes_with_weights")
            of_data |= {name: value for name, value in inherited.items() if name not in its_own}
        if side.is_checkpoint and model is not own and side.record.model:
            # Another class can only start from its weights.
            of_data |= inherited_options(side.record, data)
            stored = side.record.model.init_args
            of_model |= {k: stored[k] for k in ("model_name", "train_stop_token", *OF_ADAPTERS) if k in stored}
            weights = f"--model.init_from={side.name}"
        else:
            weights = side.flag
        stored_data = [other.record.data.init_args for other in self.sides if other.record.data]
        limits = [options["max_length"] for options in stored_data if options.get("max_length")]
        if limits and model.batch_needs.predicts_tokens and "max_length" in parameters_of(data):
            of_data["max_length"] = min(limits)  # A policy's figures are for the tokens that it is given.
        recipes = {"data": (data, of_data), "model": (model, of_model)}
        classes = [
            f"--{key}={json.dumps({'class_path': class_path(cls), 'init_args': options})}"
            for key, (cls, options) in recipes.items()
        ]
        return [*classes, weights]


def _is_related(first: type, second: type) -> bool:
    return issubclass(first, second) or issubclass(second, first)


def _kind(side: Contestant) -> str | None:
    """All policies are of one kind. Any other model's is the first of its classes that extends BaseTask."""
    if not (cls := side.model_class):
        return None
    root = cls.__mro__[cls.__mro__.index(BaseTask) - 1]
    return "language model" if cls.batch_needs.predicts_tokens else root.__name__
