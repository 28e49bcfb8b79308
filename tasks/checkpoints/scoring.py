"""What an export records of its run, and which of those options a model that is given the export takes over."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules import BaseDM
from datamodules.core.declaring import plain
from datamodules.resume.arguments import parameters_of
from datamodules.resume.inheritance import exported_options, is_related, lineage
from datamodules.resume.record import Recipe, RunRecord
from datamodules.text.pretrained import Pretrained
from tasks.options import TaskOptions

OF_ADAPTERS = ("quantize", "lora_rank", "lora_alpha", "lora_modules")


def export_record(module: Any, data: BaseDM) -> dict[str, Any]:
    """The classes, the options that decide the scores and, if the loss has a reference, where that model is."""
    weights, roles = module.model_weights, module.reference_roles()
    run = RunRecord(_with_derived_options(module), _with_derived_options(data))
    assert run.model and run.data
    options = {k: v for k, v in run.model.init_args.items() if k not in TaskOptions.names() or k in OF_ADAPTERS}
    options |= {k: _findable(v) for k, v in options.items() if isinstance(v, str) and v in roles.values()}
    run = RunRecord(
        Recipe(run.model.class_path, options),
        Recipe(run.data.class_path, exported_options(run, type(data))),
        commits=weights.commits,
        conventions=replace(data.tokenization.conventions, reads_recorded_outputs=True, checks_own_data=True),
        is_on_sample=module.trained_run.is_on_sample if module.trained_run else None,
        has_released_holdout=bool(module.trained_run and module.trained_run.has_released_holdout),
        lineage=[*lineage(type(module)), *lineage(type(data))],
    )
    if None in roles.values():
        options["model_name"] = _findable(weights.name)
        origin = replace(weights.origin, init_from=weights.origin.init_from and _findable(weights.origin.init_from))
        run = replace(run, weights=replace(weights.record, origin=origin), starts=module.reference_models.starts)
    return json.loads(json.dumps(run.as_dict(), default=str))


def inherited_model_options(source: Pretrained, cls: Any, is_training: bool) -> dict[str, Any]:
    """An evaluation takes all the options of the loss. Training takes only those that say what the head means."""
    export = RunRecord.read_export(source)
    if export.model is None or not is_related(export, cls):
        return {}
    stored = export.model.init_args
    names = set(getattr(cls, "scoring_options", ())) if is_training else stored.keys() - TaskOptions.names()
    if source.adapter_config and stored.get("quantize") and not is_training:  # It was trained on the quantized base.
        names |= {*OF_ADAPTERS}
    return {name: value for name, value in stored.items() if name in names and name in parameters_of(cls)}


def _with_derived_options(instance: Any) -> Recipe:
    """Also has the options that a subclass sets for its parent, so that the parent's class scores the same."""
    recipe = Recipe.of(instance)
    return replace(recipe, init_args=plain(dict(instance.hparams)) | recipe.init_args)


def _findable(name: str) -> str:
    """A path in a form that holds in any working folder. A hub id stays as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name
