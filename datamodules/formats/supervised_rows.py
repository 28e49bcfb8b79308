"""Reads supervised rows: whole conversations, a prompt and a completion, Alpaca's three columns, or plain text."""

from typing import Any, NamedTuple

from datamodules.core.errors import BadRow, DropRow
from datamodules.formats import message_reader
from datamodules.formats.column_names import ROLES, Shape, Spellings, read_first_fit
from datamodules.formats.images import refuse_images
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_types import (
    UNPARSED,
    Message,
    MessageDict,
    PromptText,
    as_dicts,
    as_turns,
    plain_text,
)
from datamodules.formats.prompts import continued, has_prompt, in_context, read_prompt_field
from datamodules.formats.rollout_fields import with_end
from datamodules.sources.cell_values import BOOLEANS, TRUTH, as_boolean, column_key, comparable
from datamodules.sources.row import Row

_TEXT_FIELDS = ("prompt", "instruction", *Spellings.COMPLETION)
MARKED_BAD = "marked_bad"
_TOOL_RESULT_IN_REPLY = (
    "its reply goes on with a tool's answer, which would be trained as the model's own words. Give the run as "
    "`messages`. If all of the text is the model's, give the reply as a list of one message."
)
_SPEAKERS = ("role", "from", "speaker", "author")
_DialogueFields = tuple[str | list[Message] | None, str | list[Message], Tools, PromptText]
"""The fields of a `Dialogue`, with typed messages."""
_THUMBS = (*Spellings.THUMB, *Spellings.OTHER_THUMB)


