"""Completes a command line before LightningCLI parses it: the default model, a checkpoint's classes, our configs."""

import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningModule

from datamodules import BaseDM
from datamodules.core.arguments import without_trust
from datamodules.core.errors import PacklightError
from datamodules.text.template import JINJA
from tasks.base import BaseTask
from tasks.checkpoints import format as checkpoints
from tasks.cli.help_text import SHORT
from tasks.cli.run_folder import CALLBACKS_KEY, is_restored
from tasks.training.pairing import check_pairing, data_classes, find_class, model_classes, models_for

ANY_CLASSES: dict[str, Any] = {"datamodule_class": BaseDM, "subclass_mode_data": True}
# A checkpoint's weights make sense only with these, whichever DataModule feeds them.
_TOKENIZER_OPTIONS = ("model_name", "chat_template", "chat_template_kwargs", "max_length")
_LATER_TOKENIZER_OPTIONS = ("special_tokens", "revision")
"""A user's DataModule may not take these, so they are passed on only if they are set."""
_HELP = {"-h": SHORT, "--help": SHORT, "--help-all": "--help"}
_GLOBAL_BATCH = {"trainer.devices", "trainer.num_nodes", "data.batch_size", "data.max_tokens"}
_FREE_TEXT = re.compile(r"--data\.(?:init_args\.)?(\w+_template|instruction|closing|placeholder_token)")


def complete(command: str, flags: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Puts the two classes, with any options from a checkpoint, ahead of the user's flags, so that those win.

    Also returns LightningCLI's class arguments. Help names the classes outright, so that it lists their options.
    """
    pairs = [_with_bundled_config(flag, value) for flag, value in _pairs(flags)]
    given = _given(pairs)
    # What LightningCLI gets as `--help` lists everything, so the two flags change places here.
    asked = [_HELP[flag] for flag, _ in pairs if flag in _HELP]
    is_help = bool(asked)
    saved: dict[str, Any] = {}
    if given.get("ckpt_path"):
        checkpoint = checkpoints.read_checkpoint(given["ckpt_path"])
        if command == "fit" and "optimizer_states" not in checkpoint:
            raise PacklightError("This checkpoint holds only weights. Start from it with --model.init_from.")
        saved = {**checkpoint.get(checkpoints.KEY, {}), "step": checkpoint.get("global_step", 0)}
        saved["callbacks"] = list(filter(is_restored, checkpoint.get(CALLBACKS_KEY, ())))
    elif given.get("model.init_from") and (start := _run_in(given["model.init_from"])).get("tokens"):
        # Weights with added tokens fit only the tokenizer that has them.
        saved = {"data": {"class_path": "", "init_args": start["data"]["init_args"]}}
    stored = saved.get("data", {}).get("init_args", {})
    if given.get("data.model_name", stored.get("model_name")) != stored.get("model_name"):
        stored.pop("revision", None)

    data_name = given.get("data") or saved.get("data", {}).get("class_path")
    if not data_name:
        if is_help or any(flag.endswith(".help") for flag, _ in pairs):
            return asked[-1:] or flags, ANY_CLASSES
        raise PacklightError(f"Choose a DataModule with --data: {', '.join(data_classes())}.")
    data = find_class(data_name, data_classes())
    if not (isinstance(data, type) and issubclass(data, BaseDM)):
        raise PacklightError(f"--data must be a subclass of datamodules.BaseDM, and {data_name} is not.")
    model_name = given.get("model") or saved.get("model", {}).get("class_path")
    if not model_name and not data.models and command != "inspect":
        raise PacklightError(f"{data.__name__} has no default model. Choose one with --model.")
    model = find_class(model_name, model_classes()) if model_name else (*models_for(data), BaseTask)[0]
    if not (isinstance(model, type) and issubclass(model, LightningModule)):
        raise PacklightError(f"--model must be a LightningModule, and {model_name} is not.")
    if command == "generate":  # Any language model can answer any prompts, and the seed is the command's own.
        saved.get("data", {}).get("init_args", {}).pop("seed", None)
    else:
        check_pairing(data, model)
    if is_help:
        return asked[-1:], {"model_class": model, "datamodule_class": data}

    ahead = [f"--{key}={json.dumps(spec)}" for key, spec in _classes(data, model, saved).items()]
    if command == "fit" and "trainer" in saved:
        ahead.append(f"--seed_everything={saved['seed']}")
        ahead += [
            f"--trainer.{name}={'null' if value is None else value}"
            for name, value in _trainer_settings(saved, given).items()
        ]
        if saved["callbacks"]:  # The user's `callbacks` replace these, and `callbacks+` are added to them.
            ahead.append(f"--trainer.callbacks={json.dumps(saved['callbacks'])}")
    return [*ahead, *(_spelled(flag, value) for flag, value in pairs)], ANY_CLASSES


def _run_in(checkpoint: str) -> dict[str, Any]:
    return checkpoints.read_checkpoint(checkpoint).get(checkpoints.KEY, {})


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


def _classes(data: type, model: type, saved: dict[str, Any]) -> dict[str, Any]:
    specs: dict[str, Any] = {}
    for key, cls in (("data", data), ("model", model)):
        path, options = checkpoints.class_path(cls), saved.get(key, {}).get("init_args", {})
        if key in saved and saved[key]["class_path"] != path:
            if key == "model":
                raise PacklightError(
                    f"The checkpoint holds a {saved[key]['class_path']}, not a {cls.__name__}. To start another task "
                    "from its weights, export it and give the folder as --data.model_name."
                )
            options = _tokenizer_options(options)
        options = without_trust(cls, BaseDM, options) if key == "data" else options
        specs[key] = {"class_path": path, "init_args": options}
    data_options, model_options = (specs[key]["init_args"] for key in ("data", "model"))
    if model_options.get("model_name", "") == data_options.get("model_name") and issubclass(model, BaseTask):
        del model_options["model_name"]  # It then follows --data.model_name, as it did in the saved run.
    return specs


def _tokenizer_options(options: dict[str, Any]) -> dict[str, Any]:
    later = {name: options[name] for name in _LATER_TOKENIZER_OPTIONS if options.get(name)}
    return {name: options[name] for name in _TOKENIZER_OPTIONS if name in options} | later


def _trainer_settings(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The saved Trainer settings that a resumed run keeps, less those that the user's new flags make stale."""
    folder = Path(given["ckpt_path"]).expanduser().parent
    is_periodic = not (folder / "config.yaml").exists() and (folder.parent / "config.yaml").exists()
    settings = {**saved["trainer"], "default_root_dir": folder.parent if is_periodic else folder}
    stale = list(checkpoints.BATCH_SETTINGS) if given.keys() & _GLOBAL_BATCH else []
    if "trainer.max_steps" in given or "trainer.max_epochs" in given:
        stale += ["max_steps", "max_epochs"]
    elif settings["max_steps"] <= saved["step"] and not any("EarlyStopping" in str(c) for c in saved["callbacks"]):
        # The limit was never set, or it has been reached and the run is now to go on to the end of its epochs.
        stale += ["max_steps"] + ["max_epochs"] * (settings["max_epochs"] == -1)
    return {name: value for name, value in settings.items() if name not in stale}
