"""The DataModule for process reward models: step-by-step solutions with a label for each step."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import Collator, target_mask
from datamodules.core.errors import BadRow, DropRow
from datamodules.core.example import Example
from datamodules.formats.column_names import Spellings
from datamodules.formats.prm800k import read_prm800k
from datamodules.formats.prompts import as_plain_texts, context_as_text
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset
from packlight.batches import Batch
from packlight.errors import PacklightError

SOFT = -1
"""The class of a step whose label is a probability."""
NO_MISTAKE = ("n/a", "na", "none", "null")
SEVERAL_OUTCOMES = 5
"""If this many rows have the label 1, and all others -1, the labels probably judge whole solutions."""
MANY_MISTAKES = 30
"""If this many solutions go wrong and none does so at step 0, the steps are probably counted from 1."""


class ProcessRewardDataset(TaskDataset):
    fields = (
        *Spellings.STEP_TEXT,
        *Spellings.STEP_LABELS,
        "outcome",
        *Spellings.STEP_PROBLEM,
        *Spellings.STEPS,
        *Spellings.CONTEXT,
    )
    token_values = ("step_labels", "step_classes")

    def examples(self, row: Row) -> list[Example]:
        placeholder, reward_tokens = self.options.placeholder_token, list(self.options.reward_tokens)
        problem, pieces, given = read_steps(row, placeholder, labelled=self.split != "predict")
        if not pieces:
            raise DropRow("no_steps")
        if self.split == "predict":
            labels = [(math.nan, SOFT)] * len(pieces)
        else:
            if given is None and (row.maps("outcome") or (row.has("outcome") and not row.has(*Spellings.STEP_LABELS))):
                outcome = row.label("outcome")
                given = [False if str(outcome).strip() in ("-1", "-1.0") else outcome] * len(pieces)
            if given is None and not row.has(*Spellings.STEP_LABELS) and any(map(row.spelling, Spellings.FIRST_ERROR)):
                given = [True] * len(pieces)  # An index that is left empty says that no step is wrong.
            given = read_labels(row, placeholder, reward_tokens) if given is None else given
            if not isinstance(given, list):
                given = up_to_first_mistake(row, given, len(pieces), self.options.first_step)
                pieces = pieces[: len(given)]
            if len(given) != len(pieces):
                raise BadRow("labels", f"there are {len(given)} labels for {len(pieces)} steps. Give each step one.")
            labels = [parse_label(row, value, reward_tokens) for value in given]

        text, limit = self.text, self.text.max_length
        if not problem.strip():
            row.note("empty_prompt")
        context = context_as_text(row, problem)
        pieces[0] = context + pieces[0]
        pieces = [text.escape(piece) + placeholder for piece in pieces]
        pieces[0] = text.bos + pieces[0].removeprefix(text.bos)
        encoded = text.encode("".join(pieces))
        tokens = encoded.tokens([])
        ends = np.array([encoded.span(end - 1, end)[1] for end in np.cumsum([len(piece) for piece in pieces]).tolist()])
        if ends[0] == 0 or (np.diff(ends) == 0).any():
            raise BadRow("input", "two steps end in the same token. Remove the empty step.")
        tokens.supervised[ends - 1] = True
        # Whole last steps are cut. If even the first step is too long, the oldest text after BOS is cut too.
        kept = max(1, int(np.sum(ends <= limit)))
        tokens = tokens.clipped(ends[kept - 1])
        tokens = tokens.without(bool(text.bos) + np.arange(len(tokens) - limit))
        good, classes = zip(*labels[:kept], strict=True)
        return [Example([tokens], {"step_labels": good, "step_classes": classes}, problem, context=context)]

    @classmethod
    def row_of_answer(cls, answer: dict[str, Any]) -> dict[str, Any]:
        """Turns an answer into a row of steps: one for each line of a text, or for each item of a list of strings."""
        row = as_plain_texts(answer)
        if isinstance(answer["prompt"], list) and isinstance(row["prompt"], str):
            row["prompt"] = row["prompt"].removesuffix("\n")  # The first step begins a new line.
        steps = row.pop("completion")
        return {"completions": list(filter(str.strip, steps.splitlines())) if isinstance(steps, str) else steps, **row}

    def weight(self, example: Example) -> int:
        return int(example.sequences[0].supervised.sum())

    def labels(self, example: Example) -> Iterable[str]:
        return ["good" if good >= 0.5 else "bad" for good in np.ravel(example.values["step_labels"]) if good >= 0]


Steps = tuple[str, list[str], list[Any] | None]
"""The problem, the text before each placeholder, and the labels if the row's format stores them with its steps."""


