"""Summarizes a run's model, data and options, for the first lines that `fit` prints and for the run's report."""

import json
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from datamodules import BaseDM
from datamodules.core.option_fields import plain
from datamodules.options import SOURCE_OPTIONS
from datamodules.resume.init_args import DEFAULT, GIVEN, RecordsArguments, arguments_of, parameters_of
from datamodules.sources.cell_values import brief
from packlight.errors import printable
from tasks.base import BaseTask
from tasks.training.optimizer import OptimizerConfig

_SOURCES_LISTED = 5


class PrintRunStart(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        facts = schedule(trainer)
        if trainer.ckpt_path:
            facts["resuming"] = f"{trainer.ckpt_path}, after step {trainer.global_step:,}"
        rank_zero_info(printable("\n".join(f"{name + ':':10} {text}" for name, text in facts.items())))


def heading(module: LightningModule, data: BaseDM) -> str:
    """Returns the first lines of the log, which are printed before any data is read or any weight is loaded."""
    lines = [f"Training {type(module).__name__} on {type(data).__name__}, from {starting_model(module, data)}"]
    given = {name: data.hparams[name] for name in SOURCE_OPTIONS if data.hparams[name] is not None}
    lines += [f"{name}: {value if isinstance(value, str) else brief(value)}" for name, value in given.items()]
    return printable("\n".join(lines))


def starting_model(module: LightningModule, data: BaseDM) -> str:
    name = module.hparams.get("model_name") or data.base_options.model_name
    return name + (f" with the weights of {start}" if (start := module.hparams.get("init_from")) else "")


def schedule(trainer: Any) -> dict[str, str]:
    module, options = trainer.lightning_module, trainer.datamodule.base_options
    batches = trainer.world_size * trainer.accumulate_grad_batches
    size = (
        f"up to {options.max_tokens * batches:,} tokens"
        if options.max_tokens
        else f"{options.batch_size * batches} examples"
    )
    steps = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
    limits = [f"{trainer.max_epochs} epoch{'s' * (trainer.max_epochs != 1)}"] * (trainer.max_epochs not in (None, -1))
    limits += [f"{trainer.max_steps:,} step{'s' * (trainer.max_steps != 1)}"] * (trainer.max_steps != -1)
    weights = list(module.parameters())
    trained, total = sum(w.numel() for w in weights if w.requires_grad), sum(w.numel() for w in weights)
    facts = {
        "weights": f"{trained:,} of {total:,} are trained",
        "steps": f"{steps:,} in an epoch, of {size} each" + f", for {' or '.join(limits)}" * bool(limits),
    }
    if isinstance(module, BaseTask) and type(module).configure_optimizers is BaseTask.configure_optimizers:
        optimization, clip = OptimizerConfig.of(module.base_options, module.default_lr), trainer.gradient_clip_val
        measure = "the value" if trainer.gradient_clip_algorithm == "value" else "norm"
        clipping = f"gradients clipped to {measure} {clip:g}" if clip else "no clipping"
        facts["optimizer"] = f"AdamW at {optimization.lr:g} ({optimization.schedule}), {clipping}"
    facts["devices"] = f"{trainer.world_size} {trainer.strategy.root_device.type}, {trainer.precision}"
    return facts | {"folder": str(trainer.default_root_dir)}


def facts_of(trainer: Any) -> dict[str, Any]:
    """Returns what the HTML report shows about the run itself: its notes, schedule, splits and options."""
    module, data = trainer.lightning_module, trainer.datamodule
    commit = data.hub_commits.get(module.hparams.get("model_name") or data.base_options.model_name)
    run = {"starting model": starting_model(module, data) + (f", at commit {commit[:10]}" if commit else "")}
    run |= {name: text for name, text in schedule(trainer).items() if name != "folder"}
    run["steps taken"] = f"{trainer.global_step:,}"
    splits = []
    for split in data.prepared_splits.for_stage("fit"):
        names = list(dict.fromkeys(source.name for source in split.sources))
        more = f" and {len(names) - _SOURCES_LISTED} more" * (len(names) > _SOURCES_LISTED)
        is_held_out = split.name == "val" and not ("val" in data.prepared_splits.specs or data.base_options.prepared)
        splits.append(
            {
                "name": split.name,
                "sources": "held out of " * is_held_out + ", ".join(names[:_SOURCES_LISTED]) + more,
                "rows": len(split.rows),
                "examples": len(split),
                "truncated": len(split.row_report.truncated),
                "dropped": {reason: len(rows) for reason, rows in split.row_report.rows_by_outcome()[0].items()},
                "longest": int(split.sizes["longest"].max(initial=0)),
            }
        )
    options = [*_options("model", module), *_options("data", data)]
    return {
        "notes": data.earlier_runs.notes,
        "run": run,
        "splits": splits,
        "max_length": data.tokenization.encoder.max_length,
        "options": options,
    }


def _options(part: str, instance: Any) -> list[dict[str, Any]]:
    defaults = {name: parameter.default for name, parameter in parameters_of(type(instance)).items()}
    sources = arguments_of(instance).sources if isinstance(instance, RecordsArguments) else {}
    found = []
    for name, value in instance.hparams.items():
        text = value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False, default=str)
        is_default = name in defaults and plain(value) == plain(defaults[name])
        found.append(
            {"name": f"{part}.{name}", "value": text, "source": DEFAULT if is_default else sources.get(name, GIVEN)}
        )
    return found
