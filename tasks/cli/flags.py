"""Completes a command line before LightningCLI parses it: the default model, a checkpoint's classes, our configs."""

import json
import re
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightning.pytorch import LightningModule

from datamodules import BaseDM
from datamodules.core.errors import PacklightError
from datamodules.options import JINJA, DataOptions
from datamodules.resume.record import Recipe, RunRecord, class_path, read_checkpoint
from tasks.base import BaseTask
from tasks.checkpoints.files import BATCH_SETTINGS
from tasks.cli.help_text import SHORT
from tasks.cli.run_folder import is_restored
from tasks.training.pairing import check_pairing, data_classes, find_class, model_classes, models_for

ANY_CLASSES: dict[str, Any] = {"datamodule_class": BaseDM, "subclass_mode_data": True}
_HELP = {"-h": SHORT, "--help": SHORT, "--help-all": "--help"}
_GLOBAL_BATCH = {"trainer.devices", "trainer.num_nodes", "data.batch_size", "data.max_tokens"}
_FREE_TEXT = re.compile(r"--data\.(?:init_args\.)?(\w+_template|instruction|closing|placeholder_token)")


class Completed(NamedTuple):
    flags: list[str]
    classes: dict[str, Any] = ANY_CLASSES
    """LightningCLI's class arguments. Help names the classes outright, so that it lists their options."""
    stored: RunRecord = RunRecord()
    """The record of the command's checkpoint."""


def complete(command: str, flags: list[str]) -> Completed:
    """Puts the two classes, with any options from a checkpoint, ahead of the user's flags, so that those win."""
    pairs = [_with_bundled_config(flag, value) for flag, value in _pairs(flags)]
    given = _given(pairs)
    # What LightningCLI gets as `--help` lists everything, so the two flags change places here.
    asked = [_HELP[flag] for flag, _ in pairs if flag in _HELP]
    stored = _stored_run(command, given)

    data_name = given.get("data") or (stored.data and stored.data.class_path)
    if not data_name:
        if asked or any(flag.endswith(".help") for flag, _ in pairs):
            return Completed(asked[-1:] or flags)
        raise PacklightError(f"Choose a DataModule with --data: {', '.join(data_classes())}.")
    data = find_class(data_name, data_classes())
    if not (isinstance(data, type) and issubclass(data, BaseDM)):
        raise PacklightError(f"--data must be a subclass of datamodules.BaseDM, and {data_name} is not.")
    model_name = given.get("model") or (stored.model and stored.model.class_path)
    if not model_name and not data.models and command != "inspect":
        raise PacklightError(f"{data.__name__} has no default model. Choose one with --model.")
    model = find_class(model_name, model_classes()) if model_name else (*models_for(data), BaseTask)[0]
    if not (isinstance(model, type) and issubclass(model, LightningModule)):
        raise PacklightError(f"--model must be a LightningModule, and {model_name} is not.")
    if command != "generate":  # Any language model can answer any prompts.
        check_pairing(data, model)
    if asked:
        return Completed(asked[-1:], {"model_class": model, "datamodule_class": data})

    ahead = [f"--{key}={json.dumps(asdict(recipe))}" for key, recipe in _recipes(data, model, stored).items()]
    if command == "fit" and stored.trainer:
        ahead += _trainer_flags(stored, given)
    return Completed([*ahead, *(_spelled(flag, value) for flag, value in pairs)], stored=stored)


def _stored_run(command: str, given: dict[str, Any]) -> RunRecord:
    """What the command takes over from the checkpoint that it resumes, uses or starts from."""
    stored = RunRecord()
    if given.get("ckpt_path"):
        stored = RunRecord.read(read_checkpoint(given["ckpt_path"]))
        if command == "fit" and not stored.has_optimizer:
            raise PacklightError("This checkpoint holds only weights. Start from it with --model.init_from.")
    elif given.get("model.init_from"):
        start = RunRecord.read(read_checkpoint(given["model.init_from"]))
        if start.weights and start.weights.tokens and start.data:  # These fit only the tokenizer that has them.
            stored = RunRecord(data=Recipe("", start.data.init_args))
    options = stored.data.init_args if stored.data else {}
    if given.get("data.model_name", options.get("model_name")) != options.get("model_name"):
        options.pop("revision", None)
    if command == "generate":  # Its seed is the command's own.
        options.pop("seed", None)
    return stored


