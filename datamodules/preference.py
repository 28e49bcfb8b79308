"""Pairs of a chosen and a rejected reply, for DPO and reward models."""

import math
from os.path import commonprefix
from typing import ClassVar

import numpy as np

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.dataset import TaskDataset
from datamodules.errors import BadRow, DropRow, TooLong
from datamodules.example import Example
from datamodules.reading import messages
from datamodules.reading.messages import Message
from datamodules.reading.row import Row

_PROMPT = ("prompt", "conversations", "messages", "input")
_SIDES = (("chosen", "preferred_output"), ("rejected", "non_preferred_output"))
_REPLY_MARK = "\n\nAssistant:"
_DIFFERENT_PROMPTS = "its conversation differs from the chosen one before the last turn. Give both the same prompt."
_Pair = tuple[str | list[Message], list[str | Message]]


class PreferenceDataset(TaskDataset):
    fields: ClassVar[tuple[str, ...]] = (
        *_PROMPT,
        *_SIDES[0],
        *_SIDES[1],
        "instruction",
        "system",
        "tools",
        "margin",
        "chosen_logprob",
        "rejected_logprob",
    )
    stored: ClassVar[dict[str, str]] = {"reference_chosen": "chosen_logprob", "reference_rejected": "rejected_logprob"}
    """The batch key and the field of each log-prob that a row may bring."""

    def examples(self, row: Row) -> list[Example]:
        prompt, replies = self._pair(row)
        tools = messages.read_tools(row, "input.tools" if isinstance(row.get("input"), dict) else "tools")
        sequences = self.text.replies(messages.with_system(row, prompt), replies, tools)
        if self.split != "predict" and np.array_equal(sequences[0].ids, sequences[1].ids):
            differed = replies[0] != replies[1] and sequences[0].cut
            raise TooLong("identical_after_truncation") if differed else DropRow("identical_replies")
        values = {key: row.number(field, default=math.nan) for key, field in self.stored.items()}
        for key, field in self.stored.items():
            if values[key] > 0:
                raise BadRow(field, f"a log-prob cannot be above 0, found {values[key]}. Mend or remove it.")
        return [Example(sequences, {"margin": row.number("margin", default=0), **values}, messages.plain_text(prompt))]

    def longer_wins(self, example: Example) -> bool | None:
        chosen, rejected = (int(tokens.supervised.sum()) for tokens in example.sequences)
        return None if chosen == rejected else chosen > rejected

    def _pair(self, row: Row) -> _Pair:
        sides = [messages.read_text_or_messages(row, *names) for names in _SIDES]
        texts = [side for side in sides if isinstance(side, str) and side.lstrip().startswith("Human:")]
        if len(texts) == 2 and all(map(messages.parse_transcript, texts)) and _holds_prompt(row, texts[0]):
            return self._transcripts(texts)
        for (field, _), side in zip(_SIDES, sides, strict=True):
            if isinstance(side, list) and (not side or side[-1]["role"] != "assistant"):
                raise BadRow(field, "the last turn must be the assistant's reply.")
        history, other = ([] if isinstance(side, str) else side[:-1] for side in sides)
        if history != other:
            raise BadRow("rejected", _DIFFERENT_PROMPTS)
        replies = [side if isinstance(side, str) else side[-1] for side in sides]
        if any(message["role"] == "user" for message in history):
            return history, replies
        prompt = messages.read_prompt(row, *_PROMPT)
        is_cue = isinstance(prompt, str) and prompt.rstrip().endswith(_REPLY_MARK) and not self.text._verbatim
        if is_cue and (turns := messages.parse_transcript(str(prompt))[:-1]):
            prompt, replies = turns, [r.removeprefix(" ") if isinstance(r, str) else r for r in replies]
        return (messages.as_turns(prompt, "user") + history if history else prompt), replies

    def _transcripts(self, sides: list[str]) -> _Pair:
        # A reply may itself contain "Assistant:", so the replies begin at the last such turn that both sides reach.
        head = "".join(commonprefix(sides).rpartition(_REPLY_MARK)[:2])
        tails = [side[len(head) :] for side in sides]
        if not head or any("\n\nHuman:" in tail for tail in tails):
            raise BadRow("rejected", _DIFFERENT_PROMPTS)
        if self.text._verbatim:
            return head, [*tails]
        return messages.parse_transcript(head)[:-1], [tail.removeprefix(" ") for tail in tails]


def _holds_prompt(row: Row, transcript: str) -> bool:
    """Beside a prompt of its own, a transcript is a reply that happens to be a dialogue."""
    prompt = messages.read_prompt(row, *_PROMPT) if row.has(*_PROMPT, "instruction") else []
    return all(turn["content"].strip() in transcript for turn in messages.as_turns(prompt, "user"))


class PreferenceCollator(TokenCollator):
    """All chosen sequences, then all rejected ones, so `chunk(2)` of any per-sequence tensor gives the two sides."""


class PreferenceDM(BaseDM):
    """Pairs of a chosen and a rejected reply to one prompt."""

    dataset_class: ClassVar[type[TaskDataset]] = PreferenceDataset
    collator_class = PreferenceCollator
    layouts = ("shared", "packed", "bucketed")
    models: ClassVar[tuple[str, ...]] = ("DPO", "RewardModel")
    _sample = "preference"
