"""Writes the model card, which tells people how an export was trained and how to load it."""

import json
from collections.abc import Collection
from textwrap import indent
from typing import Any

import yaml

from datamodules import BaseDM
from datamodules.core.option_fields import choices_in
from datamodules.options import CHATML, VERBATIM
from datamodules.resume.init_args import parameters_of, stored_arguments
from datamodules.text.model_files import ModelFiles
from tasks.weights.loading import load_config, model_class

_LEFT_OUT = ("model_name", "cache_dir", "num_workers", "test_data", "predict_data", "seed")
_PUBLIC = ("lora_modules", "special_tokens", "revision")
"""Options whose values are published, because the model's files show them anyway."""
_WITHHELD = "(not shown)"
_ADAPTER_USE = """\
tokenizer = AutoTokenizer.from_pretrained(folder)
base = {auto}.from_pretrained(BASE_MODEL{options})
if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))
model = PeftModel.from_pretrained(base, folder)
"""


def model_card(module: Any, data: BaseDM, source: ModelFiles, is_adapter: bool) -> str:
    """The text of an export's README.md. Cards are published, so they name no path and show no text of the user's."""
    base, on_hub = source.base, module.model_weights.commits.keys()
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["packlight"]}
    header |= {} if base.is_folder else {"base_model": base.name}
    run = {
        **({} if base.is_folder else {"base_model": base.name, "base_commit": base.commit}),
        **({} if source is base or source.is_folder else {"starting_adapter": source.name}),
        "task": type(data).__name__,
        "model": type(module).__name__,
        "data_options": ({} if data.base_options.has_data else {"train_data": "the bundled sample"})
        | _options(data, ()),
        "model_options": _options(module, on_hub),
    }
    metrics = {name: int(v) if name == "examples" else float(f"{v:.4g}") for name, v in module.last_validation.items()}
    trained = module.trained_run
    is_checked = trained and not (
        trained.has_unknown_rows or trained.has_released_holdout or data.hparams.overlap == "allow"
    )
    caveat = "" if is_checked else ", whose rows may include some that it was trained on"
    validation = [f"These are its validation metrics{caveat}:\n", indent(_yaml(metrics), "    ")] if metrics else []
    outputs = module.head_size()
    auto = model_class(load_config(base), outputs is not None, bool(module.model_weights.model_spec.vision)).__name__
    use = f"tokenizer = AutoTokenizer.from_pretrained(folder)\nmodel = {auto}.from_pretrained(folder)\n"
    if not auto.startswith("Auto"):  # transformers has no classifier for this family.
        use = "from tasks import Scorer\nscore = Scorer(folder)\n"
    elif is_adapter:
        use = _ADAPTER_USE.format(auto=auto, options="" if outputs is None else f", num_labels={outputs}")
        use += "model.generation_config.update(**GenerationConfig.from_pretrained(folder).to_diff_dict())\n" * (
            outputs is None
        )
        use += "model.config.pad_token_id = tokenizer.pad_token_id\n" * (outputs is not None)
    return "\n".join(
        [
            f"---\n{_yaml(header)}---\n",
            f"# {type(module).__name__}{' adapter' * is_adapter}\n",
            "Trained with Packlight. These are its classes, and the options that are not the defaults:\n",
            indent(_yaml(run), "    "),
            *validation,
            "Give this folder to Packlight as `model_name`, or load it so:\n",
            indent(use, "    "),
        ]
    )


def _options(part: Any, hub_models: Collection[str]) -> dict[str, Any]:
    defaults = {name: parameter.default for name, parameter in parameters_of(type(part)).items()}
    given, defaults = (json.loads(json.dumps(options, default=repr)) for options in (stored_arguments(part), defaults))
    options = {k: v for k, v in sorted(given.items()) if k not in _LEFT_OUT and v != defaults.get(k)}
    words = {word for parameter in parameters_of(type(part)).values() for word in choices_in(parameter.annotation)}
    return {name: _published(name, value, words | {CHATML, VERBATIM, *hub_models}) for name, value in options.items()}


def _published(name: str, value: Any, words: set[str]) -> Any:
    """An option's value as the card shows it. Text other than a fixed choice is withheld, as it may be private data."""
    is_choice = isinstance(value, str) and value in words
    return value if is_choice or isinstance(value, int | float | None) or name in _PUBLIC else _WITHHELD


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
