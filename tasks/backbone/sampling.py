"""Samples replies through a stock model's `generate`, with random numbers that do not depend on the batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, LogitsProcessor, LogitsProcessorList, TopPLogitsWarper

from datamodules import BaseDM, Batch, PacklightError, check_at_least
from packlight.backbone import Backbone
from packlight.batch_helpers import move_batch, repadded
from packlight.exactness_proof import Proof
from packlight.forward_patches import without_cudnn
from packlight.images import stock_inputs
from packlight.model_view import ModelView

_PER_SEQUENCE_INPUTS = ("input_ids", "attention_mask", "position_ids")
_SPLITMIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


@dataclass(frozen=True)
class Sampling:
    """How replies are drawn. At temperature 0 each is the greedy one."""

    samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_at_least(1, samples=self.samples)
        check_at_least(0, temperature=self.temperature)
        if not 0 < self.top_p <= 1:
            raise PacklightError(f"top_p is {self.top_p}; it must be above 0, and at most 1.")


def generate(view: ModelView, batch: Batch, config: Any, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Returns the new tokens after each sequence of a batch in any layout, and their log-probs at the temperature.

    Both are [sequences * samples, new], and are padded at the end.
    """
    prompts = repadded(batch, view.pad_id, left=True)
    ids, mask, rows = prompts["input_ids"], prompts["attention_mask"], batch["row"][batch["sequence_example"]].tolist()
    groups = [(ids, mask, rows)]
    # The ranks of a sharded model must make the same number of calls, so its length check leaves out the new tokens.
    longest = ids.shape[1] + (0 if view.is_sharded else config.max_new_tokens)
    proof = Proof(view)
    if fault := proof.verdict_of_probe("left", longest).fault:
        proof.allow_running_alone(fault)
    if fault or any(batch.get("images", ())):
        groups = [(ids[at, real][None], mask[at, real][None], [rows[at]]) for at, real in enumerate(mask.bool())]

    drawn = sampling.samples if sampling.temperature else 1
    replies: list[Tensor] = []
    logprobs: list[Tensor] = []
    images: list[dict[str, Any]] = batch.get("images") or [{}] * len(groups)
    for (ids, mask, rows), pixels in zip(groups, images, strict=True):
        image_inputs = stock_inputs(view, ids, pixels) if pixels else {}
        sampler = [_GumbelSampler(sampling, rows, view.device)] if sampling.temperature else []
        recorder = _LogprobRecorder(sampling.temperature or 1.0)
        with (
            _prompts_computed_once(view.base, 1 if pixels else drawn),
            view.base.register_forward_hook(recorder.note_logits),
            without_cudnn(),
            _weights_cast_once(view.device.type),
        ):
            whole = view.model.generate(
                ids.repeat_interleave(drawn, 0),
                attention_mask=mask.repeat_interleave(drawn, 0),
                generation_config=config,
                logits_processor=LogitsProcessorList([*sampler, recorder]),
                synced_gpus=view.is_sharded,
                **{name: torch.cat([value] * drawn) for name, value in image_inputs.items()},
            )
        replies += whole[:, ids.shape[1] :].repeat_interleave(sampling.samples // drawn, 0)
        logprobs += torch.cat(recorder.logprobs, 1).repeat_interleave(sampling.samples // drawn, 0)
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return pad(replies, padding_value=config.pad_token_id), pad(logprobs)


class _LogprobRecorder(LogitsProcessor):
    """Records the log-prob of the token that each step is about to take, which is the one with the highest score.

    The log-prob comes from the raw logits, as `top_p` and a model's generation config change the scores.
    """

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self.logprobs: list[Tensor] = []

    def note_logits(self, module: nn.Module, args: Any, output: Any) -> None:
        self._logits = output.logits[:, -1]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        logprobs = (self._logits.to(scores.device).float() / self._temperature).log_softmax(1)
        self.logprobs.append(logprobs.gather(1, scores.argmax(1, keepdim=True)))
        return scores


class _GumbelSampler(LogitsProcessor):
    """Adds Gumbel noise to the logits, so that greedy decoding draws from their distribution.

    Each sample has a separate random stream. Rounding then changes a draw only if the two best noisy logits are nearly
    equal, whereas a draw by cumulative probability could be tipped at any of the vocabulary's boundaries.
    """

    def __init__(self, sampling: Sampling, rows: Sequence[int], device: torch.device) -> None:
        names = [[sampling.seed, max(row, 0), sample] for row in rows for sample in range(sampling.samples)]
        seeds = np.stack([np.random.SeedSequence(name).generate_state(1, np.uint64) for name in names])
        self._sampling, self._seeds, self._drawn = sampling, torch.from_numpy(seeds.view(np.int64)).to(device), 0

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        scores = (scores - scores.amax(1, keepdim=True)) / self._sampling.temperature
        if self._sampling.top_p < 1:
            scores = TopPLogitsWarper(self._sampling.top_p)(input_ids, scores)
        start, self._drawn = self._drawn, self._drawn + scores.shape[1]
        uniform = _uniform(self._seeds, torch.arange(start, self._drawn, device=scores.device))
        return scores - uniform.neg_().log1p_().neg_().log_()


def _uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """Returns uniform numbers between 0 and 1, [seeds, counters], from the SplitMix64 generator.

    A `torch.Generator` for each sample would take a kernel for each. Here a number is a hash of its seed and its
    counter, so a few kernels serve the whole batch, and every device draws the same numbers.
    """
    increment, *multipliers = np.array(_SPLITMIX, np.uint64).view(np.int64).tolist()
    bits = seeds + counters * increment
    for shift, multiplier in zip((30, 27), multipliers, strict=True):
        bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(multiplier)
    return bits.bitwise_and_((1 << 63) - 1).float().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)


@contextmanager
def _weights_cast_once(device: str) -> Iterator[None]:
    """Lets autocast keep its copies of the weights. Under Lightning it would cast each weight again for every token."""
    is_on, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device, dtype, is_on, cache_enabled=True):
            yield
    finally:
        torch.clear_autocast_cache()  # Those copies have no gradient, so a training step must not reuse them.


