"""Step-by-step solutions with a label for each step."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import Batch, Collator, target_mask
from datamodules.dataset import TaskDataset
from datamodules.errors import BadRow, DropRow, PacklightError
from datamodules.example import Example
from datamodules.reading import prm800k
from datamodules.reading.row import Row, as_number, brief
from datamodules.text.truncation import clip, remove

_TEXT = ("input", "process")
_LABELS = ("labels", "value", "label")
_PROMPT = ("prompt", "question")
SOFT = -1
"""The class of a step whose label is a probability."""


class ProcessRewardDataset(TaskDataset):
    fields = (*_TEXT, *_LABELS, *_PROMPT, "completions")

    def examples(self, row: Row) -> list[Example]:
        problem, pieces, given = self._steps(row)
        if not pieces:
            raise DropRow("no_steps")
        if self.split == "predict":
            labels = [(math.nan, SOFT)] * len(pieces)
        else:
            given = self._given_labels(row) if given is None else given
            if len(given) != len(pieces):
                raise BadRow("labels", f"there are {len(given)} labels for {len(pieces)} steps. Give each step one.")
            labels = [self._label(value) for value in given]

        codec, limit = self.text._codec, self.text.max_length
        pieces = [self.text._escape(piece) + self.options.placeholder_token for piece in pieces]
        pieces[0] = self.text._opened(pieces[0])
        encoded = codec.encode("".join(pieces))
        tokens = encoded.tokens([])
        ends = np.array([encoded.span(end - 1, end)[1] for end in np.cumsum([len(piece) for piece in pieces]).tolist()])
        if ends[0] == 0 or (np.diff(ends) == 0).any():
            raise BadRow("input", "two steps end in the same token. Remove the empty step.")
        tokens.supervised[ends - 1] = True
        kept = max(1, int(np.sum(ends <= limit)))
        tokens = clip(tokens, ends[kept - 1])
        tokens = remove(tokens, bool(codec.bos) + np.arange(len(tokens) - limit))
        good, classes = zip(*labels[:kept], strict=True)
        return [Example([tokens], {"step_labels": good, "step_classes": classes}, problem)]

    def weight(self, example: Example) -> int:
        return int(example.sequences[0].supervised.sum())

    def labels(self, example: Example) -> Iterable[str]:
        return ["good" if good >= 0.5 else "bad" for good in np.ravel(example.values["step_labels"]) if good >= 0]

    def _steps(self, row: Row) -> tuple[str, list[str], list[Any] | None]:
        """The problem, the text before each placeholder, and the labels if the shape fixes them."""
        labels: list[Any] | None = None
        if prm800k.is_raw(row):
            problem, raw = prm800k.read(row)
            # A solution that was stopped ends with the mistake that stopped it.
            path = [step.taken or next((c for c in step.candidates if c.rating == -1), None) for step in raw]
            rated = [step for step in path if step and (step.rating is not None or self.split == "predict")]
            steps, labels = [step.text for step in rated], [step.rating != -1 for step in rated]
        elif row.has("completions"):
            problem = row.text(*_PROMPT)
            steps = [row._as_text("completions", step) for step in row.items("completions")]
        else:
            *pieces, tail = row.text(*_TEXT).split(self.options.placeholder_token)
            if tail.strip():
                row._notes.add("text_after_last_step_left_out")
            if not pieces:
                raise BadRow("input", f"no step ends in '{self.options.placeholder_token}'. Set placeholder_token.")
            problem = row.text(*_PROMPT) if row.has(*_PROMPT) else re.split(r"\s*Step:? 1\b|\n", pieces[0])[0]
            if problem not in pieces[0]:
                pieces[0] = f"{problem}\n{pieces[0]}"
            return problem, pieces, None
        return problem, [f"{'' if index else problem}\n{step} " for index, step in enumerate(steps)], labels

    def _given_labels(self, row: Row) -> list[Any]:
        text = row.get(*_LABELS)
        first, *later = row.text(*_TEXT).split(self.options.placeholder_token) if row.has(*_TEXT) else [""]
        if not (first and isinstance(text, str) and text.startswith(first[:20])):
            return row.items(*_LABELS)
        # Math-Shepherd: the same text, with a reward token in place of each placeholder.
        labels, at = [], 0
        for piece in [first, *later][:-1]:
            label = next((t for t in self.options.reward_tokens if text.startswith(piece + t, at)), None)
            if label is None:
                raise BadRow("label", "it must repeat 'input' with a reward token in place of each placeholder.")
            labels.append(label)
            at += len(piece + label)
        return labels

    def _label(self, value: Any) -> tuple[float, int]:
        """The probability that the step is good, and the index of its reward token."""
        tokens = list(self.options.reward_tokens)
        if isinstance(value, str) and value.strip() in tokens:
            return float(value.strip() == tokens[0]), tokens.index(value.strip())
        try:
            good = as_number("labels", value)
        except BadRow:
            good = math.nan
        if not 0 <= good <= 1:
            raise BadRow("labels", f"{brief(value)} is no label. Use one of {tokens}, a boolean or a number in [0, 1].")
        return good, {1.0: 0, 0.0: 1}.get(good, SOFT)


class ProcessRewardCollator(Collator):
    def extend(self, batch: Batch, examples: list[Example]) -> None:
        batch["step_classes"] = batch["step_classes"].long()
        if "input_ids" in batch:
            batch["step_mask"] = target_mask(batch)


class ProcessRewardDM(BaseDM):
    """Solutions in which every step is labelled good or bad."""

    dataset_class = ProcessRewardDataset
    collator_class = ProcessRewardCollator
    layouts = ("shared", "packed", "bucketed")
    models = ("ProcessRewardModel",)
    _sample = "process_reward"

    def __init__(
        self, *args: Any, placeholder_token: str = "ки", reward_tokens: Sequence[str] = ("+", "-"), **kwargs: Any
    ) -> None:
        """
        Args:
            placeholder_token: The text that ends each step; it may be several tokens.
            reward_tokens: The tokens whose logits score a step: the good one, the bad one, and any others.
        """
        if not placeholder_token.strip() or len(set(reward_tokens)) < max(2, len(reward_tokens)):
            raise PacklightError("Give a placeholder_token that is not blank, and two or more different reward_tokens.")
        super().__init__(*args, **kwargs)

    @property
    def reward_token_ids(self) -> list[int]:
        """The id of each of `reward_tokens`."""
        encoded = {token: self._text._codec.encode(token).ids for token in self._options.reward_tokens}
        ids = [
            int(own[0]) if len(own) == 1 else self.tokenizer.get_vocab().get(token) for token, own in encoded.items()
        ]
        if None in ids or len(set(ids)) < len(ids):
            raise PacklightError(f"Each of reward_tokens {list(encoded)} must be one token of its own. Choose others.")
        return ids
