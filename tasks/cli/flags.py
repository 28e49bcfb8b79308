"""Completes a command line before LightningCLI parses it: the default model, a stored run's options, our configs."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info

from datamodules import BaseDM
from datamodules.core.errors import PacklightError
from datamodules.options import DATA_OPTIONS, JINJA, VERBATIM
from datamodules.resume.arguments import parameters_of
from datamodules.resume.migrations import REMOVED_OPTIONS, SAVED_CONFIG
from datamodules.resume.record import RunRecord
from datamodules.sources.rules import RULE_OPTIONS
from tasks.base import BaseTask
from tasks.cli.help_text import SHORT
from tasks.cli.ownership import checkpoint_of_run
from tasks.cli.stored import Stored
from tasks.cli.typed_text import as_typed
from tasks.training.pairing import check_pairing, data_classes, find_class, model_classes, models_for

ANY_CLASSES: dict[str, Any] = {"datamodule_class": BaseDM, "subclass_mode_data": True}
_HELP = {"-h": SHORT, "--help": SHORT, "--help-all": "--help"}
_CONFIG = ("-c", "--config")
_USING_WEIGHTS = ("validate", "test", "predict", "generate")
_FREE_TEXT = re.compile(r"--data\.(?:init_args\.)?(\w+_template|instruction|closing|placeholder_token)")
Pairs = list[tuple[str, str | None]]
"""Each flag with its value."""


class Completed(NamedTuple):
    flags: list[str]
    classes: dict[str, Any] = ANY_CLASSES
    """LightningCLI's class arguments. Help names the classes outright, so that it lists their options."""
    stored: RunRecord = RunRecord()
    """The record of the command's checkpoint."""
    is_seeded: bool = True
    """Whether the user has chosen a seed. That in the config which a run has written was chosen for the run."""


def complete(command: str, flags: list[str]) -> Completed:
    """Puts the two classes, with the options of any stored run, ahead of the user's flags, so that those win."""
    pairs = [pair for given in _pairs(flags) for pair in _with_text_as_typed(*_with_bundled_config(*given))]
    given = _given(pairs)
    # What LightningCLI gets as `--help` lists everything, so the two flags change places here.
    asked = [_HELP[flag] for flag, _ in pairs if flag in _HELP]
    if command in _USING_WEIGHTS and not asked and (checkpoint := _checkpoint_of_config(pairs, given)):
        rank_zero_info(f"This config is that of a run, so its checkpoint is used: {checkpoint}")
        pairs, given = [*pairs, ("--ckpt_path", checkpoint)], given | {"ckpt_path": checkpoint}
    by_flags = _given([pair for pair in pairs if pair[0] not in _CONFIG])
    if by_flags.get("data.prepared"):  # A config may be the one that the folder was prepared with.
        pairs += [
            (f"--{key}", "null")
            for key in (f"data.{name}" for name in DATA_OPTIONS)
            if given.get(key) and key not in by_flags
        ]
    stored = Stored(command, given, reads_model=not asked)

    data_name = given.get("data") or stored.data_class()
    if not data_name:
        if asked or any(flag.endswith(".help") for flag, _ in pairs):
            return Completed(asked[-1:] or flags)
        raise PacklightError(f"Choose a DataModule with --data: {', '.join(data_classes())}.")
    data = find_class(data_name, data_classes())
    if not (isinstance(data, type) and issubclass(data, BaseDM)):
        raise PacklightError(f"--data must be a subclass of datamodules.BaseDM, and {data_name} is not.")
    model_name = given.get("model") or stored.model_class(data)
    if not model_name and not data.models and command not in ("inspect", "prepare"):
        raise PacklightError(f"{data.__name__} has no default model. Choose one with --model.")
    model = find_class(model_name, model_classes()) if model_name else (*models_for(data), BaseTask)[0]
    if not (isinstance(model, type) and issubclass(model, LightningModule)):
        raise PacklightError(f"--model must be a LightningModule, and {model_name} is not.")
    if command != "generate":  # Any language model can answer any prompts.
        check_pairing(data, model)
    if asked:
        return Completed(asked[-1:], {"model_class": model, "datamodule_class": data})

    if removed := [name for name in REMOVED_OPTIONS if f"data.{name}" in by_flags and name not in parameters_of(data)]:
        raise PacklightError(f"The option {removed[0]} has been removed. CHANGELOG.md says what takes its place.")
    recipes = stored.recipes(data, model, _config_files(pairs))
    ahead = [*(f"--{key}={json.dumps(asdict(recipe))}" for key, recipe in recipes.items()), *stored.trainer_flags()]
    own = _given([pair for pair in pairs if not any(map(_is_from_run, _config_files([pair])))])
    is_seeded = bool(own.keys() & {"seed_everything", "data.seed"})
    pairs = [_without_removed_options(*pair, data) for pair in pairs]
    return Completed([*ahead, *(_spelled(flag, value) for flag, value in pairs)], ANY_CLASSES, stored.run, is_seeded)


def settings_of(flags: list[str]) -> dict[str, Any]:
    """What these flags, and the config files among them, set."""
    return _given([_with_bundled_config(*pair) for pair in _pairs(flags)])


def flags_under(flags: list[str], prefixes: tuple[str, ...]) -> list[str]:
    return [_spelled(flag, value) for flag, value in _pairs(flags) if flag.startswith(prefixes)]


