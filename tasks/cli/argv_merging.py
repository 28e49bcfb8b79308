"""Preprocesses the command line: the options from checkpoints, exports and configs go ahead of the user's flags."""

import json
import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightning.pytorch.utilities import rank_zero_info

from datamodules import BaseDM
from datamodules.options import DATA_OPTIONS, JINJA, VERBATIM
from datamodules.resume.checkpoint_reading import LAST, NO_RUN, StoredInputs, checkpoint_to_use, run_folder_of
from datamodules.resume.init_args import DEFAULT, GIVEN, Setting, parameters_of
from datamodules.resume.migrations import REMOVED_OPTIONS, SAVED_CONFIG, missing_in_config
from datamodules.resume.option_resolver import OLD_RELEASE, Request, part_of, resolve
from datamodules.resume.run_record import RunRecord, class_path, read_checkpoint
from datamodules.sources.column_options import RULE_OPTIONS
from datamodules.text.model_files import ModelFiles
from packlight.errors import PacklightError
from tasks.cli.help_text import SHORT
from tasks.cli.literal_values import as_typed
from tasks.cli.loggers import with_logger_classes
from tasks.commands.class_selection import request_for
from tasks.runs.folder_lock import checkpoint_of_run
from tasks.training.data_and_model_classes import data_classes

ANY_CLASSES: dict[str, Any] = {"datamodule_class": BaseDM, "subclass_mode_data": True}
_HELP = {"-h": SHORT, "--help": SHORT, "--help-all": "--help"}
_CONFIG = ("-c", "--config")
_INFERENCE_COMMANDS = ("validate", "test", "predict", "generate")
_FREE_TEXT = re.compile(r"--data\.(?:init_args\.)?(\w+_template|instruction|closing|placeholder_token)")
Pairs = list[tuple[str, str | None]]
"""Each flag with its value."""


class CompletedFlags(NamedTuple):
    """A command line that is ready for LightningCLI, with the checkpoint and settings that completed it."""

    flags: list[str]
    classes: dict[str, Any] = ANY_CLASSES
    """LightningCLI's class arguments. Help names the classes outright, so that it lists their options."""
    checkpoint: RunRecord = NO_RUN
    settings: Mapping[str, Setting] = {}
    is_seeded: bool = True
    """Whether the user has chosen a seed. The seed in a config that a run has saved does not count."""


def complete(command: str, flags: list[str]) -> CompletedFlags:
    pairs = pairs_of(flags)
    # What LightningCLI gets as `--help` lists everything, so the two flags change places here.
    asked = [_HELP[flag] for flag, _ in pairs if flag in _HELP]
    if not asked:
        pairs += _checkpoint_flags(command, pairs)
    if (by_flags := given_by([pair for pair in pairs if pair[0] not in _CONFIG])).get("data.prepared"):
        # A config may be the one that the folder was prepared with.
        sources = (f"data.{name}" for name in DATA_OPTIONS)
        pairs += [(f"--{key}", "null") for key in sources if given_by(pairs).get(key) and key not in by_flags]
    given = given_by(pairs)
    stored = _stored_inputs(command, given, _config_files(pairs), reads_model=not asked)
    if (request := request_for(command, given, stored)) is None:
        if asked or any(flag.endswith(".help") for flag, _ in pairs):
            return CompletedFlags(asked[-1:] or flags)
        raise PacklightError(f"Choose a DataModule with --data: {', '.join(data_classes())}.")
    if asked:
        return CompletedFlags(asked[-1:], {"model_class": request.model, "datamodule_class": request.data})
    settings = resolve(request, stored)
    if old := {name: setting.value for name, setting in settings.items() if setting.source == OLD_RELEASE}:
        rank_zero_info(f"The config is from an earlier release, and keeps its defaults: {old}")
    chosen = given_by([pair for pair in pairs if not any(map(_is_from_run, _config_files([pair])))])
    is_seeded = bool(chosen.keys() & {"seed_everything", "data.seed"})
    words = for_parser(request, settings, pairs)
    settings |= {name: Setting(given[name], "run's config") for name in given.keys() - chosen}
    return CompletedFlags(words, ANY_CLASSES, stored.checkpoint, settings, is_seeded)