def _pairs(flags: list[str]) -> list[tuple[str, str | None]]:
    pairs: list[tuple[str, str | None]] = []
    for word in flags:
        if pairs and pairs[-1][0].startswith("-") and pairs[-1][1] is None and not re.match(r"--\w|-[hc]$", word):
            pairs[-1] = pairs[-1][0], word
        elif "_data+" in word.partition("=")[0] or (pairs and pairs[-1][0].endswith("_data") and word[:1] != "-"):
            raise PacklightError("Give several sources as one quoted word: a glob, or a list like '[a.jsonl, b.csv]'.")
        else:
            flag, equals, value = word.partition("=")
            pairs.append((flag, value if equals else None))
    return pairs


def _spelled(flag: str, value: str | None) -> str:
    match = _FREE_TEXT.fullmatch(flag)
    if match and value is not None and (match[1] != "chat_template" or JINJA.search(value)):
        # As a flag's value, text such as `Q: {prompt}` would be parsed as YAML.
        return f"--data={json.dumps({'init_args': {match[1]: value}})}"
    if value is None:
        return f"{flag}=true" if flag == "--json" or re.fullmatch(r"--\w+\.[\w.]+(?<!help)", flag) else flag
    return f"{'--config' if flag == '-c' else flag}={value}"


def _with_bundled_config(flag: str, value: str | None) -> tuple[str, str | None]:
    """`--config ddp_bf16`, or `configs/ddp_bf16.yaml`, also works away from the checkout."""
    if flag not in ("-c", "--config") or value is None or Path(value).is_file():
        return flag, value
    checkout = Path(__file__).parents[2] / "configs"
    folder = checkout if (checkout.parent / "train.py").exists() else Path(str(files("tasks") / "configs"))
    bundled = folder / f"{value.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if not bundled.is_file():
        names = ", ".join(sorted(file.stem for file in folder.glob("*.yaml")))
        raise PacklightError(f"There is no config file '{value}'. The bundled ones are: {names}.")
    return flag, str(bundled)


def _given(pairs: list[tuple[str, str | None]]) -> dict[str, Any]:
    """The settings that the flags and config files give, by name. Later ones win, as they will in the parser."""
    given: dict[str, Any] = {}
    for flag, value in pairs:
        settings: Any = {flag.lstrip("-"): value}
        if flag in ("-c", "--config") and value:
            settings = _yaml(value)
        elif flag in ("--data", "--model") and value and not re.fullmatch(r"[\w.]+(?<!\.yaml)", value):
            settings = {flag[2:]: _yaml(value)}
        settings = settings if isinstance(settings, dict) else {}
        trainer = settings.get("trainer")
        settings |= {f"trainer.{name}": item for name, item in trainer.items()} if isinstance(trainer, dict) else {}
        for key, item in settings.items():
            item = item.get("class_path") if isinstance(item, dict) else item
            if item is not None:
                given[key.removesuffix(".class_path").replace(".init_args", "")] = item
    return given


def _yaml(value: str) -> Any:
    try:
        return yaml.safe_load(value if value.lstrip().startswith("{") else Path(value).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise PacklightError(f"{value} cannot be read as YAML: {' '.join(str(error).split())}") from None


def _recipes(data: type, model: type, stored: RunRecord) -> dict[str, Recipe]:
    """The two classes with their stored options. Another DataModule gets only those that go with the weights."""
    if stored.model and stored.model.class_path != class_path(model):
        raise PacklightError(
            f"The checkpoint holds a {stored.model.class_path}, not a {model.__name__}. To start another task "
            "from its weights, export it and give the folder as --data.model_name."
        )
    of_data, of_model = (dict(recipe.init_args) if recipe else {} for recipe in (stored.data, stored.model))
    if stored.data and stored.data.class_path != class_path(data):
        of_data = {name: of_data[name] for name in DataOptions.names("goes_with_weights") if of_data.get(name)}
    if of_model.get("model_name", "") == of_data.get("model_name") and issubclass(model, BaseTask):
        del of_model["model_name"]  # It then follows --data.model_name, as it did in the stored run.
    return {"data": Recipe(class_path(data), of_data), "model": Recipe(class_path(model), of_model)}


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
