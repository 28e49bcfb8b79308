"""The DataModule for groups of scored answers to one prompt: rankings, rollouts with rewards, and agent runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.core.errors import BadRow, DropRow, TooLong
from datamodules.core.example import Column, Example, Tokens
from datamodules.formats.column_names import Spellings
from datamodules.formats.prompts import Prompt
from datamodules.formats.scored_answers import read_answers, read_prompt
from datamodules.preference import comparison
from datamodules.sources.row import Row
from datamodules.store.task_dataset import MultiRowDataset
from packlight.batches import Batch
from packlight.errors import PacklightError, check_at_least

TOO_LARGE = "That usually means a wrong column or group_by. If the size is right, raise --data.max_group_size."
ALL_TIED = (
    "A group needs two answers with different scores. Check that the scores vary, and that the rows of a group have "
    "the same prompt, or the same value in the --data.group_by column."
)


class GroupDataset(MultiRowDataset):
    """Makes one example of each group, with answers in input order. Each sequence has an `answer` index and `score`."""

    fields = (
        *Spellings.PROMPT_FIELDS,
        *Spellings.LISTS,
        *Spellings.COMPLETION,
        *Spellings.CHOSEN,
        *Spellings.REJECTED,
        "text",
        *Spellings.SCORES,
        *Spellings.UNFINISHED,
        *Spellings.SAMPLED,
    )
    value_columns = MappingProxyType(
        {"sampled_logprobs": Column("target", fill=np.nan), "temperature": Column("sequence", fill=1)}
    )
    sequence_values = ("answer", "score")
    superseded_fields = (*Spellings.SCORES, *(f"{name}.{key}" for name in Spellings.LISTS for key in Spellings.SCORES))

    def read(self, row: Row) -> Any:
        options = self.options
        most = None if self.split == "predict" else options.max_group_size
        return read_answers(row, self.split != "predict", self.text.verbatim, options.group_by, options.ordered, most)

    def group_key(self, row: Row) -> str | None:
        return self.read(row).group

    def check_group_size(self, row: Row, rows: int) -> None:
        if self.split != "predict" and rows > (limit := self.options.max_group_size):
            read = self.read(row)
            prompt = "the same prompt" if read.answers[0].prompt_text.strip() else "a blank prompt"
            name = f"{read.group:.80}" if self.options.group_by else prompt
            raise PacklightError(
                f"{rows} rows have {name} (first: {row.place}); max_group_size is {limit}. {TOO_LARGE}"
            )

    def read_member(self, row: Row) -> list[Any]:
        first, *_ = answers = self.read(row).answers
        replies = self.text.as_sampled(row, first.prompt, [answer.reply for answer in answers], first.tools)
        return [answer.with_reply(reply) for answer, reply in zip(answers, replies, strict=True)]

    def member_prompt(self, member: list[Any]) -> str:
        return member[0].prompt_text

    def combine(self, members: list[list[Any]]) -> tuple[Example, list[int]]:
        answers = [answer for member in members for answer in member]
        if len({answer.is_ranked for answer in answers if not np.isnan(answer.score)}) > 1:
            raise BadRow("rank", "some rows have a rank and others a score. Give all the same, or use --data.where.")
        if self.split != "predict" and 1 < len(members) < len(answers) and np.isnan([a.score for a in answers]).all():
            raise BadRow(
                "group_by",
                "several lists are each ordered, and nothing says how they compare. Give --data.group_by null, which "
                "makes each list a group.",
            )
        scores, by_answer = self.scores([answer.score for answer in answers]), self.sequences(answers)
        if (
            self.split != "predict"
            and len({b"".join(t.ids.tobytes() for t in sequences) for sequences in by_answer}) == 1
        ):
            differed = by_answer[0][-1].cut and any(answer.reply != answers[0].reply for answer in answers)
            raise TooLong("identical_after_truncation") if differed else DropRow("identical_replies")
        numbers = np.repeat(np.arange(len(answers)), [len(sequences) for sequences in by_answer])
        joined = [tokens for sequences in by_answer for tokens in sequences]
        values = {"answer": numbers, "score": scores[numbers], **self.text.sampled_values(joined)}
        example = Example(joined, values, answers[0].prompt_text)
        answer_member = np.repeat(np.arange(len(members)), [len(member) for member in members])
        return example, np.bincount(answer_member[numbers]).tolist()

    def scores(self, given: list[float]) -> NDArray[np.float32]:
        """Returns a group's scores, checking that they can be learned from. `predict` checks nothing, and has NaN."""
        scores = np.array(given, np.float32)
        if self.split == "predict":
            return scores
        if len(scores) > (limit := self.options.max_group_size):
            raise BadRow("completions", f"the group has {len(scores)} answers; max_group_size is {limit}. {TOO_LARGE}")
        if np.isnan(scores).all():  # The answers are listed best first.
            scores = -np.arange(len(scores), dtype=np.float32)
        if np.isnan(scores).any():
            raise BadRow("score", "only some rows of its group have one. Give all of them a score, or none.")
        if scores.min() == scores.max():
            raise DropRow("no_preference", advice=ALL_TIED, is_ordinary=len(scores) > 1)
        return scores

    def sequences(self, answers: list[Any]) -> list[list[Tokens]]:
        """Returns each answer's sequences. Answers to one prompt are truncated together, so the prompts stay equal."""
        by_prompt: dict[str, list[int]] = defaultdict(list)
        for number, answer in enumerate(answers):
            by_prompt[repr((answer.prompt, answer.tools))].append(number)
        found: dict[int, list[Tokens]] = {}
        for numbers in by_prompt.values():
            first, replies = answers[numbers[0]], [answers[number].reply for number in numbers]
            found.update(zip(numbers, self.text.continuations(first.prompt, replies, first.tools), strict=True))
        return [found[number] for number in range(len(answers))]

    def row_result(self, row: Row, example: Example, sequences: range, result: dict[str, Any]) -> dict[str, Any]:
        first, last = np.asarray(example.values["answer"], np.int64)[[sequences[0], sequences[-1]]].tolist()
        is_list = self.read(row).is_list
        line: dict[str, Any] = {}
        for name, value in result.items():
            if name in ("rewards", "logprobs"):
                line |= {name: value[first : last + 1]} if is_list else {name.removesuffix("s"): value[first]}
            elif name == "best":
                is_here = first <= value <= last
                line[name] = (value - first if is_here else None) if is_list else is_here
            else:
                line[name] = value
        return line

    def generation_prompt(self, row: Row) -> Prompt:
        return read_prompt(row, self.text.verbatim, trajectories=True)

    def longer_wins(self, example: Example) -> list[bool]:
        targets = [np.count_nonzero(tokens.supervised) for tokens in example.sequences]
        lengths = np.bincount(np.asarray(example.values["answer"], np.int64), targets)
        better, worse = lengths[ordered_pairs(answers_of(example)[1])].T
        return (better > worse)[better != worse].tolist()

    def inspect_counts(self, example: Example) -> Mapping[str, Iterable[str]]:
        scores = answers_of(example)[1]
        ordered, tied = len(ordered_pairs(scores)), int(np.triu(scores[:, None] == scores, 1).sum())
        return {"group_sizes": [str(len(scores))], "pairs_of_answers": ["ordered"] * ordered + ["tied"] * tied}

    def inspect_verdicts(self, example: Example) -> Iterable[tuple[bytes, object]]:
        numbers, scores = answers_of(example)
        last = dict(zip(numbers.tolist(), example.sequences, strict=True))
        return [comparison(last[better], last[worse]) for better, worse in ordered_pairs(scores).tolist()]


