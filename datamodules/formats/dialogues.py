"""The shapes in which a prompt and its answer are published: whole conversations, two columns, or Alpaca's three."""

from typing import NamedTuple

from datamodules.core.errors import DropRow
from datamodules.formats import messages
from datamodules.formats.context import continued, has_prompt, read_prompt_field, with_context
from datamodules.formats.messages import Message, Tools
from datamodules.formats.spellings import Spellings
from datamodules.sources.cells import BOOLEANS, TRUTH, as_boolean
from datamodules.sources.row import CORRECTED, Row

_PARTS = ("prompt", "instruction", *Spellings.COMPLETION)


class Dialogue(NamedTuple):
    prompt: str | list[Message] | None
    """What comes before the first reply. It is a list of messages whenever `completion` is one, and None for a row of
    plain text, which is then the completion."""
    completion: str | list[Message]
    """One reply as a string, or the turns from the first reply on."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_dialogue(row: Row, labelled: bool = True) -> Dialogue:
    """A row of any shape that `SupervisedDM` takes.

    If it is not `labelled`, the completion is empty, and the prompt is everything before a conversation's last reply.
    """
    if labelled:
        drop_if_marked_bad(row)
    if row.has("text") and ("text" in row._columns or not (has_prompt(row) or row.has(*Spellings.COMPLETION))):
        return Dialogue(None, row.text("text"), None, "")
    has_parts = row._peek(*_PARTS) is not None or (row.has("query", "input") and not row.has(*Spellings.CONVERSATION))
    is_conversation = not has_parts or (row.has(*Spellings.CONVERSATION) and not row._columns.keys() & _PARTS)
    if is_conversation:
        given: str | list[Message] = read_conversation(row)
    else:
        given = read_prompt_field(row, "prompt" if row._peek("prompt") is not None else _fallback(row))
        if isinstance(given, list):
            reply = messages.read_text_or_messages(row, *Spellings.COMPLETION) if row.has(*Spellings.COMPLETION) else []
            given = continued(row, given, [turn["content"] for turn in messages.as_turns(reply, "assistant")[:1]])
    prompt, tools, _ = with_context(row, given)

    completion: str | list[Message] = []
    if not labelled:
        while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant" and is_conversation:
            prompt = prompt[:-1]
    elif is_conversation:
        turns = messages.as_turns(prompt, "user")
        if replies := [index for index, message in enumerate(turns) if message["role"] == "assistant"]:
            prompt, completion = turns[: replies[0]], turns[replies[0] : replies[-1] + 1]
        if turns and turns[-1]["role"] == "user" and row.has(*Spellings.COMPLETION):
            row.note(CORRECTED)
            reply = messages.as_turns(messages.read_text_or_messages(row, *Spellings.COMPLETION), "assistant")
            prompt, completion = prompt, [*turns[len(prompt) :], *reply]
        elif replies and turns[-1]["role"] == "user":
            row.note("unanswered_last_turn_left_out")
    else:
        completion = messages.read_text_or_messages(row, *Spellings.COMPLETION)
        prompt = prompt if isinstance(completion, str) else messages.as_turns(prompt, "user")
    return Dialogue(prompt, completion, tools, messages.plain_text(prompt))


def read_conversation(row: Row) -> list[Message]:
    is_usual = row.has(*Spellings.CONVERSATION) or not row.has(*Spellings.OTHER_CONVERSATION)
    return messages.read_messages(row, *(Spellings.CONVERSATION if is_usual else Spellings.OTHER_CONVERSATION))


def drop_if_marked_bad(row: Row) -> None:
    """For a task that imitates its replies: raises `DropRow` if a thumb is down. A numeric `label` is not a thumb."""
    for field in Spellings.THUMB if row.has(*Spellings.THUMB) else ():
        value = row._relabelled(field, row._named(row._locate((field,))[1], row._peek(field)))
        spelled = str(value).strip().lower()
        is_thumb = spelled in TRUTH or (field == "kto_tag" and spelled in BOOLEANS)
        if is_thumb and not as_boolean(field, row.label(field)):
            row.note(CORRECTED)
            raise DropRow(
                "marked_bad", advice="Replies that are marked bad are not imitated. FeedbackDM learns from them."
            )


def _fallback(row: Row) -> str:
    """With no `prompt` or `instruction`, an `input` is the whole prompt."""
    return "input" if row.has("input") and not row.has("query") else "prompt"
