"""Builds an export's record of its run: the part that is published in its config, and the part that stays private."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from datamodules import BaseDM
from datamodules.core.option_fields import plain
from datamodules.options import VERBATIM
from datamodules.resume.init_args import lineage
from datamodules.resume.option_resolver import OF_ADAPTERS, scoring_options
from datamodules.resume.run_record import LOCAL, ClassConfig, RunRecord, class_path, with_training_rows
from tasks.options import TaskOptions

_IN_THE_FILES = ("model_name", "revision", "chat_template_kwargs", "special_tokens")
_PRIVATE = ("model", "data", "weights", "held_out", "seen_held_out")


class ExportRecord(NamedTuple):
    """The public and the private part of what an export records of its run."""

    public: dict[str, Any]
    """The classes, the options that decide the scores, and what identifies any reference. It holds no path."""
    private: dict[str, Any]
    """The training rows' hashes, and the fields that hold local paths or what a user's constructor derived."""


def export_record(module: Any, data: BaseDM, fingerprint: str) -> ExportRecord:
    whole = _record(module, data, lambda name: str(Path(name).resolve()))
    public = _record(module, data, lambda name: LOCAL)
    assert public.model and public.data
    public = replace(public, model=replace(public.model, derived={}), data=replace(public.data, derived={}))
    trained = module.trained_run or RunRecord()
    rows = with_training_rows(trained, *module.model_weights.earlier_runs)
    if whole.data and trained.data and (column := trained.data.init_args.get("holdout_by")):
        whole.data.init_args["holdout_by"] = column  # The hashes depend on it.
    whole = replace(whole, held_out=trained.held_out, seen_held_out=trained.seen_held_out)
    private = {name: value for name, value in whole.as_dict().items() if name in _PRIVATE}
    private |= {name: getattr(rows, name) for name in ("trained_on", "trained_conversations", "has_unknown_rows")}
    private["has_unknown_rows"] |= data.earlier_runs.lacks_training_rows
    return ExportRecord(
        json.loads(json.dumps(replace(public, fingerprint=fingerprint).as_dict(), default=str)), private
    )


def _record(module: Any, data: BaseDM, local: Callable[[str], str]) -> RunRecord:
    """The run's record, in which `local` gives the value to store for each local path. A hub id stays as it is."""
    weights, roles, trained = module.model_weights, module.reference_roles(), module.trained_run or RunRecord()

    def recorded(name: str) -> str:
        is_on_hub = name in weights.commits or (not Path(name).exists() and weights.files_of(name, data).commit)
        return name if is_on_hub or name == LOCAL else local(name)

    model_config, data_config = _with_derived_options(module), _with_derived_options(data)
    options = {k: v for k, v in model_config.init_args.items() if k not in TaskOptions.names() or k in OF_ADAPTERS}
    options |= {k: recorded(v) for k, v in options.items() if isinstance(v, str) and v in roles.values()}
    scoring = scoring_options(RunRecord(data=data_config), type(data))
    scoring = {k: v for k, v in scoring.items() if k not in _IN_THE_FILES and (k != "chat_template" or v == VERBATIM)}
    run = RunRecord(
        replace(model_config, init_args=options),
        replace(data_config, init_args=scoring),
        commits=weights.commits,
        conventions=replace(data.tokenization.conventions, reads_recorded_outputs=True, checks_own_data=True),
        is_on_sample=trained.is_on_sample,
        has_released_holdout=trained.has_released_holdout,
        lineage=[class_path(cls) for instance in (module, data) for cls in lineage(type(instance))],
    )
    if None in roles.values():
        options["model_name"] = recorded(weights.name)
        origin = replace(weights.origin, init_from=weights.origin.init_from and local(weights.origin.init_from))
        run = replace(run, weights=replace(weights.record, origin=origin), starts=module.reference_models.starts)
    return run


def _with_derived_options(instance: Any) -> ClassConfig:
    """An instance's config, with the options that a subclass sets for its parent, so the parent scores the same."""
    config = ClassConfig.of(instance)
    return replace(config, init_args=plain(dict(instance.hparams)) | config.init_args)
