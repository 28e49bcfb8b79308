"""Reads rows that have a prompt and several replies to it, such as a chosen and a rejected one."""

import re
from itertools import islice
from os.path import commonprefix
from typing import NamedTuple

from datamodules.core.errors import BadRow, DropRow
from datamodules.formats import message_reader
from datamodules.formats.battle_winners import has_winner, read_winner, with_numbered_responses
from datamodules.formats.battles import has_prompt_as_messages, judged_turns, read_turns
from datamodules.formats.column_names import Shape, Spellings, read_first_fit
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_types import Message, MessageDict, as_dicts, as_turns, plain_text
from datamodules.formats.prompts import asked_text, continued, in_context, read_prompt_field
from datamodules.formats.supervised_rows import read_conversation
from datamodules.sources.row import Row

Reply = str | Message | list[Message]
"""One reply, as a string or a message. A list is a trajectory: several turns, from a reply to the last reply."""
Side = str | list[Message]
"""One side of a comparison as the row stores it: a reply, or a whole conversation or transcript."""

_LISTS_IN_CELLS = (
    "its chosen and its rejected are lists, as in all rows. If they list several replies, read them with --data "
    "GroupDM. If each reply is itself a list, save the rows as JSON lines."
)
_LIST_OF_TEXTS = re.compile(r"""\[["'].*["']\]\s*""", re.DOTALL)
_REPLY_MARK = "\n\nAssistant:"
_DIFFERENT_PROMPTS = (
    "its conversation differs from the other before the last turn, and they do not part at an assistant turn. "
    "Give them the same prompt."
)
PromptAndReplies = tuple[str | list[Message], list[Reply]]


class Pair(NamedTuple):
    """A preference pair: a prompt, its chosen and rejected replies, and any tools."""

    prompt: str | list[MessageDict]
    replies: list[str | MessageDict | list[MessageDict]]
    """The chosen reply, then the rejected one. If one is a trajectory, both are, and the prompt is a list too."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_pair(row: Row, verbatim: bool = False, labelled: bool = True) -> Pair:
    """Reads a row in any format that `PreferenceDM` takes. With `verbatim`, a transcript stays unparsed text.

    Two responses and a winner make a pair too. If the row is `labelled`, a tie raises `DropRow`.
    """
    with_numbered_responses(row)
    given, replies = split_sides(row, read_first_fit(_SHAPES, row, labelled), verbatim)
    if isinstance(replies[0], list):
        row.note("trajectories")
    prompt, tools, prompt_text, replies = in_context(row, given, replies)
    return Pair(as_dicts(prompt), as_dicts(replies), tools, prompt_text.answered(replies))


def present_sides(row: Row) -> dict[str, Side]:
    with_numbered_responses(row)
    if row.has(*Spellings.REJECTED) and not _lacks_chosen(row):
        return sides_of_group(row)[0]
    if row.has(*Spellings.REJECTED, "response_b", "conversation_b"):
        return read_first_fit(_SHAPES, row, False)
    return {"chosen": listed_sides(row, *Spellings.CHOSEN)[0]} if row.has(*Spellings.CHOSEN) else {}


def sides_of_group(row: Row, as_lists: bool = False) -> tuple[dict[str, Side], list[float]]:
    """Returns the chosen and then the rejected replies, and their scores. `as_lists` parses table cells as lists."""
    chosen, rejected = (
        listed_sides(row, *names, as_lists=as_lists) for names in (Spellings.CHOSEN, Spellings.REJECTED)
    )
    named = (("chosen", chosen), ("rejected", rejected))
    sides = {
        f"{name}[{at}]" if len(group) > 1 else name: side for name, group in named for at, side in enumerate(group)
    }
    return sides, [1.0] * len(chosen) + [0.0] * len(rejected)


def split_sides(row: Row, sides: dict[str, Side], verbatim: bool) -> PromptAndReplies:
    """Splits the sides into their prompt and each side's reply. The prompt is in the sides, the row, or both.

    The keys of `sides` are the names that error messages use.
    """
    texts = [side for side in sides.values() if isinstance(side, str) and side.lstrip().startswith("Human:")]
    if (
        0 < len(texts) == len(sides)
        and all(map(message_reader.parse_transcript, texts))
        and _holds_prompt(row, texts[0])
    ):
        if split := _split_transcripts(texts, verbatim):
            return split
        if verbatim:
            raise BadRow([*sides][-1], "the transcripts differ before the last turn, which needs a chat template.")
        sides = dict(zip(sides, map(message_reader.parse_transcript, texts), strict=True))
    history, replies = _split_conversations(sides)
    if any(message.role == "user" for message in history):
        return _with_missing_prompt_turns(row, history, sides), replies
    prompt, replies = prompt_before(row, replies, verbatim)
    return (as_turns(prompt, "user") + history if history else prompt), replies


def prompt_before(row: Row, replies: list[Reply], verbatim: bool) -> PromptAndReplies:
    """Returns the prompt from the row's prompt column, and the replies as they follow that prompt."""
    prompt = read_prompt_field(row, *Spellings.PROMPT)
    said = [reply if isinstance(reply, str) else reply.text for reply in replies if not isinstance(reply, list)]
    prompt = continued(row, prompt, said) if replies else prompt
    is_transcript = isinstance(prompt, str) and prompt.rstrip().endswith(_REPLY_MARK) and not verbatim
    if is_transcript and (turns := message_reader.parse_transcript(str(prompt))[:-1]):
        return turns, [reply.removeprefix(" ") if isinstance(reply, str) else reply for reply in replies]
    return as_turns(prompt, "user") if any(isinstance(r, list) for r in replies) else prompt, replies


