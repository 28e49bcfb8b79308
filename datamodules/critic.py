"""The DataModule for critics, whose rows have a prompt, a continuation and its rating."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import Collator, target_mask
from datamodules.core.errors import BadRow
from datamodules.core.example import Example, Tokens
from datamodules.formats.column_names import Spellings
from datamodules.formats.prm800k import read_prm800k
from datamodules.formats.prompts import as_plain_texts, context_as_text
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset
from packlight.batches import Batch
from packlight.errors import check_at_least


class CriticDataset(TaskDataset):
    fields = ("prompt", "continuation", "rating", *Spellings.CONTEXT)

    def examples(self, row: Row) -> list[Example]:
        raw = read_prm800k(row)
        if raw is None:
            prompt, continuation = row.text("prompt"), row.text("continuation")
            rating = math.nan if self.split == "predict" else read_rating(row)
            context = context_as_text(row, prompt)
            tokens = self.rated_sequence(context + prompt, continuation)
            return [Example([tokens], {"rating": rating}, prompt, context=context, reply=continuation)]
        problem, steps = raw
        examples, context = [], context_as_text(row, problem) + problem + "\n"
        for step in steps:
            rated = [
                (text, rating) for text, rating in step.candidates if rating is not None or self.split == "predict"
            ]
            examples += [
                Example([self.rated_sequence(context, text)], {"rating": rating or 0}, problem)
                for text, rating in rated
            ]
            context += step.taken.text + "\n" if step.taken else ""
        return examples

    @classmethod
    def row_of_answer(cls, answer: dict[str, Any]) -> dict[str, Any]:
        row = as_plain_texts(answer)
        return {"continuation": row.pop("completion"), **row}

    def labels(self, example: Example) -> Iterable[str]:
        return [f"{rating:g}" for rating in np.ravel(example.values["rating"]) if rating.is_integer()]

    def inspect_verdicts(self, example: Example) -> Iterable[tuple[bytes, object]]:
        return [(example.sequences[0].ids.tobytes(), example.values.get("rating"))]

    def rated_sequence(self, prompt: str, continuation: str) -> Tokens:
        """Returns BOS, the prompt, the continuation and EOS as one sequence. The last two are the targets."""
        text, options = self.text, self.options
        bos, closing = text.bos or text.tokenizer.bos_token or "", int(text.is_encoder)
        prompt = text.escape(prompt).removeprefix(bos)
        whole = prompt + text.escape(continuation).removesuffix(text.eos) + text.eos
        tokens = text.encode(whole).tokens([(len(prompt), len(whole))])
        start = int(tokens.supervised.argmax())
        if len(tokens) - start - 1 > (options.continuation_max_len or math.inf):
            tokens = tokens.clipped(start + options.continuation_max_len + closing, closing)
        if start > (options.prompt_max_len or start):
            tokens = tokens.without(np.arange(start - options.prompt_max_len))
        if bos:  # BOS is added after truncation, so that it is never lost.
            bos_id = text.tokenizer.convert_tokens_to_ids(bos)
            tokens = Tokens(np.append(bos_id, tokens.ids), np.append(False, tokens.supervised), tokens.cut)
        return text.fit(tokens, int(bool(bos)), closing)


def read_rating(row: Row) -> float:
    """Returns the row's rating. A class label counts as its name if that is a number, and otherwise as its index."""
    with suppress(BadRow):
        return row.as_number("rating", row.label("rating"))
    return row.number("rating")


class CriticCollator(Collator):
    def extend(self, batch: Batch, examples: list[Example]) -> None:
        if "input_ids" in batch:  # In a shared batch, one example's continuation can be another's prompt.
            batch["continuation_mask"] = target_mask(batch)


class CriticDM(BaseDM):
    """Continuations of a prompt, each with a rating."""

    dataset_class = CriticDataset
    collator_class = CriticCollator
    models = ("Critic",)
    bundled_sample = "critic"
    uses_chat_template = False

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
