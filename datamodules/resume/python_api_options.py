"""Resolves the options of a DataModule and a module that a Python program has already built.

Options that the program has left unset are filled in, exactly as the command line fills them in.
"""

from typing import Any, NamedTuple

from lightning.pytorch.utilities import rank_zero_info

from datamodules.core.option_fields import plain
from datamodules.resume.checkpoint_reading import NO_RUN, StoredInputs
from datamodules.resume.init_args import DEFAULT, GIVEN, RecordsArguments, Setting, arguments_of
from datamodules.resume.lightning_internals import stored_run
from datamodules.resume.option_resolver import Request, part_of, resolve
from datamodules.resume.run_record import RunRecord, class_path
from datamodules.text.model_files import ModelFiles


class ResolvedOptions(NamedTuple):
    """The settings that `resolve` gave, with the request and the stored inputs that they came from."""

    request: Request
    stored: StoredInputs
    settings: dict[str, Setting]

    def changes_for(self, instance: Any, part: str) -> dict[str, Any]:
        """The new option values of the `data` or the `model`. Also sets the attributes that follow from them."""
        runs = self.stored.checkpoint, self.stored.trained, self.stored.init_from, self.stored.export
        config = next(filter(None, (getattr(run, part) for run in runs)), None)
        is_same_class = config is not None and config.class_path == class_path(type(instance))
        settings = part_of(self.settings, part)
        changes = arguments_of(instance).take(instance, settings, config if is_same_class else None)
        for source in {settings[name].source for name in changes if name in settings} - {GIVEN, DEFAULT}:
            taken = [
                k
                for k, v in changes.items()
                if k in settings and settings[k].source == source and plain(v) != instance.hparams[k]
            ]
            if taken:
                rank_zero_info(f"{type(instance).__name__} takes these options from the {source}: {', '.join(taken)}.")
        return changes


def resolve_for(command: str, data: Any, module: Any, checkpoint: RunRecord, trainer: Any) -> ResolvedOptions:
    """Resolves the options of `data` and `module`. Either may be None, and the module may be any LightningModule."""
    is_ours = isinstance(module, RecordsArguments)
    given = {f"data.{k}": v for k, v in arguments_of(data).chosen(data.hparams).items()} if data else {}
    if is_ours:
        given |= {f"model.{k}": v for k, v in arguments_of(module).chosen(module.hparams).items()}
    elif isinstance(name := getattr(module, "hparams", {}).get("model_name"), str):
        given["model.model_name"] = name
    if getattr(trainer, "gradient_clip_val", None) is not None:
        given["trainer.gradient_clip_val"] = trainer.gradient_clip_val

    trained = module.trained_run if is_ours and stored_run(trainer) is None else None
    kept = data.earlier_runs.run if data and data.earlier_runs.run.has_released_holdout else NO_RUN
    old_defaults = {f"data.{name}": value for name, value in kept.followed_options("data").items()}
    # Weights that a run has trained no longer need the file that it started from.
    inputs = given | ({"model.init_from": None} if trained or checkpoint.weights else {})
    inputs |= {"data.prepared": data.base_options.prepared} if data else {}  # `hparams` has a URL without credentials.
    stored = StoredInputs(checkpoint, trained=trained or NO_RUN, old_defaults=old_defaults).with_inputs_of(
        inputs, data.model_files if data else ModelFiles, data.base_options.model_name if data else None
    )
    request = Request(command, data and type(data), type(module) if is_ours else None, given)
    return ResolvedOptions(request, stored, resolve(request, stored))