def up_to_last_reply(field: str, turns: list[Message]) -> list[Message]:
    """Returns the turns up to the assistant's last one, since no trained token depends on later turns."""
    replies = [at for at, message in enumerate(turns) if message.role == "assistant"]
    if not replies:
        raise BadRow(field, "the last turn must be the assistant's reply. End the conversation with one.")
    return turns[: replies[-1] + 1]


def _lacks_chosen(row: Row) -> bool:
    """Whether the row has no `chosen` reply to use. One is ignored if `columns` maps only a battle's fields."""
    return row.peek(*Spellings.CHOSEN) is None or (row.maps(*Spellings.BATTLE) and not row.maps(*Spellings.CHOSEN))


def _chosen_and_rejected(row: Row, labelled: bool) -> dict[str, Side]:
    sides = {}
    if row.is_from_table:
        cells = (row.peek(*names) for names in (Spellings.CHOSEN, Spellings.REJECTED))
        if not all(isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell) for cell in cells):
            row.signs.add("a plain reply")
        elif not row.mentions("num_correct"):
            row.doubt(_LISTS_IN_CELLS, unless="a plain reply")
    for names in (Spellings.CHOSEN, Spellings.REJECTED):
        sides[names[0]], *others = listed_sides(row, *names)
        if others:
            raise BadRow(names[0], "it lists several replies, so the row is a group. Read it with --data GroupDM.")
    return sides


def listed_sides(row: Row, *fields: str, as_lists: bool = False) -> list[Side]:
    """Returns the one reply or conversation in a field, or each of a list of them, as in RewardBench 2."""
    field, value = row.require(*fields)
    as_lists = as_lists or row.mentions("num_correct")  # Otherwise a cell may be a reply that is itself a list.
    if row.is_from_table and as_lists and isinstance(value, str) and _LIST_OF_TEXTS.fullmatch(value):
        value = row.items(field)
    if isinstance(value, list) and value and all(isinstance(item, str | list) for item in value):
        return [item if isinstance(item, str) else message_reader.as_messages(row, field, item) for item in value]
    return [message_reader.read_text_or_messages(row, *fields)]


def _sides_of_battle(row: Row, labelled: bool) -> dict[str, Side]:
    """Returns a battle's winner and loser. A row to predict on that has no winner keeps its order."""
    sides: list[Side]
    if row.has("conversation_a", "conversation_b"):
        sides = [
            _judged_part(row, message_reader.conversation_in(row, field))
            for field in ("conversation_a", "conversation_b")
        ]
    elif has_prompt_as_messages(row) or (
        isinstance(row.peek("prompt"), str | None) and not str(row.peek("response_a")).lstrip().startswith("[")
    ):
        sides = [message_reader.read_text_or_messages(row, field) for field in ("response_a", "response_b")]
    else:
        turns = read_turns(row)
        sides = [
            [
                Message.of(role, text)
                for turn in turns
                for role, text in (("user", turn.prompt), ("assistant", turn[side]))
            ]
            for side in (1, 2)
        ]
    a, b, tie = read_winner(row) if labelled or has_winner(row) else (0, 0, 1)
    if labelled and (a == b or tie > max(a, b)):
        raise DropRow("tie")
    return dict(zip(("chosen", "rejected"), sides[::-1] if b > a else sides, strict=True))


def _judged_part(row: Row, conversation: list[Message]) -> list[Message]:
    starts = [*(at for at, turn in enumerate(conversation) if turn.role == "user"), len(conversation)]
    return conversation[: starts[judged_turns(row, len(starts) - 1)]]


