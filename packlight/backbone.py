"""`Backbone`, the engine's public class, which runs each batch by the fastest route proven exact for the model."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from packlight import image_batches, routes
from packlight.activation_limit import Route, in_parts
from packlight.batch_helpers import move_batch, on_host, repadded, sequence_sums, to_device, token_ids
from packlight.batches import Batch
from packlight.errors import PacklightError, check_at_least
from packlight.exactness_proof import Proof
from packlight.head_outputs import Read
from packlight.model_lock import running
from packlight.model_view import BackboneBase, ModelView


class Backbone(BackboneBase):
    """Runs a transformers model on a batch of any layout, with the results of running each sequence alone.

    It takes the fastest route that it has proven for the model, its device and its precision, and moves the batch to
    that device. Results are float32 and differentiable, and sequences come in the batch's order. The model may be
    wrapped by PEFT or DDP. Making a Backbone costs nothing, because the proof is remembered with the model.
    """

    keeps_trained_dtype = False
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
        ModelView(model)  # This refuses anything that is not a transformers model.
        self.model = model
        """The model that was given. Outside the Backbone's own passes it works as it did before."""

    def forward(self, batch: Batch) -> Tensor:
        """Returns a classifier's `scores` or a language model's `logprobs`. Call this if DDP wraps the Backbone."""
        return self.scores(batch) if ModelView(self).is_classifier else self.logprobs(batch)

    def logprobs(self, batch: Batch) -> Tensor:
        """The summed log-prob of each sequence's targets, [sequences]."""
        return sequence_sums(batch, self.token_logprobs(batch))

    def token_logprobs(self, batch: Batch, temperature: float | Tensor = 1.0) -> Tensor:
        """The log-prob of each target, [targets], aligned with `target_ids` and `target_sequence`.

        The logits are first divided by the `temperature`, which may also be a tensor with one for each sequence.
        """
        return self._predict_targets(batch, temperature=temperature)[:, 0]

    def token_logprobs_and_entropy(self, batch: Batch, temperature: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
        """Returns `token_logprobs` and, from the same pass, the entropy in nats of the distribution at each target."""
        logprobs, entropy = self._predict_targets(batch, temperature=temperature, beside="entropy").unbind(1)
        return logprobs, entropy

    def token_logprobs_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns `token_logprobs` and, from the same pass, whether each target was the model's likeliest token."""
        logprobs, hits = self._predict_targets(batch, beside="hits").unbind(1)
        return logprobs, hits.detach().bool()

    def token_logprobs_among(self, batch: Batch, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `token_logprobs_and_hits` and, from that pass, the log-probs of each target's `ids`, [targets, k].

        The log-probs of `ids` are [targets, k + 1]: the last column is all other tokens together. -1 is padding.
        """
        found = self._predict_targets(batch, beside="hits", among=to_device(ids, ModelView(self).device).long())
        return found[:, 0], found[:, 1].detach().bool(), found[:, 2:]

    def top_tokens(self, batch: Batch, k: int, vocabulary_size: int | None = None) -> tuple[Tensor, Tensor]:
        """The ids of the k likeliest tokens at each target, and their log-probs, both [targets, k].

        Only ids below `vocabulary_size` are given, for a student whose embeddings are padded to another size.
        """
        check_at_least(1, k=k)
        size = vocabulary_size or ModelView(self).config.vocab_size
        ids, logprobs = self._predict_targets(batch, top=(min(k, size), size))[:, 2:].chunk(2, 1)
        return ids.detach().long(), logprobs

    def scores(self, batch: Batch) -> Tensor:
        """A sequence classifier's outputs, [sequences, outputs]. A decoder's head reads each sequence's last token."""
        view = ModelView(self)
        view.require_classifier()
        move_batch(batch, view.device)
        last = batch["last_index"]
        return _outputs(view, batch, Read(last, to_device(torch.arange(len(last), device="cpu"), last.device)))

    def token_scores(self, batch: Batch, token_ids: Tensor | None = None) -> Tensor:
        """The head's outputs at each `target_index`, [targets, outputs].

        These are a decoder classifier's outputs or, given `token_ids`, a language model's logits for those tokens.
        """
        view = ModelView(self)
        if token_ids is None and view.is_language_model:
            raise PacklightError("A language model has a logit for every token. Say which you want with `token_ids`.")
        if token_ids is None:
            view.require_classifier()
        else:
            view.require_language_model()
        if view.pools:
            raise PacklightError(
                "An encoder's head reads only its first token, so it has no score for each target. Use a decoder."
            )
        move_batch(batch, view.device)
        vocabulary = None if token_ids is None else to_device(torch.as_tensor(token_ids), view.device)
        return _outputs(view, batch, replace(_targets(batch), vocabulary=vocabulary))

    def _predict_targets(self, batch: Batch, temperature: float | Tensor = 1.0, **more: Any) -> Tensor:
        if not isinstance(temperature, Tensor) and not temperature > 0:
            raise PacklightError(
                f"Log-probs need a temperature above 0, and this one is {temperature}. Greedy decoding has no "
                "log-probs. Give 1, or the temperature that you sampled at."
            )
        view = ModelView(self)
        view.require_language_model()
        move_batch(batch, view.device)
        if "target_ids" not in batch:
            raise PacklightError("This batch has no tokens to predict. Its DataModule must use a TokenCollator.")
        if isinstance(temperature, Tensor):
            temperature = to_device(temperature, view.device).float().expand(len(batch["last_index"]))
            temperature = temperature[batch["target_sequence"]]
        read = replace(_targets(batch), targets=batch["target_ids"], temperature=temperature, **more)
        return _outputs(view, batch, read)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """When `.to()` casts the model, as `bf16-true` does, the rotary frequencies keep their own precision."""
        kept: list[Any] = [buffer for name, buffer in self.named_buffers(remove_duplicate=False) if "inv_freq" in name]
        if self.keeps_trained_dtype:
            kept += [tensor for weight in self.parameters() if weight.requires_grad for tensor in (weight, weight.grad)]
        ids = set(map(id, kept))

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if id(tensor) in ids and converted.dtype != tensor.dtype else converted

        return super()._apply(convert, recurse)


def _targets(batch: Batch) -> Read:
    return Read(batch["target_index"], batch["target_sequence"])


def _outputs(view: ModelView, batch: Batch, read: Read) -> Tensor:
    image_batches.check_placeholders(view, batch)
    with running(view.base), view.model_autocast():
        if routes.has_stretched_rope(view):
            routes.forget_earlier_lengths(view, token_ids(batch))
        return _read_outputs(view, batch, read)


def _read_outputs(view: ModelView, batch: Batch, read: Read) -> Tensor:
    """The outputs that `read` names, in float32. The batch must be on the model's device."""
    if view.bypasses_ddp:
        warnings.warn(
            "This Backbone is training on one of several ranks, but not through DDP, so its gradients will not be "
            "synchronised unless you do that yourself. Give Backbone the wrapped model, such as the one that "
            "transformers.Trainer passes to compute_loss.",
            stacklevel=1,
        )
    if torch.is_grad_enabled():
        Proof(view).remove_untrainable_kernels()
    if any(batch.get("images", ())):
        run = partial(image_batches.outputs, view, batch, read)
    else:
        run = partial(in_parts, view, batch, read, *_choose_route(view, batch))
    return view.as_one_step(lambda: _with_zero_gradients(view, run()))


def _with_zero_gradients(view: ModelView, outputs: Tensor) -> Tensor:
    """Gives each `touched` weight a zero gradient, as DDP waits for one even on a rank whose batch has no image."""
    if not (view.touched and torch.is_grad_enabled()):
        return outputs
    return outputs + torch.stack([weight.flatten()[:0].sum().to(outputs) for weight in view.touched]).sum()


def _choose_route(view: ModelView, batch: Batch) -> tuple[Route, bool]:
    """The route for this batch and for any part of it, and whether that route pads."""
    proof = Proof(view)
    if "paths" in batch:
        form, longest = "shared" if "shared_ids" in batch else "packed", batch["paths"]["longest"]
        verdict = proof.verdict(form, longest)
        if not verdict.fault:
            return lambda part, read: routes.tree(view, part, read, verdict.paths(part)), False
        if not (fault := proof.verdict("tokenwise", longest).fault):
            return partial(routes.tokenwise, view), True
        proof.log.once(f"This model runs {form} batches padded, and so more slowly, because {fault}.")
    else:
        mask = on_host(batch["attention_mask"])
        is_right_padded, longest = torch.stack([mask[:, 0].min(), mask.sum(1).max()]).tolist()
        if not proof.verdict("right" if is_right_padded else "left", longest).fault:
            return partial(routes.padded, view), True
    if fault := proof.verdict("right", longest).fault:
        proof.allow_running_alone(fault)
    return partial(_padded_on_the_right, routes.alone if fault else routes.padded, view), True


def _padded_on_the_right(route: Callable[..., Tensor], view: ModelView, batch: Batch, read: Read) -> Tensor:
    positions, padded = batch["position_ids"].flatten()[read.index], repadded(batch, view.pad_id)
    return route(view, padded, replace(read, index=read.sequence * padded["input_ids"].shape[1] + positions))
