"""Asks a task for the prompt of a row, which the `generate` command then answers."""

from functools import cached_property
from typing import Any

from datamodules.core.errors import BadRow, DropRow
from datamodules.formats.prompts import Prompt
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset
from datamodules.text.text_encoder import TextEncoder


class PromptFinder:
    """Finds the prompt of a row. A task normally declares it with `generation_prompt`.

    A subclass that overrides `examples` and declares nothing may word its prompts in its own way. Its prompt is the
    first that it gives to `self.text`, or the declared one of the row that it passes on to its parent.
    """

    def __init__(self, task: TaskDataset) -> None:
        self._task = task
        self._declaring_class: Any = next(cls for cls in type(task).__mro__ if "generation_prompt" in vars(cls))

    def prompt_of(self, row: Row) -> Prompt | None:
        is_declared = type(self._task).examples is self._declaring_class.examples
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
        """A copy of the task whose encoder records prompts, and whose parent class records the declared prompt."""
        task = self._task

        def examples(observed: Any, row: Row) -> Any:
            observed.text.asked += filter(None, [task.generation_prompt(row)])
            return self._declaring_class.examples(observed, row)

        parents = (type(task), type("NotingParent", (self._declaring_class,), {"examples": examples}))
        cls = type(task) if type(task) is self._declaring_class else type(type(task).__name__, parents, {})
        return cls(_RecordingEncoder(task.text), task.options, task.split)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_observed"}


class _RecordingEncoder:
    """Wraps a `TextEncoder`, and records each prompt that it is given."""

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
