"""The shapes in which a prompt and its answer are published: whole conversations, two columns, or Alpaca's three."""

from typing import NamedTuple

from datamodules.core.errors import DropRow
from datamodules.formats import messages
from datamodules.formats.context import continued, has_prompt, read_prompt_field, with_context
from datamodules.formats.message_parts import Tools
from datamodules.formats.messages import Message
from datamodules.formats.spellings import Shape, Spellings, read_first_fit
from datamodules.sources.cells import BOOLEANS, TRUTH, as_boolean
from datamodules.sources.row import Row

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
    return read_first_fit(_SHAPES, row, labelled)


def _is_plain_text(row: Row) -> bool:
    return row.has("text") and (row.maps("text") or not (has_prompt(row) or row.has(*Spellings.COMPLETION)))


def _is_conversation(row: Row) -> bool:
    if row.has(*Spellings.CONVERSATION):
        return row.peek(*_PARTS) is None or not row.maps(*_PARTS)
    return row.peek(*_PARTS) is None and not row.has("query", "input")


def _conversation(row: Row, labelled: bool) -> Dialogue:
    whole, tools, _ = with_context(row, read_conversation(row))
    prompt = turns = messages.as_turns(whole, "user")
    completion: list[Message] = []
    if not labelled:
        while prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
    else:
        if replies := [index for index, message in enumerate(turns) if message["role"] == "assistant"]:
            prompt, completion = turns[: replies[0]], turns[replies[0] : replies[-1] + 1]
        if turns and turns[-1]["role"] == "user" and row.has(*Spellings.COMPLETION):
            reply = messages.as_turns(messages.read_text_or_messages(row, *Spellings.COMPLETION), "assistant")
            completion = [*turns[len(prompt) :], *reply]
        elif replies and turns[-1]["role"] == "user":
            row.note("unanswered_last_turn_left_out")
    return Dialogue(prompt, completion, tools, messages.plain_text(prompt))


def _prompt_and_completion(row: Row, labelled: bool) -> Dialogue:
    is_in_input = row.peek("prompt") is None and row.has("input") and not row.has("query")
    given = read_prompt_field(row, "input" if is_in_input else "prompt")
    if isinstance(given, list):
        reply = messages.read_text_or_messages(row, *Spellings.COMPLETION) if row.has(*Spellings.COMPLETION) else []
        given = continued(row, given, [turn["content"] for turn in messages.as_turns(reply, "assistant")[:1]])
    prompt, tools, _ = with_context(row, given)
    completion = messages.read_text_or_messages(row, *Spellings.COMPLETION) if labelled else []
    if labelled and not isinstance(completion, str):
        prompt = messages.as_turns(prompt, "user")
    return Dialogue(prompt, completion, tools, messages.plain_text(prompt))


_SHAPES = (
    Shape(lambda row, labelled: Dialogue(None, row.text("text"), None, ""), _is_plain_text),
    Shape(_conversation, _is_conversation),
    Shape(_prompt_and_completion),
)


def read_conversation(row: Row) -> list[Message]:
    is_usual = row.has(*Spellings.CONVERSATION) or not row.has(*Spellings.OTHER_CONVERSATION)
    return messages.read_messages(row, *(Spellings.CONVERSATION if is_usual else Spellings.OTHER_CONVERSATION))


def drop_if_marked_bad(row: Row) -> None:
    """For a task that imitates its replies: raises `DropRow` if a thumb is down. A numeric `label` is not a thumb."""
    for field in Spellings.THUMB if row.has(*Spellings.THUMB) else ():
        spelled = str(row.peek_label(field)).strip().lower()
        is_thumb = spelled in TRUTH or (field == "kto_tag" and spelled in BOOLEANS)
        if is_thumb and not as_boolean(field, row.label(field)):
            raise DropRow(
                "marked_bad", advice="Replies that are marked bad are not imitated. FeedbackDM learns from them."
            )
