"""Decides a command's options, and says where each came from. Python programs and all commands call `resolve`.

Options are named as flags are, such as `data.max_length`, `model.lr` and `trainer.max_epochs`. Nothing here reads a
file or builds an object: `checkpoint_reading.py` has read the inputs.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from datamodules.options import DATA_OPTIONS, DataOptions
from datamodules.preparing.prepared_folder import Manifest
from datamodules.resume.checkpoint_reading import Comparison, StoredInputs
from datamodules.resume.init_args import DEFAULT, GIVEN, Setting, base_parameters_of, parameters_of
from datamodules.resume.migrations import OLD_DEFAULTS
from datamodules.resume.run_record import RunRecord, class_path

CHECKPOINT, INIT_FROM, EXPORT, PREPARED = "checkpoint", "init_from", "export", "prepared folder"
OLD_RELEASE, OTHER_MODEL = "earlier release", "compared model"
GRADIENT_CLIP = 1.0
OF_ADAPTERS = ("quantize", "lora_rank", "lora_alpha", "lora_modules")
OF_WEIGHTS = ("model_name", "train_stop_token", *OF_ADAPTERS)
"""The options that a model must be built with to take a checkpoint's weights."""
BATCH_SETTINGS = ("accumulate_grad_batches", "limit_train_batches", "val_check_interval")
"""Trainer settings that count batches, and so hold only for the same devices and batch size."""
_GLOBAL_BATCH = {"trainer.devices", "trainer.num_nodes", "data.batch_size", "data.max_tokens"}
_FIELDS_OF_EVERY_TASK = ("system", "tools")
"""The fields whose `defaults` reach the model's input under any DataModule that reads them."""
_TEST_DATA_OPTIONS = ("test_data", "prepared", "columns", "where", "relabel", "metrics_by", "bad_rows", "row_weights")
"""The options that say which rows a test has, and what their labels are."""
_RESTORED_CALLBACKS = re.compile(
    r"tasks\.(SaveBest|SampleReplies)|lightning\.pytorch\.callbacks\.(EarlyStopping|ModelCheckpoint)"
)
Options = dict[str, Any]


class Request(NamedTuple):
    """What the user has asked for: a command, the classes to use, and options."""

    command: str
    """The name of a command. A program's `Trainer.test` is `test`, and so on."""
    data: Any
    model: Any
    """`data` and `model` are the DataModule's class and the model's. A program may have only one of them so far."""
    given: Mapping[str, Any]
    """The options that the user has chosen."""


def resolve(request: Request, stored: StoredInputs) -> dict[str, Setting]:
    """Every option of the two classes, and those of the Trainer that a stored run decides.

    An option has its default, unless a stored input has a value for it. What the user gives beats both.
    """
    settings = {"trainer.gradient_clip_val": Setting(GRADIENT_CLIP, DEFAULT)}
    for part, cls in (("data", request.data), ("model", request.model)):
        parameters = parameters_of(cls) if cls else {}
        settings |= {f"{part}.{name}": Setting(found.default, DEFAULT) for name, found in parameters.items()}
    followed = {f"{part}.{name}" for part, names in OLD_DEFAULTS.items() for name in names}
    for source, options in _layers(request, stored):
        for name, value in options.items():
            if name in settings or name in followed or not name.startswith(("data.", "model.")):
                settings[name] = Setting(value, source)

    given = request.given
    model_name = settings.get("data.model_name")
    stale = (
        ["data.revision"] if model_name and given.get("data.model_name", model_name.value) != model_name.value else []
    )
    stale += ["data.prepared"] * bool(given.get("data.train_data") is not None)
    stale += ["data.seed"] * (request.command == "generate")  # Its seed is the command's own.
    stale += ["model.model_name"] * bool(model_name and settings.get("model.model_name") == model_name)
    settings |= {name: Setting(None, DEFAULT) for name in stale if name in settings and settings[name].value}
    return settings | {name: Setting(value, GIVEN) for name, value in given.items()}


def _layers(request: Request, stored: StoredInputs) -> Iterator[tuple[str, Options]]:
    """What each stored input passes on, with the name of its source. A later layer beats an earlier one."""
    yield OLD_RELEASE, stored.old_defaults
    if stored.comparison:
        yield OTHER_MODEL, _loss_of_lead(request, stored.comparison)
    of_weights = [
        (EXPORT, _of_export(request, stored)),
        (INIT_FROM, _of_init_from(request, stored.init_from)),
        (CHECKPOINT, _of_trained_weights(request, stored.trained)),
        (CHECKPOINT, _of_checkpoint(request, stored.checkpoint)),
    ]
    yield from of_weights
    if stored.prepared and request.data and stored.prepared["dataset"] == request.data.dataset_class.__name__:
        yield (
            PREPARED,
            _of_prepared(stored.prepared, is_for_other_model=any("data.model_name" in o for _, o in of_weights)),
        )
        # What the weights need stays, so that the DataModule refuses a folder that was prepared in another way.
        needed = {
            f"data.{name}" for trait in ("goes_with_weights", "shapes_scores") for name in DataOptions.names(trait)
        }
        for source, options in of_weights:
            yield source, {name: value for name, value in options.items() if name in needed and value is not None}
    yield CHECKPOINT, _of_trainer(request, stored)
    if stored.comparison:
        yield OTHER_MODEL, _of_comparison(request, stored, stored.comparison)