def answers_of(example: Example) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Returns each sequence's answer and each answer's score. Answers are renumbered, as a model may drop some."""
    _, firsts, numbers = np.unique(example.values["answer"], return_index=True, return_inverse=True)
    return numbers, np.asarray(example.values["score"], np.float32)[firsts]


def ordered_pairs(scores: NDArray[np.float32]) -> NDArray[np.int64]:
    """Returns the indices of the better and the worse answer of each pair with different scores, [pairs, 2]."""
    return np.argwhere(scores[:, None] > scores)


class GroupCollator(TokenCollator):
    """Numbers the answers through the batch, group by group, and lists the pairs in which one beats another."""

    def extend(self, batch: Batch, examples: list[Example]) -> None:
        numbers, scores = zip(*map(answers_of, examples), strict=True)
        sizes = [len(group) for group in scores]
        starts = np.cumsum(sizes) - sizes
        sequence_answer = np.empty(len(batch["sequence_example"]), np.int64)
        by_example = batch["sequence_example"].numpy().argsort(kind="stable")
        sequence_answer[by_example] = np.concatenate([group + at for group, at in zip(numbers, starts, strict=True)])
        arrays = {
            "sequence_answer": sequence_answer,
            "answer_example": np.repeat(np.arange(len(examples)), sizes),
            "answer_scores": np.concatenate(scores),
            "ordered_pairs": np.concatenate(
                [ordered_pairs(group) + at for group, at in zip(scores, starts, strict=True)]
            ),
        }
        del batch["answer"], batch["score"]
        batch.update({name: torch.from_numpy(array) for name, array in arrays.items()})


class GroupDM(BaseDM):
    """Several scored or ranked answers to one prompt, or agent runs with rewards."""

    dataset_class = GroupDataset
    collator_class = GroupCollator
    models: ClassVar[tuple[str, ...]] = ("DPO", "RewardModel", "GRPO", "INPO", "SFT", "Distill")
    bundled_sample = "group"
    non_scoring_options = ("group_by", "ordered", "max_group_size")

    def __init__(
        self, *args: Any, group_by: str | None = None, ordered: bool = False, max_group_size: int = 64, **kwargs: Any
    ) -> None:
        """
        Args:
            group_by: The column whose value says which rows are one group; by default rows with the same prompt are.
            ordered: Take completions that have no scores as listed best first.
            max_group_size: A group with more answers is refused, except in `predict`.
        """
        check_at_least(2, max_group_size=max_group_size)
        super().__init__(*args, **kwargs)

    @staticmethod
    def best_sequences(example: Example) -> list[int]:
        """For `Needs.select`: returns the sequences of the top-scoring answers, or all sequences if none is scored."""
        scores = np.asarray(example.values["score"])
        return np.flatnonzero(~(scores < scores.max())).tolist()
