"""Applies a model's head at the few places where a batch reads, and not at every token."""

from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tasks.backbone.view import ModelView, matrix_of

_CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}


@dataclass(frozen=True)
class Read:
    """Which outputs to take from a model at n token slots.

    With `targets` the result is [n, 2]: each target's log-prob, and 1 where it was the likeliest token. With
    `vocabulary` it is the logits of those tokens. With neither it is a classifier's outputs.
    """

    index: Tensor
    """[n]: the slots, counted through the flattened batch."""
    sequence: Tensor
    """[n]: the sequence for which each slot is read. In a shared batch, several sequences may read one slot."""
    targets: Tensor | None = None
    vocabulary: Tensor | None = None
    hits: bool = False
    """Whether to find out if each target was the likeliest token. If not, that column is 0."""
    keeps_logits: bool = True
    """Whether the backward pass follows so soon that one chunk of logits may be kept for it."""


def most_logits(device: torch.device) -> int:
    """The most logits that exist at one time."""
    return _CHUNK_LOGITS.get(device.type, _CHUNK_LOGITS["cpu"])


def from_hidden(view: ModelView, hidden: Tensor, read: Read) -> Tensor:
    """The result in float32, from the body's last hidden states at the slots that are read, [n, hidden]."""
    if view.is_classifier:
        return view.base.score(hidden).float()
    head = view.base.get_output_embeddings()
    if hidden.dtype == torch.float32 and matrix_of(head).is_floating_point():  # Mamba's stays float32 in a bf16 model.
        hidden = hidden.to(matrix_of(head).dtype)
    if read.targets is None:
        if type(head) is not nn.Linear:  # A head with an adapter has no single matrix to take rows from.
            return _scaled(view.config, head(hidden)[:, read.vocabulary]).float()
        bias = None if head.bias is None else head.bias[read.vocabulary]
        return _scaled(view.config, F.linear(hidden, head.weight[read.vocabulary], bias)).float()

    def project(hidden: Tensor, targets: Tensor) -> Tensor:
        return score_targets(_scaled(view.config, head(hidden)), targets, read.hits)

    size = max(1, most_logits(hidden.device) // view.config.vocab_size)
    full, rest = divmod(len(hidden), size)
    sizes = ([rest] if rest or not full else []) + [size] * full
    *earlier, last = zip(hidden.split(sizes), read.targets.split(sizes), strict=True)
    # The backward pass needs the last chunk's logits first, so that one is full, and only the others are made again.
    recomputed = partial(checkpoint, project, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([*starmap(recomputed, earlier), (project if read.keeps_logits else recomputed)(*last)])


def score_targets(logits: Tensor, targets: Tensor, hits: bool) -> Tensor:
    """From logits [n, vocabulary] to [n, 2], as `Read` describes."""
    logprobs = _TargetLogprobs.apply(logits.float(), targets)
    is_likeliest = logits.argmax(1) == targets if hits else torch.zeros_like(targets)
    return torch.stack([logprobs, is_likeliest.float()], 1)


class _TargetLogprobs(torch.autograd.Function):
    """Minus the cross-entropy. torch's own backward pass would fill one more tensor of the logits' size with zeros."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logprobs = logits.log_softmax(1)
        ctx.save_for_backward(logprobs, targets)
        return logprobs.gather(1, targets[:, None])[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logprobs, targets = ctx.saved_tensors
        return logprobs.exp().mul_(-gradient[:, None]).scatter_add_(1, targets[:, None], gradient[:, None]), None


def _scaled(config: Any, logits: Tensor) -> Tensor:
    """Scales and caps logits as Granite, Cohere and Gemma do. The proof catches a model that does something else."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits
