"""Says what a command takes over from what was stored before: a checkpoint, an export, or an earlier run's config."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from datamodules import BaseDM, PacklightError
from datamodules.options import DATA_OPTIONS, DataOptions
from datamodules.resume.arguments import parameters_of
from datamodules.resume.inheritance import inherited_options, passes_on
from datamodules.resume.migrations import missing_in_config
from datamodules.resume.record import Recipe, RunRecord, class_path, read_checkpoint
from datamodules.store.prepared import PreparedFolder
from datamodules.text.pretrained import Pretrained
from tasks.base import BaseTask, has_own_head
from tasks.checkpoints.files import BATCH_SETTINGS
from tasks.checkpoints.scoring import inherited_model_options
from tasks.cli.run_folder import is_restored
from tasks.training.pairing import find_class, is_pairing, models_for

_GLOBAL_BATCH = {"trainer.devices", "trainer.num_nodes", "data.batch_size", "data.max_tokens"}


class Stored:
    def __init__(self, command: str, given: dict[str, Any], reads_model: bool) -> None:
        """`given` has the user's settings by name. Finding out if the model is an export may need the network."""
        self._command, self._given = command, given
        self.run = _stored_run(command, given)
        """The record of the checkpoint that the command resumes, uses or starts from."""
        self._folder: PreparedFolder | None = None
        self._data_of_folder: str | None = None
        if given.get("data.prepared") and command != "prepare":
            # A command that names its DataModule may not need the folder, and that one says what is wrong if it does.
            with suppress(PacklightError) if given.get("data") or self.run.data else nullcontext():
                folder = PreparedFolder(str(given["data.prepared"]))
                self._data_of_folder, self._folder = folder.manifest["data"], folder
        self._model = _named_model(given) if reads_model and not given.get("ckpt_path") else None
        self._export = RunRecord.read_export(self._model) if self._model else RunRecord()
        is_for_training = command == "inspect" and "data.train_data" in given
        self._is_training = command in ("fit", "prepare") or "model.init_from" in given or is_for_training
        self._follows_export = passes_on(self._export, self._is_training)

    def data_class(self) -> str | None:
        recipe = self._export.data if self._follows_export else self.run.data
        return self._data_of_folder or (recipe.class_path if recipe else None)

    def model_class(self, data: type[BaseDM]) -> str | None:
        """The class that trained the model, if it fits. Otherwise a classifier gets the data's first with a head."""
        export, command = self._export, self._command
        if self.run.model:
            return self.run.model.class_path
        if command == "inspect" or not (self._follows_export or export.has_head):
            return None
        recorded = self._class_of_export(data)
        if recorded and export.has_head and command != "fit" and has_own_head(recorded):
            return class_path(recorded)  # No other class would read its head in the same way.
        for model in filter(None, [recorded, *models_for(data)]):
            if has_own_head(model) == export.has_head and (command == "generate" or is_pairing(data, model)):
                return class_path(model)
        return None

    def recipes(self, data: type[BaseDM], model: type, configs: list[Path]) -> dict[str, Recipe]:
        """The two classes with their stored options. Another DataModule gets only those that go with the weights."""
        run, export = self.run, self._export
        if run.model and run.model.class_path != class_path(model):
            raise PacklightError(
                f"The checkpoint holds a {run.model.class_path}, not a {model.__name__}. To start another task "
                "from its weights, export it and give the folder as --data.model_name."
            )
        is_same_task = run.data is not None and run.data.class_path == class_path(data)
        of_data = run.data.arguments_for(data) if run.data and is_same_task else inherited_options(run, data)
        of_model = run.model.arguments_for(model) if run.model else {}
        if of_model.get("model_name", "") == of_data.get("model_name") and issubclass(model, BaseTask):
            del of_model["model_name"]  # It then follows --data.model_name, as it did in the stored run.
        if self._model and export.data:
            # Its own tokenizer has its template and its tokens.
            of_data |= {"model_name": self._model.name} if "model_name" in parameters_of(data) else {}
            of_data |= inherited_options(export, data) if self._follows_export else {}
            of_model |= inherited_model_options(self._model, model, self._is_training)
        if self._folder and (of_folder := self._folder.options_for(data.dataset_class)):
            of_data = self._with_prepared(of_data, of_folder, data)
        for part, cls, options in (("data", data, of_data), ("model", model, of_model)):
            for config in configs:
                missing = missing_in_config(config.read_text(encoding="utf-8-sig")).get(part, {})
                if old := {k: v for k, v in missing.items() if k in parameters_of(cls) and k not in options}:
                    rank_zero_info(f"{config} is from an earlier release, and keeps its --{part} defaults: {old}")
                    options.update(old)
        return {"data": Recipe(class_path(data), of_data), "model": Recipe(class_path(model), of_model)}

    def _with_prepared(self, stored: dict[str, Any], own: dict[str, Any], data: type) -> dict[str, Any]:
        """A prepared folder takes the place of a stored run's sources, and of its way to read them.

        What the run's weights need stays, so that the DataModule refuses a folder that was prepared in another way.
        """
        if self._given.get("data.model_name", own["model_name"]) != own["model_name"] or "model_name" in stored:
            del own["revision"]
        needed = {*DataOptions.names("goes_with_weights"), *DataOptions.names("shapes_scores")}
        kept = {name: value for name, value in stored.items() if name in needed and value is not None}
        options = stored | dict.fromkeys(DATA_OPTIONS) | own | kept
        return {name: value for name, value in options.items() if name in parameters_of(data)}

    def trainer_flags(self) -> list[str]:
        return _trainer_flags(self.run, self._given) if self._command == "fit" and self.run.trainer else []

    def _class_of_export(self, data: type[BaseDM]) -> type | None:
        """A class that cannot be imported is missed only if it would have been chosen."""
        export = self._export
        if export.model is None or self._model is None:
            return None
        try:
            return find_class(export.model.class_path, {})
        except PacklightError:
            would_fit = not export.lineage or not set(export.lineage).isdisjoint(map(class_path, models_for(data)))
            if export.has_head or (would_fit and self._command != "generate"):
                raise PacklightError(
                    f"{self._model.name} was trained by {export.model.class_path}, which cannot be imported here. Run "
                    "this beside its file, or choose another class with --model."
                ) from None
            return None


