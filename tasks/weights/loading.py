"""Loads a stock model with all its weights or not at all, identifies its files, and prepares it for training."""

import pickle
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import logging as transformers_logging

from datamodules.core.digests import digest_of, file_digest
from datamodules.text.model_files import ADAPTER_CONFIG, LOG_IN, ModelFiles
from datamodules.text.span_tokenizer import SpanTokenizer
from packlight.errors import PacklightError
from packlight.model_view import IS_STOCK, is_encoder, is_out_of_memory
from tasks.weights.token_embeddings import row_count

MAMBA_PROJECTIONS = ("dt_proj", "x_proj", "out_proj")
"""Mamba's layers multiply by the weights of these modules without calling them, so they cannot be wrapped."""
FILE_ERRORS = (OSError, ValueError, RuntimeError, KeyError, EOFError, SafetensorError, pickle.UnpicklingError)
"""The errors that the libraries raise for a missing or damaged weights file."""
_FAMILIES = {
    AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForSequenceClassification: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
}
_MIN_VOCABULARY_OVERLAP = 0.9
"""Two tokenizers count as variants of one if at least this share of their tokens have the same ids."""


def load_config(source: ModelFiles) -> Any:
    try:
        return AutoConfig.from_pretrained(source.name, **source.options)
    except (OSError, ValueError) as error:
        raise source.not_loaded(f"The model '{source.name}' could not be loaded.", error) from None


def load_model(
    source: ModelFiles, outputs: int | None, dtype: torch.dtype | str, with_tower: bool = False, **options: Any
) -> tuple[Any, set[str]]:
    """Loads a language model or, given a number of `outputs`, a classifier. Returns it with its new weights' names.

    Only a classifier's head and pooler may be new. The `options` are passed to `from_pretrained`.
    """
    config, verbosity = load_config(source), transformers_logging.get_verbosity()
    if outputs is None and (is_encoder(config) or config.is_encoder_decoder):
        raise PacklightError(
            f"'{source.name}' could not be loaded: this task predicts tokens, so it needs a decoder-only model."
        )
    auto, kind = (
        model_class(config, outputs is not None, with_tower),
        "language model" if outputs is None else "sequence classifier",
    )
    is_remote = auto.__name__ in (getattr(config, "auto_map", None) or ())
    if auto in _FAMILIES and type(config) not in _FAMILIES[auto] and not is_remote:
        raise PacklightError(
            f"Neither transformers nor '{source.name}' has a {kind} for this family. Choose another model."
        )
    options |= {} if outputs is None or "config" in options else {"num_labels": outputs}
    try:
        transformers_logging.set_verbosity_error()  # It would report a new head at length.
        model, found = auto.from_pretrained(
            source.name,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # They are fetched from the hub at each change of mode, and some cannot be trained.
            **source.options,
            **options,
        )
    except (*FILE_ERRORS, ImportError) as error:
        if is_out_of_memory(error):
            raise
        hint = "" if isinstance(error, ImportError) else " Is a file of its weights missing, misnamed or incomplete?"
        raise source.not_loaded(f"The model '{source.name}' could not be loaded.{hint}", error) from None
    finally:
        transformers_logging.set_verbosity(verbosity)
    new = {*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])}
    body = f"{model.base_model_prefix}."
    if lacking := sorted(key for key in new if outputs is None or (key.startswith(body) and "pooler" not in key)):
        others = f" They hold names such as {min(found['unexpected_keys'])}." if found["unexpected_keys"] else ""
        raise PacklightError(
            f"The files of '{source.name}' lack {len(lacking)} of the model's weights, or have them in another shape, "
            f"such as {lacking[0]}. Those would be random.{others} Save the model again with save_pretrained, without "
            "any wrapper, or restore its missing files."
        )
    if model.config.get_text_config() is not model.config:
        # A vision or audio tower gets no gradient from text, and DDP would wait for one.
        model.base_model.requires_grad_(False)
        for weight in model.get_decoder().parameters():
            weight.requires_grad = weight.is_floating_point()
    return model, new


def check_embeddings(model: Any, name: str, tokenizer: Any, tokenizer_name: str) -> None:
    """Refuses a tokenizer that can give ids for which the model has no embedding."""
    if max(tokenizer.get_vocab().values()) >= (size := row_count(model)):
        raise PacklightError(
            f"The tokenizer of {tokenizer_name} has more tokens than the {size} embeddings of {name}. Use the model's "
            "own tokenizer, or list the others in special_tokens. For a model that you load yourself, call "
            "resize_token_embeddings(len(data.tokenizer))."
        )


