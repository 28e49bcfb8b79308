"""Finds out what each model of a comparison is, and the classes and options with which both read the same rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules import BaseDM, PacklightError
from datamodules.resume.checkpoint_reading import Comparison, StoredInputs, checkpoint_to_use, is_model_folder
from datamodules.resume.option_resolver import Request, reading_options
from datamodules.resume.run_record import RunRecord, read_checkpoint
from datamodules.text.model_files import ModelFiles
from tasks.base import BaseTask, has_scoring_head
from tasks.training.data_and_model_classes import data_classes, find_class, is_pairing, model_classes, models_for
from tasks.weights.loading import weights_digest


@dataclass(frozen=True)
class ComparedModel:
    """A checkpoint, an export or a model's name."""

    name: str
    record: RunRecord
    is_checkpoint: bool

    @classmethod
    def find(cls, name: str) -> "ComparedModel":
        path = Path(name).expanduser()
        if path.suffix == ".ckpt" or (path.exists() and not is_model_folder(path)):
            file = str(checkpoint_to_use(path, is_fit=False))
            return cls(file, RunRecord.read(read_checkpoint(file)), True)
        source = ModelFiles(str(path) if path.is_dir() else name)
        if not source.is_folder:
            weights_digest(source)  # This refuses a name that the hub does not have.
        return cls(source.name, RunRecord.read_export(source), False)

    @property
    def model_class(self) -> Any:
        return self.record.model and find_class(self.record.model.class_path, {})

    @property
    def base_name(self) -> str:
        """The name of the model from which a checkpoint's run started, or else `name`."""
        recorded = filter(None, (self.record.model, self.record.data)) if self.is_checkpoint else ()
        return next(filter(None, (record.init_args.get("model_name") for record in recorded)), self.name)

    @property
    def has_head(self) -> bool:
        return self.record.has_head or has_scoring_head(self.model_class)

    def inputs(self, request: Request, comparison: Comparison | None = None) -> tuple[Request, StoredInputs]:
        """The option resolver's inputs for this model. A checkpoint of another class is given as `init_from`."""
        is_same_class = self.is_checkpoint and self.model_class in (None, request.model)
        option = "ckpt_path" if is_same_class else "model.init_from" if self.is_checkpoint else "data.model_name"
        request = request._replace(given={**request.given, option: self.name})
        stored = StoredInputs(self.record if is_same_class else RunRecord(), comparison=comparison)
        return request, stored.with_inputs_of(request.given, ModelFiles)


@dataclass(frozen=True)
class ModelPair:
    """The two compared models. Classes and data options come from the user, or else from the second model's record."""

    sides: tuple[ComparedModel, ComparedModel]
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
        has_user_class = all(side.has_head for side in self.sides) and not {*kinds} <= model_classes().keys()
        # A user's class may train the same scores with another loss.
        if None not in kinds and kinds[0] != kinds[1] and not has_user_class:
            first, second = (f"{side.name} is a {kind}" for side, kind in zip(self.sides, kinds, strict=True))
            raise PacklightError(
                f"These models cannot be compared, as their outputs mean different things: {first}, and {second}. "
                "Compare two models of one task."
            )
        if sum(side.record.has_head and not side.model_class for side in self.sides) and "language model" in kinds:
            raise PacklightError(
                "These models cannot be compared, as one gives scores and the other is a language model. "
                "Compare two models of one task."
            )

    @property
    def lead(self) -> ComparedModel:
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
        fitting = [cls for cls in choices if has_scoring_head(cls) == has_head]
        return next(iter(fitting or choices * (not has_head)), self.lead.model_class or BaseTask)

    @property
    def test_data(self) -> Any:
        return self.given.get("data.test_data") or reading_options(self._checkpoints, self.data_class)["test_data"]

    def inputs(self, side: ComparedModel, command: str, given: dict[str, Any]) -> tuple[Request, StoredInputs]:
        """The option resolver's inputs for one of the models, which keeps its class if that gives the same metrics."""
        data, model, side_class = self.data_class, self.model_class, side.model_class
        is_alike = side_class and is_pairing(data, side_class) and (side.has_head or _is_related(side_class, model))
        if side_class and (is_alike or command == "generate") and not self.given.get("model"):
            model = side_class
        records, lead = [compared.record for compared in self.sides], self.lead
        comparison = Comparison(self._checkpoints, records, lead.record, side.name == lead.base_name)
        return side.inputs(Request(command, data, model, given), comparison)

    @property
    def _checkpoints(self) -> list[RunRecord]:
        return [side.record for side in self.sides[::-1] if side.is_checkpoint]


def _is_related(first: type, second: type) -> bool:
    return issubclass(first, second) or issubclass(second, first)


def _kind(side: ComparedModel) -> str | None:
    """The kind of a model's outputs: "language model" for a policy, or else its ancestor directly below BaseTask."""
    if not (cls := side.model_class):
        return None
    root = cls.__mro__[cls.__mro__.index(BaseTask) - 1]
    return "language model" if cls.batch_needs.predicts_tokens else root.__name__
