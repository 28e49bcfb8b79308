"""Maths word problems whose answers end in a number."""

import re
from decimal import Decimal

from datamodules.base import BaseDM
from datamodules.batching.collator import Batch, TokenCollator
from datamodules.core.errors import BadRow
from datamodules.core.example import Example
from datamodules.reading.row import Row
from datamodules.supervised import TokenDataset

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    """The first number after `####` or, without that mark, the last number."""
    _, mark, after = text.replace("$", "").partition("####")
    numbers = NUMBER.findall(after)[:1] if mark else NUMBER.findall(text.replace("$", ""))[-1:]
    return Decimal(numbers[0].replace(",", "")) if numbers else None


def exact_match(generation: str, answer: str) -> bool:
    number = final_number(generation)
    return number is not None and number == final_number(answer)


def gold_answer(row: Row) -> str:
    if final_number(row.text("answer")) is None:
        raise BadRow("answer", "it has no final number to score against. End it like '#### 42'.")
    return row.text("answer")


class GSM8KDataset(TokenDataset):
    fields = ("question", "answer")

    def examples(self, row: Row) -> list[Example]:
        question = row.text("question")
        if self.split == "test":
            gold_answer(row)
        if self.split in ("test", "predict"):
            return [Example([self.text.prompt(question)], prompt=question)]
        return [Example(self.text.replies(question, [row.text("answer")]), prompt=question)]

    def generation_rewards(self, row: Row, completions: list[str]) -> list[float] | None:
        if not row.has("answer"):
            return None
        answer = gold_answer(row)
        return [int(exact_match(completion, answer)) for completion in completions]


class GSM8KCollator(TokenCollator):
    def extend(self, batch: Batch, examples: list[Example]) -> None:
        if self.dataset.split == "test":
            batch["answers"] = [self.dataset.source_row(row).text("answer") for row in batch["row"].tolist()]


class GSM8KDM(BaseDM):
    """Questions with worked answers; `test` generates and scores the final number."""

    dataset_class = GSM8KDataset
    collator_class = GSM8KCollator
    layouts = ("shared", "packed", "bucketed")
    models = ("SFT",)
    bundled_sample = "gsm8k"

    def generation_metrics(self, batch: Batch, generations: list[str]) -> dict[str, list[float]]:
        return {"exact_match": list(map(exact_match, generations, batch["answers"]))}
