"""Reads any task's rows as prompts to generate from, and turns the samples into lines that `GroupDM` takes."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from datamodules.core.errors import DropRow
from datamodules.core.example import Example, Tokens
from datamodules.formats.column_names import Spellings
from datamodules.formats.images import as_written
from datamodules.formats.message_types import PromptText, as_dicts, as_turns, as_typed, plain_text
from datamodules.formats.prompts import Prompt
from datamodules.preparing.prompt_for_generation import PromptFinder
from datamodules.sources.row import Row
from datamodules.store.task_dataset import MultiRowDataset, TaskDataset
from datamodules.text.text_encoder import TextEncoder
from packlight.errors import PacklightError


class PromptDataset(MultiRowDataset):
    """Gives one prompt for each row. Its options are `task`, a dataset class, and that class's `task_options`."""

    superseded_fields = (
        "completions",
        "logprobs",
        "best",
        *Spellings.SCORES,
        *Spellings.UNFINISHED,
        *Spellings.SAMPLED,
    )

    def __init__(self, text: TextEncoder, options: SimpleNamespace, split: str) -> None:
        super().__init__(text, options, split)
        self._task: TaskDataset = options.task(text, SimpleNamespace(**options.task_options), split)
        self.fields = self._task.fields  # type: ignore[misc]
        self._finder = PromptFinder(self._task)

    def group_key(self, row: Row) -> None:
        return None

    def read_member(self, row: Row) -> Example:
        content, tools, ids = self._prompt(row)
        self._task.generation_rewards(row, [])  # A row that cannot be scored is rejected before any sampling.
        if content == [] or ids == []:
            raise DropRow("no_prompt")
        if ids is None:
            turns = as_turns(as_typed(content), "user")
            return Example([self.text.prompt(content, tools)], prompt=PromptText(plain_text(turns), turns))
        tokens = Tokens(np.array(ids), np.zeros(len(ids), np.bool_)).without(range(len(ids) - self.text.prompt_limit))
        return Example([tokens], prompt=str(ids))

    def combine(self, members: list[Example]) -> tuple[Example, list[int]]:
        return members[0], [1]

    def row_result(self, row: Row, example: Example, sequences: range, result: dict[str, Any]) -> dict[str, Any]:
        prompt, written = self._prompt(row), row.peek_cell("prompt")
        if isinstance(prompt.content, list):
            turns = [replace(m, weight=1, continued=False, template_kwargs=None) for m in as_typed(prompt.content)]
            prompt = prompt._replace(content=as_dicts(turns))
        rewards = self._task.generation_rewards(row, result["completions"])
        content, images = as_written(prompt.content)
        prompt = prompt._replace(content=content)
        optional = {
            "input_prompt": written if written != prompt.content else None,
            "tools": prompt.tools if not row.peek_cell("tools") else None,
            "rewards": rewards,
        }
        # The line may be written to another folder, so it names its images by their whole paths.
        of_prompt = {"images": images, "image": None} if images else {"prompt_ids": example.sequences[0].ids.tolist()}
        return {"prompt": prompt.content, **result, **of_prompt} | {
            k: value for k, value in optional.items() if value is not None
        }

    def _prompt(self, row: Row) -> Prompt:
        if prompt := self._finder.prompt_of(row):
            return prompt
        raise PacklightError(
            f"The rows of {type(self._task).__name__} are not prompts for a language model. Read the file with another "
            "DataModule, such as --data SupervisedDM, or give the dataset class a generation_prompt method."
        )
