"""A prompt, a continuation and its rating."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import Batch, Collator, target_mask
from datamodules.dataset import TaskDataset
from datamodules.errors import check_at_least
from datamodules.example import Example, Tokens
from datamodules.reading import prm800k
from datamodules.reading.row import Row
from datamodules.text.truncation import clip, fit_replies, remove


class CriticDataset(TaskDataset):
    fields = ("prompt", "continuation", "rating")

    def examples(self, row: Row) -> list[Example]:
        if not prm800k.is_raw(row):
            prompt = row.text("prompt")
            rating = math.nan if self.split == "predict" else row.number("rating")
            return [Example([self._tokens(prompt, row.text("continuation"))], {"rating": rating}, prompt)]
        problem, steps = prm800k.read(row)
        examples, context = [], problem + "\n"
        for step in steps:
            rated = [
                (text, rating) for text, rating in step.candidates if rating is not None or self.split == "predict"
            ]
            examples += [
                Example([self._tokens(context, text)], {"rating": rating or 0}, problem) for text, rating in rated
            ]
            context += step.taken.text + "\n" if step.taken else ""
        return examples

    def labels(self, example: Example) -> Iterable[str]:
        return [f"{rating:g}" for rating in np.ravel(example.values["rating"]) if rating.is_integer()]

    def _tokens(self, prompt: str, continuation: str) -> Tokens:
        codec, options = self.text._codec, self.options
        bos = codec.bos or codec.tokenizer.bos_token or ""
        prompt = self.text._escape(prompt).removeprefix(bos)
        text = prompt + self.text._escape(continuation).removesuffix(codec.eos) + codec.eos
        tokens = codec.encode(text).tokens([(len(prompt), len(text))])
        start = int(tokens.supervised.argmax())
        if len(tokens) - start - 1 > (options.continuation_max_len or math.inf):
            tokens = clip(tokens, start + options.continuation_max_len + codec.is_encoder, codec.is_encoder)
        tokens = remove(tokens, np.arange(start - (options.prompt_max_len or start)))
        if bos:
            bos_id = codec.tokenizer.convert_tokens_to_ids(bos)
            tokens = Tokens(np.r_[bos_id, tokens.ids], np.r_[False, tokens.supervised], tokens.cut)
        return fit_replies([tokens], int(bool(bos)), self.text.max_length, codec.is_encoder)[0]


class CriticCollator(Collator):
    def extend(self, batch: Batch, examples: list[Example]) -> None:
        if "input_ids" in batch:  # In a shared row, one example's continuation can be another's prompt.
            batch["continuation_mask"] = target_mask(batch)


class CriticDM(BaseDM):
    """Continuations of a prompt, each with a rating."""

    dataset_class = CriticDataset
    collator_class = CriticCollator
    layouts = ("shared", "packed", "bucketed")
    models = ("Critic",)
    _sample = "critic"

    def __init__(
        self, *args: Any, prompt_max_len: int | None = None, continuation_max_len: int | None = None, **kwargs: Any
    ) -> None:
        """
        Args:
            prompt_max_len: The most tokens kept from the prompt's end, not counting BOS.
            continuation_max_len: The most tokens kept from the continuation's start, not counting EOS.
        """
        check_at_least(1, prompt_max_len=prompt_max_len, continuation_max_len=continuation_max_len)
        super().__init__(*args, **kwargs)
