"""Asks a task for the prompt of a row, which the `generate` command then answers."""

from functools import cached_property
from typing import Any

from datamodules.core.errors import BadRow, DropRow
from datamodules.formats.prompts import Prompt
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset
from datamodules.text.text_encoder import TextEncoder


class PromptFinder:
    """A task declares its prompts with `generation_prompt`.

    A subclass that writes `examples` anew and declares nothing may word its prompts in its own way. Its prompt is the
    first that it gives to `self.text`, or the declared one of the row that it passes on to its parent.
    """

    def __init__(self, task: TaskDataset) -> None:
        self._task = task
        self._declarer: Any = next(cls for cls in type(task).__mro__ if "generation_prompt" in vars(cls))

    def prompt_of(self, row: Row) -> Prompt | None:
        is_declared = type(self._task).examples is self._declarer.examples
        if is_declared and (prompt := self._task.generation_prompt(row)):
            return prompt
        asked = self._observed.text.asked = []
        try:
            self._observed.examples(row)
        except (BadRow, DropRow):  # What is wrong with the replies does not matter here.
            if not asked:
                raise
        return asked[0] if asked else None

    @cached_property
    def _observed(self) -> Any:
        """The task once more, with an encoder that notes prompts, and a parent that notes its declared one."""
        task = self._task

        def examples(observed: Any, row: Row) -> Any:
            observed.text.asked += filter(None, [task.generation_prompt(row)])
            return self._declarer.examples(observed, row)

        parents = (type(task), type("NotingParent", (self._declarer,), {"examples": examples}))
        cls = type(task) if type(task) is self._declarer else type(type(task).__name__, parents, {})
        return cls(_NotingEncoder(task.text), task.options, task.split)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_observed"}


class _NotingEncoder:
    def __init__(self, text: TextEncoder) -> None:
        self._text = text
        self.asked: list[Prompt] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._text, name)

    def prompt(self, prompt: Any, tools: Any = None) -> Any:
        self.asked.append(Prompt(prompt, tools))
        return self._text.prompt(prompt, tools)

    def replies(self, prompt: Any, replies: Any, tools: Any = None) -> Any:
        self.asked.append(Prompt(prompt, tools))
        return self._text.replies(prompt, replies, tools)

    def continuations(self, prompt: Any, replies: Any, tools: Any = None, may_split: bool = True) -> Any:
        self.asked.append(Prompt(prompt, tools))
        return self._text.continuations(prompt, replies, tools, may_split)
