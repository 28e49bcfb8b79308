"""The DataModule for pairs of a chosen and a rejected reply, which DPO and reward models train on."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.core.errors import BadRow, DropRow, TooLong
from datamodules.core.example import Example, Tokens
from datamodules.formats.column_names import Spellings
from datamodules.formats.images import with_other_images
from datamodules.formats.pairs import read_pair
from datamodules.formats.prompts import Prompt
from datamodules.formats.scored_answers import read_answers, read_feedback, read_prompt
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset


class ScoresSamples(TaskDataset):
    """The base for a task whose `predict` also scores the `completions` that `generate` has added to its rows."""

    def samples(self, row: Row) -> list[Any]:
        """Returns the row's sampled answers, which are scored in place of any reply that the row had before."""
        has_samples = self.split == "predict" and row.has("completions") and row.has_column("unfinished")
        return read_answers(row, labelled=False, verbatim=self.text.verbatim).answers if has_samples else []

    def row_results(self, row: Row, results: list[dict[str, Any]]) -> dict[str, Any]:
        """Joins a row's results. Sampled answers get `rewards` or `logprobs`, and `best`, as with `GroupDM`."""
        lists = super().row_results(row, results)
        name = next((name for name in ("chosen_reward", "chosen_logprob", "logprob") if name in lists), None)
        if name is None or not self.samples(row):
            return lists
        return {f"{name.removeprefix('chosen_')}s": lists[name], "best": int(np.argmax(lists[name]))}


class PreferenceDataset(ScoresSamples):
    fields: ClassVar[tuple[str, ...]] = (
        *(*Spellings.PROMPT_FIELDS, *Spellings.CHOSEN, *Spellings.REJECTED, *Spellings.COMPLETION, *Spellings.BATTLE),
        *(*Spellings.SIGNED_PREFERENCE, "completions", "turn", "margin", "chosen_logprob", "rejected_logprob"),
    )
    stored: ClassVar[dict[str, str]] = {"reference_chosen": "chosen_logprob", "reference_rejected": "rejected_logprob"}
    """For each log-prob that a row may store, its batch key and the field that holds it."""

    def examples(self, row: Row) -> list[Example]:
        has_other_images = bool(row.get("rejected_images"))  # Such a row needs no rejected reply.
        # A single reply's one sequence is both sides, which the `shared` layout computes once.
        if samples := self.samples(row):
            return [self.pair(row, s.prompt, [s.reply, s.reply], s.tools, s.prompt_text) for s in samples]
        if self.is_single(row) or (has_other_images and not row.has(*Spellings.REJECTED, *Spellings.BATTLE)):
            prompt, reply, _, tools, text = read_feedback(row, labelled=False, verbatim=self.text.verbatim)
            return [self.pair(row, prompt, [reply, reply], tools, text)]
        return [self.pair(row, *read_pair(row, self.text.verbatim, labelled=self.split != "predict"))]

    def pair(self, row: Row, prompt: Any, replies: list[Any], tools: Any, text: str) -> Example:
        encode = partial(self.text.continuations, tools=tools, may_split=False)
        if (other := with_other_images(row, "rejected_images", prompt)) == prompt:
            sides = encode(prompt, replies)
        else:
            sides = encode(prompt, replies[:1]) + encode(other, replies[1:])
        sequences = [tokens for side in sides for tokens in side]
        if len(sequences) > 2:
            raise BadRow(
                "chosen",
                f"the chat template rewrites earlier turns, so these trajectories need {len(sequences)} sequences and "
                "a pair has two. Use GroupDM, with a row for each trajectory.",
            )
        chosen, rejected = sequences
        if self.split != "predict" and np.array_equal(chosen.ids, rejected.ids):
            differed = replies[0] != replies[1] and chosen.cut
            raise TooLong("identical_after_truncation") if differed else DropRow("identical_replies")
        values = {key: row.number(field, default=math.nan) for key, field in self.stored.items()}
        for key, field in self.stored.items():
            if values[key] > 0:
                raise BadRow(field, f"a log-prob cannot be above 0, found {values[key]}. Mend or remove it.")
        return Example([chosen, rejected], {"margin": row.number("margin", default=0), **values}, text)

    def is_single(self, row: Row) -> bool:
        """Whether a row to predict on has one reply, and no other to compare it with."""
        sides = (*Spellings.CHOSEN, *Spellings.REJECTED, *Spellings.BATTLE, *Spellings.SIGNED_PREFERENCE)
        if self.split != "predict" or row.peek(*sides) is not None or row.peek("rejected_images"):
            return False
        return (
            row.has(*Spellings.CONVERSATION, *Spellings.OTHER_CONVERSATION)
            or row.peek(*Spellings.COMPLETION) is not None
        )

    def row_result(self, row: Row, example: Example, sequences: range, result: dict[str, Any]) -> dict[str, Any]:
        if self.samples(row):
            return self.row_results(row, [result])
        if not self.is_single(row):
            return result
        return {k.removeprefix("chosen_"): value for k, value in result.items() if not k.startswith("rejected_")}

    def generation_prompt(self, row: Row) -> Prompt:
        return read_prompt(row, self.text.verbatim)

    def longer_wins(self, example: Example) -> bool | None:
        chosen, rejected = (int(tokens.supervised.sum()) for tokens in example.sequences)
        return None if chosen == rejected else chosen > rejected

    def inspect_verdicts(self, example: Example) -> Iterable[tuple[bytes, object]]:
        return [comparison(example.sequences[0], example.sequences[-1])]


def comparison(better: Tokens, worse: Tokens) -> tuple[bytes, bool]:
    """Returns a key that holds both sequences in sorted order, and whether the better one comes first in it."""
    sides = better.ids.tobytes(), worse.ids.tobytes()
    return b"|".join(sorted(sides)), sides[0] < sides[1]


class PreferenceCollator(TokenCollator):
    """Puts all chosen sequences before all rejected ones, so `chunk(2)` splits a model's results into the two sides."""


class PreferenceDM(BaseDM):
    """Pairs of a chosen and a rejected reply to one prompt."""

    dataset_class: ClassVar[type[TaskDataset]] = PreferenceDataset
    collator_class = PreferenceCollator
    models: ClassVar[tuple[str, ...]] = ("DPO", "RewardModel")
    bundled_sample = "preference"