def pairs_of(flags: list[str]) -> Pairs:
    return [pair for given in _pairs(flags) for pair in _with_text_as_typed(*_with_bundled_config(*given))]


def for_parser(request: Request, settings: Mapping[str, Setting], pairs: Pairs) -> list[str]:
    """The parser's arguments: both classes with their stored options, and then the user's flags, so that those win."""
    by_flags = given_by([pair for pair in pairs if pair[0] not in _CONFIG])
    if removed := [k for k in REMOVED_OPTIONS if f"data.{k}" in by_flags and k not in parameters_of(request.data)]:
        raise PacklightError(f"The option {removed[0]} has been removed. CHANGELOG.md says what takes its place.")
    stored = {name: setting for name, setting in settings.items() if setting.source not in (GIVEN, DEFAULT)}
    ahead = []
    for part, cls in (("data", request.data), ("model", request.model)):
        options = {name: found.value for name, found in part_of(stored, part).items() if name in parameters_of(cls)}
        ahead.append(f"--{part}={json.dumps({'class_path': class_path(cls), 'init_args': options})}")
    for name, (value, _) in stored.items():
        if not name.startswith(("data.", "model.")):
            ahead.append(f"--{name}={json.dumps(value) if isinstance(value, list | None) else value}")
    return [*ahead, *(_as_argument(*_as_the_parser_takes(*pair, request.data)) for pair in pairs)]


def _checkpoint_flags(command: str, pairs: Pairs) -> Pairs:
    """Flags that name the checkpoint's file, if the user has named a run's folder or its config."""
    given, is_fit = given_by(pairs), command == "fit"
    if command in _INFERENCE_COMMANDS and (checkpoint := _checkpoint_of_config(pairs, given)):
        rank_zero_info(f"This config is that of a run, so its checkpoint is used: {checkpoint}")
        return [("--ckpt_path", checkpoint)]
    if not (name := given.get("ckpt_path")):
        return []
    if name == LAST and not (name := given.get("trainer.default_root_dir")):
        raise PacklightError("--ckpt_path last needs the run's folder. Give that as --ckpt_path in its place.")
    if checkpoint := checkpoint_to_use(str(name), is_fit):
        return [("--ckpt_path", checkpoint)]
    if (
        given.get("trainer.default_root_dir")
        and Path(name).resolve() != Path(given["trainer.default_root_dir"]).resolve()
    ):
        checkpoint_to_use(str(name), is_fit=False)  # A run that writes elsewhere would never find its checkpoint here.
    if not any(option.startswith(("data", "model")) for option in given):
        checkpoint_to_use(str(name), is_fit=False)  # There is nothing to start a run with, so the name is mistyped.
    rank_zero_info(f"{name} has no last.ckpt yet, so the run starts there from its beginning.")
    return [("--ckpt_path", "null"), ("--trainer.default_root_dir", str(name))]


def _stored_inputs(command: str, given: dict[str, Any], configs: list[Path], reads_model: bool) -> StoredInputs:
    """Reads the checkpoint, export and configs that are named. Help skips the model, which may need the network."""
    old = {k: v for config in configs for k, v in missing_in_config(config.read_text(encoding="utf-8-sig")).items()}
    stored = StoredInputs(old_defaults=old)
    if (name := given.get("ckpt_path")) and (path := checkpoint_to_use(name, is_fit=True)):
        stored = StoredInputs(RunRecord.read(read_checkpoint(path)), run_folder_of(path), old_defaults=old)
        if command == "fit" and not stored.checkpoint.has_optimizer:
            raise PacklightError("This checkpoint holds only weights. Start from it with --model.init_from.")

    def files_of(name: str) -> ModelFiles:
        revision = given.get("data.revision") if name == given.get("data.model_name") else None
        return ModelFiles(name, revision and str(revision))

    inputs = given | ({"model.init_from": None} if stored.checkpoint.weights else {})
    return stored.with_inputs_of(inputs, files_of if reads_model else None)