def trains(request: Request) -> bool:
    """Whether the command trains the model, or shows or prepares the data for that."""
    is_training_data = request.command == "inspect" and request.given.get("data.train_data") is not None
    return request.command in ("fit", "prepare") or is_training_data


def follows_export(request: Request, stored: StoredInputs) -> bool:
    """Whether an export's data options apply. A classifier keeps them, and a language model drops them to train on."""
    return stored.export.data is not None and (stored.export.has_head or _is_as_exported(request, stored))


def _is_as_exported(request: Request, stored: StoredInputs) -> bool:
    runs = stored.checkpoint, stored.trained, stored.init_from
    return not (trains(request) or any(run.conventions for run in runs))


def _of_checkpoint(request: Request, run: RunRecord) -> Options:
    """The options from a checkpoint: all of them, or for another class only those needed to use the weights."""
    of_data = _for_evaluation(run, request.data)
    if run.data and request.data and run.data.class_path == class_path(request.data):
        of_data = run.data.init_args
    of_model = run.model.init_args if run.model and request.model else {}
    if of_model and not is_related(run, request.model):
        of_model = {name: value for name, value in of_model.items() if name in OF_WEIGHTS}
    return _named("data", run.followed_options("data") | of_data) | _named("model", of_model)


def _of_trained_weights(request: Request, run: RunRecord) -> Options:
    """The options from a trained or restored module, so that it is evaluated on text as it was trained."""
    return {} if trains(request) else _named("data", _for_evaluation(run, request.data))


def _of_init_from(request: Request, run: RunRecord) -> Options:
    """The options from `init_from`. Evaluation takes what the weights need, and training only an extended tokenizer."""
    if not trains(request):
        of_model = {k: v for k, v in (run.model.init_args if run.model else {}).items() if k in OF_WEIGHTS}
        return _named("data", _for_evaluation(run, request.data)) | _named("model", of_model)
    return _named("data", _text_options(run)) if run.weights and run.weights.tokens else {}


def _of_export(request: Request, stored: StoredInputs) -> Options:
    """The options from an export. Evaluation takes all those of the loss, and training those that define the head."""
    export, model = stored.export, request.model
    of_data = {"model_name": stored.model_name} if export.data else {}  # Its tokenizer has its template and tokens.
    if follows_export(request, stored):
        of_data |= (scoring_options if trains(request) else _for_evaluation)(export, request.data)
    if not (export.model and model and is_related(export, model)):
        return _named("data", of_data)
    options, names = export.model.init_args, set(getattr(model, "scoring_options", ()))
    if _is_as_exported(request, stored):
        names = options.keys() - base_parameters_of(model).keys()
        names |= {*OF_ADAPTERS} if stored.is_adapter and options.get("quantize") else set()  # Its base was quantized.
    return _named("data", of_data) | _named("model", {k: v for k, v in options.items() if k in names})


def _of_prepared(manifest: Manifest, is_for_other_model: bool) -> Options:
    """The options from a prepared folder, which replace a stored run's sources and its way to read them."""
    model = {} if is_for_other_model else manifest["model"]
    return _named("data", dict.fromkeys(DATA_OPTIONS) | model | manifest["options"])


def _of_trainer(request: Request, stored: StoredInputs) -> Options:
    """The Trainer's settings that a resumed run keeps, less those that the user's new ones make stale."""
    run, given = stored.checkpoint, request.given.keys()
    if not run.trainer or request.command in ("export", "inspect"):
        return {}
    if request.command != "fit":
        return {"trainer.precision": run.trainer["precision"]}
    settings = run.trainer | {"gradient_clip_val": run.trainer["gradient_clip_val"] or 0}
    settings |= {"default_root_dir": stored.folder} if stored.folder else {}
    if callbacks := list(filter(is_restored, run.callbacks)):
        settings["callbacks"] = callbacks  # The user's `callbacks` replace these, and `callbacks+` are added to them.
    stale = list(BATCH_SETTINGS) if given & _GLOBAL_BATCH else []
    stops_early = any(callback["class_path"].endswith("EarlyStopping") for callback in callbacks)
    if given & {"trainer.max_steps", "trainer.max_epochs"}:
        stale += ["max_steps", "max_epochs"]
    elif settings["max_steps"] <= run.global_step and not stops_early:
        # The limit was never set, or it has been reached and the run is now to go on to the end of its epochs.
        stale += ["max_steps"] + ["max_epochs"] * (settings["max_epochs"] == -1)
    return {"seed_everything": run.seed} | _named("trainer", {k: v for k, v in settings.items() if k not in stale})


