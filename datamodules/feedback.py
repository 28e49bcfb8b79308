"""The DataModule for KTO, whose rows are single replies with a thumb up or down."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.core.example import Example, Tokens
from datamodules.formats.column_names import Spellings
from datamodules.formats.prompts import Prompt
from datamodules.formats.scored_answers import read_feedback, read_prompt
from datamodules.preference import ScoresSamples
from datamodules.sources.row import Row


class FeedbackDataset(ScoresSamples):
    fields = (
        *(*Spellings.PROMPT_FIELDS, *Spellings.COMPLETION, "completions", *Spellings.THUMB),
        *(*Spellings.UNFINISHED, *Spellings.SAMPLED),
    )
    sequence_values = ("mismatched",)

    def examples(self, row: Row) -> list[Example]:
        if len(samples := self.samples(row)) > 1:
            replies = self.text.as_sampled(row, samples[0].prompt, [s.reply for s in samples], samples[0].tools)
            return [
                self.example(s.prompt, r, None, s.tools, s.prompt_text) for s, r in zip(samples, replies, strict=True)
            ]
        prompt, reply, is_good, tools, prompt_text = read_feedback(
            row, self.split != "predict", self.text.verbatim, trajectories=self.text.judges_every_turn
        )
        (reply,) = self.text.as_sampled(row, prompt, [reply], tools)
        return [self.example(prompt, reply, is_good, tools, prompt_text)]

    def example(self, prompt: Any, reply: Any, is_good: bool | None, tools: Any, prompt_text: str) -> Example:
        (sequences,) = self.text.continuations(prompt, [reply], tools)
        values = {"desirable": math.nan if is_good is None else is_good, "mismatched": [0] * len(sequences)}
        return Example(sequences, values, prompt_text)

    def with_other_example(self, example: Example, other: Example) -> Example:
        """Appends KTO's mismatched sequence: the prompt of `example`, then as much of the reply of `other` as fits."""
        first, other_first = example.sequences[0], other.sequences[0]
        prompt, reply = slice(int(first.supervised.argmax())), slice(int(other_first.supervised.argmax()), None)
        ids = np.r_[first.ids[prompt], other_first.ids[reply]][: self.text.max_length]
        mismatched = Tokens(ids, np.r_[first.supervised[prompt], other_first.supervised[reply]][: len(ids)])
        flags = [0] * len(example.sequences) + [1]
        return Example([*example.sequences, mismatched], {**example.values, "mismatched": flags}, example.prompt)

    def generation_prompt(self, row: Row) -> Prompt:
        return read_prompt(row, self.text.verbatim)

    def labels(self, example: Example) -> Iterable[str]:
        return () if self.split == "predict" else ["good" if np.all(example.values["desirable"]) else "bad"]

    def inspect_verdicts(self, example: Example) -> Iterable[tuple[bytes, object]]:
        return [(example.sequences[0].ids.tobytes(), label) for label in self.labels(example)]


class FeedbackCollator(TokenCollator):
    """Puts the examples' real replies first, in the examples' order, and any mismatched replies after them.

    A trajectory may have several sequences, and then only `mismatched` and `sequence_example` tell them apart.
    """


class FeedbackDM(BaseDM):
    """Replies that are each marked good or bad."""

    dataset_class = FeedbackDataset
    collator_class = FeedbackCollator
    models: ClassVar[tuple[str, ...]] = ("KTO", "SFT", "Distill")
    bundled_sample = "feedback"

    @staticmethod
    def best_sequences(example: Example) -> list[int]:
        """For `Needs.select`: returns the sequences of the example's real reply, or none if it is marked bad."""
        is_matched = np.ravel(example.values["mismatched"]) == 0
        return np.flatnonzero(is_matched & np.all(example.values["desirable"])).tolist()
