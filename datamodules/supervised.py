"""Conversations and prompt-completion rows, for supervised fine-tuning."""

from typing import Any, ClassVar, Literal

from datamodules.base import BaseDM
from datamodules.batching.collator import Collator, TokenCollator
from datamodules.dataset import TaskDataset
from datamodules.errors import DropRow, check_choice
from datamodules.example import Example
from datamodules.reading import messages
from datamodules.reading.row import Row

_CONVERSATION = ("messages", "conversations")
_COMPLETION = ("completion", "output", "response")


class TokenDataset(TaskDataset):
    """For tasks whose loss is a mean over target tokens."""

    def weight(self, example: Example) -> int:
        return sum(int(tokens.supervised.sum()) for tokens in example.sequences)


class SupervisedDataset(TokenDataset):
    fields = (*_CONVERSATION, "prompt", "instruction", "input", *_COMPLETION, "system", "tools")

    def examples(self, row: Row) -> list[Example]:
        tools = messages.read_tools(row)
        parts = ("prompt", "instruction", *_COMPLETION)
        is_conversation = row.get(*parts) is None or (row.has(*_CONVERSATION) and not row._columns.keys() & parts)
        prompt = messages.with_system(
            row, messages.read_messages(row, *_CONVERSATION) if is_conversation else messages.read_prompt(row, "prompt")
        )
        if self.split == "predict":
            while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
                prompt = prompt[:-1]
            if prompt == []:
                raise DropRow("no_prompt")
            return [Example([self.text.prompt(prompt, tools)])]

        context = messages.as_turns(prompt, "user")
        if is_conversation:
            turns = context
            replies = [index for index, message in enumerate(turns) if message["role"] == "assistant"] or [0]
            context, untrained = turns[: replies[0]], replies[-1] if self.options.train_on == "last" else 0
        else:
            completion = messages.read_text_or_messages(row, *_COMPLETION)
            if isinstance(completion, str):
                return [Example(self.text.replies(prompt, [completion], tools), prompt=messages.plain_text(prompt))]
            turns = context + completion
            untrained = len(turns) - 1 if self.options.train_on == "last" else len(context)
        turns = [{**m, "weight": 0} if i < untrained and m["role"] == "assistant" else m for i, m in enumerate(turns)]
        return [Example(self.text.conversation(turns, tools), prompt=messages.plain_text(context))]


class SupervisedDM(BaseDM):
    """Conversations, prompt-completion rows or Alpaca rows, trained on the assistant's turns."""

    dataset_class = SupervisedDataset
    collator_class: ClassVar[type[Collator]] = TokenCollator
    layouts = ("shared", "packed", "bucketed")
    models = ("SFT",)
    _sample = "supervised"
    _generation_splits = ("predict",)

    def __init__(self, *args: Any, train_on: Literal["all", "last"] = "all", **kwargs: Any) -> None:
        """
        Args:
            train_on: Whether every assistant turn of a conversation is trained, or only the last.
        """
        check_choice("train_on", train_on, ("all", "last"))
        super().__init__(*args, **kwargs)
