"""The shapes in which a reply with a thumb up or down is published."""

from typing import NamedTuple

from datamodules.core.errors import BadRow
from datamodules.reading import messages
from datamodules.reading.answers import has_completion
from datamodules.reading.cells import as_boolean
from datamodules.reading.dialogues import read_conversation
from datamodules.reading.messages import Message, Tools
from datamodules.reading.pairs import Side, split_sides
from datamodules.reading.prompts import with_context
from datamodules.reading.row import Row
from datamodules.reading.spellings import Spellings


class Feedback(NamedTuple):
    prompt: str | list[Message]
    """Everything before the last reply."""
    reply: str | Message
    is_good: bool | None
    """None if the label was not asked for."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_feedback(row: Row, labelled: bool = True, verbatim: bool = False) -> Feedback:
    """A row of any shape that `FeedbackDM` takes."""
    field, side = _side(row)
    given, (reply,) = split_sides(row, {field: side}, verbatim)
    assert not isinstance(reply, list)
    prompt, tools, prompt_text = with_context(row, given)
    is_good = as_boolean(row._require(Spellings.THUMB)[0], row.label(*Spellings.THUMB)) if labelled else None
    return Feedback(prompt, reply, is_good, tools, prompt_text)


def _side(row: Row) -> tuple[str, Side]:
    """The field that holds the reply, and its value."""
    if has_completion(row) or not row.has(*Spellings.CONVERSATION, *Spellings.OTHER_CONVERSATION):
        return "completion", messages.read_text_or_messages(row, *Spellings.COMPLETION)
    turns = read_conversation(row)
    if not any(turn["role"] == "user" for turn in turns) and not row.has("prompt"):
        raise BadRow("messages", "the conversation has no user turn, so its reply answers nothing.")
    return "messages", turns
