"""The DataModule for responses that are rated on several attributes, as in HelpSteer."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from datamodules.base import BaseDM
from datamodules.core.errors import DropRow
from datamodules.core.example import Column, Example
from datamodules.formats.column_names import Spellings
from datamodules.formats.supervised_rows import read_dialogue
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset
from packlight.errors import PacklightError


class RatingDataset(TaskDataset):
    fields = (*Spellings.PROMPT_FIELDS, *Spellings.COMPLETION, "text", *Spellings.UNFINISHED, "scores")
    value_columns = MappingProxyType({"ratings": Column(shape=(-1,))})

    def examples(self, row: Row) -> list[Example]:
        attributes = self.options.attributes
        ratings = [math.nan if self.split == "predict" else read_rating(row, name) for name in attributes]
        if self.split != "predict" and np.isnan(ratings).all():
            raise DropRow("no_rating", advice=where_ratings_go(attributes, row))
        prompt, response, tools, prompt_text = read_dialogue(row, drops_bad_replies=False)
        if prompt is None:
            sequences = [self.text.document(response)]
        elif isinstance(response, list):  # The last turn is the one that is rated.
            if not response:
                raise DropRow("no_response", prompt=prompt_text)
            sequences = self.text.replies([*prompt, *response[:-1]], response[-1:], tools)
        else:
            sequences = self.text.replies(prompt, [response], tools)
        return [Example(sequences, {"ratings": [ratings]}, prompt_text)]

    def weight(self, example: Example) -> int:
        return int(np.isfinite(example.values["ratings"]).sum())

    def check_examples(self) -> None:
        if self.split == "train":
            is_rated = np.zeros(len(self.options.attributes), bool)
            for index in range(len(self)):
                is_rated |= np.isfinite(self[index].values["ratings"]).ravel()
                if is_rated.all():
                    return
            missing = [name for name, found in zip(self.options.attributes, is_rated, strict=True) if not found]
            advice = where_ratings_go(missing, self.source_row(self[0].row))
            raise PacklightError(f"No training row has a rating of {missing[0]!r}. {advice}")

    def inspect_counts(self, example: Example) -> Mapping[str, Iterable[str]]:
        ratings = zip(self.options.attributes, np.ravel(example.values["ratings"]), strict=True)
        return {"ratings_given": [name for name, rating in ratings if np.isfinite(rating)]}


def read_rating(row: Row, name: str) -> float:
    """Reads a rating from the column `name`, or else from `scores`. A missing, empty or null rating is NaN."""
    for column in (name, f"{row.column_of('scores')}.{name}"):
        cell = row.within("scores", {"scores": row.cell(column)})  # `relabel` for `scores` then applies to any rating.
        value = cell.get("scores") if cell.has("scores") else "null"
        if value == value and str(value).strip().lower() != "null":  # pandas gives NaN for an empty cell.
            return row.as_number(name, value)
    return math.nan


def where_ratings_go(attributes: Sequence[str], row: Row) -> str:
    return (
        f"A rating of {' or '.join(map(repr, attributes))} must be in a column of that name, or under `scores`. The "
        f"columns are: {row.column_names()}. List the ones to learn in --data.attributes."
    )


class RatingDM(BaseDM):
    """Responses to prompts, each with a rating on several attributes."""

    dataset_class = RatingDataset
    models = ("Regression",)
    bundled_sample = "rating"

    def __init__(self, *args: Any, attributes: Sequence[str] = ("helpfulness", "correctness"), **kwargs: Any) -> None:
        """
        Args:
            attributes: The names of the ratings, each of which is a column or a key of `scores`.
        """
        if isinstance(attributes, str) or not 0 < len(attributes) == len(set(attributes)):
            raise PacklightError(f"attributes is {attributes!r}; it must be a list of different names, like [quality].")
        super().__init__(*args, **kwargs)
