"""The record of a run: all that Packlight keeps in a checkpoint or an export, in the present format."""

import pickle
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from datamodules.core.legacy_behaviour import Conventions
from datamodules.options import DataOptions
from datamodules.resume import private_export_records
from datamodules.resume.init_args import InitArgs, RecordsArguments, arguments_of, parameters_of, stored_arguments
from datamodules.resume.migrations import FORMAT_VERSION, KEY, OLD_DEFAULTS, REMOVED_OPTIONS, migrated, migrated_export
from datamodules.splitting.overlap import remembered_together
from datamodules.store.split import HeldOut
from datamodules.text.model_files import ModelFiles
from packlight.errors import PacklightError, first_line

CALLBACKS_KEY = "packlight_callbacks"
NOTES = "packlight.json"
"""Packlight's file in an adapter's folder. It has what a whole model keeps in its config, and the base's digest."""
LOCAL = "(a local path)"
"""What an export's published record has in place of a path."""


@dataclass(frozen=True, kw_only=True)
class ClassConfig(InitArgs):
    """A class, and the arguments that build the run's DataModule or model again."""

    class_path: str

    @classmethod
    def of(cls, instance: Any) -> "ClassConfig":
        derived = arguments_of(instance).derived if isinstance(instance, RecordsArguments) else {}
        return cls(stored_arguments(instance), derived, class_path=class_path(type(instance)))

    def arguments_for(self, cls: type) -> dict[str, Any]:
        """The stored arguments that `cls` takes. Any of the `OLD_DEFAULTS` that it lacks is set when it joins a run."""
        untaken = {*OLD_DEFAULTS["data"], *OLD_DEFAULTS["model"], *REMOVED_OPTIONS} - parameters_of(cls).keys()
        return {name: value for name, value in self.init_args.items() if name not in untaken}


@dataclass(frozen=True)
class Origin:
    """Identifies the files that a run's weights were loaded from."""

    model: str
    """The digest of the model's files, or its commit on the hub."""
    digest: str
    """The digest of the model's files together with the checkpoint `init_from`, if there is one."""
    init_from: str | None
    base: str = ""
    """Under LoRA, a digest of the frozen weights and the config. It recognises them in files of another format."""


@dataclass(frozen=True)
class WeightsRecord:
    """How a `BaseTask` built the model that it began with."""

    origin: Origin
    lora: dict[str, Any] | None
    tokens: dict[str, int]
    """The tokens whose rows the model was given and trains, with their ids."""
    seed: int
    """The seed of a new head and of new adapters."""
    is_quantized: bool
    lacks_changes: bool = False
    """Whether frozen weights may have been changed in memory, and were not stored."""
    vision: Any = ""
    """Which of the model's vision parts are trained, as `tasks.weights.vision_freezing` names them."""


@dataclass(frozen=True)
class StepOrder:
    """All that decides a run's sequence of steps. The last four fields count only with `max_tokens`."""

    data: str
    """A digest of the training examples and the weights of their sources."""
    seed: int | None
    order: str
    """`random`, `bucketed` or `grouped by prompt`."""
    per_step: int
    """The examples of an optimizer step or, with `max_tokens`, its batches."""
    max_tokens: int | None = None
    layout: str | None = None
    multiple: int | None = None
    shares_tokens: bool = False
    """Whether a pack counts once the tokens that its examples have in common."""


@dataclass(frozen=True)
class Position:
    """Where a run goes on: the next optimizer step, and what was still to be done after the last one."""

    epoch: int = 0
    step: int = 0
    """The number of the step in its epoch."""
    epoch_end_pending: bool = False
    validation_pending: bool = False
    plateau_pending: bool = False
    repeated: tuple[int, int] = (0, 0)
    """How many batches of the next step have had their validation already, and the accumulation that they had."""
    hook: str = ""
    """The hook that was running, if that ends a validation or an epoch."""
    waiting: list[str] = field(default_factory=list)
    """The `state_key` of each callback that had not had its turn in that hook."""
    metrics: dict[str, Any] | None = None
    """The metrics that callbacks and schedules may monitor, if they are known."""


@dataclass(frozen=True)
class Progress:
    """A DataModule's state. Lightning stores it under the name of its class, also beside a user's own module."""

    identity: StepOrder
    position: Position
    is_verifiable: bool = True
    """Whether this release reads rows and plans steps as that run did, so that another identity means other data."""

    def as_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


