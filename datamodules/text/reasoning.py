"""Describes the tags around a model's reasoning, and finds reasoning inside a reply's text.

A reply's text holds reasoning only if it begins with `<think>` or the template's opening tag, or if the generation
prompt has opened the block. Anywhere else, such a tag is plain text.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from datamodules.formats.message_types import Message, Reasoning


class Marks(NamedTuple):
    """The tags before and after reasoning, with the white space that goes with them."""

    opening: str
    closing: str

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())


THINK = Marks("<think>\n", "\n</think>\n\n")
"""The reasoning tags of most data sets, and of every template that has none of its own."""
_AROUND = re.compile(r"(\s*)(.*\S|)(\s*)", re.DOTALL)


@dataclass(frozen=True)
class ReasoningFormat:
    """How a chat template takes and prints reasoning, as found by probing it."""

    marks: Marks = THINK
    takes_inline: bool = True
    """Whether the template accepts a `<think>` block in a reply's text. Otherwise it needs reasoning in a field."""
    reads_own_marks: bool = True
    """Whether a reply that begins with the template's opening tag holds reasoning."""

    def parsed(self, reply: Message, is_opened: bool) -> Message:
        """The reply with any reasoning in its text as a part. `is_opened` says that the prompt has opened the block."""
        if not is_opened and not reply.text.lstrip().startswith(self._openings):
            return reply
        text, field = reply.text, reply.reasoning
        for marks in (THINK, self.marks)[: 1 + self.reads_own_marks]:
            opening, closing = marks.opening.strip(), marks.closing.strip()
            if text.lstrip().startswith(opening):
                start = text.index(opening) + len(opening)
            elif is_opened and marks is self.marks and not field and _is_closed_first(text, opening, closing):
                start = 0
            else:
                continue
            thought, closed, rest = text[start:].partition(closing)
            if not closed and not reply.unfinished:
                continue
            before, thought, after = _AROUND.fullmatch(thought).groups()  # type: ignore[union-attr]
            answer = rest.lstrip("\n")
            found = Reasoning(thought, text[:start] + before, after + closed + rest[: len(rest) - len(answer)])
            if field:
                found = Reasoning("\n\n".join(filter(None, dict.fromkeys([field.text.strip(), thought]))))
            return reply.with_text(answer).with_reasoning(found)
        return reply

    @cached_property
    def _openings(self) -> tuple[str, str]:
        return THINK.opening.strip(), self.marks.opening.strip()

    def is_given_inline(self, reasoning: Reasoning) -> bool:
        """Whether the template gets this reasoning as it was written, in the reply's text."""
        is_in_think_tags = "<think>" in reasoning.opening or "</think>" in reasoning.closing
        return self.takes_inline and is_in_think_tags

    def less_opening(self, prompt: str, text: str) -> str:
        """The start of a reply, without its opening tag if the generation prompt ends in that tag."""
        opening = self.marks.opening.strip()
        is_repeated = self.marks.is_opened_by(prompt) and text.lstrip().startswith(opening)
        return text.lstrip().removeprefix(opening).lstrip("\n") if is_repeated else text

    def after(self, prompt: str, reasoning: Reasoning, is_closed: bool = True) -> str:
        """The reasoning as the model would write it after this generation prompt."""
        if is_begun_by_prompt(reasoning):
            return reasoning.opening + reasoning.text + reasoning.closing
        opening = "" if self.marks.is_opened_by(prompt) else self.marks.opening
        return opening + reasoning.text.strip() + self.marks.closing * is_closed


def is_begun_by_prompt(reasoning: Reasoning) -> bool:
    """Whether only a closing tag set the reasoning apart. The reply is then trained exactly as it was written."""
    return bool(reasoning.closing) and not reasoning.opening.strip()


def _is_closed_first(text: str, opening: str, closing: str) -> bool:
    before, closed, _ = text.partition(closing)
    return bool(closed) and opening not in before