def _stored_run(command: str, given: dict[str, Any]) -> RunRecord:
    stored = RunRecord()
    if given.get("ckpt_path"):
        stored = RunRecord.read(read_checkpoint(given["ckpt_path"]))
        if command == "fit" and not stored.has_optimizer:
            raise PacklightError("This checkpoint holds only weights. Start from it with --model.init_from.")
    elif given.get("model.init_from"):
        start = RunRecord.read(read_checkpoint(given["model.init_from"]))
        if start.weights and start.weights.tokens and start.data:  # These fit only the tokenizer that has them.
            of_text = {k: v for k, v in start.data.init_args.items() if k in DataOptions.names("goes_with_weights")}
            stored = RunRecord(data=Recipe("", of_text))
    options = stored.data.init_args if stored.data else {}
    if given.get("data.model_name", options.get("model_name")) != options.get("model_name"):
        options.pop("revision", None)
    if command == "generate":  # Its seed is the command's own.
        options.pop("seed", None)
    return stored


def _named_model(given: dict[str, Any]) -> Pretrained | None:
    name = given.get("model.model_name") or given.get("data.model_name")
    revision = given.get("data.revision") if name == given.get("data.model_name") else None
    return Pretrained(str(name), revision and str(revision)) if name else None


def _trainer_flags(stored: RunRecord, given: dict[str, Any]) -> list[str]:
    """The stored Trainer settings that a resumed run keeps, less those that the user's new flags make stale."""
    folder = Path(given["ckpt_path"]).expanduser().parent
    is_periodic = not (folder / "config.yaml").exists() and (folder.parent / "config.yaml").exists()
    settings = {**stored.trainer, "default_root_dir": folder.parent if is_periodic else folder}
    callbacks = list(filter(is_restored, stored.callbacks))
    if callbacks:  # The user's `callbacks` replace these, and `callbacks+` are added to them.
        settings["callbacks"] = json.dumps(callbacks)
    stale = list(BATCH_SETTINGS) if given.keys() & _GLOBAL_BATCH else []
    if "trainer.max_steps" in given or "trainer.max_epochs" in given:
        stale += ["max_steps", "max_epochs"]
    elif settings["max_steps"] <= stored.global_step and "EarlyStopping" not in str(callbacks):
        # The limit was never set, or it has been reached and the run is now to go on to the end of its epochs.
        stale += ["max_steps"] + ["max_epochs"] * (settings["max_epochs"] == -1)
    kept = {name: "null" if value is None else value for name, value in settings.items() if name not in stale}
    return [f"--seed_everything={stored.seed}", *(f"--trainer.{name}={value}" for name, value in kept.items())]