def _loss_of_lead(request: Request, comparison: Comparison) -> Options:
    """The loss options of a comparison's lead model, for measuring a model that was not trained with that loss."""
    lead, model = comparison.lead, request.model
    if not (lead.model and is_related(lead, model)):
        return {}
    return _named("model", {k: v for k, v in lead.model.init_args.items() if k not in base_parameters_of(model)})


def _of_comparison(request: Request, stored: StoredInputs, comparison: Comparison) -> Options:
    options = reading_options(comparison.checkpoints, request.data)
    if not any(run.data for run in (stored.checkpoint, stored.init_from, stored.export)):
        # A model that has no record is fed as the lead is. It keeps its own tokenizer, unless that is the lead's.
        kept = () if comparison.is_base_of_lead else DataOptions.names("goes_with_weights")
        options |= {k: v for k, v in scoring_options(comparison.lead, request.data).items() if k not in kept}
    limits = [limit for run in comparison.records if run.data and (limit := run.data.init_args.get("max_length"))]
    if limits and request.model.batch_needs.predicts_tokens:
        options["max_length"] = min(limits)  # A policy's figures are for the tokens that it is given.
    return _named("data", options)


def reading_options(checkpoints: list[RunRecord], data: Any) -> Options:
    """The options that give a comparison its rows, from the first of the checkpoints that is of this task."""
    found = [run.data.init_args for run in checkpoints if run.data and run.data.class_path == class_path(data)]
    options = (
        {k: v for k, v in found[0].items() if k in (*_TEST_DATA_OPTIONS, *data.non_scoring_options)} if found else {}
    )
    return options | {"test_data": next(filter(None, (stored.get("test_data") for stored in found)), None)}


def scoring_options(run: RunRecord, data: Any) -> Options:
    """The run's data options that decide what its model is fed, as far as this DataModule class has them."""
    if run.data is None or data is None:
        return {}
    stored, options = run.data.init_args, _text_options(run)
    if is_related(run, data):
        of_task = stored.keys() - {*DataOptions.names(), *data.non_scoring_options}
        options |= {k: v for k, v in stored.items() if k in of_task or k in DataOptions.names("shapes_scores")}
    elif defaults := stored.get("defaults"):
        read = {k: v for k, v in defaults.items() if k in _FIELDS_OF_EVERY_TASK and k in data.dataset_class.fields}
        options |= {"defaults": read} if read else {}
    return {name: value for name, value in options.items() if name in parameters_of(data)}


def _for_evaluation(run: RunRecord, data: Any) -> Options:
    """The `scoring_options`, and `holdout_by`, by which an evaluation recognises the run's training rows."""
    has_column = run.data and data and "holdout_by" in run.data.init_args and is_related(run, data)
    return scoring_options(run, data) | (
        {"holdout_by": run.data.init_args["holdout_by"]} if run.data and has_column else {}
    )


def _text_options(run: RunRecord) -> Options:
    stored = run.data.init_args if run.data else {}
    return {name: stored[name] for name in DataOptions.names("goes_with_weights") if stored.get(name) is not None}


def is_related(run: RunRecord, cls: type) -> bool:
    """Whether the class is one of the run's, extends one or is extended by one, so that options mean the same."""
    recorded = {config.class_path for config in (run.model, run.data) if config}
    return class_path(cls) in run.lineage or not recorded.isdisjoint(map(class_path, cls.__mro__))


def is_restored(callback: Any) -> bool:
    """Whether a callback's entry in the config is one that a checkpoint may bring back. No other class is trusted."""
    return isinstance(callback, dict) and bool(_RESTORED_CALLBACKS.fullmatch(str(callback.get("class_path"))))


def part_of(settings: Mapping[str, Setting], part: str) -> dict[str, Setting]:
    """The settings of the `data`, the `model` or the `trainer`, under their plain names."""
    return {name.removeprefix(f"{part}."): found for name, found in settings.items() if name.startswith(f"{part}.")}


def _named(part: str, options: Mapping[str, Any]) -> Options:
    return {f"{part}.{name}": value for name, value in options.items()}