def _without_removed_options(flag: str, value: str | None, data: type[BaseDM]) -> tuple[str, str | None]:
    """A config file that has options of an earlier release is given to the parser as text, without them."""
    if not value or not (flag in _CONFIG or (flag == "--data" and value.endswith(".yaml"))):
        return flag, value
    config = _yaml(value)
    section = config.get("data") if flag in _CONFIG and isinstance(config, dict) else config
    options = section.get("init_args", section) if isinstance(section, dict) else None
    removed = [name for name in REMOVED_OPTIONS if name in (options or ()) and name not in parameters_of(data)]
    if not options or not removed:
        return flag, value
    if data.uses_chat_template is False or options.get("use_chat_template") is False:
        removed += [
            name for name in ("chat_template", "chat_template_kwargs") if options.get(name) not in (None, VERBATIM)
        ]
    for name in removed:
        del options[name]
    rank_zero_info(f"{value} is from an earlier release. These options of it no longer apply: {', '.join(removed)}.")
    return flag, yaml.safe_dump(config)


def _is_from_run(config: Path) -> bool:
    return config.read_text(encoding="utf-8-sig").startswith(SAVED_CONFIG)


def _checkpoint_of_config(pairs: Pairs, given: dict[str, Any]) -> str | None:
    """A run's config names the model from which that run started, and the user means the one that it trained."""
    configs = [pair for pair in pairs if pair[0] in _CONFIG]
    by_flags = _given([pair for pair in pairs if pair not in configs])
    if "ckpt_path" in given or by_flags.keys() & {"data.model_name", "model.model_name", "model.init_from"}:
        return None
    return checkpoint_of_run(_config_files(pairs), _given(configs).get("trainer.default_root_dir"))


def _config_files(pairs: Pairs) -> list[Path]:
    return [Path(name) for flag, name in pairs if flag in _CONFIG and name]


def _pairs(flags: list[str]) -> Pairs:
    pairs: Pairs = []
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
        is_switch = flag in ("--json", "--overwrite") or re.fullmatch(r"--\w+\.[\w.]+(?<!help)", flag)
        return f"{flag}=true" if is_switch else flag
    return f"{'--config' if flag == '-c' else flag}={value}"


def _with_bundled_config(flag: str, value: str | None) -> tuple[str, str | None]:
    """`--config ddp_bf16`, or `configs/ddp_bf16.yaml`, also works away from the checkout."""
    if flag not in _CONFIG or value is None or Path(value).is_file():
        return flag, value
    checkout = Path(__file__).parents[2] / "configs"
    folder = checkout if (checkout.parent / "train.py").exists() else Path(str(files("tasks") / "configs"))
    bundled = folder / f"{value.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if not bundled.is_file():
        names = ", ".join(sorted(file.stem for file in folder.glob("*.yaml")))
        raise PacklightError(f"There is no config file '{value}'. The bundled ones are: {names}.")
    return flag, str(bundled)


def _with_text_as_typed(flag: str, value: str | None) -> Pairs:
    """The flag, and after it one for each data option in it that YAML would change."""
    name = flag.lstrip("-").replace(".init_args", "")
    is_file = flag in _CONFIG or (name == "data" and str(value).endswith(".yaml"))
    is_rule = name.removeprefix("data.") in RULE_OPTIONS
    is_nested = str(value).lstrip()[:1] in "{[" or (is_rule and ": " in str(value))
    if not value or not (is_file or (name.startswith("data") and is_nested and not _FREE_TEXT.fullmatch(flag))):
        return [(flag, value)]
    if not (is_file or is_rule or re.search(rf"({'|'.join(RULE_OPTIONS)})\W*:", value)):
        return [(flag, value)]
    usual = _yaml(value) if is_file else None
    text = Path(value).read_text(encoding="utf-8-sig") if is_file else value
    typed, usual = as_typed(text, value if is_file else flag, is_rule), usual or yaml.safe_load(text)
    typed, usual = (dict(_flattened(own if flag in _CONFIG else {name: own})) for own in (typed or {}, usual or {}))
    changed = [(f"--{key}", json.dumps(item, default=str)) for key, item in typed.items() if item != usual.get(key)]
    return [(flag, value), *changed]


def _given(pairs: Pairs) -> dict[str, Any]:
    """The settings that the flags and config files give, by name. Later ones win, as they will in the parser."""
    given: dict[str, Any] = {}
    for flag, value in pairs:
        settings: Any = {flag.lstrip("-"): value}
        if flag in _CONFIG and value:
            settings = _yaml(value)
        elif flag in ("--data", "--model") and value and not re.fullmatch(r"[\w.]+(?<!\.yaml)", value):
            settings = {flag[2:]: _yaml(value)}
        settings = settings if isinstance(settings, dict) else {}
        for key, item in _flattened(settings):
            if item is not None:
                given[key.removesuffix(".class_path").replace(".init_args", "")] = None if item == "null" else item
    return given


def _flattened(settings: Any, section: str = "") -> Iterator[tuple[str, Any]]:
    """A config's settings under the names that they have as flags."""
    for key, item in settings.items() if isinstance(settings, dict) else ():
        name = f"{section}{key}"
        if isinstance(item, dict) and name.removesuffix(".init_args") in ("data", "model", "trainer"):
            yield from _flattened(item, f"{name}.")
        else:
            yield name, item


def _yaml(value: str) -> Any:
    try:
        return yaml.safe_load(value if value.lstrip().startswith("{") else Path(value).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise PacklightError(f"{value} cannot be read as YAML: {' '.join(str(error).split())}") from None
