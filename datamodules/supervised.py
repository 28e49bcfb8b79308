"""The DataModule for supervised fine-tuning on conversations and prompt-completion rows."""

import re
from typing import Any, ClassVar, Literal

from datamodules.base import BaseDM
from datamodules.batching.collator import Collator, TokenCollator
from datamodules.core.errors import DropRow
from datamodules.core.example import Example
from datamodules.formats.column_names import Spellings
from datamodules.formats.prompts import Prompt
from datamodules.formats.supervised_rows import read_dialogue
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset
from packlight.errors import check_choice

THINK_TAGS = re.compile("</?think>")


class TokenDataset(TaskDataset):
    """The base for tasks whose loss is a mean over targets, and not over examples."""

    def weight(self, example: Example) -> int:
        return sum(int(tokens.supervised.sum()) for tokens in example.sequences)

    def drop_if_blank(self, replies: Any, prompt: str) -> None:
        """Drops a row whose `replies` (a string, a message or turns) are blank, as they teach only the stop token."""
        turns = replies if isinstance(replies, list) else [replies]
        turns = [{"role": "assistant", "content": turn} if isinstance(turn, str) else turn for turn in turns]
        trained = [turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
        has_content = (
            THINK_TAGS.sub("", turn["content"]).strip() or turn.keys() & {"tool_calls", "reasoning_content"}
            for turn in trained
        )
        if trained and not any(has_content):
            raise DropRow("blank_reply", prompt=prompt)


class SupervisedDataset(TokenDataset):
    fields = (*Spellings.PROMPT_FIELDS, *Spellings.COMPLETION, "text", *Spellings.THUMB, *Spellings.UNFINISHED)

    def examples(self, row: Row) -> list[Example]:
        prompt, completion, tools, prompt_text = read_dialogue(row, labelled=self.split != "predict")
        if self.split == "predict":
            if prompt is None or prompt == []:
                raise DropRow("no_prompt")
            sequences = [self.text.prompt(prompt, tools)]
        elif prompt is None:
            sequences = self.text.plain(str(completion))
        elif not isinstance(completion, list):
            self.drop_if_blank(completion, prompt_text)
            sequences = self.text.replies(prompt, [completion], tools)
        else:
            turns: list[Any] = [*prompt, *completion]
            first_trained = len(turns) - 1 if self.options.train_on == "last" else len(prompt)
            self.drop_if_blank(turns[first_trained:], prompt_text)
            sequences = self.text.conversation(turns, tools, context=first_trained)
        return [Example(sequences, prompt=prompt_text)]

    def generation_prompt(self, row: Row) -> Prompt:
        prompt, _, tools, _ = read_dialogue(row, labelled=False)
        return Prompt([] if prompt is None else prompt, tools)


class SupervisedDM(BaseDM):
    """Conversations, prompts with completions, or plain texts, to imitate."""

    dataset_class = SupervisedDataset
    collator_class: ClassVar[type[Collator]] = TokenCollator
    models = ("SFT", "Distill")
    bundled_sample = "supervised"

    def __init__(self, *args: Any, train_on: Literal["all", "last"] = "all", **kwargs: Any) -> None:
        """
        Args:
            train_on: Whether every assistant turn of a conversation is trained, or only the last.
        """
        check_choice("train_on", train_on, ("all", "last"))
        super().__init__(*args, **kwargs)