@contextmanager
def _prompts_computed_once(model: nn.Module, copies: int) -> Iterator[None]:
    """Runs the first forward pass of `generate` on one copy of each prompt, and then copies the logits and the cache.

    A model with another kind of cache, or with other inputs than ids in two dimensions, computes every copy.
    """
    is_first, cache = copies > 1, None

    def narrow(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal is_first, cache
        was_first, is_first = is_first, False
        # The name of the cache's argument differs between families, and between releases of transformers.
        found = next((value for value in kwargs.values() if isinstance(value, DynamicCache)), None)
        inputs = {name: kwargs[name] for name in _PER_SEQUENCE_INPUTS if kwargs.get(name) is not None}
        if not was_first or found is None or "input_ids" not in inputs:
            return None
        if any(getattr(value, "shape", None) != inputs["input_ids"].shape for value in inputs.values()):
            return None
        cache = found
        return args, kwargs | {name: value[::copies] for name, value in inputs.items()}

    def widen(module: nn.Module, args: Any, output: Any) -> None:
        nonlocal cache
        if cache is not None:
            index = torch.arange(len(output.logits), device=output.logits.device).repeat_interleave(copies)
            cache.reorder_cache(index)
            output.logits, cache = output.logits[index], None

    with model.register_forward_pre_hook(narrow, with_kwargs=True), model.register_forward_hook(widen):
        yield


class Reply(NamedTuple):
    """One generated reply, with its token ids and their log-probs."""

    text: str
    is_unfinished: bool
    """Whether the reply hit the token limit before it came to a stop token."""
    ids: list[int]
    """The sampled token ids, including any stop token."""
    logprobs: list[float]


def replies_to(backbone: Backbone, data: BaseDM, batch: Batch, max_new_tokens: int, sampling: Sampling) -> list[Reply]:
    """Generates replies: all samples for the batch's first sequence, then those for its second, and so on."""
    view = ModelView(backbone.model)
    view.require_language_model()
    model_stops = view.base.generation_config.eos_token_id
    stops = list(
        dict.fromkeys([*data.tokenization.stop_ids, *np.ravel([] if model_stops is None else model_stops).tolist()])
    )
    room = data.tokenization.codec.model_limit - data.prepared_splits.longest_prompt
    if room < max_new_tokens:
        data.notices.once(f"Replies are limited to {room} new tokens, which is all the room that the model has.")
    config = GenerationConfig(
        max_new_tokens=min(max_new_tokens, room),
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,  # A model's own default would count the padding as repeats.
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
        suppress_tokens=[images.placeholder_id] if (images := data.tokenization.images) and "images" in batch else None,
    )
    move_batch(batch, view.device)
    replies = []
    for ids, logprobs in zip(*(found.tolist() for found in generate(view, batch, config, sampling)), strict=True):
        length = next((at for at, token in enumerate(ids, 1) if token in stops), len(ids))
        ids, has_stopped = ids[:length], ids[length - 1] in stops
        replies.append(
            Reply(data.tokenization.encoder.reply_text(ids, has_stopped), not has_stopped, ids, logprobs[:length])
        )
    return replies
