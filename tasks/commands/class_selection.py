"""Chooses a command's DataModule and model classes: the user's, or else those of a stored run."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule

from datamodules import BaseDM, PacklightError
from datamodules.preparing.prepared_folder import PreparedFolder
from datamodules.resume.checkpoint_reading import StoredInputs
from datamodules.resume.option_resolver import Request, follows_export
from datamodules.resume.run_record import class_path
from tasks.base import BaseTask, has_scoring_head
from tasks.training.data_and_model_classes import (
    check_pairing,
    data_classes,
    find_class,
    is_pairing,
    model_classes,
    models_for,
)


def request_for(command: str, given: Mapping[str, Any], stored: StoredInputs) -> Request | None:
    """The command with its DataModule class, model class and given options, or None if nothing names a DataModule."""
    request = Request(command, None, None, given)
    stored_data = stored.export.data if follows_export(request, stored) else stored.checkpoint.data
    name = (
        given.get("data") or (stored.prepared and stored.prepared["data"]) or (stored_data and stored_data.class_path)
    )
    if not name and given.get("data.prepared") and command != "prepare":
        name = PreparedFolder(str(given["data.prepared"])).manifest["data"]  # This says why it could not be read.
    if not name:
        return None
    data = find_class(name, data_classes())
    if not (isinstance(data, type) and issubclass(data, BaseDM)):
        raise PacklightError(f"--data must be a subclass of datamodules.BaseDM, and {name} is not.")

    trained = stored.checkpoint.model and stored.checkpoint.model.class_path
    name = given.get("model") or trained or _model_of_export(request._replace(data=data), stored)
    if not name and not data.models and command not in ("inspect", "prepare"):
        raise PacklightError(f"{data.__name__} has no default model. Choose one with --model.")
    model = find_class(name, model_classes()) if name else (*models_for(data), BaseTask)[0]
    if not (isinstance(model, type) and issubclass(model, LightningModule)):
        raise PacklightError(f"--model must be a LightningModule, and {name} is not.")
    if command != "generate":  # Any language model can answer any prompts.
        check_pairing(data, model)
    if trained and trained != class_path(model):
        raise PacklightError(
            f"The checkpoint holds a {trained}, not a {model.__name__}. To start another task from its weights, export "
            "it and give the folder as --data.model_name."
        )
    return Request(command, data, model, given)


def _model_of_export(request: Request, stored: StoredInputs) -> str | None:
    """The class that trained the export, if it fits.

    Otherwise an export with a head gets the DataModule's first model class that has a head.
    """
    export, command = stored.export, request.command
    if command == "inspect" or not (follows_export(request, stored) or export.has_head):
        return None
    recorded = _recorded_class(request, stored)
    if recorded and export.has_head and command != "fit" and has_scoring_head(recorded):
        return class_path(recorded)  # No other class would read its head in the same way.
    for model in filter(None, [recorded, *models_for(request.data)]):
        if has_scoring_head(model) == export.has_head and (command == "generate" or is_pairing(request.data, model)):
            return class_path(model)
    return None


def _recorded_class(request: Request, stored: StoredInputs) -> type | None:
    """The model class that the export records. A failed import is an error only if the class would have been chosen."""
    export = stored.export
    if export.model is None:
        return None
    try:
        return find_class(export.model.class_path, {})
    except PacklightError:
        would_fit = not export.lineage or not set(export.lineage).isdisjoint(map(class_path, models_for(request.data)))
        if export.has_head or (would_fit and request.command != "generate"):
            raise PacklightError(
                f"{stored.model_name} was trained by {export.model.class_path}, which cannot be imported here. Run "
                "the command in the folder of the file that defines that class, or choose another class with --model."
            ) from None
        return None