def _as_the_parser_takes(flag: str, value: str | None, data: type[BaseDM]) -> tuple[str, str | None]:
    """Replaces loggers' names by classes, and drops removed options from a config. A changed file is passed as text."""
    if value and flag.removesuffix("+") == "--trainer.logger":
        loggers = with_logger_classes(named := _yaml(value, is_text=True))
        return flag, value if loggers == named else json.dumps(loggers)
    if value and flag == "--trainer" and isinstance(given := _yaml(value), dict) and "logger" in given:
        return flag, json.dumps(given | {"logger": with_logger_classes(given["logger"])})
    if not value or not (flag in _CONFIG or (flag == "--data" and value.endswith(".yaml"))):
        return flag, value
    config = _yaml(value)
    if not isinstance(config, dict):
        return flag, value
    if isinstance(trainer := config.get("trainer"), dict):
        trainer |= {key: with_logger_classes(trainer[key]) for key in ("logger", "logger+") if key in trainer}
    section = config.get("data") if flag in _CONFIG else config
    options = section.get("init_args", section) if isinstance(section, dict) else {}
    if removed := [name for name in REMOVED_OPTIONS if name in (options or ()) and name not in parameters_of(data)]:
        if data.uses_chat_template is False or options.get("use_chat_template") is False:
            removed += [k for k in ("chat_template", "chat_template_kwargs") if options.get(k) not in (None, VERBATIM)]
        for name in removed:
            del options[name]
        rank_zero_info(
            f"{value} is from an earlier release. These options of it no longer apply: {', '.join(removed)}."
        )
    return flag, value if config == _yaml(value) else yaml.safe_dump(config)


def _is_from_run(config: Path) -> bool:
    return config.read_text(encoding="utf-8-sig").startswith(SAVED_CONFIG)


def _checkpoint_of_config(pairs: Pairs, given: dict[str, Any]) -> str | None:
    """The checkpoint of the run whose config is given: the config names the initial model, not the trained one."""
    configs = [pair for pair in pairs if pair[0] in _CONFIG]
    by_flags = given_by([pair for pair in pairs if pair not in configs])
    if "ckpt_path" in given or by_flags.keys() & {"data.model_name", "model.model_name", "model.init_from"}:
        return None
    return checkpoint_of_run(_config_files(pairs), given_by(configs).get("trainer.default_root_dir"))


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


def _as_argument(flag: str, value: str | None) -> str:
    match = _FREE_TEXT.fullmatch(flag)
    if match and value is not None and (match[1] != "chat_template" or JINJA.search(value)):
        # As a flag's value, text such as `Q: {prompt}` would be parsed as YAML.
        return f"--data={json.dumps({'init_args': {match[1]: value}})}"
    if value is None:
        is_switch = flag in ("--json", "--overwrite") or re.fullmatch(r"--\w+\.[\w.]+(?<!help)", flag)
        return f"{flag}=true" if is_switch else flag
    return f"{'--config' if flag == '-c' else flag}={value}"


def _with_bundled_config(flag: str, value: str | None) -> tuple[str, str | None]:
    """Finds a bundled config, so that `--config ddp_bf16` or `configs/ddp_bf16.yaml` works outside the checkout."""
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
    typed, usual = (dict(_flattened(tree if flag in _CONFIG else {name: tree})) for tree in (typed or {}, usual or {}))
    changed = [(f"--{key}", json.dumps(item, default=str)) for key, item in typed.items() if item != usual.get(key)]
    return [(flag, value), *changed]


def given_by(pairs: Pairs) -> dict[str, Any]:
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


def _yaml(value: str, is_text: bool = False) -> Any:
    try:
        is_text = is_text or value.lstrip().startswith("{")
        return yaml.safe_load(value if is_text else Path(value).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise PacklightError(f"{value} cannot be read as YAML: {' '.join(str(error).split())}") from None