@dataclass(frozen=True)
class RunRecord:
    """What a checkpoint or an export records of its run.

    A field is empty if the file does not have it, as is common in an export or the checkpoint of a user's own module.
    """

    model: ClassConfig | None = None
    data: ClassConfig | None = None
    seed: int = 0
    trainer: dict[str, Any] = field(default_factory=dict)
    """The Trainer's settings that a resumed run keeps."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commit of each hub model that the run used."""
    weights: WeightsRecord | None = None
    starts: dict[str, str] = field(default_factory=dict)
    """The keys of the weights before any training (`first`), and at the start of the last `fit` (`latest`)."""
    optimization: dict[str, Any] | None = None
    is_on_sample: bool | None = None
    """Whether the run was given no data, and so used a bundled sample."""

    conventions: Conventions | None = None
    """The release's conventions, which hold for every DataModule that feeds this model."""
    has_joined_strings: bool = False
    """Whether a training row's prompt and reply were joined with no template."""
    held_out: HeldOut | None = None
    seen_held_out: list[int] = field(default_factory=list)
    """The indices of the held-out examples that an earlier stage was trained on."""
    has_released_holdout: bool = False
    """Whether the rule of formats 1 to 3 has chosen the held-out rows. An export has only this to find them by."""
    trained_on: bytes = b""
    """The 64-bit keys of the training rows."""
    trained_conversations: bytes = b""
    """The hashes by which format 3 knew the training rows, if a run of that format has trained the weights."""
    has_unknown_rows: bool = False
    """Whether the weights were also trained on rows of which there is no record."""
    validation: dict[str, float] = field(default_factory=dict)
    """The metrics of these very weights, if they have been validated."""
    is_before_format_4: bool = False
    old_defaults: dict[str, Any] = field(default_factory=dict)
    """The values of the data's options whose defaults have changed, for a checkpoint that has no `data`."""

    # Only an export has these.
    lineage: list[str] = field(default_factory=list)
    """The paths of the classes that the run's model and DataModule extend."""
    fingerprint: str = ""
    """The fingerprint of the weights, under which the private part of the record is kept."""
    lacks: str = ""
    """What an earlier release did not record, in words."""
    has_head: bool = False
    """Whether the folder holds a classifier. That is read from its files, so it is known for any model."""

    # These stand elsewhere in the checkpoint.
    callbacks: list[Any] = field(default_factory=list)
    """The entries of the command's config for the callbacks that a resumed run gets back."""
    progress: dict[str, Progress] = field(default_factory=dict)
    global_step: int = 0
    has_optimizer: bool = False

    @classmethod
    def read(cls, checkpoint: dict[str, Any]) -> "RunRecord":
        """The record of a loaded checkpoint of any released format. One from a later release is refused."""
        saved, states = migrated(checkpoint)
        progress = {
            name: Progress(StepOrder(**state["identity"]), Position(**state["position"]), state["is_verifiable"])
            for name, state in states.items()
        }
        return cls(
            **_typed(saved),
            callbacks=checkpoint.get(CALLBACKS_KEY, []),
            progress=progress,
            global_step=checkpoint.get("global_step", 0),
            has_optimizer="optimizer_states" in checkpoint,
        )

    @classmethod
    def read_export(cls, source: ModelFiles) -> "RunRecord":
        """The record in an exported model or adapter. For any other model, only `has_head` is known."""
        config = source.read_json(NOTES).get("config", {}) if source.adapter_config else source.read_json("config.json")
        has_head = source.adapter_config.get("task_type") == "SEQ_CLS" or any(
            name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()
        )
        saved = migrated_export(config[KEY]) if config.get(KEY) else {}
        return cls(**_typed(saved | private_export_records.read(saved.get("fingerprint"))), has_head=has_head)

    @property
    def lacks_training_rows(self) -> bool:
        """Whether a run has trained the weights on rows that this record cannot recognise."""
        return self.has_unknown_rows or bool(self.model and not (self.trained_on or self.trained_conversations))

    def followed_options(self, part: str) -> dict[str, Any]:
        """This run's values of those options of its `model` or its `data` whose defaults have changed."""
        stored = config.init_args if (config := getattr(self, part)) else self.old_defaults
        return {name: stored[name] for name in OLD_DEFAULTS[part] if name in stored}

    def as_dict(self) -> dict[str, Any]:
        """What a checkpoint or an export's config has under `KEY`."""
        elsewhere = ("callbacks", "progress", "global_step", "has_optimizer", "has_head")
        saved = {name: value for name, value in asdict(self).items() if value and name not in elsewhere}
        saved |= {"is_on_sample": self.is_on_sample}
        saved |= {"conventions": self.conventions.as_dict()} if self.conventions else {}
        return {"format_version": FORMAT_VERSION, **saved}


def with_training_rows(run: RunRecord, *earlier: RunRecord) -> RunRecord:
    """The record of a run that knows the training rows of the earlier runs from which its weights come."""
    runs = run, *earlier
    return replace(
        run,
        trained_on=remembered_together(*(record.trained_on for record in runs)),
        trained_conversations=remembered_together(*(record.trained_conversations for record in runs)),
        has_unknown_rows=run.has_unknown_rows or any(record.lacks_training_rows for record in earlier),
    )


def class_path(cls: type) -> str:
    """The path by which a record names a class. For ours it is the public name, which survives a file's move."""
    is_ours = (name for name in ("datamodules", "tasks") if getattr(sys.modules.get(name), cls.__name__, None) is cls)
    return f"{next(is_ours, cls.__module__)}.{cls.__qualname__}"


def _typed(saved: dict[str, Any]) -> dict[str, Any]:
    saved = {name: value for name, value in saved.items() if name != "format_version"}
    if weights := saved.get("weights"):
        saved["weights"] = WeightsRecord(**weights | {"origin": Origin(**weights["origin"])})
    for name in DataOptions.names("is_not_stored") if saved.get("data") else ():
        saved["data"]["init_args"].pop(name, None)  # A file must not be able to switch on remote code.
    types = {"model": ClassConfig, "data": ClassConfig, "conventions": Conventions, "held_out": HeldOut}
    return saved | {name: cls(**saved[name]) for name, cls in types.items() if saved.get(name) is not None}


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Opens a checkpoint. It is memory-mapped, so weights are read only if they are used."""
    try:
        checkpoint = torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise PacklightError(f"{path} cannot be read as a checkpoint: it is not only tensors and plain data.") from None
    except (OSError, RuntimeError) as error:
        raise PacklightError(f"{path} cannot be read as a checkpoint: {first_line(error)}") from None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise PacklightError(f"{path} is not a Lightning checkpoint.")
    return checkpoint