class Dialogue(NamedTuple):
    """A supervised example: a prompt, its completion, and any tools."""

    prompt: str | list[MessageDict] | None
    """What comes before the first reply. It is a list of messages whenever `completion` is one, and None for a row of
    plain text, which is then the completion."""
    completion: Any
    """One reply as a string or, if it is unfinished, as a message. Or all the turns from the first reply on."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_dialogue(row: Row, labelled: bool = True, drops_bad_replies: bool = True) -> Dialogue:
    """Reads a row in any format that `SupervisedDM` takes.

    Without `labelled`, the completion is empty, and the prompt is everything before a conversation's last reply.
    `drops_bad_replies` drops a row whose reply is marked bad. Turn it off for a task that does not imitate replies.
    """
    if labelled and drops_bad_replies:
        drop_if_marked_bad(row)
    prompt, completion, tools, prompt_text = read_first_fit(_SHAPES, row, labelled)
    for turn in completion if isinstance(completion, list) else ():
        if turn.weight != 0 and any(UNPARSED in call.arguments for call in turn.calls):
            raise BadRow(
                "messages", "a call's arguments are not valid JSON. Mend them, or give its turn a weight of 0."
            )
    if isinstance(completion, str) and prompt and message_reader.has_decoded_turn(completion):
        row.doubt(_TOOL_RESULT_IN_REPLY)
    if prompt is not None:
        completion = with_end(row, completion)
        if replies := as_turns(completion, "assistant"):
            prompt_text.answered(replies[-1:], [*as_turns(prompt, "user"), *replies[:-1]])
    return Dialogue(as_dicts(prompt), as_dicts(completion), tools, prompt_text)


def _plain_text(row: Row, labelled: bool) -> _DialogueFields:
    if not row.maps("text") and row.mentions(*_SPEAKERS) and column_key(str(row.peek(*_SPEAKERS))[:40]) in ROLES:
        raise BadRow(
            "text",
            "the row is one message, with a role, so a user's words would be trained too. Give each row a whole "
            "conversation as `messages` or, to train on every text, give --data.columns '{text: text}'.",
        )
    refuse_images(row, "plain `text` has no prompt to put an image in. Give the row a `prompt` and a `completion`.")
    if not (text := row.text("text")).strip():
        raise DropRow("blank_reply")
    return None, text, None, PromptText("", as_turns(text, "user"))


def _is_plain_text(row: Row) -> bool:
    has_text = row.has("text") or (row.is_from_table and row.has_column("text") and not row.mentions(*_TEXT_FIELDS))
    return has_text and (row.maps("text") or not (has_prompt(row) or row.has(*Spellings.COMPLETION)))


def _is_conversation(row: Row) -> bool:
    if row.has(*Spellings.CONVERSATION):
        return row.peek(*_TEXT_FIELDS) is None or not row.maps(*_TEXT_FIELDS)
    return row.peek(*_TEXT_FIELDS) is None and not row.has("query", "input")


def _conversation(row: Row, labelled: bool) -> _DialogueFields:
    whole, tools, *_ = in_context(row, read_conversation(row))
    prompt = turns = as_turns(whole, "user")
    completion: list[Message] = []
    if not labelled:
        while prompt and prompt[-1].role == "assistant":
            prompt = prompt[:-1]
    else:
        if replies := [index for index, message in enumerate(turns) if message.role == "assistant"]:
            prompt, completion = turns[: replies[0]], turns[replies[0] : replies[-1] + 1]
        if turns and turns[-1].role == "user" and row.has(*Spellings.COMPLETION):
            reply = as_turns(message_reader.read_text_or_messages(row, *Spellings.COMPLETION), "assistant")
            completion = [*turns[len(prompt) :], *reply]
        elif replies and turns[-1].role == "user":
            row.note("unanswered_last_turn_left_out")
    return prompt, completion, tools, PromptText(plain_text(prompt), turns, tools=tools)


def _prompt_and_completion(row: Row, labelled: bool) -> _DialogueFields:
    is_in_input = row.peek("prompt") is None and row.has("input") and not row.has("query")
    given = read_prompt_field(row, "input" if is_in_input else "prompt")
    if isinstance(given, list):
        reply = (
            message_reader.read_text_or_messages(row, *Spellings.COMPLETION) if row.has(*Spellings.COMPLETION) else []
        )
        given = continued(row, given, [turn.text for turn in as_turns(reply, "assistant")[:1]])
    completion = message_reader.read_text_or_messages(row, *Spellings.COMPLETION) if labelled else []
    prompt, tools, _, (completion,) = in_context(row, given, [completion])
    if labelled and not isinstance(completion, str):
        prompt = as_turns(prompt, "user")
    turns = [*as_turns(prompt, "user"), *as_turns(completion, "assistant")]
    return prompt, completion, tools, PromptText(plain_text(prompt), turns, tools=tools)


_SHAPES = (
    Shape(_plain_text, _is_plain_text),
    Shape(_conversation, _is_conversation),
    Shape(_prompt_and_completion),
)


def read_conversation(row: Row) -> list[Message]:
    is_usual = row.has(*Spellings.CONVERSATION) or not row.has(*Spellings.OTHER_CONVERSATION)
    return message_reader.conversation_in(row, *(Spellings.CONVERSATION if is_usual else Spellings.OTHER_CONVERSATION))


def drop_if_marked_bad(row: Row) -> None:
    """Raises `DropRow` if the row's reply has a thumbs-down label. Call it in a task that imitates its replies.

    A label such as 0 or "bad" may be a thumb or a class, so a file that has no other kind is refused as ambiguous.
    """
    for field in filter(row.has, _THUMBS) if row.mentions(*_THUMBS) else ():
        is_text = any(row.maps(part) and row.column_of(part) == row.column_of(field) for part in _TEXT_FIELDS)
        if is_text or (field != "kto_tag" and row.maps("kto_tag")):
            continue
        spelled = column_key(str(row.peek_label(field))[:20])
        is_thumb = (spelled in TRUTH and field in Spellings.THUMB) or (field == "kto_tag" and spelled in BOOLEANS)
        if is_thumb and not as_boolean(field, row.label(field)):
            raise DropRow(
                MARKED_BAD, advice="Replies that are marked bad are not imitated. FeedbackDM learns from them."
            )
        column, value = row.column_of(field), row.peek_label(field)
        is_negative = comparable(value) == -1 and field in (*Spellings.THUMB, "thumb", "thumbs")
        if spelled not in BOOLEANS and not is_negative:
            row.signs.add(f"{field} is a class")
        elif not BOOLEANS.get(spelled):
            as_thumbs = f"relabel '{{{field}: {{-1: false}}}}'" if is_negative else f"columns '{{kto_tag: {column}}}'"
            row.doubt(
                f"its {column} is {value}, which may mark a bad reply. If so, leave those out with --data.{as_thumbs}. "
                f"If not, imitate all replies with --data.columns '{{{field}: null}}'.",
                unless=f"{field} is a class",
            )
