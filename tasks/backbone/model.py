"""The public face of the engine: a stock model that takes Packlight's batches in any layout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from datamodules import Batch, PacklightError, check_at_least
from tasks.backbone.dispatch import read_outputs
from tasks.backbone.heads import Read
from tasks.backbone.sequences import move_batch, sequence_sums, to_device
from tasks.backbone.stock import Stock, Wrapper


class Backbone(Wrapper):
    """Runs a transformers model on a batch of any layout, with the results of running each sequence alone.

    It takes the fastest route that it has proven for the model, its device and its precision, and moves the batch to
    that device. Results are float32 and differentiable, and sequences come in the batch's order. The model may be
    wrapped by PEFT or DDP. Making a Backbone costs nothing, because the proof is remembered with the model.
    """

    _keeps_trained_dtype = False
    """Whether `.to()` also leaves the trained weights in their own precision, for float32 adapters on a bf16 base."""

    def __init__(self, model: Any, *, forward_tokens: int | None = None, compile: bool = False) -> None:
        """
        Args:
            model: A transformers model.
            forward_tokens: The most token slots whose activations exist at once. The backward pass computes the
                others again, so a larger batch costs at most one more forward pass.
            compile: Whether the Backbone's passes run each layer through `torch.compile`.
        """
        super().__init__()
        check_at_least(0, forward_tokens=forward_tokens)
        self.forward_tokens, self.compiles = forward_tokens, compile
        Stock(model)  # This refuses anything that is not a transformers model.
        self.model = model
        """The model that was given. Outside the Backbone's own passes it works as it did before."""

    def forward(self, batch: Batch) -> Tensor:
        """A classifier's `scores`, or a language model's `logprobs`. Call this if DDP wraps the Backbone itself."""
        return self.scores(batch) if Stock(self).is_classifier else self.logprobs(batch)

    def logprobs(self, batch: Batch) -> Tensor:
        """The summed log-prob of each sequence's targets, [sequences]."""
        return sequence_sums(batch, self.token_logprobs(batch))

    def token_logprobs(self, batch: Batch) -> Tensor:
        """The log-prob of each target, [targets], aligned with `target_ids` and `target_sequence`."""
        return self._predict_targets(batch, hits=False)[:, 0]

    def token_logprobs_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """`token_logprobs`, and from the same pass whether each target was the model's likeliest token."""
        logprobs, hits = self._predict_targets(batch, hits=True).unbind(1)
        return logprobs, hits.detach().bool()

    def scores(self, batch: Batch) -> Tensor:
        """A sequence classifier's outputs, [sequences, outputs]. A decoder's head reads each sequence's last token."""
        stock = Stock(self)
        stock.require_classifier()
        move_batch(batch, stock.device)
        last = batch["last_index"]
        return _outputs(stock, batch, Read(last, to_device(torch.arange(len(last), device="cpu"), last.device)))

    def token_scores(self, batch: Batch, token_ids: Tensor | None = None) -> Tensor:
        """The head's outputs at each `target_index`, [targets, outputs].

        These are a decoder classifier's outputs or, given `token_ids`, a language model's logits for those tokens.
        """
        stock = Stock(self)
        if token_ids is None and stock.is_language_model:
            raise PacklightError("A language model has a logit for every token. Say which you want with `token_ids`.")
        if token_ids is None:
            stock.require_classifier()
        else:
            stock.require_language_model()
        if stock.pools:
            raise PacklightError("An encoder's head reads only its first token, so it has no score for each target.")
        move_batch(batch, stock.device)
        vocabulary = None if token_ids is None else to_device(torch.as_tensor(token_ids), stock.device)
        return _outputs(stock, batch, replace(_targets(batch), vocabulary=vocabulary))

    def _predict_targets(self, batch: Batch, hits: bool) -> Tensor:
        stock = Stock(self)
        stock.require_language_model()
        move_batch(batch, stock.device)
        if "target_ids" not in batch:
            raise PacklightError("This batch has no tokens to predict. Its DataModule must use a TokenCollator.")
        return _outputs(stock, batch, replace(_targets(batch), targets=batch["target_ids"], hits=hits))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """When `.to()` casts the model, as `bf16-true` does, the rotary frequencies keep their own precision."""
        kept: list[Any] = [buffer for name, buffer in self.named_buffers(remove_duplicate=False) if "inv_freq" in name]
        if self._keeps_trained_dtype:
            kept += [own for weight in self.parameters() if weight.requires_grad for own in (weight, weight.grad)]
        ids = set(map(id, kept))

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if id(tensor) in ids and converted.dtype != tensor.dtype else converted

        return super()._apply(convert, recurse)


def _targets(batch: Batch) -> Read:
    return Read(batch["target_index"], batch["target_sequence"])


def _outputs(stock: Stock, batch: Batch, read: Read) -> Tensor:
    with stock.own_autocast():
        return read_outputs(stock, batch, read)