def _sides_beside_rejected(row: Row, labelled: bool) -> dict[str, Side]:
    """Reads ms-swift's format: an ordinary supervised row, with a column for the rejected reply."""
    rejected = message_reader.read_text_or_messages(row, *Spellings.REJECTED)
    if row.has(*Spellings.COMPLETION) or not row.has(*Spellings.CONVERSATION):
        return {
            "chosen": message_reader.read_text_or_messages(row, *Spellings.COMPLETION, "chosen"),
            "rejected": rejected,
        }
    chosen, turns = read_conversation(row), as_turns(rejected, "assistant")
    if turns and turns[0].role == "assistant":  # The rejected reply replaces all after the last user turn.
        asked = max((at for at, turn in enumerate(chosen) if turn.role == "user"), default=-1)
        turns = chosen[: asked + 1] + turns
    return {"messages": chosen, "rejected": turns}


_SHAPES = (
    Shape(_sides_of_battle, lambda row: _lacks_chosen(row) and row.has(*Spellings.BATTLE)),
    Shape(_sides_beside_rejected, lambda row: _lacks_chosen(row) and row.has(*Spellings.REJECTED[2:])),
    Shape(_chosen_and_rejected),
)


def _with_missing_prompt_turns(row: Row, history: list[Message], sides: dict[str, Side]) -> list[Message]:
    """Returns the sides' common turns, preceded by any turns of the row's prompt column that the sides lack."""
    if not row.has(*Spellings.PROMPT, "instruction"):
        return history
    if row.was_read(*Spellings.PROMPT):
        return history  # The sides were built from the prompt column.
    prompt = read_prompt_field(row, *Spellings.PROMPT)
    turns = (message_reader.parse_transcript(prompt) if isinstance(prompt, str) else prompt) or as_turns(prompt, "user")
    asked, said = asked_text(history), " ".join(map(plain_text, sides.values()))
    held = {is_reply: "".join(text.split()) for is_reply, text in ((False, asked), (True, said))}
    lacking = [turn for turn in turns if "".join(turn.text.split()) not in held[turn.role == "assistant"]]
    if not lacking:
        return history
    row.note("prompt_put_before_the_sides")
    is_all_new = not any(turn.role == "user" and turn not in lacking for turn in turns)
    lacking = turns if is_all_new else lacking
    system = [turn for turn in history[:1] if turn.role == "system"]
    lacking, rest = [turn for turn in lacking if turn not in system], history[len(system) :]
    if lacking[-1].role == rest[0].role == "user":
        rest = [rest[0].with_text(f"{lacking.pop().text}\n\n{rest[0].text}"), *rest[1:]]
    return [*system, *lacking, *rest]


def _split_conversations(sides: dict[str, Side]) -> tuple[list[Message], list[Reply]]:
    """Returns the turns with which all sides begin, and the rest of each side."""
    whole = {field: as_turns(side, "assistant") for field, side in sides.items()}
    conversations = [up_to_last_reply(field, turns) for field, turns in whole.items()]
    common, most = 0, min(map(len, conversations), default=1) - 1
    for first, *others in islice(zip(*conversations, strict=False), most):
        if others.count(first) < len(others):
            break
        common += 1
    tails = [turns[common:] for turns in conversations]
    have_diverged = any(tail[0] != tails[0][0] for tail in tails)
    for (field, turns), tail in reversed(list(zip(whole.items(), tails, strict=True))):
        if not have_diverged and turns[-1].role != "assistant":
            raise BadRow(field, "the last turn must be the assistant's reply. End the conversation with one.")
        if tail[0].role != "assistant" or (not have_diverged and len(tail) > 1):
            raise BadRow(field, _DIFFERENT_PROMPTS)
    history = conversations[0][:common] if conversations else []
    if any(len(tail) > 1 for tail in tails):
        return history, [*tails]
    return history, [
        side if isinstance(side, str) else tail[0] for side, tail in zip(sides.values(), tails, strict=True)
    ]


def _split_transcripts(sides: list[str], verbatim: bool) -> PromptAndReplies | None:
    """Splits transcripts into a prompt and replies. Returns None unless they differ only in their last reply."""
    # A reply may itself contain "Assistant:", so the replies begin at the last such turn that all sides reach.
    head = "".join(commonprefix(sides).rpartition(_REPLY_MARK)[:2])
    tails = [side[len(head) :] for side in sides]
    if not head or any("\n\nHuman:" in tail for tail in tails):
        return None
    if verbatim:
        return head, [*tails]
    return message_reader.parse_transcript(head)[:-1], [tail.removeprefix(" ") for tail in tails]


def _holds_prompt(row: Row, transcript: str) -> bool:
    """Whether the transcript contains the row's prompt. If not, it is only a reply that looks like a dialogue."""
    prompt = read_prompt_field(row, *Spellings.PROMPT) if row.has(*Spellings.PROMPT, "instruction") else []
    return all(turn.text.strip() in transcript for turn in as_turns(prompt, "user"))
