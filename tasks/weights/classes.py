"""Chooses the transformers class for a model, and makes a classifier for a family that has none."""

from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput


def model_class(config: Any, is_classifier: bool) -> Any:
    kind, remote = type(config), getattr(config, "auto_map", None) or {}
    if not is_classifier:
        is_wrapper = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_known = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or AutoModelForCausalLM.__name__ in remote
        return AutoModelForImageTextToText if is_wrapper and not is_known else AutoModelForCausalLM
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
        "base_model_prefix": body.base_model_prefix or "model",
        "config_class": body.config_class,
    }
    name = f"{body.__name__.removesuffix('Model')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), members)


def _last_token_scores(self: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    """transformers' own `forward` expects outputs that a body with no attention lacks."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    scores = self.score(self.base_model(input_ids=input_ids, attention_mask=attention_mask, **given).last_hidden_state)
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    return SequenceClassifierOutput(logits=scores[torch.arange(len(scores)), mask.cumsum(1).argmax(1)])


def _empty_classifier(body: Any) -> Any:
    """Lets pickle make an object of a class that no module holds."""
    return object.__new__(_linear_classifier(body))
