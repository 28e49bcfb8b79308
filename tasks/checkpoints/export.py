"""Writes a trained model as a folder that stock transformers loads, and that scores as `predict` does."""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from datamodules import BaseDM
from datamodules.base import pipeline_of
from datamodules.core.errors import PacklightError
from datamodules.core.writing import explained
from tasks.backbone.loading import merge_lora
from tasks.backbone.stock import is_encoder
from tasks.checkpoints.provenance import CONFIG_KEY, describe_scoring

_NEW_PAD = "<|pad|>"


def write_export(module: Any, model: Any, data: BaseDM, output: Path) -> None:
    """Writes `model`, which holds the module's weights. The model is changed, so give a copy if it is still needed."""
    text = pipeline_of(data).tokenization
    merge_lora(model)
    tokenizer = copy.deepcopy(data.tokenizer)
    for name, value in {**module.exported_config(data), CONFIG_KEY: describe_scoring(module, data)}.items():
        setattr(model.config, name, value)
    if module.head_size() is None:
        template = text.template.original
        known = model.generation_config.eos_token_id
        known = [] if known is None else [known] if isinstance(known, int) else known
        model.generation_config.eos_token_id = list(dict.fromkeys([*known, *text.stop_ids]))
    else:
        template = text.template.source
        model.config.label2id = {name: index for index, name in model.config.id2label.items()}
        if not is_encoder(model.config):
            _give_own_pad_token(model, tokenizer, template, text.stop_ids)
    if not text.encoder.verbatim:
        defaults = _defaults(data.hparams["chat_template_kwargs"] or {})
        tokenizer.chat_template = defaults + template
        if text.tool_template is not text.template:
            for_tools = text.tool_template.original if module.head_size() is None else text.tool_template.source
            tokenizer.chat_template = {"default": defaults + template, "tool_use": defaults + for_tools}

    with explained(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(".partial", f".{output.name}.", output.parent))
        try:
            model.save_pretrained(partial / "model")
            tokenizer.save_pretrained(partial / "model")
            (partial / "model").rename(output)
        finally:
            shutil.rmtree(partial)


def float32_copy(model: Any, exact: dict[nn.Parameter, torch.Tensor]) -> Any:
    """A copy on the CPU for `write_export`, in which each weight that has an `exact` value takes that.

    Weights that are float32 and on the CPU already are shared, and not copied.
    """
    copies = {
        id(weight): nn.Parameter(exact.get(weight, weight).detach().to("cpu", torch.float32), requires_grad=False)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, copies).cpu()


def check_destination(output: Path) -> None:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise PacklightError(f"{output} is not empty. Export to a new folder, or remove that one first.")


def _give_own_pad_token(model: Any, tokenizer: Any, template: str, stops: list[int]) -> None:
    """Picks a pad token that no text ends in, because stock classifiers read the last token that is not padding."""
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
    """Jinja that makes the run's `chat_template_kwargs` the template's defaults. Jinja can read Python's literals."""
    is_given = {k: k if k == "tools" else f"{k} is defined" for k in variables}  # `tools` is always defined.
    return "".join(f"{{%- set {k} = {k} if {is_given[k]} else {v!r} -%}}" for k, v in variables.items())
