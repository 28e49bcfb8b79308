"""Single replies with a thumb up or down, for KTO."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.core.errors import check_choice
from datamodules.core.example import Example, Tokens
from datamodules.formats.answers import read_feedback, read_prompt
from datamodules.formats.context import Prompt
from datamodules.formats.spellings import Spellings
from datamodules.sources.row import Row
from datamodules.store.dataset import TaskDataset


class FeedbackDataset(TaskDataset):
    recorded_fields = (*Spellings.UNFINISHED, *Spellings.SAMPLED)
    fields = (*Spellings.PROMPT_FIELDS, *Spellings.COMPLETION, "completions", *Spellings.THUMB, *recorded_fields)
    sequence_values = ("mismatched",)

    def examples(self, row: Row) -> list[Example]:
        prompt, reply, is_good, tools, prompt_text = read_feedback(
            row, self.split != "predict", self.text.verbatim, trajectories=self.options.judged == "completion"
        )
        (sequences,) = self.text.continuations(prompt, self.text.as_sampled(row, prompt, [reply], tools), tools)
        values = {"desirable": math.nan if is_good is None else is_good, "mismatched": [0] * len(sequences)}
        return [Example(sequences, values, prompt_text)]

    def with_other_example(self, example: Example, other: Example) -> Example:
        """Adds a last sequence: this example's prompt, and as much of the other one's reply as fits behind it."""
        first, theirs = example.sequences[0], other.sequences[0]
        prompt, reply = slice(int(first.supervised.argmax())), slice(int(theirs.supervised.argmax()), None)
        ids = np.r_[first.ids[prompt], theirs.ids[reply]][: self.text.max_length]
        mismatched = Tokens(ids, np.r_[first.supervised[prompt], theirs.supervised[reply]][: len(ids)])
        flags = [0] * len(example.sequences) + [1]
        return Example([*example.sequences, mismatched], {**example.values, "mismatched": flags}, example.prompt)

    def generation_prompt(self, row: Row) -> Prompt:
        return read_prompt(row, self.text.verbatim)

    def labels(self, example: Example) -> Iterable[str]:
        return () if self.split == "predict" else ["good" if np.all(example.values["desirable"]) else "bad"]

    def inspect_verdicts(self, example: Example) -> Iterable[tuple[bytes, object]]:
        return [(example.sequences[0].ids.tobytes(), label) for label in self.labels(example)]


class FeedbackCollator(TokenCollator):
    """Puts the examples' own replies first, in the examples' order, and any mismatched replies after them.

    A trajectory may have several sequences, and then only `mismatched` and `sequence_example` tell them apart.
    """


class FeedbackDM(BaseDM):
    """Replies that are each marked good or bad."""

    dataset_class = FeedbackDataset
    collator_class = FeedbackCollator
    models: ClassVar[tuple[str, ...]] = ("KTO", "SFT", "Distill")
    bundled_sample = "feedback"

    def __init__(self, *args: Any, judged: Literal["completion", "last_turn"] = "completion", **kwargs: Any) -> None:
        """
        Args:
            judged: Whether a thumb is for every assistant turn of an agent's completion, or only for the last.
        """
        check_choice("judged", judged, ("completion", "last_turn"))
        super().__init__(*args, **kwargs)

    @staticmethod
    def best_sequences(example: Example) -> list[int]:
        """For `Needs.select`: the example's own reply, unless it is marked bad."""
        is_own = np.ravel(example.values["mismatched"]) == 0
        return np.flatnonzero(is_own & np.all(example.values["desirable"])).tolist()