def read_steps(row: Row, placeholder: str, labelled: bool) -> Steps:
    """Reads a row's steps, trying in turn raw PRM800K, a list of steps, and one text with a placeholder after each."""
    if prm800k := read_prm800k(row):
        problem, raw = prm800k
        # A solution that was stopped ends with the mistake that stopped it.
        path = [step.taken or next((c for c in step.candidates if c.rating == -1), None) for step in raw]
        rated = [step for step in path if step and (step.rating is not None or not labelled)]
        return problem, pieces_of(problem, [step.text for step in rated]), [step.rating != -1 for step in rated]
    if row.has("completions") or (row.has(*Spellings.STEPS) and placeholder not in str(row.get(*Spellings.STEP_TEXT))):
        return listed_steps(row)
    return steps_in_text(row, placeholder)


def listed_steps(row: Row) -> Steps:
    problem = row.text(*Spellings.STEP_PROBLEM, "input")
    if not row.has("completions") and row.has("input") and (passage := row.text("input")) not in problem:
        problem = f"{passage}\n\n{problem}"  # The search for placeholders marked `input` as read, so use it.
    return problem, pieces_of(problem, [row.as_text("completions", step) for step in row.items(*Spellings.STEPS)]), None


def steps_in_text(row: Row, placeholder: str) -> Steps:
    *pieces, tail = row.text(*Spellings.STEP_TEXT).split(placeholder)
    if tail.strip():
        row.note("text_after_last_step_left_out")
    if not pieces:
        raise BadRow("input", f"no step ends in '{placeholder}'. Set placeholder_token.")
    has_problem = row.has(*Spellings.STEP_PROBLEM)
    problem = row.text(*Spellings.STEP_PROBLEM) if has_problem else re.split(r"\s*Step:? 1\b|\n", pieces[0])[0]
    if problem not in pieces[0]:
        pieces[0] = f"{problem}\n{pieces[0]}"
    return problem, pieces, None


def pieces_of(problem: str, steps: list[str]) -> list[str]:
    return [f"{'' if index else problem}\n{step} " for index, step in enumerate(steps)]


def read_labels(row: Row, placeholder: str, reward_tokens: list[str]) -> Any:
    """Returns the steps' labels as the row has them: a list, or the index of the first wrong step."""
    text = row.get(*Spellings.STEP_LABELS)
    whole = row.get(*Spellings.STEP_TEXT) if isinstance(text, str) and not text.startswith("[") else None
    first, *later = whole.split(placeholder) if isinstance(whole, str) else [""]
    if not (later and first and text.startswith(first[:20])):
        return row.label(*Spellings.STEP_LABELS)
    # Math-Shepherd's label repeats the text, with a reward token in place of each placeholder.
    labels, at = [], 0
    for piece in [first, *later][:-1]:
        label = next((t for t in reward_tokens if text.startswith(piece + t, at)), None)
        if label is None:
            raise BadRow("label", "it must repeat 'input' with a reward token in place of each placeholder.")
        labels.append(label)
        at += len(piece + label)
    return labels


