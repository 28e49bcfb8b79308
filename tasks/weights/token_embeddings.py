"""Adds embedding rows for new tokens, unties the embeddings from the head, and detects untrained rows."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from datamodules.text.tokenizer_setup import Tokenization
from packlight.model_view import matrix_of

_UNTRAINED_DISTANCE = 0.05
"""Rows that no text has trained lie closer to each other than this share of the usual distance between rows."""


class StopToken(NamedTuple):
    """The token that ends a reply. LoRA freezes embeddings, so a model that never learned it could never stop."""

    id: int
    is_eos: bool
    is_trained: bool | None = None
    """Whether to train the token's embedding row, if a checkpoint has decided that."""

    @classmethod
    def of(cls, text: Tokenization) -> "StopToken":
        stop = text.codec.eos_id if text.encoder.verbatim else text.stop_ids[-1]
        return cls(stop, stop == text.codec.eos_id)

    def as_in(self, trained: Collection[int]) -> "StopToken":
        return self._replace(is_trained=self.id in trained)

    def needs_training(self, model: Any) -> bool:
        if self.is_trained is not None or self.id >= row_count(model):
            return bool(self.is_trained)
        known = getattr(model.generation_config, "eos_token_id", None)
        is_known = self.is_eos or self.id in (known if isinstance(known, list) else [known])
        return not is_known or seems_untrained(model, self.id)


def token_layers(model: Any) -> dict[str, Any]:
    """The input embeddings and, if the model has one, the language modeling head, by module name."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {name: module for layer in layers for name, module in model.named_modules() if module is layer}


def row_count(model: Any) -> int:
    return len(matrix_of(model.get_input_embeddings()))


def is_tied(model: Any) -> bool:
    first, *others = map(matrix_of, token_layers(model).values())
    return any(other is first for other in others)


def untie(model: Any) -> None:
    """Gives the head a copy of the tied weight, so that the head and the embeddings can change separately."""
    if is_tied(model):
        head = next(module for module in model.get_output_embeddings().modules() if isinstance(module, nn.Linear))
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


@torch.no_grad()
def add_rows(model: Any, tokens: Collection[int]) -> None:
    """Extends the embeddings to cover `tokens`. A new row is the mean of the old ones, so its token is unlikely.

    The mean is taken in bf16's precision, so that it is the same in whichever dtype the model was loaded.
    """
    before = row_count(model)
    if max(tokens, default=0) >= before:
        model.resize_token_embeddings(max(tokens) + 1, mean_resizing=False)
        for weight in (weight for layer in token_layers(model).values() for weight in layer.parameters()):
            weight[before:] = weight[:before].bfloat16().mean(0, dtype=torch.float32).bfloat16()


@torch.no_grad()
def seems_untrained(model: Any, token: int) -> bool:
    """Whether the head's row for a token is nearly zero, or nearly equal to another token's row.

    No hidden state then sets the token apart, so only training the row itself can teach the model to write it.
    """
    rows = matrix_of(model.get_output_embeddings())
    distances = torch.cat([(part.float() - rows[token]).norm(dim=1) for part in rows.split(4096)])
    nearest = min(distances.kthvalue(2).values, rows[token].float().norm())
    return bool(nearest < _UNTRAINED_DISTANCE * distances.median())