def check_same_tokenizer(source: ModelFiles, tokenizer: Any, tokenizer_name: str) -> None:
    """Refuses a tokenizer whose ids do not mean what they meant when the model was trained."""
    if source.name != tokenizer_name and (file := source.file("tokenizer.json")):
        stored = Tokenizer.from_file(str(file)).get_vocab()
        if not is_same_vocabulary(stored, tokenizer.get_vocab()):
            raise PacklightError(
                f"{source.name} has another tokenizer than {tokenizer_name}, whose ids mean nothing to it. Give the "
                "model as --data.model_name. A reference or a teacher must be a model with the same tokenizer."
            )


def check_positions(config: Any, name: str, longest: int) -> None:
    """Refuses a reference or teacher with too few positions for the data. Rotary positions have no hard limit."""
    limit = getattr(config, "max_position_embeddings", None) or longest
    if longest > limit and not getattr(config, "rope_parameters", None):
        raise PacklightError(
            f"The data has sequences of {longest} tokens, and {name} takes {limit}. Give --data.max_length {limit}."
        )


def is_same_vocabulary(first: dict[str, int], second: dict[str, int]) -> bool:
    """Whether two tokenizers differ in no more than some added tokens."""
    return len(first.items() & second.items()) >= _MIN_VOCABULARY_OVERLAP * min(len(first), len(second))


def check_teacher(source: ModelFiles, tokenizer: Any) -> None:
    """Refuses a teacher to which any id, even a control token's, means another token. Distillation is per token."""
    if source.file("tokenizer_config.json") or source.file("tokenizer.json"):
        teacher_tokens = {index: token for token, index in SpanTokenizer(source).tokenizer.get_vocab().items()}
        for token, index in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
            if teacher_tokens.get(index) != token and (token != tokenizer.pad_token or token == tokenizer.eos_token):
                known = f"takes it for {teacher_tokens[index]!r}" if index in teacher_tokens else "does not have it"
                raise PacklightError(
                    f"The teacher has another tokenizer than the student: id {index} is {token!r}, and {source.name} "
                    f"{known}. Choose a teacher with the same tokenizer, or give the teacher as --data.model_name and "
                    "the student as --model.model_name."
                )


def weights_digest(source: ModelFiles) -> str:
    """Identifies a folder's weights by the content of their files, and a hub model's by its commit."""
    if source.is_folder:
        folder = Path(source.name)
        files = [file for file in sorted(folder.iterdir()) if file.suffix in (".safetensors", ".bin")]
        digest = digest_of(
            map(file_digest, [*files, folder / (ADAPTER_CONFIG if source.adapter_config else "config.json")])
        )
    elif not (digest := source.commit or ""):
        raise PacklightError(
            f"The model '{source.name}' could not be found. Give a hub id or a model's folder. {LOG_IN}"
        )
    return digest_of([digest, weights_digest(source.base)]) if source.adapter_config else digest


def remove_dropout(model: nn.Module) -> None:
    """Switches dropout off in the modules. The config stays as it is, because an export saves it."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)
        if any(name.endswith("jitter_noise") for name in vars(module)):
            # A router's noise level may also be used in evaluation, so it stays. Only training mode draws noise.
            module.register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(module: nn.Module, inputs: Any) -> None:
    module.training = False


def model_class(config: Any, is_classifier: bool, with_tower: bool) -> Any:
    """The class that loads this config. Unless `with_tower`, a family's text-only language model is preferred."""
    kind, remote = type(config), getattr(config, "auto_map", None) or {}
    if not is_classifier:
        is_wrapper = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_known = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or AutoModelForCausalLM.__name__ in remote
        return AutoModelForImageTextToText if is_wrapper and (with_tower or not is_known) else AutoModelForCausalLM
    is_known = (
        kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        or AutoModelForSequenceClassification.__name__ in remote
    )
    if is_known or kind not in transformers.MODEL_MAPPING:
        return AutoModelForSequenceClassification
    return _linear_classifier(transformers.MODEL_MAPPING[kind])


@cache
def _linear_classifier(body: Any) -> type:
    """The family's body with a linear head named `score`, as transformers builds it for Llama and most others."""
    family = next(cls for cls in body.__mro__ if cls.__name__.endswith("PreTrainedModel"))
    members = {
        "__module__": body.__module__,  # transformers reads this module to see which kinds of attention it supports.
        "__reduce_ex__": lambda self, protocol: (_empty_classifier, (body,), self.__getstate__()),
        "forward": _last_token_scores,
        IS_STOCK: True,
        "base_model_prefix": body.base_model_prefix or "model",
        "config_class": body.config_class,
    }
    name = f"{body.__name__.removesuffix('Model')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), members)


def _last_token_scores(self: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    """Scores each sequence at its last token. transformers' `forward` expects outputs that only attention gives."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    scores = self.score(self.base_model(input_ids=input_ids, attention_mask=attention_mask, **given).last_hidden_state)
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    return SequenceClassifierOutput(logits=scores[torch.arange(len(scores)), mask.cumsum(1).argmax(1)])


def _empty_classifier(body: Any) -> Any:
    """Lets pickle make an object of a class that no module holds."""
    return object.__new__(_linear_classifier(body))
