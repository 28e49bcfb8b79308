"""Applies a model's head at the few places where a batch reads, and not at every token."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packlight.batch_helpers import to_device
from packlight.cpu_attention import first_order_only
from packlight.model_view import ModelView, matrix_of

_CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}


@dataclass(frozen=True)
class Read:
    """Which outputs to take from a model at n token slots.

    With `targets` the result is [n, 2]: each target's log-prob, and what `beside` asks for. `among` and `top` add
    more columns. With `vocabulary` it is the logits of those tokens. With neither it is a classifier's outputs.
    """

    index: Tensor
    """[n]: the slots, counted through the flattened batch."""
    sequence: Tensor
    """[n]: the sequence for which each slot is read. In a shared batch, several sequences may read one slot."""
    targets: Tensor | None = None
    vocabulary: Tensor | None = None
    beside: Literal["nothing", "hits", "entropy"] = "nothing"
    """The second column: 0, or 1 where the target was the likeliest token, or the entropy of the distribution."""
    temperature: float | Tensor = 1.0
    """The temperature: one for all slots, or [n]."""
    among: Tensor | None = None
    """[n, k]: adds the log-probs of these tokens, and then that of all the others together. -1 is padding."""
    top: tuple[int, int] | None = None
    """With (k, size), adds the ids of the k likeliest of the first `size` tokens, and then their log-probs."""
    keeps_logits: bool = True
    """Whether the backward pass follows so soon that one chunk of logits may be kept for it."""

    def at(self, places: Tensor | slice) -> Self:
        """Returns the `Read` of only some of the n slots."""
        fields = {
            name: value for name, value in vars(self).items() if isinstance(value, Tensor) and name != "vocabulary"
        }
        return replace(self, **{name: value[places] for name, value in fields.items()})  # type: ignore[arg-type]

    def on(self, device: torch.device) -> Self:
        return replace(self, **to_device({k: v for k, v in vars(self).items() if isinstance(v, Tensor)}, device))


def most_logits(device: torch.device) -> int:
    """The most logits that exist at one time."""
    return _CHUNK_LOGITS.get(device.type, _CHUNK_LOGITS["cpu"])


def from_hidden(view: ModelView, hidden: Tensor, read: Read) -> Tensor:
    """Applies the head to the last hidden states at the slots that are read, [n, hidden]. The result is float32."""
    head = view.base.score if view.is_classifier else view.base.get_output_embeddings()
    if (device := matrix_of(head).device).type == "meta":  # accelerate has offloaded the head, and moves its input.
        device = hidden.device
    if {hidden.device, read.index.device} == {device}:
        return _from_hidden(view, head, hidden, read)
    # The model is split over several devices.
    return _from_hidden(view, head, hidden.to(device), read.on(device)).to(read.index.device)


def _from_hidden(view: ModelView, head: Any, hidden: Tensor, read: Read) -> Tensor:
    if view.is_classifier:
        return head(hidden).float()
    if hidden.dtype == torch.float32 and matrix_of(head).is_floating_point():  # Mamba's stays float32 in a bf16 model.
        hidden = hidden.to(matrix_of(head).dtype)
    if read.targets is None:
        if type(head) is not nn.Linear:  # A head with an adapter has no single matrix to take rows from.
            return _scaled(view.config, head(hidden)[:, read.vocabulary]).float()
        bias = None if head.bias is None else head.bias[read.vocabulary]
        return _scaled(view.config, F.linear(hidden, head.weight[read.vocabulary], bias)).float()

    def project(hidden: Tensor, chunk: Read) -> Tensor:
        return score_targets(_scaled(view.config, head(hidden)), chunk)

    size = max(1, most_logits(hidden.device) // view.config.vocab_size)
    full, rest = divmod(len(hidden), size)
    sizes = ([rest] if rest or not full else []) + [size] * full
    chunks = (read.at(slice(*bounds)) for bounds in pairwise([0, *accumulate(sizes)]))
    *earlier, last = zip(hidden.split(sizes), chunks, strict=True)
    # The backward pass needs the last chunk's logits first, so that one is full, and only the others are made again.
    recomputed = partial(checkpoint, project, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([*starmap(recomputed, earlier), (project if read.keeps_logits else recomputed)(*last)])


def score_targets(logits: Tensor, read: Read) -> Tensor:
    """Turns logits [n, vocabulary] into the columns that `Read` describes."""
    assert read.targets is not None
    targets, temperature, tempered = read.targets, read.temperature, logits.float()
    if isinstance(temperature, Tensor) or temperature != 1:
        tempered = tempered / (temperature[:, None] if isinstance(temperature, Tensor) else temperature)
    logprobs, entropy = _TargetLogprobs.apply(tempered, targets, read.beside == "entropy")
    columns = [torch.stack([logprobs, (logits.argmax(1) == targets).float() if read.beside == "hits" else entropy], 1)]
    if read.among is not None:
        is_padding = read.among < 0
        among = read.among.where(~is_padding, read.among[:, :1]).clamp(min=0)
        rest = tempered.scatter(1, among, -torch.inf).logsumexp(1, keepdim=True)
        chosen = tempered.gather(1, among).masked_fill(is_padding, -torch.inf)
        columns.append(torch.cat([chosen, rest], 1).log_softmax(1))
    if read.top is not None:
        k, size = read.top
        likeliest = F.pad(tempered.log_softmax(1), (0, size - logits.shape[1]), value=-torch.inf).topk(k)
        columns += [likeliest.indices.float(), likeliest.values]  # float32 holds every id below 16 million exactly.
    return torch.cat(columns, 1)


class _TargetLogprobs(torch.autograd.Function):
    """Returns the targets' log-probs, and the entropy or zeros. torch's backward pass would hold more logit tensors."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor]:
        logprobs = logits.log_softmax(1)
        entropy = torch.special.entr(logprobs.exp()).sum(1) if with_entropy else logprobs.new_zeros(len(targets))
        ctx.save_for_backward(logprobs, targets, entropy)
        ctx.with_entropy = with_entropy
        return logprobs.gather(1, targets[:, None])[:, 0], entropy

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Tensor, None, None]:
        logprobs, targets, entropy = ctx.saved_tensors
        factor = -grad_logprobs[:, None]
        if ctx.with_entropy:  # A token that can never be drawn has a log-prob of minus infinity, and no gradient.
            factor = (
                logprobs.nan_to_num(torch.nan, neginf=0)
                .add_(entropy[:, None])
                .mul_(-grad_entropy[:, None])
                .add_(factor)
            )
        return logprobs.exp().mul_(factor).scatter_add_(1, targets[:, None], grad_logprobs[:, None]), None, None


def _scaled(config: Any, logits: Tensor) -> Tensor:
    """Scales and caps logits as Granite, Cohere and Gemma do. The proof catches a model that does something else."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits
