"""What an export says of its run: the model card, and the options that decide what its outputs mean."""

import json
import shlex
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import BaseDM
from datamodules.options import DATA_OPTIONS, JINJA, VERBATIM
from datamodules.resume.arguments import parameters_of, stored_arguments
from datamodules.resume.record import Recipe, RunRecord, class_path
from datamodules.text.pretrained import Pretrained

_LEFT_OUT = ("model_name", "cache_dir", "num_workers", "test_data", "predict_data")
_ADAPTER_USE = """\
tokenizer = AutoTokenizer.from_pretrained(folder)
base = {auto}.from_pretrained(BASE_MODEL{options})
if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))
model = PeftModel.from_pretrained(base, folder)
"""


def model_card(module: Any, data: BaseDM, source: Pretrained, is_adapter: bool, note: str) -> str:
    """Cards are published with their models, so a path appears only as its last part."""
    base = source.base
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["packlight"]}
    header |= {} if base.is_folder else {"base_model": base.name}
    run = {
        "base_model": _short(base.name),
        **({"base_commit": base.commit} if base.commit else {}),
        **({"starting_adapter": _short(source.name)} if source is not base else {}),
        "task": type(data).__name__,
        "model": type(module).__name__,
        "data_options": {"train_data": "the bundled sample"} | _options(data),
        "model_options": _options(module),
    }
    outputs = module.head_size()
    auto = "AutoModelForCausalLM" if outputs is None else "AutoModelForSequenceClassification"
    use = f"tokenizer = AutoTokenizer.from_pretrained(folder)\nmodel = {auto}.from_pretrained(folder)\n"
    if is_adapter:
        use = _ADAPTER_USE.format(auto=auto, options="" if outputs is None else f", num_labels={outputs}")
        use += "model.generation_config.update(**GenerationConfig.from_pretrained(folder).to_diff_dict())\n" * (
            outputs is None
        )
        use += "model.config.pad_token_id = tokenizer.pad_token_id\n" * (outputs is not None)
    return "\n".join(
        [
            f"---\n{_yaml(header)}---\n",
            f"# {type(module).__name__}{' adapter' * is_adapter}\n",
            "Trained with Packlight. These are its base model, its data, and the options that are not the defaults:\n",
            indent(_yaml(run), "    "),
            "Give this folder to Packlight as `model_name`, or load it so:\n",
            indent(use, "    "),
            *([f"{note}\n"] if note else []),
        ]
    )


def _options(part: Any) -> dict[str, Any]:
    defaults = {name: parameter.default for name, parameter in parameters_of(type(part)).items()}
    given, defaults = (json.loads(json.dumps(options, default=repr)) for options in (stored_arguments(part), defaults))
    options = {k: v for k, v in sorted(given.items()) if k not in _LEFT_OUT and v != defaults.get(k)}
    if JINJA.search(str(options.get("chat_template"))):
        options["chat_template"] = "the one in this folder"
    return {k: _short(v) if k in (*DATA_OPTIONS, "reference_name") else v for k, v in options.items()}


def _short(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_short, value))
    if isinstance(value, dict):
        return {**value, "path": _short(value.get("path"))}
    is_local = isinstance(value, str) and (value.startswith(("/", "~", ".")) or Path(value).exists())
    return Path(value).name if is_local else value


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def scoring_record(module: Any, data: BaseDM) -> RunRecord:
    """The classes, and the options that decide what the model's outputs mean."""
    text = data.tokenization.encoder
    of_model = {name: module.hparams[name] for name in module.scoring_options}
    of_data = {name: value for name, value in data.task_options.items() if name not in data.non_scoring_options}
    of_data |= {"max_length": text.max_length, "chat_template": VERBATIM if text.verbatim else None}
    of_model, of_data = json.loads(json.dumps([of_model, of_data], default=str))
    return RunRecord(Recipe(class_path(type(module)), of_model), Recipe(class_path(type(data)), of_data))


def warn_of_other_options(module: Any, data: BaseDM) -> None:
    """For a module that has loaded an export, whose weights would score differently under other options."""
    then, now = RunRecord.read_export(module.backbone.model.config), scoring_record(module, data)
    flags = []
    for part, before, after in (("model", then.model, now.model), ("data", then.data, now.data)):
        if not (before and after and before.class_path == after.class_path):
            return
        changed = {name: value for name, value in before.init_args.items() if after.init_args.get(name) != value}
        flags += [f"--{part}.{name} {_spelled(value)}" for name, value in changed.items()]
    if flags:
        name = module.hparams["model_name"]
        rank_zero_warn(f"{name} was trained with other options, and scores as it did only with them: {' '.join(flags)}")


def _spelled(value: Any) -> str:
    return shlex.quote(value if isinstance(value, str) else json.dumps(value))