def up_to_first_mistake(row: Row, value: Any, steps: int, first_step: int | None) -> list[bool]:
    """Returns the labels up to the first wrong step. `value` is that step's index, or -1 if no step is wrong."""
    index, spelled = math.nan, str(value).strip().lower()
    with suppress(BadRow):
        index = (
            -1
            if spelled in NO_MISTAKE
            else math.nan
            if spelled in ("true", "false")
            else row.as_number("labels", value)
        )
    field, column, written = row.locate(*Spellings.STEP_LABELS)
    as_outcome = f"If it says whether the whole solution is right, give --data.columns '{{outcome: {column}}}'."
    from_one = "If steps count from 1, give --data.first_step 1, and otherwise --data.first_step 0."
    row.signs.update(["an index of 0"] * (index == 0), ["no outcome"] * (index not in (0, 1)))
    row.signs.update(["no signed outcome"] * (index not in (-1, 1)))
    if first_step is None and field not in Spellings.FIRST_ERROR:
        as_index = f"If it is the index of the first wrong step, give --data.columns '{{first_error: {column}}}'."
        row.doubt(f"its {column} is 0 or 1, as in all rows. {as_outcome} {as_index}", unless="no outcome")
        if index == 1:
            problem = f"its {column} is 1 or -1, as in all rows. {as_outcome} {as_index}"
            row.doubt(problem, unless="no signed outcome", rows=SEVERAL_OUTCOMES)
    if first_step is None and (index > 0 or str(written).strip().lower() in NO_MISTAKE):
        problem = f"no row's {column} is 0, so its steps seem to count from 1. {from_one}"
        row.doubt(problem, unless="an index of 0", rows=MANY_MISTAKES if index > 0 else 1)
    index = max(-1, index - 1) if first_step and index >= 0 else index
    if index not in range(-1, steps):
        raise BadRow(
            "labels",
            f"found {value!r:.60}. Give a list with a label for each of the {steps} steps, or the index of the first "
            f"wrong step, or -1 if there is none. {from_one if index == steps else as_outcome}",
        )
    row.note("label_read_as_index_of_first_wrong_step")
    if 0 <= index < steps - 1:
        row.note("steps_after_the_first_mistake_left_out")
    return [True] * steps if index == -1 else [True] * int(index) + [False]


def parse_label(row: Row, value: Any, tokens: list[str]) -> tuple[float, int]:
    """Returns the probability that the step is good, and the index of its reward token."""
    if isinstance(value, str) and value.strip() in tokens:
        return float(value.strip() == tokens[0]), tokens.index(value.strip())
    try:
        good = row.as_number("labels", value)
    except BadRow:
        good = float(Spellings.BOOLEANS.get(str(value).strip().lower(), math.nan))
    if not 0 <= good <= 1:
        remedy = f"Use one of {tokens}, a boolean or a number in [0, 1], or translate it with --data.relabel."
        raise BadRow("labels", f"{value!r:.60} is no label. {remedy}")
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
    models = ("ProcessRewardModel",)
    bundled_sample = "process_reward"
    uses_chat_template = False
    non_scoring_options = ("first_step",)

    def __init__(
        self,
        *args: Any,
        placeholder_token: str = "ки",
        reward_tokens: Sequence[str] = ("+", "-"),
        first_step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            placeholder_token: The text that ends each step; it may be several tokens.
            reward_tokens: The tokens whose logits score a step: the good one, the bad one, and any others.
            first_step: Whether the index of a wrong step counts from 0 or from 1; by default from 0, unless in doubt.
        """
        if first_step not in (None, 0, 1):
            raise PacklightError(f"first_step is {first_step}; it must be 0 or 1.")
        if not placeholder_token.strip() or len(set(reward_tokens)) < max(2, len(reward_tokens)):
            raise PacklightError("Give a placeholder_token that is not blank, and two or more different reward_tokens.")
        super().__init__(*args, **kwargs)

    @property
    def reward_token_ids(self) -> list[int]:
        """The id of each of `reward_tokens`."""
        encoded = {
            token: self.tokenizer.encode(token, add_special_tokens=False) for token in self.hparams.reward_tokens
        }
        ids = [
            tokens[0] if len(tokens) == 1 else self.tokenizer.get_vocab().get(token)
            for token, tokens in encoded.items()
        ]
        if None in ids or len(set(ids)) < len(ids):
            raise PacklightError(f"Each of reward_tokens {list(encoded)} must be one token of its own. Choose others.")
        return ids
