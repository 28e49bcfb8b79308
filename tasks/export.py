"""A trained model as a folder that stock transformers loads and scores with as `predict` does."""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from datamodules import BaseDM
from datamodules.errors import PacklightError
from datamodules.storage.atomic import explained
from tasks.backbone.loading import merge_lora
from tasks.base import BaseTask
from tasks.provenance import CONFIG_KEY, describe_scoring

_NEW_PAD = "<|pad|>"


def export(module: BaseTask, data: BaseDM, output: Path) -> None:
    model, text = module.backbone.model, data._text
    merge_lora(model)
    tokenizer = copy.deepcopy(data.tokenizer)
    for name, value in {**module._export_config(), CONFIG_KEY: describe_scoring(module, data)}.items():
        setattr(model.config, name, value)
    if module.head_size() is None:
        template = text._template.original
        known = model.generation_config.eos_token_id
        known = [] if known is None else [known] if isinstance(known, int) else known
        model.generation_config.eos_token_id = list(dict.fromkeys([*known, *text._stop_ids()]))
    else:
        template = text._template.source
        model.config.label2id = {name: index for index, name in model.config.id2label.items()}
        if not module.backbone.is_encoder:
            _give_own_pad_token(model, tokenizer, template, text._stop_ids())
    if not text._verbatim:
        tokenizer.chat_template = _defaults(data.hparams["chat_template_kwargs"] or {}) + template

    with explained(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(".partial", f".{output.name}.", output.parent))
        try:
            model.save_pretrained(partial / "model")
            tokenizer.save_pretrained(partial / "model")
            (partial / "model").rename(output)
        finally:
            shutil.rmtree(partial)


def check_destination(output: Path) -> None:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise PacklightError(f"{output} is not empty. Export to a new folder, or remove that one first.")


def _give_own_pad_token(model: Any, tokenizer: Any, template: str, stops: list[int]) -> None:
    """Stock classifiers read the last token that is not padding, so no text may end in the pad token."""
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id in stops:
        unused = [
            token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special and index not in stops and token.content not in template
        ]
        tokenizer.add_special_tokens({"pad_token": unused[0] if unused else _NEW_PAD})
    if tokenizer.pad_token_id >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokenizer.pad_token_id + 1, mean_resizing=False)
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"


def _defaults(variables: dict[str, Any]) -> str:
    """Jinja that makes the run's `chat_template_kwargs` the template's defaults. It reads Python's literals."""
    return "".join(f"{{%- set {k} = {k} if {k} is defined else {v!r} -%}}" for k, v in variables.items())
